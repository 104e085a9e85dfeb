"""Write a `FlashSchedule` as nests. `fuser.targets.triton.attention.schedule` has their outline. In more detail:

    for each point of the looped axes, such as the query heads that share a key:
        for each inner step: take it, with none of the masks that gave the bounds
        for each other step that may show a score: take it, with all masks
    if a row turns out to be wholly hidden by a finite fill:
        start again, and take every step

`spans.py` finds the steps of each kind, and `step.py` writes one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from fuser.groups.buffer import Buffer
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, Lane, Primitive, where
from fuser.loops.ir import Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.targets.triton.attention.effects import StepEffects
from fuser.targets.triton.attention.lanes import FlashLanes
from fuser.targets.triton.attention.order import place_of
from fuser.targets.triton.attention.schedule import FlashSchedule
from fuser.targets.triton.attention.scope import ScoreScope
from fuser.targets.triton.attention.spans import SpanFinder, StepSpan
from fuser.targets.triton.attention.step import OwnOperands, StepWriter
from fuser.targets.triton.attention.totals import CarriedTotal, CarriedTotals


def nests_of(schedule: FlashSchedule) -> list[Nest]:
    """A split has two: one that walks a share, and one that finishes a tile."""
    if schedule.shares == 1:
        return [FlashWriter(schedule).whole()]
    return [FlashWriter(schedule).share(), FlashWriter(schedule).closing()]


class FlashWriter:
    """Writes one nest: call one of `whole`, `share` and `closing`, once."""

    # `_each_tile` sets these.
    lanes: FlashLanes
    head: ScoreScope  # The batch axes have positions in it,
    rows: ScoreScope  # and here the rows have too.
    totals: CarriedTotals

    def __init__(self, schedule: FlashSchedule) -> None:
        self.schedule, self.form, self.tiling = schedule, schedule.form, schedule.tiling
        self.build = NestBuilder(schedule.kernel.elements)

    def whole(self) -> Nest:
        with self._each_tile():
            self._walk(None)
            self._close()
        return self._nest(self.schedule.label)

    def share(self) -> Nest:
        with self._each_tile() as tile, self.build.parallel("share", self.schedule.shares) as share:
            self._walk(share)
            for total in self.totals.all:
                buffer, offset, mask = self._partial(total, tile, share)
                self.build.write(buffer, offset, total.variable, mask)
        return self._nest(f"{self.schedule.label}_stage0")

    def closing(self) -> Nest:
        with self._each_tile() as tile:
            self.totals = CarriedTotals(self.rows, self.lanes)
            with self.build.loop("share", 0, self.schedule.shares, stages=min(self.tiling.stages, 2)) as share:
                parts = (self.build.read(*self._partial(total, tile, share)) for total in self.totals.all)
                self.totals.merge([self.build.let("part", part) for part in parts])
            self._close()
        return self._nest(f"{self.schedule.label}_stage1")

    def _nest(self, label: str) -> Nest:
        aligned = self.schedule.aligned.union(buffer for buffer in self.build.lengths if buffer.workspace)
        return self.build.finish(label, index_bits=64 if self.schedule.wide else 32, rank=2, aligned=aligned)

    @contextmanager
    def _each_tile(self) -> Iterator[Expr]:
        """Gives the tile's number."""
        with self.build.parallel("program", self.schedule.tiles) as program:
            head, row_tile, column_tile = place_of(program, self.schedule, self.build)
            self.lanes = FlashLanes(self.schedule, column_tile)
            self.head = ScoreScope(self.form, self.build, self.schedule.wide).at(self.form.batch, head)
            self.rows = self.head.tiled(self.form.rows, row_tile * self.lanes.row.width, self.lanes.row)
            yield program

    def _partial(self, total: CarriedTotal, tile: Expr, share: Expr) -> tuple[Buffer, Expr, Expr | None]:
        """Where a share leaves a total. The workspace has no room for the rows that are only padding."""
        schedule, width = self.schedule, total.piece.lanes.width if total.piece else 1
        buffer = Buffer(f"partial{self.totals.all.index(total)}", total.dtype, fresh=True, workspace=True)
        self.build.lengths[buffer] = sizes.product([schedule.tiles, schedule.shares, schedule.rows_in_a_tile, width])
        offset = ((tile * schedule.shares + share) * schedule.rows_in_a_tile + Lane(self.lanes.row)) * width
        return buffer, offset + (Lane(total.piece.lanes) if total.piece else 0), self.rows.mask(self.form.rows[:1])

    # The walk

    def _walk(self, share: Expr | None) -> None:
        own = self._load(self.rows)
        self.totals = CarriedTotals(self.rows, self.lanes)
        effects = StepEffects(self.rows, self.lanes)
        with self._each_looped_point(self.rows) as (head, rows):
            finder = SpanFinder(self.schedule, rows)
            inner, others = finder.spans(share)
            if inner:
                with finder.each_side(inner) as (side, span):
                    side.hoist_from_walk()
                    steady = effects.settle(side)
                    with self._each_step(span) as start:
                        effects.take(StepWriter(head, side, self.lanes, start, True).write(own, self.totals), steady)
            with self._each_step(others) as start:
                effects.take(StepWriter(head, rows, self.lanes, start, False).write(own, self.totals))
        effects.finish()

    def _walk_again_if_irregular(self) -> None:
        """Kernels that can come here have no inner effects."""
        scope, top = self.rows.inner(), self.totals.top
        assert top is not None
        scope.known[top.ref] = top.variable
        every_step = StepSpan(Extent(0), Extent(sizes.ceildiv(self.form.length, self.tiling.tile.step)))
        with self.build.when(Primitive("not", (SpanFinder(self.schedule, scope).is_regular(),))):
            own = self._load(again := self.rows.inner())
            self.totals.clear()
            with self._each_looped_point(again) as (head, rows), self._each_step(every_step) as start:
                StepWriter(head, rows, self.lanes, start, False).write(own, self.totals)

    def _load(self, rows: ScoreScope) -> OwnOperands:
        """Evaluate all that does not vary along the walk."""
        rows.hoist_from_walk()
        return {
            each.ref: [rows.along(each.axes, *piece).operand(each.pairs[0][0]) for piece in self.lanes.depth(each.axes)]
            for each in self.form.walk.inner
            if not self.tiling.depth(each.axes).repeats
        }

    @contextmanager
    def _each_looped_point(self, rows: ScoreScope) -> Iterator[tuple[ScoreScope, ScoreScope]]:
        """Gives a scope with no rows, for the walked operands, and one with them."""
        if not (looped := self.form.looped):
            yield self.head, rows
            return
        with self.build.loop("looped", 0, extent_of(looped)) as point:
            yield self.head.at(looped, point), rows.at(looped, point)

    @contextmanager
    def _each_step(self, span: StepSpan) -> Iterator[Expr]:
        """Gives its first position."""
        let, count = self.build.let, span.end - span.first
        lengths = [let("skipped", end - first) for first, end in span.gaps]
        for length in lengths:
            count = count - length
        # Without the branch, the way around an empty loop sets the sums while a product seems to be in flight, and
        # the assembler then makes every product wait. With a start that is not 0, Triton may lose sight of alignment.
        count = let("steps", count)
        with (
            self.build.when(Extent(0) < count) if not isinstance(count, Extent) else nullcontext(),
            self.build.loop("taken", 0, count, stages=self.tiling.stages) as taken,
        ):
            step = let("step", span.first + taken)
            for (first, _), length in zip(span.gaps, lengths):
                step = let("step", where(step < first, step, step + length))
            yield let("start", step * self.tiling.tile.step)

    # What follows the walk

    def _close(self) -> None:
        if self.form.restarts:
            self._walk_again_if_irregular()
        rows, closing, is_first = self.rows.inner(), self.form.walk.closing_effects, self.lanes.is_first_of_columns
        rows.known.update((total.ref, total.variable) for total in self.totals.all if not total.piece)
        rows.do(closing.get((), ()), is_first)
        for group in self.form.column_groups:
            effects = [ref for axes, refs in closing.items() if self.form.columns_of(axes) == group for ref in refs]
            for piece in self.lanes.columns(group):
                scope = rows.along(group, *piece)
                scope.known.update((total.ref, total.variable) for total in self.totals.all if total.piece is piece)
                scope.do(effects, None if self.tiling.columns(group).repeats else is_first)
