"""Frozen linear layers that share their input, such as those of queries, keys and values, become one product."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Node, Value
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData

MOST_JOINED = 4  # More would be one for each layer of a model, whose results would then all be alive at once.


def _left_operand(graph: Graph, node: Node) -> Hashable | None:
    """A key for the input of a linear layer with frozen weights, or None. Each layer has its own view of that input."""
    if node.op != "call" or node.attrs["op"] not in ("aten.mm.default", "aten.addmm.default") or node.attrs["kwargs"]:
        return None
    *bias, x, weight = node.inputs
    is_linear = x.strides is not None and all(each.shape == weight.shape[1:] for each in bias)
    is_linear = is_linear and all(each.dtype == node.output.dtype for each in node.inputs)
    if not is_linear or not all(is_frozen(graph, each) and each.strides for each in (*bias, weight)):
        return None
    return (x.node.inputs[0], x.node.attrs["offset"]) if x.node and x.op == "view" else x, x.shape, x.strides


def join_products(graph: Graph) -> None:
    families: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if (operand := _left_operand(graph, node)) is not None:
            families.setdefault(operand, []).append(node)
    family_of = {node: family for family in families.values() if 1 < len(family) <= MOST_JOINED for node in family}
    b, made = Emitter(torch.device("cpu")), set[Node | None]([None])

    def add(node: Node | None) -> None:
        """A later layer's weight may be transposed or cast only after the first layer has run."""
        if node and node not in made:
            made.add(node)
            for each in node.inputs:
                add(each.node)
            b.graph.nodes.append(node)

    for node in graph.nodes:
        if node not in family_of:
            add(node)
        elif node is family_of[node][0]:
            for member in family_of[node]:
                for each in (*member.inputs[:-2], member.inputs[-1]):
                    add(each.node)
            _join(b, family_of[node])
            made.update(each.output.node for each in family_of[node])
    graph.nodes = b.graph.nodes


def _join(b: Emitter, family: Sequence[Node]) -> None:
    b.origin, x, like = family[0].origin, family[0].inputs[-2], family[0].output
    weights = b.concat([each.inputs[-1] for each in family], 1)
    op, operands = torch.ops.aten.mm.default, [x, b.store(weights, (1, weights.shape[0]))]
    if any(len(each.inputs) == 3 for each in family):
        zeros = (b.full(each.output.shape[1:], 0, like.dtype, like.device) for each in family)
        biases = [each.inputs[0] if len(each.inputs) == 3 else zero for each, zero in zip(family, zeros)]
        op, operands = torch.ops.aten.addmm.default, [b.store(b.concat(biases, 0)), *operands]
    shape = like.shape[0], weights.shape[1]
    joined = Value(like.dtype, ShapeOrData(shape), like.device, sizes.contiguous_strides(shape))
    add_call(b, op, operands, {}, [((), joined)], family[0].attrs["reason"])
    start = 0
    for each in family:  # The copy is not made where only kernels read it.
        b.append("store", [b.slice(joined, 1, start, each.output.shape[1])], [each.output])
        start += each.output.shape[1]
