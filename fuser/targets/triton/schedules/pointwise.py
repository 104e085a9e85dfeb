"""Kernels that reduce nothing.

pointwise      parallel for each tile [x, lanes]:
                   load, compute, store

transposing    parallel for each point z of the other axes, and each tile [y, x]:
                   load some operands along y and the others along x, compute, store
"""

from __future__ import annotations

from fuser.kernel import tiling
from fuser.loops.buckets import Questions
from fuser.symbolic.index import Axis
from fuser.targets.triton.schedule import WARP, Role, TileDimension, TileSchedule, power_of_two
from fuser.targets.triton.schedules.tileable import Tileable


def pointwise(work: Tileable, ask: Questions) -> TileSchedule:
    lanes, aligned = work.vector(ask)
    kernel = work.flattened(lanes, False)
    (x, _, lane), accesses = kernel.axes, len(kernel.accesses)
    # Enough bytes in flight to hide latency, and no more values than the registers hold.
    per_thread = max((16 if accesses <= 4 else 8 if accesses <= 16 else 4) // lanes, 1)
    block = power_of_two(x.extent, 128 * min(per_thread, 4))
    if isinstance(x.extent, int) and x.extent * lanes * accesses > 1 << 20:
        while block > 128 and x.extent // block < 4 * work.chip.multiprocessors:  # for 16 warps on each
            block //= 2
    dimensions = TileDimension("x", x, block, Role.GRID), TileDimension("lane", lane, lanes, Role.VECTOR)
    return TileSchedule(f"pointwise{lanes}", kernel, dimensions, min(max(block // WARP, 1), 4), aligned, work.chip)


def transposing(work: Tileable, ask: Questions, across: Axis) -> TileSchedule:
    kernel, position = work.kernel, work.kernel.axes.index(across)
    (across_lanes, across_buffers), (inner_lanes, inner_buffers) = work.vector(ask, position), work.vector(ask)
    for at, lanes in (position, across_lanes), (-1, inner_lanes):
        kernel = tiling.assume_multiples(kernel, tiling.sizes_to_divide(kernel, kernel.axes[at]), lanes)
    across, widest = kernel.axes[position], max(across_lanes, inner_lanes)
    rest = [axis for axis in kernel.axes[:-1] if axis != across]
    kernel, (z, y, x) = tiling.flatten_axes(kernel, [rest, [across], kernel.axes[-1:]])
    area, side, warps = (4096, 64, 8) if len(kernel.accesses) <= 4 and widest > 1 else (1024, 32, 4)
    width = power_of_two(x.extent, area // power_of_two(y.extent, side))
    blocks = ("z", z, 1), ("y", y, power_of_two(y.extent, area // width)), ("x", x, width)
    dimensions = tuple(TileDimension(*block, Role.GRID) for block in blocks)
    return TileSchedule(f"transposing{widest}", kernel, dimensions, warps, across_buffers | inner_buffers, work.chip)
