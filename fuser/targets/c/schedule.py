"""Choose how a CPU walks a kernel.

The work is a list of tasks, and each thread takes a run of them. A task is one point of the axes that are not reduced,
except that it takes a whole block of the axes in `blocks`. Every schedule starts with `parallel for each task`:

    pointwise      vector for each element of the block

    transposing    stage each operand that is contiguous across the block, transposed
                   for each row of the block:
                       vector for each element of the row

    rows           for each sweep:
                       for each segment of the row:
                           for each 32 elements: vector for each: update its own accumulator
                           fold the accumulators into the row's total

    columns        for each sweep:
                       for each row:
                           vector for each column of the block: update its own accumulator
                           every 128 rows, add the accumulators to the columns' totals

    a sort         as `rows`. One sweep writes the row to scratch memory, where a microkernel sorts it for the next.

    strips         clear the task's partial result for each column
                   for each row of the strip: as `rows`, and add the row to the partial results

    scatter        as `rows` or `columns`, over the axes along which two writes may collide, in order

Totals of float32 sums are float64. How a sum is divided depends on sizes alone, and never on the number of threads, so
results repeat exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fuser.kernel import crossing, regrouping, sweeps
from fuser.kernel.axes import MANY_SCANS, crossing_axis, unroll_pieces, unroll_short_axis
from fuser.kernel.combiners import in_float64
from fuser.kernel.ir import KernelIR, Part, Reduce, Scan, Scatter, Store
from fuser.kernel.online import fold_dependent_reductions
from fuser.kernel.tiling import join_for_vectors
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Quotient, extent_of
from fuser.symbolic.sizes import Size, ceildiv

SEGMENT = 4096  # elements of a row that are summed in float32 before they join the row's float64 total
LONGEST_IN_FLOAT32 = 1024  # steps of a scan with the user's function, whose rounding errors add up one by one
ENOUGH_TASKS = 64
# Rows whose partial results are summed together: enough to outweigh those, and few enough for float32.
LEAST_STRIP, LONGEST_STRIP = 16, 256
# A core's prefetcher reads only so far ahead in one page. On a Xeon, one stream a core gave 18 GB/s and several 26.
# On a Zen 5 it was 44 and 48, but only 22 for neighbouring rows, whose streams cross each other's pages.
STREAMS, LEAST_STREAMED, MOST_STREAMED_OPS = 4, 1 << 16, 48


@dataclass(frozen=True)
class TaskSchedule:
    label: str
    kernel: KernelIR
    blocks: Mapping[Axis, int]
    share: Size | None = None  # how many steps of a sweep one task takes, if several share a row
    walked: tuple[Axis, ...] = ()  # A task takes a strip of these axes' points. The first axis numbers the strips.

    @property
    def by_rows(self) -> bool:
        """Whether vectors run along a reduced axis."""
        return bool(self.kernel.reduced) and self.kernel.axes[-1] in self.kernel.reduced

    @property
    def shares(self) -> Size:
        return ceildiv(sizes.product(self.counts(reduced=True).values()), self.share) if self.share else 1

    def counts(self, reduced: bool) -> dict[Axis, Size]:
        """How many steps each reduced axis takes, or else each of the others."""
        axes = (axis for axis in self.kernel.axes if (axis in self.kernel.reduced) == reduced)
        return {axis: ceildiv(axis.extent, self.blocks.get(axis, 1)) for axis in axes if axis not in self.walked}


class TaskScheduler:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.in_one_pass = functools.cache(functools.partial(crossing.in_one_pass, kernel))
        self.in_two_passes = functools.cache(functools.partial(crossing.in_two_passes, kernel))

    def choose(self, ask: Questions) -> list[TaskSchedule]:
        kernel = self.kernel
        if not kernel.crossed:
            return _choose(kernel, ask)
        if crossing.takes_whole_rows(kernel):
            return [schedule for part in self.in_one_pass(None) for schedule in _choose(part, ask)]
        rows = sizes.product(axis.extent for axis in kernel.axes if axis not in kernel.reduced)
        length, innermost = sizes.product(axis.extent for axis in kernel.reduced), kernel.axes[-1]
        is_nested = innermost in kernel.crossed
        too_few = ask.at_most(rows, 7 if is_nested else 4 * LEAST_STRIP) and not ask.at_most(length, 4 * SEGMENT)
        is_unsuited = innermost not in kernel.reduced or regrouping.interleaved_axes(kernel)
        if is_unsuited or too_few or ask.at_most(sizes.mul(rows, length), 0):
            return [schedule for part in self.in_two_passes() if part.effects for schedule in _choose(part, ask)]
        walked = () if is_nested else tuple(crossing.summed_rows(kernel))
        count = sizes.product(axis.extent for axis in walked)
        strips = sizes.maximum(sizes.minimum(ceildiv(count, LEAST_STRIP), ENOUGH_TASKS), ceildiv(count, LONGEST_STRIP))
        first, second = self.in_one_pass(strips if walked else None)
        return [TaskSchedule("strips", first, {innermost: SEGMENT}, walked=walked), *_choose(second, ask)]


def _choose(kernel: KernelIR, ask: Questions) -> list[TaskSchedule]:
    if colliding := _colliding_axes(kernel):
        # One task walks them in order, as it would reduced axes, so nothing is atomic and the last write wins.
        block = SEGMENT if kernel.axes[-1] in colliding else 512
        return [TaskSchedule("scatter", replace(kernel, reduced=colliding), {kernel.axes[-1]: block})]
    if not kernel.reduced:
        return [_pointwise(unroll_short_axis(kernel))]
    if (widened := in_float64(kernel)) is not kernel and not ask.at_most(extent_of(kernel.reduced), LONGEST_IN_FLOAT32):
        kernel = widened
    by_rows = kernel.axes[-1] in kernel.reduced
    later = regrouping.interleaved_axes(kernel) if by_rows else regrouping.batch_axes(kernel)
    if later and regrouping.can_regroup(kernel):
        return [schedule for part in regrouping.sweep_by_sweep(kernel, later) for schedule in _choose(part, ask)]
    return [_rows(kernel, ask) if by_rows else _columns(join_for_vectors(kernel, 16), ask)]


def _colliding_axes(kernel: KernelIR) -> frozenset[Axis]:
    """Those along which a scatter may write to one place twice."""
    scatters = ((ref, op) for ref, op in enumerate(kernel.body) if isinstance(op, Scatter))
    return frozenset().union(*(kernel.varies[ref] - own_terms(op.index) for ref, op in scatters))


def own_terms(index: Index) -> set[Axis]:
    divided = (atom.numerator.axes for atom in index.atoms if isinstance(atom, Quotient))
    return set(index.axes).difference(*divided)


def _pointwise(kernel: KernelIR) -> TaskSchedule:
    if across := crossing_axis(kernel):
        # A cache line across, and long runs along, which stream better than a square's short ones.
        height = 32 if all(op.dtype.itemsize < 4 for op in kernel.accesses) else 16
        return TaskSchedule("transposing", kernel, {across: height, kernel.axes[-1]: 4096 // height})
    return TaskSchedule("pointwise", kernel, dict.fromkeys(kernel.axes[-1:], 4096))


def _rows(kernel: KernelIR, ask: Questions) -> TaskSchedule:
    has_one_sweep = len(sweeps.sweeps_of(kernel)) == 1
    kernel = _in_streams(kernel) if has_one_sweep else kernel
    schedule = TaskSchedule("rows", kernel, {kernel.axes[-1]: SEGMENT})
    # A split row leaves the cache between sweeps, so one with several is split only if threads would otherwise idle.
    return _shared_out(schedule, ask, least=4, too_few=ENOUGH_TASKS // 2 if has_one_sweep else 7)


def _columns(kernel: KernelIR, ask: Questions) -> TaskSchedule:
    # Wide blocks stream best. Narrow ones are for columns so short that a second sweep finds them in the cache,
    # and for scans, which only more blocks can share among threads.
    height, least = sizes.product(axis.extent for axis in kernel.reduced), 128
    if len(sweeps.sweeps_of(kernel)) > 1 and (kernel.scans or ask.at_most(height, 2 * least)):
        return TaskSchedule("columns", kernel, {kernel.axes[-1]: 64})
    if kernel.user_scans:  # A block's states and hoisted operands stay in L1.
        return TaskSchedule("columns", kernel, {kernel.axes[-1]: 64 if len(kernel.scans) >= MANY_SCANS else 256})
    return _shared_out(TaskSchedule("columns", kernel, {kernel.axes[-1]: 1024}), ask, least, ENOUGH_TASKS // 2)


def _shared_out(schedule: TaskSchedule, ask: Questions, least: int, too_few: int) -> TaskSchedule:
    """Split the rows into shares of at least `least` steps, if there would be only `too_few` tasks."""
    tasks, steps = (sizes.product(schedule.counts(reduced).values()) for reduced in (False, True))
    kernel = schedule.kernel
    if kernel.scans or not sweeps.sweeps_of(kernel) or ask.at_most(steps, 2 * least) or not ask.at_most(tasks, too_few):
        return schedule
    share = sizes.maximum(ceildiv(steps, ceildiv(ENOUGH_TASKS, sizes.maximum(tasks, 1))), least)
    # Each sweep of a split reads memory again, so softmax's first two are folded into one.
    return TaskSchedule(
        f"split_{schedule.label}", fold_dependent_reductions(kernel, ["softmax"]), schedule.blocks, share
    )


def _in_streams(kernel: KernelIR) -> KernelIR:
    """Have a task read several distant places side by side, if it reads little else and writes only totals.

    Those are several parts of the only row, or several rows that share an operand, as a matrix's share a vector.
    Rows of a maximum gain too: each of its steps waits long for the last, and other rows fill that time.
    """
    if len(kernel.axes) > 2 or len(kernel.reduced) != 1 or len(kernel.body) > MOST_STREAMED_OPS:
        return kernel
    outer, elements = kernel.axes[0], sizes.product(axis.extent for axis in kernel.axes)
    whole = kernel.largest_accesses
    if (
        not whole
        or any(isinstance(op, Store) for op in whole)
        or any(isinstance(op, Part | Scan) for op in kernel.body)
    ):
        return kernel
    shares_an_operand = any(kernel.along(op.index) == kernel.reduced for op in kernel.accesses)
    has_slow_steps = any(isinstance(op, Reduce) and op.kind in ("max", "min") for op in kernel.body)
    count = STREAMS // len(whole) if shares_an_operand or has_slow_steps else 1
    if not isinstance(elements, int) or elements < LEAST_STREAMED or count < 2 or outer.extent % count:
        return kernel
    return unroll_pieces(kernel, outer, outer.extent // count) if outer.extent >= count * ENOUGH_TASKS // 2 else kernel
