"""Lay out a float32 weight as a CPU's microkernel reads it, so that no product has to pack it.

A strip is up to 64 of the weight's columns, with each term's elements side by side. The strips are an ordinary `store`,
which runs only once if the weight is frozen. The product reads them through movement ops, and so means what it did.
Its attribute `strip` only promises that the last strip is as wide as the others.
"""

from __future__ import annotations

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.uses import Users, returned_values, users_of
from fuser.graph.views import unmoved
from fuser.passes import coded_strips
from fuser.passes.rewriting import Rewriter
from fuser.symbolic.sizes import ceildiv

WIDEST, VECTOR = 64, 16  # See targets/c/include/strips.h.


def suits(weight: Value) -> bool:
    """It is [..., term, column]."""
    return weight.dtype == torch.float32 and all(isinstance(size, int) and size > 1 for size in weight.shape[-2:])


def width_for(columns: int) -> int:
    """The least that gives the fewest strips."""
    return ceildiv(ceildiv(columns, ceildiv(columns, WIDEST)), VECTOR) * VECTOR


def stored(b: Emitter, weight: Value, width: int = 0) -> Value:
    """[..., strip, term, a strip's column], from [..., term, column]."""
    *outer, columns = weight.shape
    count, last = ceildiv(columns, width := width or width_for(columns)), weight.rank - 1
    cut = b.reshape(b.pad(weight, last, 0, count * width - columns, 0), (*outer, count, width))
    return b.store(b.permute(cut, (*range(last - 1), last, last - 1, last + 1)))


def read_back(b: Emitter, strips: Value, columns: int) -> Value:
    """The inverse of `stored`."""
    *batch, count, depth, width = strips.shape
    last = len(batch) + 1
    whole = b.reshape(b.permute(strips, (*range(last - 1), last, last - 1, last + 1)), (*batch, depth, count * width))
    return b.slice(whole, last, 0, columns)


def lay_out_weights(graph: Graph) -> None:
    """For the frozen weights of linear layers. One in float32 with any other use is left, so as to be held once."""
    users, returned = users_of(graph), returned_values(graph)
    products = {node for node in graph.nodes if _has_a_plain_weight(graph, node)}
    chosen = {node for node in products if _serves_only(unmoved(node.inputs[1]), products, users, returned)}
    b, laid_out, coded = Rewriter(graph), dict[Value, Value](), dict[Value, Value | None]()
    for node in graph.nodes:
        if node not in products and _has_a_frozen_weight(graph, node):
            (left, weight), b.origin = node.inputs, node.origin
            if weight not in coded:
                coded[weight] = _in_coded_strips(b, weight)
            if new := coded[weight]:
                node.inputs, node.attrs = (left, new), {**node.attrs, "strip": coded_strips.WIDTH, "coded": True}
        elif node in chosen:
            (left, weight), b.origin = node.inputs, node.origin
            if weight not in laid_out:
                laid_out[weight] = read_back(b, stored(b, weight), weight.shape[1])
            node.inputs, node.attrs = (left, laid_out[weight]), {**node.attrs, "strip": width_for(weight.shape[1])}
        b.keep(node)
    graph.nodes = b.graph.nodes


def _in_coded_strips(b: Emitter, weight: Value) -> Value | None:
    def through_strips(part: Value) -> Value:
        return read_back(b, stored(b, part, coded_strips.WIDTH), part.shape[1])

    parts = coded_strips.parts_of(b, weight)
    return parts and coded_strips.recoded(b, parts, weight.dtype, through_strips)


def _has_a_frozen_weight(graph: Graph, node: Node) -> bool:
    if node.op != "contract" or "strip" in node.attrs or node.inputs[1].rank != 2:
        return False
    return is_frozen(graph, node.inputs[1]) and not is_frozen(graph, node.output)


def _has_a_plain_weight(graph: Graph, node: Node) -> bool:
    if not _has_a_frozen_weight(graph, node):
        return False
    weight, source = node.inputs[1], unmoved(node.inputs[1])
    return suits(weight) and source.is_buffer and weight.shape[1] >= VECTOR and weight.numel <= source.numel


def _serves_only(value: Value, products: set[Node], users: Users, returned: set[Value]) -> bool:
    def is_allowed(user: Node) -> bool:
        if user.op in MOVEMENT:
            return _serves_only(user.output, products, users, returned)
        return user in products and user.inputs[0] is not value

    return value not in returned and all(map(is_allowed, users.get(value, [])))
