"""Choose how a GPU walks a kernel that reduces both along its rows and across them.

    strips  [x, r, lanes]   A program walks many tiles of rows, and keeps a partial result for each column in registers.
    nested  [c, r, lanes]   A program loops over one row, and leaves a partial result for each c.

A second kernel combines the partial results. Rows that suit neither are reduced in a launch of their own first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from fuser.kernel import crossing, tiling
from fuser.kernel.ir import KernelIR, Partial
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import ceildiv
from fuser.targets.triton import registers
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.schedule import NARROW, Dimension, Schedule, Scheduler, extent_of, power_of_two

LEAST_STRIP = 8  # rows, so that their partial results are few beside them


class CrossingScheduler:
    def __init__(self, kernel: KernelIR, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.in_one_pass = functools.cache(lambda strips: self.schedulers(crossing.in_one_pass(kernel, strips), False))
        self.in_two_passes = functools.cache(lambda: self.schedulers(crossing.in_two_passes(kernel), True))
        self.prepared = functools.cache(_prepare)

    def schedulers(self, kernels: tuple[KernelIR, KernelIR], are_rows_long: bool) -> list[Scheduler]:
        return [Scheduler(kernels[0], self.chip, are_rows_long), Scheduler(kernels[1], self.chip, is_brief=True)]

    def __call__(self, ask: Questions) -> list[Schedule]:
        kernel = self.kernel
        if crossing.takes_whole_rows(kernel):
            return [schedule for each in self.in_one_pass(None) for schedule in each(ask)]
        choose: Callable[[Questions], tuple[Schedule, Scheduler] | None] | None = None
        if kernel.axes[-1] in kernel.reduced and not ask.at_most(extent_of(kernel.axes), 0):
            is_nested = not kernel.reduced.isdisjoint(kernel.crossed)
            choose = self.strips if not is_nested else self.nested if kernel.axes[-1] in kernel.crossed else None
        first = self.in_one_pass(None)[0] if choose else None
        chosen = choose(ask) if choose and first and ask.at_most(first.reach, NARROW) else None
        if first and chosen and first.divides_narrowly(ask, chosen[0]):
            return [chosen[0], *chosen[1](ask)]
        return [schedule for each in self.in_two_passes() for schedule in each(ask)]

    def strips(self, ask: Questions) -> tuple[Schedule, Scheduler] | None:
        draft = self.in_one_pass(1)[0]
        lanes, aligned = draft.vector(ask)
        if not (shape := draft.row_in_registers(ask, lanes)):
            return None
        rows = extent_of(crossing.summed_rows(self.kernel))
        each = 1 if shape.pieces > 1 else max(min(shape.most, 16) // lanes, 1)  # vectors of a piece, for a thread
        warps = max(shape.vectors // (32 * each), 4)
        count = power_of_two(rows, 32 * warps * each // shape.vectors)
        words = registers.per_element(draft.kernel, True, lanes)
        # Each program leaves a row of partial results, so there are only as many as fill the chip.
        filling = self.chip.multiprocessors * (32 if words * each * lanes * shape.pieces <= 32 else 16) // warps
        others = extent_of({*self.kernel.axes} - self.kernel.reduced - self.kernel.crossed)
        strips = sizes.minimum(ceildiv(rows, max(LEAST_STRIP, 2 * count)), ceildiv(filling, others))
        first, second = self.in_one_pass(strips)
        kernel, (strip, z, x, _, r, lane) = self.prepared(first, lanes, shape.pieces, True)
        dimensions = (
            Dimension("strip", strip, 1, False),
            Dimension("z", z, 1, False),
            Dimension("x", x, count, False, walked=True),
            Dimension("r", r, shape.vectors, True),
            Dimension("lane", lane, lanes, True),
        )
        return Schedule(f"strips{shape}x{lanes}", kernel, dimensions, warps, aligned, self.chip), second

    def nested(self, ask: Questions) -> tuple[Schedule, Scheduler] | None:
        kernel, (first, second) = self.kernel, self.in_one_pass(None)
        rows, run = extent_of({*kernel.axes} - kernel.reduced), extent_of(kernel.reduced & kernel.crossed)
        if not ask.at_most(extent_of(kernel.reduced), 1 << 15) and ask.at_most(rows, 2 * self.chip.multiprocessors - 1):
            return None
        lanes, aligned = first.vector(ask)
        kernel, (_, z, _, c, r, lane) = self.prepared(first, lanes, 1, False)
        most = 256 * max(8 // lanes, 1) if lanes > 1 else 1024
        width = power_of_two(r.extent, most) if isinstance(run, int) else 32 if ask.at_most(run, 96 * lanes) else most
        height = power_of_two(c.extent, most // width)
        dimensions = (
            Dimension("z", z, 1, False),
            Dimension("c", c, height, True),
            Dimension("r", r, width, True),
            Dimension("lane", lane, lanes, True),
        )
        warps = max(8 * height * width // most, 1)
        return Schedule(
            f"nested{height}x{width}x{lanes}", kernel, dimensions, warps, aligned, self.chip, looped=True
        ), second


def _prepare(scheduler: Scheduler, lanes: int, pieces: int, in_strips: bool) -> tuple[KernelIR, list[Axis]]:
    """The kernel over the axes strip, z, x, c, r and lane. Partial results are combined over x, or else over r."""
    kernel, outer, lane = scheduler.with_lanes(lanes, not in_strips, pieces)
    kept = next(op.index.axes for op in kernel.body if isinstance(op, Partial))
    has_strips = in_strips and scheduler.kernel.axes[0].extent != 1
    strip, outer = outer[:has_strips], outer[has_strips:]
    z, x, c, r = (
        [axis for axis in outer if (axis in kernel.reduced, axis in kept) == (reduced, is_kept)]
        for reduced in (False, True)
        for is_kept in (True, False)
    )
    return tiling.flatten_axes(kernel, [strip, z, x, *((r, c) if in_strips else (c, r)), lane])
