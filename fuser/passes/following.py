"""Follow a buffer's axis through the pattern that reads it, for the passes that move a row's work into that pattern."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuser.graph.ir import Node, Value
from fuser.graph.primitives.elementwise import ELEMENTWISE

_IN_PLACE = (*ELEMENTWISE, "cast", "narrow")


def followed(nodes: Sequence[Node], axes: Mapping[Value, int]) -> dict[Value, int] | None:
    """Where an axis of some buffers lies in each value that `nodes` compute from them.

    None unless each of those has an element for each of the buffers', at the same position along that axis.
    """
    found = dict(axes)
    for node in nodes:
        places = {_moved(node, operand, found[operand]) for operand in node.inputs if operand in found}
        for axis in places:
            if axis is None or len(places) > 1:
                return None
            found[node.output] = axis
    return found


def _moved(node: Node, operand: Value, axis: int) -> int | None:
    if node.op in _IN_PLACE or (node.op == "broadcast" and set(node.attrs["steps"]) == {1}):
        return axis
    if node.op == "permute":
        return node.attrs["axes"].index(axis)
    before, after = ([dim for dim, size in enumerate(each.shape) if size != 1] for each in (operand, node.output))
    keeps_sizes = [operand.shape[dim] for dim in before] == [node.output.shape[dim] for dim in after]
    return after[before.index(axis)] if node.op == "reshape" and keeps_sizes and axis in before else None
