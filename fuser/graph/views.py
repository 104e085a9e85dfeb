"""The layouts of pure values: whether one is a strided view of a buffer, and how to store one that is not."""

from __future__ import annotations

from fuser.graph.ir import Graph, Value
from fuser.graph.primitives.movement import MOVEMENT
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index, dot, is_simple
from fuser.symbolic.sizes import Shape, Size, typical


def strided_layout(value: Value, facts: Facts) -> tuple[Value, Shape, Size] | None:
    """If `value` only rearranges a buffer, as a strided view can: that buffer, the strides and the offset."""
    axes = [Axis(dim, size) for dim, size in enumerate(value.shape)]
    at = tuple(map(Index.of, axes))
    while not value.is_buffer:
        if value.node is None or value.op not in MOVEMENT:
            return None
        (source,) = value.node.inputs
        at, value = MOVEMENT[value.op](at, value.node.attrs, value.shape, source.shape, facts), source
        if not all(map(is_simple, at)):
            return None
    offset = dot(at, value.strides or ())
    strides = tuple(map(offset.coefficient, axes))
    if offset.is_affine and all(facts.at_most(0, stride) for stride in strides):
        return value, strides, offset.constant
    return None


def contents_of(graph: Graph, buffer: Value) -> Value:
    """The same elements, with no need for `buffer` itself to be written if that can be helped."""
    return buffer.node.inputs[0] if buffer.node and buffer.op == "store" else graph.viewed.get(buffer, buffer)


def unmoved(value: Value) -> Value:
    """The value whose elements `value` only rearranges."""
    while value.node and value.op in MOVEMENT:
        value = value.node.inputs[0]
    return value


def dense_strides(value: Value) -> Shape:
    """Strides with no gaps, that order the dimensions as eager does where that is known. Broadcast ones go first."""
    preferred = value.eager_strides or sizes.contiguous_strides(value.shape)
    order = sorted(range(value.rank), key=lambda dim: -typical(preferred[dim]) or -(1 << 62))
    strides = sizes.contiguous_strides([value.shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(value.rank))


def fills_its_span(buffer: Value) -> bool:
    """Whether its elements lie end to end, in some order of its dimensions."""
    left = [(size, stride) for size, stride in zip(buffer.shape, buffer.strides or ()) if size != 1]
    span: Size = 1
    while following := next((each for each in left if each[1] == span), None):
        left.remove(following)
        span = sizes.mul(span, following[0])
    return buffer.strides is not None and not left
