"""Have a concatenation's producers write straight into it.

Pointwise producers need nothing: they are computed in the concatenation's own kernel. A product or a normalisation
cannot be, so there the concatenation becomes memory that each piece fills for itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fuser.graph.blocks import write_over
from fuser.graph.calls import add_empty, takes_memory
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, Node, OperandRef, Value
from fuser.graph.uses import Users, remove_dead_nodes, returned_values, users_of
from fuser.graph.views import strided_layout
from fuser.groups.group import covered_nodes
from fuser.symbolic import sizes


def write_into_concatenations(graph: Graph) -> None:
    """`place_anchors` must have run."""
    stores = [node for node in graph.nodes if node.op == "store" and node.inputs[0].op == "concat"]
    if not stores:
        return
    users, returned = users_of(graph), returned_values(graph)
    given = sizes.symbols_of(
        [each.value.shape if isinstance(each.value, Value) else each.value for each in graph.inputs]
    )
    for store in stores:
        whole = store.output
        is_written = whole in returned or any(user.op in ("call", "view") for user in users.get(whole, ()))
        if is_written and len(users[store.inputs[0]]) == 1 and sizes.symbols_of((whole.shape, whole.strides)) <= given:
            _fill_in_place(graph, store, users, returned)
    remove_dead_nodes(graph)


def _product_behind(piece: Value, users: Users, returned: set[Value]) -> Node | None:
    """The matrix product that `piece` is a reshape of, if nothing else uses that product's result."""
    while piece.node and len(users[piece]) == 1 and piece not in returned:
        if piece.op != "reshape":
            return piece.node if piece.op == "call" and takes_memory(piece.node) else None
        piece = piece.node.inputs[0]
    return None


def _reductions_behind(piece: Value) -> set[Node]:
    """The reductions and generated products that feed `piece` and have its size, so that it may fuse with them."""
    nodes = [] if piece.is_buffer or piece.node is None else covered_nodes([piece.node])
    read = (piece, *(each for node in nodes for each in node.inputs))
    behind = covered_nodes([each.node for each in read if each.node and each.op == "store"])
    reductions = {node for node in behind if node.op == "reduce" and node.inputs[0].numel == piece.numel}
    return reductions | {node for node in behind if node.op == "contract" and node.output.numel == piece.numel}


def _fill_in_place(graph: Graph, store: Node, users: Users, returned: set[Value]) -> None:
    concat, b = store.inputs[0].node, Emitter(store.output.device)
    assert concat is not None
    pieces, axis, b.origin = concat.inputs, concat.attrs["axis"], store.origin
    reductions = list(map(_reductions_behind, pieces))
    if len(set(pieces)) < len(pieces) or sum(map(len, reductions)) > len(set().union(*reductions)):
        return  # Pieces that share a reduction share a kernel too.

    memory = add_empty(b, store.output)
    places: list[tuple[Value, Node | None]] = []
    for piece, start in zip(pieces, itertools.accumulate((each.shape[axis] for each in pieces), sizes.add, initial=0)):
        place, product = b.slice(memory, axis, start, piece.shape[axis]), _product_behind(piece, users, returned)
        layout = product and strided_layout(b.reshape(place, product.output.shape), graph.facts)
        if not (product and layout and _suits_a_library(product.output, layout[1])):
            product, layout = None, strided_layout(place, graph.facts)
        if layout is None:
            return
        view = Value(piece.dtype, (product.output if product else piece).sizes, piece.device, layout[1], memory)
        places.append((b.append("view", [memory], [view], offset=layout[2]).output, product))
    copied = sum(not (product or behind) for (_, product), behind in zip(places, reductions))
    if copied > 1:  # Each would take a launch of its own, whereas the concatenation's one kernel copies them all.
        return

    first = min(map(graph.nodes.index, [store, *(product for _, product in places if product)]))
    graph.nodes[first:first], b.graph.nodes = b.graph.nodes, []
    filled = [
        _write_into(made, view) if made else write_over(b, view, piece) for piece, (view, made) in zip(pieces, places)
    ]
    graph.nodes[graph.nodes.index(store) : graph.nodes.index(store)] = b.graph.nodes
    store.op, store.inputs, store.attrs, store.output.base = "view", (memory, *filled), {"offset": 0}, memory


def _suits_a_library(result: Value, strides: Sequence[sizes.Size]) -> bool:
    """A library can write a matrix with gaps between its rows. For other strides it would compute, and then copy."""
    return tuple(strides) == result.strides or (result.rank == 2 and strides[1] == 1)


def _write_into(product: Node, view: Value) -> Value:
    """Make `product` write its result into `view`, by its `out=` form."""
    position, attrs = len(product.inputs), product.attrs
    product.inputs += (view,)
    out = {"op": attrs["op"].replace(".default", ".out"), "kwargs": {**attrs["kwargs"], "out": OperandRef(position)}}
    product.attrs = {**attrs, **out, "writes": (position,)}
    product.outputs = (replace(view, node=product),)
    return product.output
