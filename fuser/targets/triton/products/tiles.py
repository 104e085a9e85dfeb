"""The tiles that a product may have. The constants come from Triton's builds, and are not timed on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import typical
from fuser.targets.triton.chips import KIB, Chip
from fuser.targets.triton.products.forms import ProductForm
from fuser.targets.triton.products.room import (
    DotBlock,
    Shape,
    fits_tensor_memory,
    registers_afterwards,
    registers_in_loop,
    shared_bytes,
)
from fuser.targets.triton.schedule import power_of_two

LINE_BYTES = 128  # A block is deep enough to read whole lines of the cache.
DEEPEST_BLOCK = 128
MOST_STAGES = 4
WARPS = 8  # A multiprocessor has room for the programs of at least so many.
ROWS_OF_A_WARP = 16
NARROWEST_PIECE = 32  # columns
MOST_REGISTERS = 200  # by the estimates of `room.py`, which leave out masks and values in passing
SPARE_BYTES = 4 * KIB  # of shared memory, for barriers and for Triton's own changes of layout


class Tiling(NamedTuple):
    shape: Shape
    blocks: tuple[DotBlock, ...]  # one for each loop
    pieces: tuple[int, int] = (1, 1)  # The effects take the rows and the columns in parts, to need fewer registers.


# A group of four warps multiplies 64 rows at once on an H100, by any multiple of 8 columns.
LARGE = (
    Shape(128, 256, 8),
    Shape(128, 128, 8),
    Shape(128, 128, 4),
    Shape(128, 64, 8),
    Shape(128, 64, 4),
    Shape(64, 128, 4),
)
SMALL = Shape(64, 64, 4), Shape(64, 32, 4)
# For few columns and a computed left operand. With two warps Triton uses the older tensor-core instruction, which does
# not make them wait for each other. Its loads are 16 bytes wide, and int8 weights take 3.3 instructions and not 5.8.
DECODING = Shape(32, 16, 2)
TINY = Shape(32, 32, 4), Shape(32, 16, 4), Shape(16, 16, 4)  # for kernels that no other shape fits


def tilings(form: ProductForm, most_columns: int, chip: Chip, is_aligned: bool) -> list[Tiling]:
    """Those that fit, the largest first. A tile has no use for more than `most_columns`."""
    most_rows, most_columns = max(power_of_two(form.rows.extent, LARGE[0].rows), 16), max(most_columns, 8)

    def of(shapes: Iterable[Shape]) -> list[Tiling]:
        cut = (Shape(min(rows, most_rows), min(columns, most_columns), warps) for rows, columns, warps in shapes)
        sound = (shape for shape in dict.fromkeys(cut) if shape in LARGE or (shape.rows <= 64 and shape.warps <= 4))
        return [tiling for shape in sound if (tiling := _fitted(form, shape, chip, is_aligned))]

    is_decoding = most_columns <= DECODING.columns and any(form.is_computed(n, 0) for n in range(len(form.loops)))
    return of([DECODING] if is_decoding else (*LARGE, *SMALL)) or of(TINY)[:1] or [_last_resort(form)]


def shallower(form: ProductForm, tiling: Tiling) -> Tiling:
    """With blocks of half the depth, so that more programs fit a multiprocessor."""
    halved = (
        DotBlock(max(terms // 2, _shallowest(form, n)), stages) for n, (terms, stages) in enumerate(tiling.blocks)
    )
    return tiling._replace(blocks=tuple(halved))


def _fitted(form: ProductForm, shape: Shape, chip: Chip, is_aligned: bool) -> Tiling | None:
    """The shape with the best blocks that the chip has room for, or None if it has room for none."""
    room = chip.shared_bytes if shape in TINY else chip.shared_bytes * shape.warps // WARPS
    depths, blocks = [extent_of(loop.axes) for loop in form.loops], {}
    for number in sorted(range(len(depths)), key=lambda number: typical(depths[number])):
        fitting = (
            block
            for block in _blocks(form, number, shape)
            if SPARE_BYTES + shared_bytes(form, number, shape, block) <= room
            and registers_in_loop(form, number, shape, block, chip, is_aligned) <= MOST_REGISTERS
            and fits_tensor_memory(form, number, shape, block, chip)
        )
        if (block := next(fitting, None)) is None:
            return None
        blocks[number] = block
        if block.stages == 1:  # Triton does not wait for a lone step before it starts the next loop's loads.
            room -= shared_bytes(form, number, shape, block)
    pieces = _pieces(form, shape, is_aligned)
    return pieces and Tiling(shape, tuple(blocks[number] for number in sorted(blocks)), pieces)


def _pieces(form: ProductForm, shape: Shape, is_aligned: bool) -> tuple[int, int] | None:
    """The fewest that leave registers enough. Each thread has an equal part of each, so cutting moves no data."""
    down = max(shape.rows // (ROWS_OF_A_WARP * shape.warps), 1)
    cuts = [(1, 1), (down, 1), *((down, across) for across in (2, 4, 8) if shape.columns >= across * NARROWEST_PIECE)]
    needs = {cut: registers_afterwards(form, shape, math.prod(cut), is_aligned) for cut in cuts}
    return next((cut for cut in cuts if needs[cut] <= MOST_REGISTERS), None)


def _last_resort(form: ProductForm) -> Tiling:
    """For a kernel that no shape fits. It may spill registers, and with no stages it needs little shared memory."""
    return Tiling(TINY[-1], tuple(DotBlock(_shallowest(form, number), 1) for number in range(len(form.loops))))


def _shallowest(form: ProductForm, number: int) -> int:
    """The least that `tl.dot` takes."""
    return max(32 if form.operand_type(number).itemsize == 1 else 16, form.group(form.loops[number].axes))


def _blocks(form: ProductForm, number: int, shape: Shape) -> Iterator[DotBlock]:
    """The best first."""
    depth, least = extent_of(form.loops[number].axes), _shallowest(form, number)
    itemsize = form.operand_type(number).itemsize
    terms = LINE_BYTES // itemsize if form.uses_tensor_cores(number) else least
    if shape.columns <= 32:  # Its time is that of its loads, so it should have many in flight.
        terms = min(2 * LINE_BYTES // itemsize, DEEPEST_BLOCK)
    deepest = max(power_of_two(depth, terms), least)
    choices = [terms for terms in (deepest, deepest // 2, deepest // 4, deepest // 8) if terms >= least]
    for stage_counts in ((MOST_STAGES, 3), (2,)):
        for terms in choices:
            steps = -(-depth // terms) if isinstance(depth, int) else MOST_STAGES
            yield from (DotBlock(terms, min(stages, steps)) for stages in stage_counts)
