"""The tiles that a product may have, and what each takes of a multiprocessor's registers and shared memory.

The constants come from the registers and shared memory that Triton's builds take. They are not timed on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.ir import Load
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import typical
from fuser.targets.triton.chips import KIB, Chip
from fuser.targets.triton.products.forms import ProductForm, vector_bytes
from fuser.targets.triton.schedule import WARP, power_of_two

LINE_BYTES = 128  # A block is deep enough to read whole lines of the cache.
DEEPEST_BLOCK = 128
MOST_STAGES = 4
WARPS = 8  # A multiprocessor has room for the programs of at least so many.
ROWS_OF_A_WARP = 16
NARROWEST_PIECE = 32  # columns
MOST_REGISTERS = 200  # by the estimate below, which leaves out addresses and masks
SPARE_BYTES = 4 * KIB  # of shared memory, for barriers and for Triton's own changes of layout


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int


class Block(NamedTuple):
    """How one loop walks its depth."""

    terms: int  # at each step
    stages: int  # how many steps' loads are in flight at once


class Tiling(NamedTuple):
    shape: Shape
    blocks: tuple[Block, ...]  # one for each loop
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


def _operand_type(form: ProductForm, number: int) -> torch.dtype:
    return form.kernel.body[form.loops[number].pairs[0].left].dtype


def _uses_tensor_cores(form: ProductForm, number: int) -> bool:
    dtype, product = _operand_type(form, number), form.kernel.contracts[form.loops[number].pairs[0].product]
    return dtype.itemsize <= 2 or product.tf32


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
    halved = (Block(max(terms // 2, _shallowest(form, n)), stages) for n, (terms, stages) in enumerate(tiling.blocks))
    return tiling._replace(blocks=tuple(halved))


def _fitted(form: ProductForm, shape: Shape, chip: Chip, is_aligned: bool) -> Tiling | None:
    """The shape with the best blocks that the chip has room for, or None if it has room for none."""
    room = chip.shared_bytes if shape in TINY else chip.shared_bytes * shape.warps // WARPS
    depths, blocks = [extent_of(loop.axes) for loop in form.loops], {}
    for number in sorted(range(len(depths)), key=lambda number: typical(depths[number])):
        fitting = (
            block
            for block in _blocks(form, number, shape)
            if SPARE_BYTES + _shared_bytes(form, number, shape, block) <= room
            and _registers_in_loop(form, number, shape, block, chip, is_aligned) <= MOST_REGISTERS
            and _fits_tensor_memory(form, number, shape, block, chip)
        )
        if (block := next(fitting, None)) is None:
            return None
        blocks[number] = block
        if block.stages == 1:  # Triton does not wait for a lone step before it starts the next loop's loads.
            room -= _shared_bytes(form, number, shape, block)
    down = max(shape.rows // (ROWS_OF_A_WARP * shape.warps), 1)  # Each thread has an equal part of each piece.
    cuts = [
        (1, 1),
        *((down, across) for across in (1, 2, 4, 8) if across == 1 or shape.columns // across >= NARROWEST_PIECE),
    ]
    few_enough = (
        cut for cut in cuts if _registers_afterwards(form, shape, math.prod(cut), is_aligned) <= MOST_REGISTERS
    )
    pieces = next(few_enough, None)
    return pieces and Tiling(shape, tuple(blocks[number] for number in sorted(blocks)), pieces)


def _last_resort(form: ProductForm) -> Tiling:
    """For a kernel that no shape fits. It may spill registers, and with no stages it needs little shared memory."""
    return Tiling(TINY[-1], tuple(Block(_shallowest(form, number), 1) for number in range(len(form.loops))))


def _shallowest(form: ProductForm, number: int) -> int:
    """The least that `tl.dot` takes."""
    return max(32 if _operand_type(form, number).itemsize == 1 else 16, form.group(form.loops[number].axes))


def _blocks(form: ProductForm, number: int, shape: Shape) -> Iterator[Block]:
    """The best first."""
    depth, least = extent_of(form.loops[number].axes), _shallowest(form, number)
    itemsize = _operand_type(form, number).itemsize
    terms = LINE_BYTES // itemsize if _uses_tensor_cores(form, number) else least
    if shape.columns <= 32:  # Its time is that of its loads, so it should have many in flight.
        terms = min(2 * LINE_BYTES // itemsize, DEEPEST_BLOCK)
    deepest = max(power_of_two(depth, terms), least)
    choices = [terms for terms in (deepest, deepest // 2, deepest // 4, deepest // 8) if terms >= least]
    for stage_counts in ((MOST_STAGES, 3), (2,)):
        for terms in choices:
            steps = -(-depth // terms) if isinstance(depth, int) else MOST_STAGES
            yield from (Block(terms, min(stages, steps)) for stages in stage_counts)


def _shared_bytes(form: ProductForm, number: int, shape: Shape, block: Block) -> int:
    """An upper bound. Each load has a buffer for each stage, and a computed operand passes through one more."""
    total = 0
    for side, lines in enumerate(shape[:2]):
        for load in form.loads(number, side):
            total += block.stages * load.itemsize * lines * max(block.terms // load.group, 1)
        itemsize = _operand_type(form, number).itemsize
        if form.is_computed(number, side) or itemsize != 2:
            total += len(form.loops[number].operands(side)) * lines * block.terms * itemsize
    return total


def _fits_tensor_memory(form: ProductForm, number: int, shape: Shape, block: Block, chip: Chip) -> bool:
    """Each `tl.dot` may get sums of its own there, and two buffers for a computed left operand."""
    if chip.tensor_columns is None or shape.warps < 4:  # Fewer warps do not use it.
        return True
    dots = sum(len(loop.pairs) for loop in form.loops)
    return shape.columns + (2 * block.terms if form.is_computed(number, 0) else 0) <= chip.tensor_columns // dots


def _words(dtype: torch.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def _registers_of_sums(form: ProductForm, shape: Shape) -> float:
    words = sum(_words(form.kernel.body[each.products[0]].dtype) for each in form.sums)
    return words * shape.rows * shape.columns / (WARP * shape.warps)


def _registers_in_loop(
    form: ProductForm, number: int, shape: Shape, block: Block, chip: Chip, is_aligned: bool
) -> float:
    threads, dtype = WARP * shape.warps, _operand_type(form, number)
    # Triton adds a block's products of 8-bit numbers to the sums in a step of its own, except for int8 on an H100.
    is_added_apart = dtype.itemsize == 1 and (dtype in dtypes.QUARTERS or not chip.has_warp_groups)
    total = _registers_of_sums(form, shape) * (2 if is_added_apart else 1)
    if len({pair.sum for pair in form.loops[number].pairs}) > 1 and not chip.has_warp_groups:
        total *= 1.5  # With two sums of 64 registers, such a loop spills.
    for side, lines in enumerate(shape[:2]):
        elements, operands = lines * block.terms / threads, len(form.loops[number].operands(side))
        for load in form.loads(number, side):
            width = load.vector_bytes if is_aligned else load.itemsize
            # An address for each access. A load of under 4 bytes cannot go straight to shared memory.
            total += elements / load.group * load.itemsize / width * (3 if width < 4 else 2)
        if form.is_computed(number, side):
            total += elements * operands * dtype.itemsize / 4
        if not _uses_tensor_cores(form, number):  # A thread holds all the terms of its own rows and columns.
            total += operands * _words(dtype) * block.terms * (shape.rows * shape.columns / threads) ** 0.5 / 2
        elif not chip.has_warp_groups:  # A warp holds about half of its own rows' and columns' terms at a time.
            total += (
                operands
                * dtype.itemsize
                / 4
                * block.terms
                * (shape.rows * shape.columns / shape.warps) ** 0.5
                / WARP
                / 2
            )
    return total


def _registers_afterwards(form: ProductForm, shape: Shape, pieces: int, is_aligned: bool) -> float:
    """The sums, and for one piece a copy in the layout of memory and all the accesses, which are in flight at once."""
    rows, columns, words = form.source.rows, form.source.columns, 0.0
    for op in form.whole_tile_accesses:
        is_vector = is_aligned and max(vector_bytes(op, rows), vector_bytes(op, columns)) >= 8
        words += max(op.dtype.itemsize / 4, 1 if isinstance(op, Load) else 0) if is_vector else _words(op.dtype) + 2
    sums = _registers_of_sums(form, shape)
    return sums + (sums + words * shape.rows * shape.columns / (WARP * shape.warps)) / pieces
