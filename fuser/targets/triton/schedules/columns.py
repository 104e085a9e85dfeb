"""Kernels that reduce outer axes. The tile is [r, x, lanes], of which r is reduced. Neighbouring columns are its lanes.

short_columns    parallel for each tile of columns:
                     load them whole, in pieces of a few rows, with each column inside one warp
                     for each sweep: reduce, or write

columns          parallel for each tile of columns:
                     for each sweep:
                         for each few tiles of rows: load them all, and accumulate or write
"""

from __future__ import annotations

from dataclasses import replace

from fuser.kernel import sweeps
from fuser.kernel.ir import KernelIR, Load, Reduce
from fuser.loops.buckets import Questions
from fuser.passes.prices import LAUNCH_BYTES
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import ceildiv
from fuser.targets.triton import registers
from fuser.targets.triton.schedule import WARP, Role, TileDimension, TileSchedule, power_of_two
from fuser.targets.triton.schedules.split import LEAST_BLOCKS, MOST_PARTIALS, MOST_SHARES, shared_out
from fuser.targets.triton.schedules.tileable import Tileable, widest_vector

TALLEST_HELD = 48
HELD_BUCKETS = 12, 24, TALLEST_HELD  # for a height that is not known
LEAST_SEGMENT = 64  # bytes that a warp reads from one row: two whole sectors
LOADS_IN_FLIGHT = 4  # for each thread
MOST_COPIED_OPS = 600  # in all the pieces. Compile time grows with this.


def short_columns(work: Tileable, ask: Questions) -> TileSchedule | None:
    """Its reductions take a few shuffles, where a tile that lay across warps would need shared memory and barriers."""
    tallest, (lanes, aligned) = extent_of(work.kernel.reduced), work.vector(ask)
    if not isinstance(tallest, int):
        if work.is_brief or lanes < widest_vector(work.kernel) or not sweeps.carried(work.kernel):
            return None
        tallest = next((height for height in HELD_BUCKETS if ask.at_most(tallest, height)), TALLEST_HELD + 1)
    if not 0 < tallest <= TALLEST_HELD or work.kernel.scans:
        return None
    kernel, words = work.flattened(lanes, False), registers.per_element(work.kernel, True, lanes)
    vector_bytes = lanes * max(op.dtype.itemsize for op in kernel.accesses) if kernel.accesses else 0
    for height in (1, 2, 4, 8):  # how many threads share a column
        pieces, in_a_warp = ceildiv(tallest, height), WARP // height
        fits = registers.estimate(words, pieces * lanes) <= registers.BUDGET
        if fits and pieces * len(kernel.body) <= MOST_COPIED_OPS and in_a_warp * vector_bytes >= LEAST_SEGMENT:
            x, r, lane = kernel.axes
            warps = max(power_of_two(x.extent, 4 * in_a_warp) // in_a_warp, 1)
            dimensions = (
                TileDimension("r", r, height, Role.ROW),
                TileDimension("x", x, warps * in_a_warp, Role.GRID, warp_parts=warps if height > 1 else 1),
                TileDimension("lane", lane, lanes, Role.VECTOR),
            )
            label = f"short_columns{pieces}x{height}x{lanes}"
            return TileSchedule(label, kernel, dimensions, warps, aligned, work.chip, pieces=pieces)
    return None


def columns(work: Tileable, ask: Questions) -> TileSchedule | None:
    """None if the columns are so few and tall that the chip is filled only by making each sweep a kernel of its own."""
    lanes, aligned = work.vector(ask)
    kernel = work.flattened(lanes, True)
    (x, r, lane), area = kernel.axes, max(2048 // lanes, 256)
    width = power_of_two(x.extent, max(64 // lanes, 8) if lanes > 1 else 32)  # whole 128-byte lines
    may_be_few = not (isinstance(r.extent, int) or ask.is_frugal)
    rows = 4 if may_be_few and ask.at_most(r.extent, 4) else r.extent  # such as a small batch
    height = max(power_of_two(rows, area // width), 2)
    width = power_of_two(x.extent, area // height)
    dimensions = (
        TileDimension("r", r, height, Role.ROW),
        TileDimension("x", x, width, Role.GRID),
        TileDimension("lane", lane, lanes, Role.VECTOR),
    )
    schedule = TileSchedule(f"columns{lanes}", kernel, dimensions, 8, aligned, work.chip, looped=True)
    if not isinstance(rows, int) or rows >= 2 * LOADS_IN_FLIGHT * height:
        schedule = replace(schedule, pieces=_pieces(kernel, vectors=area // (WARP * schedule.warps)))

    row_bytes = width * lanes * sum(op.dtype.itemsize for op in kernel.accesses if r in kernel.along(op.index))
    least, programs = max(LAUNCH_BYTES // 2 // max(row_bytes, 1), height), ceildiv(x.extent, width)
    most = max(min(MOST_PARTIALS // (width * lanes), MOST_SHARES), 2)
    if not any(isinstance(op, Reduce) for op in kernel.body) and not kernel.scans:
        most = MOST_SHARES
    too_few = 0 if ask.is_frugal else (LEAST_BLOCKS * work.chip.multiprocessors - 1) // most
    if too_few and not kernel.scans and not ask.at_most(r.extent, 2 * least * most) and ask.at_most(programs, too_few):
        if len(sweeps.sweeps_of(kernel)) == 1:  # Only the closing launch combines, and that can take fewer columns.
            least, most = max(least // 2, height), MOST_SHARES
        elif work.can_regroup:
            return None
    return shared_out(ask, schedule, programs, least, most)


def _pieces(kernel: KernelIR, vectors: int) -> int:
    """Tiles for each turn of the loop. `vectors` is how many of a tile each thread holds."""
    streamed = sum(isinstance(op, Load) and kernel.along(op.index) >= kernel.reduced for op in kernel.accesses)
    wanted = LOADS_IN_FLIGHT // max(streamed * vectors, 1)
    return 1 if kernel.scans else max(min(wanted, MOST_COPIED_OPS // 2 // len(kernel.body)), 1)
