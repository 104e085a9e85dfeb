"""A grouped product on a CPU. It is the schedule of panels, in which each group has its own rows or its own depth.

    rows     parallel for each panel of columns, and each run of rows:
                 for each group that has rows in the run: multiply those by that group's panel

    depth    parallel for each group, each panel of columns, and each run of rows: sum over that group's terms

Tasks are the same whatever the groups' sizes, so uneven groups of rows do not unbalance the threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Groups, Ref
from fuser.kernel.products import Product
from fuser.loops.expressions import Expr, Extent, Literal, greatest, least, where
from fuser.loops.groups import GroupEdges
from fuser.loops.ir import Microkernel
from fuser.symbolic.index import Axis, extent_of
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.writer import Depth, Operand, PanelWriter, Sums

FEW_ROWS = 8


class RaggedRowsPanelWriter(PanelWriter):
    is_in_a_group: Expr  # false for the rows after the last group
    has_few_rows: Expr  # Of the whole group, so that no result depends on where a thread's run ends.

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
                self.has_few_rows = build.let("has_few_rows", end - start < FEW_ROWS + 1)
                scope.bind(axis, build.let(str(axis), where(self.is_in_a_group, group, Extent(0))))
                yield scope, Span(rows.axes, first, count, rows.most), columns

    def terms(self, task: BlockScope, axes: Depth) -> tuple[Expr, Expr]:
        return Extent(0), self.build.let("depth", where(self.is_in_a_group, Extent(extent_of(axes)), Extent(0)))

    def multiply(
        self, task: BlockScope, rows: Span, columns: Span, axes: Depth, alike: Sequence[Product],
        lefts: Mapping[Ref, Operand], rights: Mapping[Ref, Operand], panel: Buffer, sums: Mapping[Ref, Sums],
    ) -> None:  # fmt: skip
        """A few rows, as in decoding, do not repay packing their matrix."""
        build, depth = self.build, Span(axes, *self.terms(task, axes), 0)
        (left,), (right,), ((buffer, start, pitch),) = lefts.values(), rights.values(), sums.values()
        with build.when(self.has_few_rows & (Extent(0) < depth.length)):
            left.prepare(task, rows, axes)
            right.prepare(task, columns, axes)
            target = build.address(buffer, start, is_written=True), Extent(pitch)
            factors = *left.block(task, rows, depth), *right.block(task, columns, depth)
            dtype, adds = self.kernel.body[next(iter(lefts))].dtype, Literal(False, torch.bool)
            build.add(Microkernel("dot_few", dtype, (*target, *factors, depth.length, adds)))
        with build.otherwise():
            super().multiply(task, rows, columns, axes, alike, lefts, rights, panel, sums)


class RaggedDepthPanelWriter(PanelWriter):
    def terms(self, task: BlockScope, axes: Depth) -> tuple[Expr, Expr]:
        edges, group = GroupEdges(self.build, self.kernel), task.known[self.products.batch[0]]
        edges.check(group)
        return edges.stretch_of(group)


def writer_for(groups: Groups) -> type[PanelWriter]:
    return RaggedRowsPanelWriter if groups.ragged == "rows" else RaggedDepthPanelWriter
