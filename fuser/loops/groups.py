"""Read where the groups of a grouped product start and end. See `kernel.ir.Groups`."""

from __future__ import annotations

from fuser.kernel.ir import KernelIR
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import INDEX, Convert, Expr, Extent, Literal, greatest, least, negated, where


class GroupEdges:
    """Edges lie within the ragged axis, whatever the data. After the last group comes one of all that is left."""

    def __init__(self, build: NestBuilder, kernel: KernelIR) -> None:
        assert kernel.groups is not None
        groups, rows, _, depth = kernel.axes
        self.build, self.groups, self.count = build, kernel.groups, groups.extent
        self.whole = Extent((rows if kernel.groups.ragged == "rows" else depth).extent)

    def _stored_end(self, group: Expr) -> Expr:
        """0 where there is no such group."""
        exists, zero = (Extent(-1) < group) & (group < self.count), Literal(0, self.groups.ends.dtype)
        return self.build.let("stored", Convert(self.build.read(self.groups.ends, group, exists, zero), INDEX))

    def start_of(self, group: Expr) -> Expr:
        inside = least(greatest(self._stored_end(group - 1), 0), self.whole)
        return self.build.let("edge", where(Extent(self.count) < group, self.whole, inside))

    def stretch_of(self, group: Expr) -> tuple[Expr, Expr]:
        """Its start, and its end, which is not before that."""
        start = self.start_of(group)
        return start, self.build.let("group_end", greatest(self.start_of(group + 1), start))

    def check(self, group: Expr) -> None:
        goes_back = self._stored_end(group) < self._stored_end(group - 1)
        self.build.ensure(negated(goes_back & (group < self.count)), self.groups.failure)
