"""Write a `WalkSchedule` as nests. `fuser.targets.c.attention.schedule` has the outline of a walk.

Skipping is wrong for a row that a finite fill hides wholly, and that shows only in the row's final top. So a task is

    walk, with skipping
    if some row's top is too low: walk again, without
    do the closing effects

In a split walk, the first launch has the first line and the second has the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuser.kernel.ir import Apply
from fuser.loops.expressions import Divide, Expr, Extent, Literal, greatest, least, negated, where
from fuser.loops.ir import LoopKind, Microkernel, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of, flatten
from fuser.symbolic.sizes import Size
from fuser.targets.c.attention import skips
from fuser.targets.c.attention.closing import close
from fuser.targets.c.attention.products import InnerProduct, add_outer_product
from fuser.targets.c.attention.schedule import WalkSchedule
from fuser.targets.c.attention.tiles import Rectangle, TileBuilder
from fuser.targets.c.attention.totals import Totals
from fuser.targets.c.attention.weighing import Weighing
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.products.spans import BlockScope, Span, each_position

ALWAYS, NEVER = Literal(True, torch.bool), Literal(False, torch.bool)


def nests_of_walk(schedule: WalkSchedule) -> list[Nest]:
    if schedule.shares == 1:
        return [WalkWriter(schedule).whole()]
    return [WalkWriter(schedule).shares(), WalkWriter(schedule).merging()]


class WalkWriter:
    """Writes one nest: call `whole`, `shares` or `merging`, once."""

    def __init__(self, schedule: WalkSchedule) -> None:
        self.schedule, self.walk, self.build = schedule, schedule.walk, TileBuilder(schedule)
        self.needs_top = skips.needs_top(self.build)
        self.may_repeat = self.needs_top and not self.walk.inner_effects  # A scatter must not add twice.

    def whole(self) -> Nest:
        build = self.build
        with self._each_task(shares=1) as (task, totals, _, _):
            if self.may_repeat:
                is_pending = build.variable("pending", ALWAYS)
                with build.loop("attempt", 0, 2) as attempt, build.when(is_pending):
                    self._walk(task, totals, may_skip=attempt.equals(0))
                    build.assign(is_pending, negated(skips.is_regular(build, task, totals)))
            else:
                self._walk(task, totals, self._may_skip_at_first(task, totals))
            close(build, task, totals)
        return self._nest(self.schedule.label, self._work())

    def shares(self) -> Nest:
        with self._each_task(self.schedule.shares) as (task, totals, number, share):
            self._walk(task, totals, self._may_skip_at_first(task, totals), share)
            totals.write_share(number * self.schedule.shares + share)
        return self._nest(f"{self.schedule.label}_stage0", self._work())

    def merging(self) -> Nest:
        build, schedule = self.build, self.schedule
        with self._each_task(shares=1) as (task, totals, number, _):
            totals.clear()
            with build.loop("share", 0, schedule.shares) as share:
                totals.merge_share(number * schedule.shares + share)
            if self.may_repeat:
                with build.when(negated(skips.is_regular(build, task, totals))):
                    self._walk(task, totals, may_skip=NEVER)
            close(build, task, totals)
        width = sizes.total(extent_of(columns) for columns in totals.columns.values())
        work = sizes.product([extent_of((*schedule.batch, *schedule.rows)), schedule.shares, width])
        return self._nest(f"{schedule.label}_stage1", work)

    def _may_skip_at_first(self, task: BlockScope, totals: Totals) -> Expr:
        if self.needs_top:
            return Literal(self.may_repeat, torch.bool)
        return ALWAYS if self.schedule.skipping.regular is None else skips.is_regular(self.build, task, totals)

    def _nest(self, label: str, work: Size) -> Nest:
        nest = self.build.finish(label, work=work)
        nest.body = with_lane_loops(nest.body)
        return nest

    def _work(self) -> Size:
        """In the time of one pointwise element, a core does about 16 multiplications, or reads 4 terms."""
        walk = self.walk
        widths = [*(product.axes for product in walk.inner), *(product.columns for product in walk.outer)]
        depth = sizes.total(map(extent_of, widths))
        for_each_position = sizes.mul(sizes.add(extent_of(walk.rows), 4), sizes.add(depth, 16))
        return sizes.floordiv(sizes.mul(extent_of((*walk.batch, *walk.walked)), for_each_position), 16)

    # Tasks

    @contextmanager
    def _each_task(self, shares: Size) -> Iterator[tuple[BlockScope, Totals, Expr, Expr]]:
        """Also gives the task's number, which is the same for all of its shares, and the share's."""
        schedule, build, colliding = self.schedule, self.build, self.schedule.colliding
        counts: dict[Axis | str, tuple[str, Size]] = {"share": ("share", shares)}
        counts |= {axis: (str(axis), axis.extent) for axis in schedule.batch}
        counts["rows"] = "turn", schedule.row_tiles
        in_order = {*colliding, *(["rows"] if colliding.intersection(schedule.rows) else [])}
        apart, together = ({key: counts[key] for key in counts if (key in in_order) == way} for way in (False, True))
        with (
            build.each_point("task", apart, LoopKind.PARALLEL) as (_, digits),
            build.each_point("part", together) as (_, more),
        ):
            digits, task = digits | more, BlockScope(schedule.kernel, build)
            for axis in schedule.batch:
                task.bind(axis, digits[axis])
            number = task.index(flatten(schedule.batch)) * schedule.row_tiles + digits["rows"]
            yield task, Totals(build, self._rows(digits["rows"])), number, digits["share"]

    def _rows(self, turn: Expr) -> Span:
        """Tiles are taken from the two ends in turn, so that under a causal mask each run of tasks has equal work."""
        schedule, build, total = self.schedule, self.build, extent_of(self.schedule.rows)
        if schedule.row_tiles == 1:
            return Span(schedule.rows, Extent(0), Extent(total), schedule.height, total)
        pair = build.let("pair", Divide(turn, 2))
        tile = where((turn & 1).equals(0), pair, Extent(sizes.sub(schedule.row_tiles, 1)) - pair)
        start = build.let("first_row", tile * schedule.height)
        is_whole = sizes.exact_quotient(total, schedule.height) is not None
        length = Extent(schedule.height) if is_whole else least(Extent(total) - start, schedule.height)
        return Span(schedule.rows, start, build.let("rows", length), schedule.height, schedule.height)

    # The walk

    def _walk(self, task: BlockScope, totals: Totals, may_skip: Expr, share: Expr | None = None) -> None:
        schedule, build = self.schedule, self.build
        totals.clear()
        products = {each.ref: InnerProduct(build, task, totals.rows, each) for each in self.walk.inner}
        weighing = Weighing(build, {ref: product.result for ref, product in products.items()}, totals)
        bounds = skips.bounds_of(build, task, totals.rows)
        first = build.let("first", where(may_skip, bounds.first, Extent(0)))
        end = build.let("end_of_walk", where(may_skip, bounds.end, Extent(schedule.along.extent)))
        if share is not None:
            rounded_up = greatest(end - first, 0) + sizes.sub(schedule.shares, 1)
            length = build.let("share_length", Divide(rounded_up, schedule.shares))
            first = build.let("first", first + share * length)
            end = build.let("end_of_walk", least(first + length, end))
        with (
            self._flushing_subnormals(),
            self._each_tile(task, totals.rows, first, end) as (scope, tile),
            skips.unless_hidden(build, scope, tile, may_skip),
        ):
            for product in products.values():
                product.multiply(scope, tile)
            weighing.write(scope, tile, bounds.have_inside(tile.across))
            for outer in self.walk.outer:
                add_outer_product(build, scope, tile, outer, weighing.weighed[outer.weight], totals)

    @contextmanager
    def _flushing_subnormals(self) -> Iterator[None]:
        """Only for a softmax, whose greatest weight is near 1, so that nothing which counts is lost."""
        build, ops = self.build, self.schedule.kernel.body
        if not any(isinstance(op, Apply) and op.name == "exp_nonpositive" for op in ops):
            yield
            return
        saved = build.address(build.memory("float_mode", torch.int32, 1), Extent(0))
        build.add(Microkernel("flush_subnormals", torch.float32, [saved]))
        yield
        build.add(Microkernel("stop_flushing", torch.float32, [saved]))

    @contextmanager
    def _each_tile(
        self, task: BlockScope, rows: Span, first: Expr, end: Expr
    ) -> Iterator[tuple[BlockScope, Rectangle]]:
        build, most, (*outer, along) = self.build, self.schedule.length, self.walk.walked
        with (
            each_position(task, Span(tuple(outer), Extent(0), Extent(extent_of(outer)), 0)) as (scope, _),
            build.loop("first_position", first, end, most) as start,
        ):
            yield scope, Rectangle(rows, Span((along,), start, build.let("positions", least(end - start, most)), most))
