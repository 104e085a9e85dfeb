"""Store a value where reading through it would take too complex an index.

A reshape after a transpose needs a division, and each further one divides the last one's result. Left alone, a chain of
them would take exponential time to lower, and its coefficients would outgrow 64 bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT, Point
from fuser.passes.anchors import new_store
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import DEEPEST_DIVISION, Axis, Index, Indirect, is_simple


def bound_indices(graph: Graph) -> None:
    """`place_anchors` must have run. Afterwards each movement op reaches its buffers through simple indices."""
    reshapes: dict[Value, int] = {}  # for each pure value, the most reshapes on any path to it from a buffer
    nodes: list[Node] = []
    for node in graph.nodes:
        if KIND_OF[node.op] is not Kind.NON_FUSIBLE and not node.output.is_buffer:
            count = _regroups(node) + max((reshapes.get(each, 0) for each in node.inputs), default=0)
            moves = KIND_OF[node.op] in (Kind.BROADCAST, Kind.INJECTIVE)
            if moves and count >= DEEPEST_DIVISION and not reads_simply(node.output, graph.facts):
                stores = {each: new_store(each, node) for each in node.inputs if reshapes.get(each)}
                nodes += stores.values()
                node.inputs = tuple(stores[each].output if each in stores else each for each in node.inputs)
                count = _regroups(node)
            reshapes[node.output] = count
        nodes.append(node)
    graph.nodes = nodes


def _regroups(node: Node) -> bool:
    """Whether it is a reshape that does more than add or drop dimensions of size 1."""
    if node.op != "reshape":
        return False
    before, after = ([size for size in each.shape if size != 1] for each in (node.inputs[0], node.output))
    return before != after


@sizes.memoised
def _each_element(shape: sizes.Shape) -> Point:
    return tuple(Index.of(Axis(number, size)) for number, size in enumerate(shape))


def reads_simply(value: Value, facts: Facts) -> bool:
    start = value, _each_element(value.shape)
    pending, seen = [start], {start}
    while pending:
        value, at = pending.pop()
        if not all(map(is_simple, at)):
            return False
        if value.node and not value.is_buffer:
            pending += (new := set(_reads(value.node, at, facts)) - seen)
            seen |= new
    return True


def _reads(node: Node, at: Point, facts: Facts) -> Iterator[tuple[Value, Point]]:
    """Each operand, with the place in it that the result's element `at` comes from."""
    if node.op in MOVEMENT:
        (source,) = node.inputs
        yield source, MOVEMENT[node.op](at, node.attrs, node.output.shape, source.shape, facts)
    elif node.op == "concat":
        axis = node.attrs["axis"]
        starts = itertools.accumulate((piece.shape[axis] for piece in node.inputs), sizes.add, initial=0)
        for piece, start in zip(node.inputs, starts):
            yield piece, (*at[:axis], at[axis] - start, *at[axis + 1 :])
    elif node.op == "gather":
        table, *indices = node.inputs
        follows = enumerate(zip(node.attrs["axes"], table.shape))
        yield table, tuple(Index.of(Indirect(dim, size)) if axis is None else at[axis] for dim, (axis, size) in follows)
        yield from ((each, at) for each in indices)
    else:
        yield from ((each, at) for each in node.inputs)
