"""Kernels that reduce their innermost axis. The tile is [x, r, lanes], of which r and the lanes are reduced.

    rows         parallel for each tile of rows:
                     load them whole, in a few pieces if that saves padding
                     for each sweep: reduce, or write

    long_rows    parallel for each row:
                     for each sweep:
                         for each tile of the row: load, and accumulate or write

A loop folds softmax's sweeps, and a variance's, into one. Rows that are not a whole number of aligned vectors are
"ragged": the tile takes their aligned middle, and one more piece takes the few elements before and after that.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fuser.kernel import sweeps
from fuser.kernel.ir import KernelIR, Load
from fuser.kernel.tiling import AlignedRows
from fuser.loops.buckets import Questions
from fuser.symbolic.index import extent_of
from fuser.targets.triton import registers
from fuser.targets.triton.schedule import WARP, Role, TileDimension, TileSchedule, power_of_two
from fuser.targets.triton.schedules.split import LEAST_BLOCKS, MOST_SHARES, shared_out
from fuser.targets.triton.schedules.tileable import Tileable, widest_vector

MOST_THREADS = 512
MOST_PIECES = 7
ENOUGH_PROGRAMS = 1024  # about eight for each multiprocessor
SHORTEST_RAGGED = 192  # elements. A shorter row leaves too many of a warp's threads without a vector.


class RowShape(NamedTuple):
    pieces: int
    vectors: int  # in a piece
    most: int  # elements that a thread can hold

    def __str__(self) -> str:
        return f"{self.pieces}x{self.vectors}" if self.pieces > 1 else str(self.vectors)


def row_in_registers(
    work: Tileable, ask: Questions, lanes: int, longest: int | None = None, is_ragged: bool = False
) -> RowShape | None:
    """The tile that holds a whole row, if there are registers enough."""
    kernel = work.kernel
    length, words = extent_of(kernel.reduced), registers.per_element(kernel, True, lanes)
    most = registers.most_elements(words, 8 if lanes == 1 else 32 if lanes > 2 else 16)
    longest = min(most * MOST_THREADS, longest or most * MOST_THREADS)
    growth = 2 if lanes > 2 or isinstance(length, int) else 4  # Odd lengths are rare, and get fewer buckets.
    block = WARP * lanes if is_ragged else power_of_two(length, 16) if isinstance(length, int) else 32
    while block <= longest and not ask.at_most(length, block + (lanes - 1 if is_ragged else 0)):
        block *= growth
    if block > longest:
        return None
    padded = RowShape(1, max(block // lanes, 1), most)
    if kernel.scans or lanes == 1 or not isinstance(length, int) or length < lanes:
        return padded
    # A row of 768 is three pieces of 256, where padding it to 1,024 would idle a quarter of the threads.
    vectors = length // lanes
    in_a_piece = vectors & -vectors
    pieces = vectors // in_a_piece
    # Each thread then holds more. That is as good as more threads, for as long as two programs fit a multiprocessor.
    budget = min(work.chip.registers // (LEAST_BLOCKS * in_a_piece), registers.MOST)
    fits = 1 < pieces <= MOST_PIECES and registers.estimate(words, pieces * lanes) <= max(budget, registers.BUDGET)
    return RowShape(pieces, in_a_piece, most) if fits and WARP <= in_a_piece <= MOST_THREADS else padded


def _ragged(work: Tileable, ask: Questions, lanes: int, looped: bool) -> AlignedRows | None:
    """If it gives wider vectors than `lanes`."""
    if lanes == widest_vector(work.kernel) or not (rows := work.aligned_rows(looped)) or rows.lanes <= lanes:
        return None
    is_long = looped or not ask.at_most(extent_of(work.kernel.reduced), SHORTEST_RAGGED)
    return rows if is_long and ask.aligned(rows.buffers) else None


def _dimensions(kernel: KernelIR, rows: int, vectors: int) -> tuple[TileDimension, ...]:
    x, r, lane = kernel.axes
    return (
        TileDimension("x", x, rows, Role.GRID),
        TileDimension("r", r, vectors, Role.ROW),
        TileDimension("lane", lane, lane.extent, Role.VECTOR),
    )


def _rows_to_share_a_vector(kernel: KernelIR) -> int:
    """For a matrix times a vector. A program of one row would load at least as much of the vector as of the matrix."""
    x, r, _ = kernel.axes
    loads = [op for op in kernel.accesses if isinstance(op, Load) and r in kernel.along(op.index)]
    of_matrix, of_vector = (
        sum(op.dtype.itemsize for op in loads if (x in kernel.along(op.index)) == way) for way in (True, False)
    )
    only_sums = not any(r in kernel.varies[ref] for ref in kernel.effects) and len(sweeps.sweeps_of(kernel)) <= 2
    if not (only_sums and of_vector >= of_matrix > 0 and isinstance(x.extent, int)):
        return 1
    return next(rows for rows in (4, 2, 1) if x.extent >= rows * ENOUGH_PROGRAMS or rows == 1)


def held_rows(work: Tileable, ask: Questions) -> TileSchedule | None:
    if work.is_brief and not isinstance(extent_of(work.kernel.reduced), int):
        return None
    lanes, aligned = work.vector(ask)
    if ragged := _ragged(work, ask, lanes, looped=False):
        lanes, aligned = ragged.lanes, ragged.buffers
    longest = None if sweeps.carried(work.kernel) else 4096  # With nothing to keep, a loop is as good.
    if not (shape := row_in_registers(work, ask, lanes, longest, is_ragged=bool(ragged))):
        return None
    kernel = ragged.kernel if ragged else work.flattened(lanes, False)
    (pieces, vectors, most), block = shape, shape.vectors * lanes
    if pieces > 1:
        rows, warps = _rows_to_share_a_vector(kernel), vectors // WARP
    elif vectors <= WARP and not ragged:  # Several rows to a program, none of them across warps.
        rows = power_of_two(kernel.axes[0].extent, 128 * max(min(most, 16) // lanes, 1) // vectors)
        warps = min(max(rows * vectors // WARP, 1), 4)
    else:
        rows = 1 if ragged else _rows_to_share_a_vector(kernel)
        warps = min(max(block // (WARP * (most if block <= 1024 else min(most, 16))), 1), 16)
    label, dimensions = f"{'ragged' if ragged else 'rows'}{shape}x{lanes}", _dimensions(kernel, rows, vectors)
    return TileSchedule(label, kernel, dimensions, warps, aligned, work.chip, pieces=pieces, ragged=ragged)


def long_rows(work: Tileable, ask: Questions) -> TileSchedule:
    lanes, aligned = work.vector(ask)
    if ragged := _ragged(work, ask, lanes, looped=True):
        lanes, aligned = ragged.lanes, ragged.buffers
    kernel = ragged.kernel if ragged else work.flattened(lanes, True)
    block = (512 if lanes > 2 else 2048 // lanes) // (2 if len(kernel.accesses) > 4 else 1)  # two loads in flight
    label = f"{'ragged' if ragged else 'long'}_rows{lanes}"
    dimensions = _dimensions(kernel, 1 if ragged else _rows_to_share_a_vector(kernel), block)
    schedule = TileSchedule(label, kernel, dimensions, 8, aligned, work.chip, looped=True)
    # A second sweep over a short row finds it in L2. Split, it would be another launch and another read.
    least = 8192 if len(sweeps.sweeps_of(kernel)) == 1 else 16384
    return shared_out(ask, replace(schedule, ragged=ragged), kernel.axes[0].extent, least // lanes, MOST_SHARES)
