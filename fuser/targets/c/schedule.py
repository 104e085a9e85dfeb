"""Choose how a CPU walks a kernel.

The work is a list of tasks, of which each thread takes a run. A task is one point of the parallel axes, except that it
takes a whole block of those in `blocks`. How a sum is divided depends on sizes alone, never on the number of threads,
so results repeat exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fuser.kernel import crossing, sweeps
from fuser.kernel.axes import crossing_axis, unroll_pieces, unroll_short_axis
from fuser.kernel.ir import KernelIR, Scatter, Store
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Quotient
from fuser.symbolic.sizes import Size, ceildiv

SEGMENT = 4096  # Elements of a row that are summed in float32 before they join the row's float64 total.
ENOUGH_TASKS = 64
# Rows whose partial results are summed together: enough to outweigh those, and few enough for float32.
LEAST_STRIP, LONGEST_STRIP = 16, 256
# A core's prefetcher reads only so far ahead in one page. On a Xeon, one stream a core gave 18 GB/s and several 26.
STREAMS, LEAST_STREAMED, MOST_STREAMED_OPS = 4, 1 << 16, 48


@dataclass(frozen=True)
class Schedule:
    label: str
    kernel: KernelIR
    blocks: Mapping[Axis, int]
    share: Size | None = None  # how many steps of the reduction one task takes, if several share it
    walked: tuple[
        Axis, ...
    ] = ()  # A task takes a run of the points of these. The kernel's first axis numbers the runs.

    @property
    def by_rows(self) -> bool:
        """Whether vectors run along a reduced axis."""
        return bool(self.kernel.reduced) and self.kernel.axes[-1] in self.kernel.reduced

    def counts(self, reduced: bool) -> dict[Axis, Size]:
        """How many steps each parallel, or each reduced, axis takes."""
        axes = (axis for axis in self.kernel.axes if (axis in self.kernel.reduced) == reduced)
        return {axis: ceildiv(axis.extent, self.blocks.get(axis, 1)) for axis in axes if axis not in self.walked}


def _colliding_axes(kernel: KernelIR) -> frozenset[Axis]:
    """Those along which a scatter may write to one place twice."""
    scatters = ((ref, op) for ref, op in enumerate(kernel.body) if isinstance(op, Scatter))
    return frozenset().union(*(kernel.varies[ref] - _own_terms(op.index) for ref, op in scatters))


def _own_terms(index: Index) -> set[Axis]:
    divided = (atom.numerator.axes for atom in index.atoms if isinstance(atom, Quotient))
    return set(index.axes).difference(*divided)


class Scheduler:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.in_one_pass = functools.cache(functools.partial(crossing.in_one_pass, kernel))
        self.in_two_passes = functools.cache(functools.partial(crossing.in_two_passes, kernel))

    def __call__(self, ask: Questions) -> list[Schedule]:
        kernel = self.kernel
        if not kernel.crossed:
            return [_choose(kernel, ask)]
        if crossing.takes_whole_rows(kernel):
            return [_choose(each, ask) for each in self.in_one_pass(None)]
        rows, length = (
            sizes.product(a.extent for a in kernel.axes if (a in kernel.reduced) == r) for r in (False, True)
        )
        is_nested = kernel.axes[-1] in kernel.crossed
        too_few = ask.at_most(rows, 7 if is_nested else 4 * LEAST_STRIP) and not ask.at_most(length, 4 * SEGMENT)
        if kernel.axes[-1] not in kernel.reduced or too_few or ask.at_most(sizes.mul(rows, length), 0):
            return [_choose(each, ask) for each in self.in_two_passes() if each.effects]
        walked = () if is_nested else tuple(crossing.summed_rows(kernel))
        count = sizes.product(axis.extent for axis in walked)
        strips = sizes.maximum(sizes.minimum(ceildiv(count, LEAST_STRIP), ENOUGH_TASKS), ceildiv(count, LONGEST_STRIP))
        first, second = self.in_one_pass(strips if walked else None)
        return [Schedule("strips", first, {kernel.axes[-1]: SEGMENT}, walked=walked), _choose(second, ask)]


def _in_streams(kernel: KernelIR) -> KernelIR:
    """Have a task reduce several rows that lie far apart, if it reads little else and writes only their totals."""
    if len(kernel.axes) != 2 or len(kernel.reduced) != 1 or kernel.scans or len(kernel.body) > MOST_STREAMED_OPS:
        return kernel
    rows, elements = kernel.axes[0], sizes.product(axis.extent for axis in kernel.axes)
    whole = [op for op in kernel.accesses if kernel.along(op.index) == set(kernel.axes)]
    count = STREAMS // max(len(whole), 1)
    if not isinstance(elements, int) or elements < LEAST_STREAMED or count < 2 or rows.extent % count:
        return kernel
    is_streamed = whole and rows.extent >= count * ENOUGH_TASKS // 2 and not any(isinstance(op, Store) for op in whole)
    return unroll_pieces(kernel, rows, rows.extent // count) if is_streamed else kernel


def _choose(kernel: KernelIR, ask: Questions) -> Schedule:
    if colliding := _colliding_axes(kernel):
        # One task walks them in order, as it would reduced axes, so nothing is atomic and the last write wins.
        block = SEGMENT if kernel.axes[-1] in colliding else 256
        return Schedule("scatter", replace(kernel, reduced=colliding), {kernel.axes[-1]: block})
    if not kernel.reduced:
        kernel = unroll_short_axis(kernel)
        if across := crossing_axis(kernel):
            # A cache line across, and long runs along, which stream better than a square's short ones.
            height = 32 if all(op.dtype.itemsize < 4 for op in kernel.accesses) else 16
            return Schedule("transposing", kernel, {across: height, kernel.axes[-1]: 8192 // height})
        return Schedule("pointwise", kernel, dict.fromkeys(kernel.axes[-1:], 4096))

    one_pass = len(sweeps.sweeps_of(kernel)) == 1
    if kernel.axes[-1] in kernel.reduced:
        kernel = _in_streams(kernel) if one_pass else kernel
        schedule, least = Schedule("rows", kernel, {kernel.axes[-1]: SEGMENT}), 4
    else:
        # Wide blocks stream best. Narrow ones are for columns so short that a second pass finds them in the cache,
        # and for scans, which only more blocks can share among threads.
        height, least = sizes.product(axis.extent for axis in kernel.reduced), 128
        if not one_pass and (kernel.scans or ask.at_most(height, 2 * least)):
            return Schedule("columns", kernel, {kernel.axes[-1]: 64})
        schedule = Schedule("columns", kernel, {kernel.axes[-1]: 1024})
    tasks, steps = (sizes.product(schedule.counts(reduced).values()) for reduced in (False, True))
    few = 7 if schedule.by_rows and not one_pass else ENOUGH_TASKS // 2  # A split row leaves the cache between passes.
    if kernel.scans or ask.at_most(steps, 2 * least) or not ask.at_most(tasks, few):
        return schedule
    share = sizes.maximum(ceildiv(steps, ceildiv(ENOUGH_TASKS, sizes.maximum(tasks, 1))), least)
    return Schedule(f"split_{schedule.label}", kernel, schedule.blocks, share)
