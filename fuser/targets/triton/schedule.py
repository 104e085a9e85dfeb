"""Choose how a GPU walks a kernel.

A program holds one tile. Its last dimension, the lanes, is the 16 bytes that a thread moves at once; each of the others
is some axes flattened into one.

    pointwise    [x, lanes]
    transposing  [y, x], with the remaining axes in the grid
    rows         [x, r, lanes]   r is reduced, and so are the lanes
    columns      [r, x, lanes]   r is reduced

`triton_crossing.py` has two more, for kernels that reduce both ways.

The constants come from instruction, register and sector counts for an H100. They are not measured on a GPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.graph.formulas import folded, to_formula
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps, tiling
from fuser.kernel.axes import crossing_axis, unroll_pieces
from fuser.kernel.ir import KernelIR
from fuser.kernel.online import fold_dependent_reductions
from fuser.loops.buckets import Questions, greatest
from fuser.passes.prices import LAUNCH_BYTES
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton import registers
from fuser.targets.triton.chips import Chip

NARROW = 2**31 - 2**23  # leaves room for the last tile, or the last share of a split, to overhang
WAVES = 16  # A split aims at this many programs for each multiprocessor, so that the last few leave little of it idle.


@dataclass(frozen=True)
class Dimension:
    name: str
    axis: Axis
    block: int
    reduced: bool
    walked: bool = False  # A program loops over some of its tiles, though it is not reduced.


@dataclass(frozen=True)
class Schedule:
    label: str
    kernel: KernelIR  # with one axis for each dimension
    dimensions: tuple[Dimension, ...]
    warps: int
    aligned: frozenset[Buffer]
    chip: Chip
    wide: bool = False  # 64-bit indices
    looped: bool = False
    share: Size | None = None  # how much of r one program takes, if several share it
    ragged: tiling.Shifted | None = None
    most_shares: int = 1
    most_rows: int = 0  # a bound on the programs that there would be with no sharing

    @property
    def registers(self) -> int:
        lanes = self.dimensions[-1].block if self.dimensions[-1].name == "lane" else 1
        elements = math.prod(d.block for d in self.dimensions) // (32 * self.warps)
        return registers.estimate(registers.per_element(self.kernel, not self.looped, lanes), elements)


class RowShape(NamedTuple):
    pieces: int
    vectors: int  # in a piece
    most: int  # elements that a thread can hold

    def __str__(self) -> str:
        return f"{self.pieces}x" * (self.pieces > 1) + str(self.vectors)


def power_of_two(size: Size, most: int) -> int:
    """The least that covers `size`, up to `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most) if isinstance(size, int) else most


def extent_of(axes: Iterable[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


class Scheduler:
    def __init__(self, kernel: KernelIR, chip: Chip, is_brief: bool = False) -> None:
        """`is_brief`: it asks few questions, since its tree of variants will be multiplied by another kernel's."""
        self.kernel, self.chip, self.is_brief = kernel, chip, is_brief
        self.reach = greatest(kernel.reach, kernel.facts)
        self.prepared = functools.cache(self._prepare)
        self.index_numbers = functools.cache(tiling.index_numbers)
        self.shifted = functools.cache(lambda: tiling.shifted_to_vectors(self.prepared(1, True)[0]))

    def __call__(self, ask: Questions) -> list[Schedule]:
        kernel = self.kernel
        if not kernel.effects or ask.at_most(extent_of({*kernel.axes} - kernel.reduced), 0):
            return []
        wide = not ask.at_most(self.reach, NARROW)
        if kernel.reduced:
            choose = self.rows if kernel.axes[-1] in kernel.reduced else self.columns
        else:
            choose = self.transposing if crossing_axis(kernel) else self.pointwise
        schedule = choose(ask)
        return [replace(schedule, wide=wide or not self.divides_narrowly(ask, schedule))]

    def divides_narrowly(self, ask: Questions, schedule: Schedule) -> bool:
        """A reshape's division can make numbers that are far greater than any offset."""
        if not any(op.index.depth for op in self.kernel.body):
            return True
        # Proofs about these long expressions are slow, and seldom succeed. So the launch compares them.
        numbers = sorted(self.index_numbers(schedule.kernel) - self.kernel.reach, key=sizes.show)
        doubtful = (to_formula(each) for each in numbers if self.kernel.facts.interval(each)[1] > NARROW)
        return ask.holds(folded("and", *(folded("<=", each, NARROW) for each in doubtful)))

    def vector(self, ask: Questions, position: int = -1) -> tuple[int, frozenset[Buffer]]:
        """How many elements along an axis a thread moves at once, and the buffers that must be aligned for it."""
        if not self.kernel.axes:
            return 1, frozenset()
        axis = self.kernel.axes[position]
        buffers = frozenset(op.buffer for op in self.kernel.accesses if tiling.runs_along(op, axis))
        if buffers:
            widths = {buffer.dtype.itemsize for buffer in buffers}
            longest = 16 // min(widths - {1} or widths)  # A mask's bytes do not set the pace.
            for length in (n for n in (16, 8, 4, 2) if n <= longest):
                wanted = tiling.sizes_to_divide(self.kernel, axis)
                may_ask = length == longest or not self.is_brief or not sizes.symbols_of(tuple(wanted))
                if may_ask and ask.divisible(wanted, length):
                    return (length, buffers) if ask.aligned(buffers) else (1, frozenset())
        return 1, frozenset()

    def with_lanes(self, lanes: int, looped: bool, pieces: int) -> tuple[KernelIR, tuple[Axis, ...], tuple[Axis, ...]]:
        """The kernel, its outer axes, and the axis of its lanes if it has several."""
        kernel = fold_dependent_reductions(self.kernel) if looped else self.kernel
        if pieces > 1:
            kernel = unroll_pieces(kernel, kernel.axes[-1], kernel.axes[-1].extent // pieces)
        if lanes > 1:
            kernel = tiling.assume_multiples(kernel, tiling.sizes_to_divide(kernel, kernel.axes[-1]), lanes)
            kernel = tiling.split_lanes(kernel, lanes)
        return (kernel, kernel.axes[:-1], kernel.axes[-1:]) if lanes > 1 else (kernel, kernel.axes, ())

    def _prepare(self, lanes: int, looped: bool, pieces: int = 1) -> tuple[KernelIR, Axis, Axis, Axis]:
        """The kernel over the axes x, r and lane, any of which may have extent 1."""
        kernel, outer, lane = self.with_lanes(lanes, looped, pieces)
        runs = [[axis for axis in outer if (axis in kernel.reduced) == reduced] for reduced in (False, True)]
        kernel, (x, r, last) = tiling.flatten_axes(kernel, [*runs, lane])
        return kernel, x, r, last

    def pointwise(self, ask: Questions) -> Schedule:
        lanes, aligned = self.vector(ask)
        kernel, x, _, lane = self.prepared(lanes, False)
        # Enough bytes in flight to hide latency, and no more values than the registers hold.
        per_thread = max((16 if len(kernel.accesses) <= 4 else 8 if len(kernel.accesses) <= 16 else 4) // lanes, 1)
        block = power_of_two(x.extent, 128 * min(per_thread, 4))
        if isinstance(x.extent, int) and x.extent * lanes * len(kernel.accesses) > 1 << 20:
            while block > 128 and x.extent // block < 4 * self.chip.multiprocessors:  # for 16 warps on each
                block //= 2
        dimensions = Dimension("x", x, block, False), Dimension("lane", lane, lanes, False)
        return Schedule(f"pointwise{lanes}", kernel, dimensions, min(max(block // 32, 1), 4), aligned, self.chip)

    def transposing(self, ask: Questions) -> Schedule:
        kernel, across = self.kernel, crossing_axis(self.kernel)
        assert across is not None
        aligned, widest = frozenset[Buffer](), 1
        for position in (kernel.axes.index(across), -1):
            lanes, buffers = self.vector(ask, position)
            kernel = tiling.assume_multiples(kernel, tiling.sizes_to_divide(kernel, kernel.axes[position]), lanes)
            aligned, widest = aligned | buffers, max(widest, lanes)
        across = kernel.axes[self.kernel.axes.index(across)]
        rest = [axis for axis in kernel.axes[:-1] if axis != across]
        kernel, (z, y, x) = tiling.flatten_axes(kernel, [rest, [across], kernel.axes[-1:]])
        area = 4096 if len(kernel.accesses) <= 4 and widest > 1 else 1024
        width = power_of_two(x.extent, area // power_of_two(y.extent, 64 if area > 1024 else 32))
        height = power_of_two(y.extent, area // width)
        dimensions = Dimension("z", z, 1, False), Dimension("y", y, height, False), Dimension("x", x, width, False)
        return Schedule(f"transposing{widest}", kernel, dimensions, 8 if area > 1024 else 4, aligned, self.chip)

    def row_in_registers(self, ask: Questions, lanes: int, longest: int | None = None) -> RowShape | None:
        length, words = extent_of(self.kernel.reduced), registers.per_element(self.kernel, True, lanes)
        if self.is_brief and not isinstance(length, int):
            return None
        most = registers.most_elements(words, 8 if lanes == 1 else 32 if lanes > 2 else 16)
        longest = min(most * 512, longest or most * 512)
        growth = 2 if lanes > 2 or isinstance(length, int) else 4  # Odd lengths are rare, and get fewer buckets.
        block = power_of_two(length, 16) if isinstance(length, int) else 32
        while block <= longest and not ask.at_most(length, block):
            block *= growth
        if block > longest:
            return None
        # A row of 768 is three pieces of 256, where padding it to 1,024 would idle a quarter of the threads.
        is_one_run = len(self.kernel.reduced) == 1 and not self.kernel.scans and isinstance(length, int) and length > 0
        pieces = length // (length & -length) if is_one_run else 1
        fits = pieces * lanes <= 32 and registers.estimate(words, pieces * lanes) <= registers.BUDGET
        if pieces > 1 and fits and lanes > 1 and 32 <= length // pieces // lanes <= 512:
            return RowShape(pieces, length // pieces // lanes, most)
        return RowShape(1, max(block // lanes, 1), most)

    def rows(self, ask: Questions) -> Schedule:
        lanes, aligned = self.vector(ask)
        if not (shape := self.row_in_registers(ask, lanes, None if sweeps.carried(self.kernel) else 4096)):
            return self.long_rows(ask, lanes, aligned)
        (pieces, vectors, most), block = shape, shape.vectors * lanes
        kernel, x, r, lane = self.prepared(lanes, False, pieces)
        if pieces > 1:
            count, warps = 1, vectors // 32
        elif vectors <= 32:  # Several rows to a program, none of them across warps.
            count = power_of_two(x.extent, 128 * max(min(most, 16) // lanes, 1) // vectors)
            warps = min(max(count * vectors // 32, 1), 4)
        else:
            count, warps = 1, min(max(block // (32 * (most if block <= 1024 else min(most, 16))), 1), 16)
        dimensions = (
            Dimension("x", x, count, False),
            Dimension("r", r, vectors, True),
            Dimension("lane", lane, lanes, True),
        )
        return Schedule(f"rows{shape}x{lanes}", kernel, dimensions, warps, aligned, self.chip)

    def long_rows(self, ask: Questions, lanes: int, aligned: frozenset[Buffer]) -> Schedule:
        kernel, x, r, lane = self.prepared(lanes, True)
        ragged = None
        if (shifted := self.shifted()) and shifted.lanes > lanes and ask.aligned(shifted.buffers):
            kernel, (x, r, lane), ragged = shifted.kernel, shifted.kernel.axes, shifted
            lanes, aligned = shifted.lanes, shifted.buffers
        block = (512 if lanes > 2 else 2048 // lanes) // (2 if len(kernel.accesses) > 4 else 1)  # two loads in flight
        dimensions = Dimension("x", x, 1, False), Dimension("r", r, block, True), Dimension("lane", lane, lanes, True)
        schedule = Schedule(
            f"{'ragged' if ragged else 'long'}_rows{lanes}",
            kernel,
            dimensions,
            8,
            aligned,
            self.chip,
            looped=True,
            ragged=ragged,
        )
        # A second pass over a short row finds it in L2; split, it would be another launch and another read.
        least = 8192 if len(sweeps.sweeps_of(kernel)) == 1 else 16384
        return self.shared_out(ask, schedule, x.extent, r, least // lanes, block, 1024)

    def columns(self, ask: Questions) -> Schedule:
        lanes, aligned = self.vector(ask)
        kernel, x, r, lane = self.prepared(lanes, True)
        width = power_of_two(x.extent, max(64 // lanes, 8) if lanes > 1 else 32)  # whole 128-byte lines
        rows = 4 if not isinstance(r.extent, int) and ask.at_most(r.extent, 4) else r.extent  # such as a small batch
        height = max(power_of_two(rows, max(2048 // lanes, 256) // width), 2)
        width = power_of_two(x.extent, max(2048 // lanes, 256) // height)
        dimensions = (
            Dimension("r", r, height, True),
            Dimension("x", x, width, False),
            Dimension("lane", lane, lanes, False),
        )
        schedule = Schedule(f"columns{lanes}", kernel, dimensions, 8, aligned, self.chip, looped=True)
        most = max(min(8192 // (width * lanes), 1024), 2)
        row_bytes = width * lanes * sum(op.dtype.itemsize for op in kernel.accesses if r in kernel.along(op.index))
        least = max(LAUNCH_BYTES // 2 // max(row_bytes, 1), height)
        return self.shared_out(ask, schedule, ceildiv(x.extent, width), r, least, height, most)

    def shared_out(
        self, ask: Questions, schedule: Schedule, programs: Size, r: Axis, least: int, block: int, most: int
    ) -> Schedule:
        """Split r among programs if there are too few to fill the chip: at most `most` shares of at least `least`."""
        if ask.at_most(r.extent, max(2 * least, 4 * block)):
            return schedule
        if not ask.at_most(programs, few := 2 * self.chip.multiprocessors - 1):
            return schedule
        shares = sizes.minimum(ceildiv(WAVES * self.chip.multiprocessors, programs), most)
        share = sizes.mul(ceildiv(sizes.maximum(ceildiv(r.extent, shares), least), block), block)
        most = max(power_of_two(ceildiv(r.extent, share), most), 2)
        kernel = sweeps.with_split_scans(schedule.kernel)
        return replace(
            schedule,
            label=f"split_{schedule.label}",
            kernel=kernel,
            share=share,
            most_shares=most,
            most_rows=programs if isinstance(programs, int) else few,
        )
