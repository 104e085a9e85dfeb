"""Kernels that sort their rows, or that walk them one element at a time.

sorted_rows      parallel for each tile of rows:
                     load them whole
                     for each sweep: reduce, sort, or write

stepped_columns  parallel for each tile of columns:
                     for each few rows: load them all, and take each into the states that a thread holds

Stepping does half the arithmetic of a scan within a tile, and threads never meet. It needs many columns to fill a chip.
"""

from __future__ import annotations

from fuser.kernel.axes import MANY_SCANS
from fuser.kernel.combiners import in_float64
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.symbolic.index import extent_of
from fuser.targets.triton.schedule import WARP, Role, TileDimension, TileSchedule, power_of_two
from fuser.targets.triton.schedules.columns import LOADS_IN_FLIGHT, MOST_COPIED_OPS
from fuser.targets.triton.schedules.tileable import Tileable

SORTED_BUCKETS = 16, 64, 256, 1024  # for a length that is not known
SORTED_BY_A_THREAD = 4  # elements, or more in a row that takes all the warps
MOST_WARPS = 8
ENOUGH_COLUMNS = 8192  # two warps for each multiprocessor
LONGEST_IN_FLOAT32 = 4096  # steps. Some GPUs are very slow in float64, so this is longer than on a CPU.


def sorted_rows(work: Tileable, ask: Questions) -> TileSchedule:
    kernel = work.flattened(1, False)
    (x, r, lane), most = kernel.axes, min(op.most for op in kernel.sorts.values())
    buckets = () if isinstance(r.extent, int) else (each for each in SORTED_BUCKETS if each < most)
    block = max(next((each for each in buckets if ask.at_most(r.extent, each)), power_of_two(r.extent, most)), 2)
    rows = power_of_two(x.extent, max(2 * WARP * SORTED_BY_A_THREAD // block, 1))
    dimensions = (
        TileDimension("x", x, rows, Role.GRID),
        TileDimension("r", r, block, Role.ROW),
        TileDimension("lane", lane, 1, Role.VECTOR),
    )
    warps = min(max(rows * block // (WARP * SORTED_BY_A_THREAD), 1), MOST_WARPS)
    return TileSchedule(f"sorted_rows{block}", kernel, dimensions, warps, frozenset(), work.chip)


def is_worth_stepping(kernel: KernelIR, ask: Questions) -> bool:
    if not kernel.user_scans or kernel.axes[-1] in kernel.reduced:
        return False
    return len(kernel.scans) >= MANY_SCANS or not ask.at_most(
        extent_of({*kernel.axes} - kernel.reduced), ENOUGH_COLUMNS - 1
    )


def stepped_columns(work: Tileable, ask: Questions) -> TileSchedule:
    kernel = work.flattened(1, True)
    x, r, lane = kernel.axes
    if (widened := in_float64(kernel)) is not kernel and not ask.at_most(r.extent, LONGEST_IN_FLOAT32):
        kernel = widened
    dimensions = (
        TileDimension("r", r, 1, Role.ROW),
        TileDimension("x", x, WARP, Role.GRID),
        TileDimension("lane", lane, 1, Role.VECTOR),
    )
    pieces = max(min(2 * LOADS_IN_FLIGHT, MOST_COPIED_OPS // len(kernel.body)), 1)
    return TileSchedule("stepped_columns", kernel, dimensions, 1, frozenset(), work.chip, looped=True, pieces=pieces)
