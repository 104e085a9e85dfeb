"""When a FusionOp that reduces across another's rows can join it, so that the data is read once.

In a layer norm's backward, the input's gradient needs sums along each row, and the weight's gradient is a sum down each
column. One kernel can do both, but a column's sum is complete only after the last row. So nothing that is done for
each row may need it.
"""

from __future__ import annotations

from collections.abc import Iterator

from fuser.fusion.fusion_op import DIFFERENT_AXES, FusionOp, conflict, hazards
from fuser.graph.ir import Node, Value
from fuser.graph.primitives.kinds import IN_ORDER
from fuser.groups.group import covered_nodes
from fuser.symbolic.sizes import product, typical

FEWEST_ROWS = 4  # Writing and reading a row of float32 partial results moves as many bytes as four rows of halves.
MOST_CROSSING = 6  # Each crossing reduction takes a register for each of a thread's elements.


def _spans_all(unit: FusionOp, anchor: Node) -> bool:
    """Whether the anchor writes an element for every point of the space."""
    return {axis for index in unit.space.alignment[anchor] for axis in index.axes} == set(unit.space.axes)


def _late(unit: FusionOp, reductions: list[Node]) -> set[Value]:
    """The anchors' results that wait for one of `reductions`."""
    late = {node.output for node in reductions}
    operands = {anchor: {each for node in covered_nodes([anchor]) for each in node.inputs} for anchor in unit.anchors}
    while more := {anchor.output for anchor, read in operands.items() if read & late} - late:
        late |= more
    return late & {anchor.output for anchor in unit.anchors}


def _read_late(unit: FusionOp, late: set[Value]) -> Iterator[Value]:
    """What is read by the anchors that compute something further from a `late` result."""
    finishing = [each for each in unit.anchors if each.output in late and each.inputs[-1].op != "reduce"]
    return (each for node in covered_nodes(finishing) for each in node.inputs)


def _reductions(unit: FusionOp, crossing: bool) -> list[Node]:
    """Its reductions across the rows, or else those along them."""

    def crosses(node: Node) -> bool:
        place = unit.space.alignment[node]
        return {axis for dim in node.attrs["axes"] for axis in place[dim].axes} not in (unit.space.reduced, set())

    return [node for node in unit.space.alignment if node.op == "reduce" and crosses(node) == crossing]


def obstacle_to_crossing(rows: FusionOp, across: FusionOp) -> str | None:
    """Why `across` cannot join `rows`, or None if it can."""
    row, crossed, reductions = rows.space.reduced, across.space.reduced, _reductions(across, crossing=False)
    innermost = {
        axis for read in rows.reads if read.offset.axes >= row for axis, step in read.offset.terms if step == 1
    }
    # The crossing result has an element for each place in a row, as a layer norm's weight does, or for each outer part
    # of a row, as a group norm's does. Either way the kernel must walk memory in order.
    is_walkable = crossed > row or bool(innermost & (row & crossed or row))
    if not is_walkable or set(rows.space.axes) != set(across.space.axes):
        return DIFFERENT_AXES
    if row == crossed or across.crossed or rows.crossed not in (crossed, frozenset()):
        return DIFFERENT_AXES
    walked = {each.buffer.memory for each in (*rows.reads, *rows.writes) if each.offset.axes >= row | crossed}
    if walked.isdisjoint(read.buffer.memory for read in across.reads):  # Each has its own matrix, so nothing is saved.
        return DIFFERENT_AXES
    if row.isdisjoint(crossed) and typical(product(axis.extent for axis in crossed)) < FEWEST_ROWS:
        return "there are too few rows to pay for their partial results"
    if reason := conflict(rows, across):
        return reason
    if len(reductions) + len(_reductions(rows, crossing=True)) > MOST_CROSSING:
        return "the kernel would be too large"
    if any(node.op in IN_ORDER for each in (rows, across) for node in each.space.alignment):
        return "one scans and the other reduces another way"

    ours, theirs = _late(rows, _reductions(rows, crossing=True)), _late(across, reductions)
    needed = (write.buffer for write, _ in (*hazards(rows, across), *hazards(across, rows)))
    operands = (each for node in covered_nodes(reductions) for each in node.inputs)
    if (
        any((anchor.output in theirs) == _spans_all(across, anchor) for anchor in across.anchors)
        or not (ours | theirs).isdisjoint([*needed, *operands])
        or any(each.node in rows.anchors for each in _read_late(across, theirs))
    ):
        return "one needs a reduction across all the rows of the other"
    if any(anchor.op == "assign" and not _spans_all(rows, anchor) for anchor in rows.anchors):
        return "one overwrites a value for each row, which the other may need again"
    return None
