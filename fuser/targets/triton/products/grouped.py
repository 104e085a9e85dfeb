"""A grouped product on a GPU. It is the usual schedule, in which each group has its own rows or its own depth.

The host never reads the groups' sizes. A tile of rows that several groups share is taken once for each of them:

    rows     parallel for each slot, and each tile of columns:
                 find the slot's group `g` and tile `t`, of which the slot's number is `g + t`
                 if the two have rows in common: multiply those by that group's matrix

    depth    parallel for each group, and each tile: sum over that group's terms

Groups and tiles both come in order, so no two pairs that have rows in common have the same sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fuser.loops.buckets import Questions
from fuser.loops.expressions import Divide, Expr, Extent, TileAxis, where
from fuser.loops.groups import GroupEdges
from fuser.loops.ir import LoopKind
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.targets.triton.products.forms import ProductForms
from fuser.targets.triton.products.room import DotBlock
from fuser.targets.triton.products.schedule import DotSchedule
from fuser.targets.triton.products.sums import DepthLoop
from fuser.targets.triton.products.tiles import LARGE, tilings
from fuser.targets.triton.products.writer import DotWriter
from fuser.targets.triton.schedule import power_of_two
from fuser.targets.triton.schedules.tileable import Tileable
from fuser.targets.triton.scope import TileScope

TALL_GROUPS = 256  # rows in a group, on average. With fewer, too many of a tall tile's rows would be masked off.
SHORT_TILE = 64  # rows


def choose_for_groups(forms: ProductForms, indices: Tileable, ask: Questions) -> list[DotSchedule]:
    group, row, column, _ = forms.kernel.axes
    if ask.at_most(sizes.mul(row.extent, column.extent), 0):
        return []
    is_aligned = ask.aligned(forms.buffers)
    form = forms.form(is_aligned and ask.divisible(forms.to_divide, forms.lanes), False)
    fitting = list(tilings(form, power_of_two(column.extent, LARGE[0].columns), forms.chip, is_aligned))
    is_ragged = forms.kernel.groups is not None and forms.kernel.groups.ragged == "rows"
    is_short = ask.at_most(
        sizes.floordiv(row.extent, sizes.maximum(group.extent, 1) if is_ragged else 1), TALL_GROUPS - 1
    )
    tiling = next((each for each in fitting if not is_short or each.shape.rows <= SHORT_TILE), fitting[-1])
    schedule = DotSchedule(form, tiling, forms.buffers if is_aligned else frozenset(), forms.chip)
    return [replace(schedule, wide=not indices.is_narrow(ask, form.kernel))]


class RaggedRowsDotWriter(DotWriter):
    stretch: tuple[Expr, Expr]
    is_in_a_group: Expr  # false for the rows after the last group

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        build, (axis,), (height, width) = self.build, self.form.batch, (each.width for each in self.lanes)
        slots = sizes.add(self.schedule.row_tiles, axis.extent)
        counts = {"slot": ("slot", slots), "columns": ("column_tile", self.schedule.column_tiles)}
        with build.each_point("program", counts, LoopKind.PARALLEL) as (number, digits):
            (edges := GroupEdges(build, self.kernel)).check(digits["slot"])
            group = self._group_of(digits["slot"], axis, edges)
            first_row = build.let("first_row", (digits["slot"] - group) * height)
            start, end = self.stretch = edges.stretch_of(group)
            with build.when((first_row < end) & (start < end)):
                self.is_in_a_group = build.let("is_in_a_group", group < axis.extent)
                self.batch = {axis: build.let(str(axis), where(self.is_in_a_group, group, Extent(0)))}
                self.starts = first_row, build.let("first_column", digits["columns"] * width)
                yield number

    def _group_of(self, slot: Expr, axis: Axis, edges: GroupEdges) -> Expr:
        """By bisection, the last group whose first slot is not after this one."""
        build, most = self.build, self.kernel.facts.interval(axis.extent)[1]
        rounds = int(most).bit_length() if math.isfinite(most) else 31
        low, high = build.variable("low", slot * 0), build.variable("high", slot * 0 + axis.extent)
        with build.loop("round", 0, rounds), build.when(low < high):
            middle = build.let("middle", Divide(low + high + 1, 2))
            first_slot = middle + Divide(edges.start_of(middle), self.lanes[0].width)
            is_after = build.let("is_after", slot < first_slot)
            build.assign(high, where(is_after, middle - 1, high))
            build.assign(low, where(is_after, low, middle))
        return low

    def place(self, scope: TileScope, side: int, lanes: TileAxis, skipped: int = 0) -> None:
        super().place(scope, side, lanes, skipped)
        if side == 0:
            (start, end), row = self.stretch, scope.known[self.form.rows]
            scope.bind(self.form.rows, row, self.build.let("in_group", (start - 1 < row) & (row < end)))

    def terms(self, loop: DepthLoop, block: DotBlock, share: Expr | None) -> tuple[Expr, Expr]:
        start, end = super().terms(loop, block, share)
        return start, where(self.is_in_a_group, end, start)


class RaggedDepthDotWriter(DotWriter):
    def terms(self, loop: DepthLoop, block: DotBlock, share: Expr | None) -> tuple[Expr, Expr]:
        """Blocks start where they would with no groups, so that their loads stay aligned."""
        edges, group = GroupEdges(self.build, self.kernel), self.batch[self.form.batch[0]]
        edges.check(group)
        start, end = self.own_terms = edges.stretch_of(group)
        return Divide(start, block.terms) * block.terms, end
