"""Kernels that reduce both along their rows and across them, as a norm's backward does.

    strips    parallel for each strip of rows:                    the tile is [x, r, lanes]
                  for each tile of its rows:
                      hold those whole, and do their sweeps
                      add them to a partial result for each column, which stays in registers
                  write the partial results

    nested    parallel for each row, such as a group of channels:     the tile is [c, r, lanes]
                  for each sweep:
                      for each tile of channels c:
                          for each tile of pixels r: accumulate, for the row and for each channel
                          write the channels' partial results

A second kernel combines the partial results.
"""

from __future__ import annotations

import functools

from fuser.kernel import crossing, tiling
from fuser.kernel.ir import KernelIR, Partial
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton import registers
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.schedule import WARP, Role, TileDimension, TileSchedule, power_of_two
from fuser.targets.triton.schedules.rows import row_in_registers
from fuser.targets.triton.schedules.split import LEAST_BLOCKS
from fuser.targets.triton.schedules.tileable import Tileable

LEAST_STRIP = 8  # rows, so that their partial results are few beside them


class CrossingKernel:
    """With the pairs of ordinary kernels that it can become. Each pair is made once."""

    def __init__(self, kernel: KernelIR, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.in_one_pass = functools.cache(self._in_one_pass)
        self.flattened = functools.cache(_flatten)

    def _in_one_pass(self, strips: Size | None) -> tuple[Tileable, Tileable]:
        first, second = crossing.in_one_pass(self.kernel, strips)
        return Tileable(first, self.chip), Tileable(second, self.chip, is_brief=True)

    @functools.cached_property
    def in_two_passes(self) -> list[Tileable]:
        return [Tileable(kernel, self.chip, is_brief=True) for kernel in crossing.in_two_passes(self.kernel)]


def strips(work: CrossingKernel, ask: Questions) -> tuple[TileSchedule, Tileable] | None:
    """The first kernel's schedule, and the second kernel."""
    draft, chip = work.in_one_pass(1)[0], work.chip
    lanes, aligned = draft.vector(ask)
    if not (shape := row_in_registers(draft, ask, lanes)):
        return None
    rows, words = extent_of(crossing.summed_rows(work.kernel)), registers.per_element(draft.kernel, True, lanes)
    per_thread = 1 if shape.pieces > 1 else max(min(shape.most, 16) // lanes, 1)  # vectors of each piece
    warps = max(shape.vectors // (WARP * per_thread), 4)
    count = power_of_two(rows, WARP * warps * per_thread // shape.vectors)
    # Each program leaves a row of partial results, so there are only as many as fill the chip.
    elements = per_thread * lanes * shape.pieces
    resident_warps = (
        32 if words * elements <= 32 else 16 if registers.estimate(words, elements) <= registers.BUDGET else 8
    )
    filling = chip.multiprocessors * max(resident_warps // warps, LEAST_BLOCKS)
    others = extent_of({*work.kernel.axes} - work.kernel.reduced - work.kernel.crossed)
    first, second = work.in_one_pass(
        sizes.minimum(ceildiv(rows, max(LEAST_STRIP, 2 * count)), ceildiv(filling, others))
    )
    kernel = work.flattened(first, lanes, True)
    strip, z, x, _, r, lane = kernel.axes
    dimensions = (
        TileDimension("strip", strip, 1, Role.GRID),
        TileDimension("z", z, 1, Role.GRID),
        TileDimension("x", x, count, Role.STRIP),
        TileDimension("r", r, shape.vectors, Role.ROW),
        TileDimension("lane", lane, lanes, Role.VECTOR),
    )
    return TileSchedule(f"strips{shape}x{lanes}", kernel, dimensions, warps, aligned, chip, pieces=shape.pieces), second


def nested(work: CrossingKernel, ask: Questions) -> tuple[TileSchedule, Tileable] | None:
    kernel, (first, second) = work.kernel, work.in_one_pass(None)
    rows, run = extent_of({*kernel.axes} - kernel.reduced), extent_of(kernel.reduced & kernel.crossed)
    too_few = LEAST_BLOCKS * work.chip.multiprocessors - 1
    if not ask.at_most(extent_of(kernel.reduced), 1 << 15) and ask.at_most(rows, too_few):
        return None
    lanes, aligned = first.vector(ask)
    kernel = work.flattened(first, lanes, False)
    _, z, _, c, r, lane = kernel.axes
    area = 256 * max(8 // lanes, 1) if lanes > 1 else 1024
    width = power_of_two(r.extent, area) if isinstance(run, int) else 32 if ask.at_most(run, 96 * lanes) else area
    height = power_of_two(c.extent, area // width)
    dimensions = (
        TileDimension("z", z, 1, Role.GRID),
        TileDimension("c", c, height, Role.OUTER),
        TileDimension("r", r, width, Role.ROW),
        TileDimension("lane", lane, lanes, Role.VECTOR),
    )
    label, warps = f"nested{height}x{width}x{lanes}", max(8 * height * width // area, 1)
    return TileSchedule(label, kernel, dimensions, warps, aligned, work.chip, looped=True), second


def _flatten(work: Tileable, lanes: int, in_strips: bool) -> KernelIR:
    """The kernel over the axes strip, z, x, c, r and lane. Partial results are combined over x in strips, else over r.

    z tells apart both rows and partial results, such as the samples of a norm whose scale differs by sample.
    """
    kernel, outer, lane = work.with_lanes(lanes, looped=not in_strips)
    kept = next(op.index.axes for op in kernel.body if isinstance(op, Partial))
    strip = outer[:1] if in_strips and work.kernel.axes[0].extent != 1 else ()

    def axes(is_reduced: bool, is_kept: bool) -> list[Axis]:
        return [axis for axis in outer[len(strip) :] if (axis in kernel.reduced, axis in kept) == (is_reduced, is_kept)]

    in_row = (axes(True, False), axes(True, True)) if in_strips else (axes(True, True), axes(True, False))
    return tiling.flatten_axes(kernel, [strip, axes(False, True), axes(False, False), *in_row, lane])[0]
