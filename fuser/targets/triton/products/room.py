"""What a product's tile takes of a multiprocessor's registers, shared memory and tensor memory.

The estimates are fitted to what Triton's builds take. A loop is named by its `number` among a form's loops.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.ir import Load
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.products.forms import ProductForm, vector_bytes
from fuser.targets.triton.schedule import WARP


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int

    @property
    def per_thread(self) -> float:
        """How many of the tile's elements a thread holds."""
        return self.rows * self.columns / (WARP * self.warps)


class DotBlock(NamedTuple):
    """How one loop walks its depth."""

    terms: int  # at each step
    stages: int  # how many steps' loads are in flight at once


def shared_bytes(form: ProductForm, number: int, shape: Shape, block: DotBlock) -> int:
    """An upper bound. Each load has a buffer for each stage.

    An operand passes through one more if it is computed. So may one that is not in half precision, to be transposed.
    """
    total, itemsize = 0, form.operand_type(number).itemsize
    for side, lines in enumerate(shape[:2]):
        for load in form.loads(number, side):
            total += block.stages * load.itemsize * lines * max(block.terms // load.group, 1)
        if form.is_computed(number, side) or itemsize != 2:
            total += len(form.loops[number].operands(side)) * lines * block.terms * itemsize
    return total


def fits_tensor_memory(form: ProductForm, number: int, shape: Shape, block: DotBlock, chip: Chip) -> bool:
    """Each `tl.dot` may get sums of its own there, and two buffers for a computed left operand."""
    if chip.tensor_columns is None or shape.warps < 4:  # Fewer warps do not use it.
        return True
    dots = sum(len(loop.pairs) for loop in form.loops)
    return shape.columns + (2 * block.terms if form.is_computed(number, 0) else 0) <= chip.tensor_columns // dots


def _words(dtype: torch.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def _registers_of_sums(form: ProductForm, shape: Shape) -> float:
    return shape.per_thread * sum(_words(form.kernel.body[each.products[0]].dtype) for each in form.sums)


def registers_in_loop(
    form: ProductForm, number: int, shape: Shape, block: DotBlock, chip: Chip, is_aligned: bool
) -> float:
    loop, dtype, total = form.loops[number], form.operand_type(number), _registers_of_sums(form, shape)
    if dtype in dtypes.QUARTERS or (dtype == torch.int8 and not chip.has_warp_groups):
        total *= 2  # Triton sums a block apart, and then adds that to the rest.
    if len({pair.sum for pair in loop.pairs}) > 1 and not chip.has_warp_groups:
        total *= 1.5  # With two sums of 64 registers, such a loop spills.
    for side, lines in enumerate(shape[:2]):
        elements = lines * block.terms / (WARP * shape.warps)
        words = len(loop.operands(side)) * dtype.itemsize / 4  # of all this side's operands, for one element
        for load in form.loads(number, side):
            width = load.vector_bytes if is_aligned else load.itemsize
            # An address for each access. A load of under 4 bytes cannot go straight to shared memory.
            total += elements / load.group * load.itemsize / width * (3 if width < 4 else 2)
        if form.is_computed(number, side):
            total += elements * words
        # Whoever multiplies from registers holds about half of the terms of its own rows and columns at a time.
        if not form.uses_tensor_cores(number):
            total += words * block.terms / 2 * math.sqrt(shape.per_thread)
        elif not chip.has_warp_groups:
            total += words * block.terms / 2 * math.sqrt(shape.per_thread * WARP) / WARP
    return total


def registers_afterwards(form: ProductForm, shape: Shape, pieces: int, is_aligned: bool) -> float:
    """The sums, and for one piece a copy in the layout of memory and all the accesses, which are in flight at once."""
    rows, columns, words = form.source.rows, form.source.columns, 0.0
    for op in form.whole_tile_accesses:
        is_vector = is_aligned and max(vector_bytes(op, rows), vector_bytes(op, columns)) >= 8
        words += max(op.dtype.itemsize / 4, 1 if isinstance(op, Load) else 0) if is_vector else _words(op.dtype) + 2
    sums = _registers_of_sums(form, shape)
    return sums + (sums + words * shape.per_thread) / pieces
