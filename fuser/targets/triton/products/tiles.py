"""The tiles that a product may have, and what each takes of a multiprocessor's registers and shared memory.

The constants come from the registers and shared memory that Triton's builds take. They are not timed on a GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.ir import Load
from fuser.kernel.products import outer_effects
from fuser.symbolic.index import extent_of
from fuser.targets.triton.chips import KIB, Chip
from fuser.targets.triton.products.forms import ProductForm, vector_bytes
from fuser.targets.triton.schedule import WARP, power_of_two

LINE_BYTES = 128  # A block is deep enough to read whole lines of the cache.
DEEPEST_BLOCK = 128
MOST_STAGES = 4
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


# A group of four warps multiplies 64 rows at once on an H100, by any multiple of 8 columns.
LARGE = Shape(128, 256, 8), Shape(128, 128, 8), Shape(128, 64, 4), Shape(64, 128, 4)
SMALL = Shape(64, 64, 4), Shape(64, 32, 4), Shape(64, 16, 4), Shape(32, 16, 4), Shape(16, 16, 4)


def operand_type(form: ProductForm, number: int) -> torch.dtype:
    return form.kernel.body[form.loops[number].pairs[0].left].dtype


def uses_tensor_cores(form: ProductForm, number: int) -> bool:
    dtype, product = operand_type(form, number), form.kernel.contracts[form.loops[number].pairs[0].product]
    return dtype.itemsize <= 2 or product.tf32


def fitted(form: ProductForm, shape: Shape, chip: Chip, is_aligned: bool) -> Tiling | None:
    """The shape with the best blocks that the chip has room for, or None if it has room for none."""
    blocks = []
    for number in range(len(form.loops)):
        fitting = (
            block
            for block in _blocks(form, number, shape)
            if shared_bytes(form, number, shape, block) <= chip.shared_bytes
            and _registers_in_loop(form, number, shape, block, is_aligned) <= MOST_REGISTERS
        )
        if (block := next(fitting, None)) is None:
            return None
        blocks.append(block)
    return Tiling(shape, tuple(blocks)) if _registers_afterwards(form, shape, is_aligned) <= MOST_REGISTERS else None


def last_resort(form: ProductForm) -> Tiling:
    """For a kernel that no shape fits. It may spill registers, and with no stages it needs little shared memory."""
    return Tiling(SMALL[-1], tuple(Block(_shallowest(form, number), 1) for number in range(len(form.loops))))


def _shallowest(form: ProductForm, number: int) -> int:
    """The least that `tl.dot` takes."""
    return max(32 if operand_type(form, number).itemsize == 1 else 16, form.group(form.loops[number].axes))


def _blocks(form: ProductForm, number: int, shape: Shape) -> Iterator[Block]:
    """The best first."""
    depth, least = extent_of(form.loops[number].axes), _shallowest(form, number)
    terms = LINE_BYTES // operand_type(form, number).itemsize if uses_tensor_cores(form, number) else least
    if shape.columns <= 32 and uses_tensor_cores(form, number):  # Its time is that of its loads: have many in flight.
        terms = DEEPEST_BLOCK // (2 if operand_type(form, number).itemsize > 2 else 1)
    deepest = max(power_of_two(depth, terms), least)
    choices = [terms for terms in (deepest, deepest // 2, deepest // 4, deepest // 8) if terms >= least]
    for stage_counts in ((MOST_STAGES, 3), (2,)):
        for terms in choices:
            steps = -(-depth // terms) if isinstance(depth, int) else MOST_STAGES
            yield from (Block(terms, min(stages, steps)) for stages in stage_counts)


def shared_bytes(form: ProductForm, number: int, shape: Shape, block: Block) -> int:
    """An upper bound. Each load has a buffer for each stage, and a computed operand passes through one more."""
    total = SPARE_BYTES
    for side, lines in enumerate(shape[:2]):
        for load in form.loads(number, side):
            total += block.stages * load.itemsize * (lines if load.has_lines else 1) * max(block.terms // load.group, 1)
        itemsize = operand_type(form, number).itemsize
        if form.is_computed(number, side) or itemsize != 2 or not form.loads(number, side):
            total += len(form.loops[number].operands(side)) * lines * block.terms * itemsize
    return total


def _words(dtype: torch.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def _registers_of_sums(form: ProductForm, shape: Shape) -> float:
    words = sum(_words(form.kernel.body[each.products[0]].dtype) for each in form.sums)
    return words * shape.rows * shape.columns / (WARP * shape.warps)


def _registers_in_loop(form: ProductForm, number: int, shape: Shape, block: Block, is_aligned: bool) -> float:
    threads, dtype = WARP * shape.warps, operand_type(form, number)
    total = _registers_of_sums(form, shape) * (2 if dtype in dtypes.QUARTERS else 1)
    for side, lines in enumerate(shape[:2]):
        elements, operands = lines * block.terms / threads, len(form.loops[number].operands(side))
        for load in form.loads(number, side):
            width = load.vector_bytes if is_aligned else load.itemsize
            # An address for each access. A load of under 4 bytes cannot go straight to shared memory.
            total += elements / load.group * load.itemsize / width * (3 if width < 4 else 2)
        if form.is_computed(number, side):
            total += elements * operands
        if not uses_tensor_cores(form, number):  # A thread holds all the terms of its own rows and columns.
            total += operands * _words(dtype) * block.terms * (shape.rows * shape.columns / threads) ** 0.5 / 2
    return total


def _registers_afterwards(form: ProductForm, shape: Shape, is_aligned: bool) -> float:
    """The sums, and the loads that have as many elements, which are all in flight at once."""
    kernel, rows, columns = form.source.kernel, form.source.rows, form.source.columns
    words = 0.0
    for ref in kernel.needed_for(outer_effects(kernel), kernel.contracts.__contains__):
        op, varies = kernel.body[ref], kernel.varies[ref]
        if isinstance(op, Load) and not varies.isdisjoint(rows) and not varies.isdisjoint(columns):
            is_vector = is_aligned and max(vector_bytes(op, rows), vector_bytes(op, columns)) >= 8
            words += op.dtype.itemsize / 4 if is_vector else _words(op.dtype) + 1
    return _registers_of_sums(form, shape) + words * shape.rows * shape.columns / (WARP * shape.warps)
