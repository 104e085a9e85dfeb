"""Find the steps of the walk that a tile of rows must take. `fuser.kernel.attention.skipping` has the rules.

    first, end = the least first position and the greatest end among the rows, rounded outwards to steps
    if some query is not regular: first, end = the whole walk
    keep this program's share of those steps
    if a mask must be tested:
        move `first` up to the first step that shows a score, and `end` down to the last
        if the step in the middle shows none: find the two ends of that hole
    the inner steps are those inside every row's bounds
    if a table is indexed by `position - row`: find the band outside which its index is constant; no inner step is in it

All of that comes before the loops over the steps. A branch in those would keep Triton from loading ahead.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fuser.kernel.attention.patterns import RelativeLookup
from fuser.kernel.ir import Ref
from fuser.loops.expressions import (
    INDEX,
    Convert,
    Divide,
    Expr,
    Extent,
    Lane,
    Literal,
    Primitive,
    TileAxis,
    all_of,
    greatest,
    least,
    where,
)
from fuser.symbolic.sizes import Size, ceildiv, exact_quotient, floordiv
from fuser.targets.triton.attention.schedule import FlashSchedule
from fuser.targets.triton.attention.scope import ScoreScope
from fuser.targets.triton.attention.tiles import LEAST
from fuser.targets.triton.schedule import WARP, power_of_two

FEW_STEPS = 4  # In a walk no longer than this, a second loop or a search costs more than it can save.
MOST_SCALE = 1e20
STEPS_FOR_A_HOLE = 16  # Among fewer, no hole is looked for.
# How many elements a thread tests at once: of a mask that varies along the rows, and of one that does not.
TESTED_SCORES, TESTED_POSITIONS = 64, 8


class StepSpan(NamedTuple):
    """The steps from `first` up to `end`, less those of the `gaps`, which lie between them in order."""

    first: Expr
    end: Expr
    gaps: tuple[tuple[Expr, Expr], ...] = ()


class SpanFinder:
    def __init__(self, schedule: FlashSchedule, rows: ScoreScope) -> None:
        self.schedule, self.form, self.skipping = schedule, schedule.form, schedule.form.skipping
        self.rows, self.build = rows, rows.build
        self.distances: tuple[Expr, Expr] | None = None  # the least and the greatest `position - row`, for a table
        self.step, self.length = schedule.tiling.tile.step, schedule.form.length
        self.steps = ceildiv(self.length, self.step)
        self.is_short = isinstance(self.steps, int) and self.steps <= FEW_STEPS

    def spans(self, share: Expr | None) -> tuple[StepSpan | None, StepSpan]:
        """The inner steps, if a loop of their own pays; and the others."""
        form, skipping, let = self.form, self.skipping, self.build.let
        first = self._bound(skipping.first, "min", 0, round_up=False)
        end = self._bound(skipping.end, "max", self.steps, round_up=True)
        is_regular = None if skipping.regular is None or self.form.restarts else self.is_regular()
        first = let("first", where(is_regular, first, self._number(0)))
        end = let("end", greatest(where(is_regular, end, self._number(self.steps)), first))
        if share is not None:
            each = let("steps_in_a_share", Divide(end - first + self.schedule.shares - 1, self.schedule.shares))
            first = let("first", least(first + share * each, end))
            end = let("end", least(first + each, end))
        if skipping.hidden is not None and not self.is_short:
            shown = let("first", where(is_regular, self._first_shown(first, end), first))
            first, end = shown, let("end", where(is_regular, self._end_of_shown(shown, end), end))
            if form.varies_along(skipping.hidden, form.rows) and not form.lookup:
                return None, StepSpan(first, end, (self._hole(first, end, is_regular),))
        has_masks = skipping.inside or exact_quotient(self.length, self.step) is None
        is_bound_by_scores = self.schedule.tiling.tile.rows > LEAST  # With few rows, loads take the time.
        saves = form.lookup or (is_bound_by_scores and (has_masks or form.scaling))
        if not saves or self.is_short or form.is_narrow_window:
            return None, StepSpan(first, end)
        low = let("first_inner", least(greatest(self._bound(skipping.first, "max", 0, round_up=True), first), end))
        high = self._bound(skipping.end, "min", floordiv(self.length, self.step), round_up=False)
        high = let("end_inner", where(self._scale_is_positive(), greatest(least(high, end), low), low))
        if not form.lookup:
            return StepSpan(low, high), StepSpan(first, end, ((low, high),))
        band = self._band(form.lookup, low, high)
        return StepSpan(low, high, (band,)), StepSpan(first, end, ((low, band[0]), (band[1], high)))

    def _scale_is_positive(self) -> Expr | None:
        """Inner steps rely on that, and on its being moderate."""
        if (scaling := self.form.scaling) is None:
            return None
        scale = self.rows.value(scaling.scale)
        return (Literal(1 / MOST_SCALE, torch.float32) < scale) & (scale < MOST_SCALE)

    def _number(self, size: Size) -> Expr:
        """Triton gives a bare number 32 bits, which may not be the type of an index."""
        return Convert(Literal(size, torch.int64), INDEX) if isinstance(size, int) else Extent(size)

    def _bound(self, ref: Ref | None, kind: str, otherwise: Size, round_up: bool) -> Expr:
        """The least or the greatest of the rows' bounds, in steps."""
        if ref is None:
            return self._number(otherwise)
        bound = self._among_rows(kind, Convert(self.rows.value(ref), INDEX), self.length if kind == "min" else 0)
        return self.build.let("bound", Divide(bound + (self.step - 1) * round_up, self.step))

    def _among_rows(self, kind: str, value: Expr, padding: Size) -> Expr:
        if not value.tile:
            return self.build.let("bound", value)
        return self.build.fold(kind, where(self.rows.mask(self.form.rows), value, self._number(padding)), value.tile)

    # A table that is indexed by `position - row`

    def _band(self, lookup: RelativeLookup, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        """Among these steps, those in which the table's index may differ from both its first and its last value."""
        build, row, step = self.build, self.rows.known[lookup.row], self.step
        top, bottom = self._among_rows("min", row, lookup.row.extent), self._among_rows("max", row, 0)
        low, high = self.distances = (
            build.let("least", first * step - bottom),
            build.let("greatest", end * step - 1 - top),
        )
        at_ends = [self._looked_up(lookup, distance) for distance in (low, high)]
        lanes = TileAxis("distance", WARP * self.schedule.tiling.tile.warps, 1)
        starts, ends = (build.variable("band", each, frozenset([lanes])) for each in (high + 1, low))
        with build.loop("distance", low, high + 1, lanes.width) as start:
            distance = build.let("distance", least(start + Lane(lanes), high))
            here = self._looked_up(lookup, distance)
            as_first, as_last = (all_of(*(Primitive("eq", pair) for pair in zip(here, each))) for each in at_ends)
            build.assign(starts, where(as_first, starts, least(starts, distance)))
            build.assign(ends, where(as_last, ends, greatest(ends, distance + 1)))
        before = Divide(greatest(build.fold("min", starts, starts.tile) + top, 0), step)
        after = Divide(greatest(build.fold("max", ends, ends.tile) + bottom + (step - 1), 0), step)
        band_start = build.let("band_start", least(greatest(before, first), end))
        return band_start, build.let("band_end", least(greatest(after, band_start), end))

    def _looked_up(self, lookup: RelativeLookup, distance: Expr) -> list[Expr]:
        scope = self.rows.for_kernel(self.form.kernel)
        scope.bind(lookup.row, self._number(0))
        scope.bind(self.form.walked[0], distance)
        return [scope.value(ref) for ref in lookup.refs]

    @contextmanager
    def each_side(self, inner: StepSpan) -> Iterator[tuple[ScoreScope, StepSpan]]:
        """The inner steps before a table's band, and then those after it, each with a scope that knows the index."""
        scope, lookup = self.rows.inner(), self.form.lookup
        if lookup is None or self.distances is None:
            yield scope, inner
            return
        ((before, after),), let = inner.gaps, self.build.let
        with self.build.loop("side", 0, 2) as side:
            is_before = let("is_before", side.equals(0))
            scope.known.update(
                zip(lookup.refs, self._looked_up(lookup, let("distance", where(is_before, *self.distances))))
            )
            yield (
                scope,
                StepSpan(let("first", where(is_before, inner.first, after)), where(is_before, before, inner.end)),
            )

    # Tests

    def is_regular(self) -> Expr:
        """For all the rows, or all along the walk."""
        regular, build = self.skipping.regular, self.build
        assert regular is not None

        def fails(scope: ScoreScope) -> Expr:
            return _as_number(
                all_of(Primitive("not", (scope.value(regular),)), scope.mask(self.form.kernel.varies[regular]))
            )

        if not self.form.varies_along(regular, self.form.walked):
            failed = build.let("failed", fails(self.rows.inner()))
        else:
            lanes = self._lanes_for(regular)
            failed = build.variable("failed", Literal(0, torch.int32), frozenset([lanes]))
            with build.loop("tested", 0, self.length, lanes.width) as start:
                build.assign(failed, Primitive("or", (failed, fails(self.rows.tiled(self.form.walked, start, lanes)))))
        return build.let("is_regular", build.fold("max", failed, failed.tile).equals(0))

    def _lanes_for(self, test: Ref) -> TileAxis:
        rows, step, warps = self.schedule.tiling.tile
        has_rows = self.form.varies_along(test, self.form.rows)
        most = WARP * warps * TESTED_SCORES // rows if has_rows else WARP * warps * TESTED_POSITIONS
        return TileAxis("tested", max(power_of_two(self.length, most), step), 1)

    def _shown(self, first: Expr, end: Expr, lanes: TileAxis) -> tuple[Expr, Expr]:
        """For the scores from step `first` on: whether each is shown and before step `end`, and its step."""
        hidden, walked, build = self.skipping.hidden, self.form.walked, self.build
        assert hidden is not None
        scope = self.rows.along(walked, build.let("start", first * self.step), lanes)
        step, inside = (
            build.let("step", first + Divide(Lane(lanes), self.step)),
            scope.mask(self.form.kernel.varies[hidden]),
        )
        is_shown = all_of(step < end, inside, Primitive("not", (scope.value(hidden),)))
        assert is_shown is not None
        return build.let("is_shown", is_shown), step

    @contextmanager
    def _searching(self, first: Expr, end: Expr, nothing: Expr) -> Iterator[tuple[Expr, Expr, TileAxis]]:
        """Gives a variable, how many steps have been tested, and lanes for more, while the variable is `nothing`."""
        assert self.skipping.hidden is not None
        lanes, found = self._lanes_for(self.skipping.hidden), self.build.variable("found", nothing + self._number(0))
        with (
            self.build.loop("searched", 0, end - first, lanes.width // self.step) as searched,
            self.build.when(found.equals(nothing)),
        ):
            yield found, searched, lanes

    def _first_shown(self, first: Expr, end: Expr) -> Expr:
        """The first of these steps that shows a score, or `end`."""
        with self._searching(first, end, end) as (found, searched, lanes):
            is_shown, step = self._shown(self.build.let("start", first + searched), end, lanes)
            self.build.assign(found, self.build.fold("min", where(is_shown, step, end), is_shown.tile))
        return found

    def _end_of_shown(self, first: Expr, end: Expr) -> Expr:
        """One past the last of these steps that shows a score, or `first`."""
        with self._searching(first, end, first) as (found, searched, lanes):
            start = self.build.let("start", greatest(end - searched - lanes.width // self.step, first))
            is_shown, step = self._shown(start, end, lanes)
            self.build.assign(found, self.build.fold("max", where(is_shown, step + 1, first), is_shown.tile))
        return found

    def _hole(self, first: Expr, end: Expr, is_regular: Expr | None) -> tuple[Expr, Expr]:
        """For example, between a few first tokens that all queries see, and a window."""
        build = self.build
        middle = build.let("middle", Divide(first + end, 2))
        start, stop = build.variable("hole_start", middle), build.variable("hole_end", middle)
        is_worth_it = all_of(first + (STEPS_FOR_A_HOLE - 1) < end, is_regular)
        assert is_worth_it is not None
        with build.when(is_worth_it):
            build.assign(stop, self._first_shown(middle, end))
            with build.when(middle < stop):
                build.assign(start, self._end_of_shown(first, middle))
        return start, stop


def _as_number(truth: Expr | None) -> Expr:
    assert truth is not None
    return Convert(truth, torch.int32)
