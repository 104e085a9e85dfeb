"""A grouped product on a CPU. It is the schedule of panels, in which each group has its own rows or its own depth.

    rows     parallel for each panel of columns, and each run of rows:
                 for each group that has rows in the run: multiply those by that group's panel

    depth    parallel for each group, each panel of columns, and each run of rows: sum over that group's terms

Tasks are the same whatever the groups' sizes, so uneven groups of rows do not unbalance the threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuser.kernel.ir import Groups
from fuser.loops.expressions import Expr, Extent, greatest, least, where
from fuser.loops.groups import GroupEdges
from fuser.symbolic.index import Axis, extent_of
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.writer import Depth, PanelWriter


class RaggedRowsPanelWriter(PanelWriter):
    is_in_a_group: Expr  # false for the rows after the last group

    @contextmanager
    def each_task(self, batch: tuple[Axis, ...]) -> Iterator[tuple[BlockScope, Span, Span]]:
        build, (axis,) = self.build, batch
        with super().each_task(()) as (task, rows, columns), build.loop("group", 0, axis.extent + 1) as group:
            (edges := GroupEdges(build, self.kernel)).check(group)
            start, end = edges.stretch_of(group)
            first = build.let("first_row", greatest(start, rows.start))
            count = build.let("rows", least(end, rows.start + rows.length) - first)
            with build.when(Extent(0) < count):
                self.is_in_a_group, scope = build.let("is_in_a_group", group < axis.extent), task.inner()
                scope.bind(axis, build.let(str(axis), where(self.is_in_a_group, group, Extent(0))))
                yield scope, Span(rows.axes, first, count, rows.most), columns

    def terms(self, task: BlockScope, axes: Depth) -> tuple[Expr, Expr]:
        return Extent(0), self.build.let("depth", where(self.is_in_a_group, Extent(extent_of(axes)), Extent(0)))


class RaggedDepthPanelWriter(PanelWriter):
    def terms(self, task: BlockScope, axes: Depth) -> tuple[Expr, Expr]:
        edges, group = GroupEdges(self.build, self.kernel), task.known[self.products.batch[0]]
        edges.check(group)
        return edges.stretch_of(group)


def writer_for(groups: Groups) -> type[PanelWriter]:
    return RaggedRowsPanelWriter if groups.ragged == "rows" else RaggedDepthPanelWriter
