"""The forms of a kernel with products that its schedules work on. Each form is made once."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel import tiling
from fuser.kernel.axes import follow, merge_axes, unroll_concatenations
from fuser.kernel.body import Body
from fuser.kernel.ir import Contract, KernelIR, Load, Op, Ref, Store
from fuser.kernel.products import Products, as_products, outer_effects
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Size
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.products.sums import loads_of, loops_of, sums_of

SHORTEST_PIECE = 8  # terms. Unrolling a concatenation into shorter pieces would leave them too short for a vector.
SHORTEST_GROUP, GROUP_BYTES = 4, 64  # The terms of a group take at most the bytes of the shallowest block.


class OperandLoad(NamedTuple):
    """A load that an operand makes at each step along the depth."""

    itemsize: int
    group: int  # how many neighbouring terms share one of its elements, as they share a scale
    vector_bytes: int  # that a thread can move at once, if its buffer is aligned


class ProductForm:
    """A kernel over its batch axes, one axis of rows, one of columns, and one for each depth. Any may have extent 1.

    A depth whose terms come in groups that share a load, such as a scale, has two axes: the group, and the term in it.
    """

    def __init__(self, source: Products) -> None:
        self.source, self.sums = source, sums_of(source.kernel)
        kernel, depths = source.kernel, []
        for axes in source.by_depth:
            if (group := _group_length(source.kernel, axes)) == 1:
                depths.append([axes])
                continue
            route = Route(kernel.facts, kernel.axes)
            groups, term = route.split(axes[-1], group)
            kernel = follow(kernel, route)
            depths.append([(*axes[:-1], *([groups] if groups.extent != 1 else [])), (term,)])
        runs = [*([axis] for axis in source.batch), source.rows, source.columns, *(run for d in depths for run in d)]
        self.kernel, flat = tiling.flatten_axes(kernel, runs)
        *self.batch, self.rows, self.columns = flat[: len(source.batch) + 2]
        rest = iter(flat[len(source.batch) + 2 :])
        self.depths = {axes: tuple(next(rest) for _ in depth) for axes, depth in zip(source.by_depth, depths)}
        self.loops = loops_of(source, self.sums)  # Their axes are keys of `depths`.
        self.loads = functools.cache(self._loads)

    def group(self, axes: tuple[Axis, ...]) -> int:
        return math.prod(int(axis.extent) for axis in self.depths[axes][1:])

    def operand_type(self, number: int) -> torch.dtype:
        return self.kernel.body[self.loops[number].pairs[0].left].dtype

    def uses_tensor_cores(self, number: int) -> bool:
        product = self.kernel.contracts[self.loops[number].pairs[0].product]
        return self.operand_type(number).itemsize <= 2 or product.tf32

    def _loads(self, number: int, side: int) -> list[OperandLoad]:
        """What one side of a loop reads."""
        kernel, loop = self.source.kernel, self.loops[number]
        lines, found = (self.source.rows, self.source.columns)[side], []
        for ref in loads_of(kernel, [*loop.operands(side), *loop.checks[side]]):
            op, group = kernel.body[ref], 1 if loop.axes[-1] in kernel.varies[ref] else self.group(loop.axes)
            depth = loop.axes if group == 1 else loop.axes[:-1]
            found.append(OperandLoad(op.dtype.itemsize, group, max(vector_bytes(op, depth), vector_bytes(op, lines))))
        return found

    def operand_bytes(self, number: int, side: int) -> Size:
        """That one side of a loop reads, in all tiles together, if nothing is read twice."""
        kernel, loop = self.source.kernel, self.loops[number]
        loads = loads_of(kernel, loop.operands(side))
        return sizes.total(sizes.mul(extent_of(kernel.varies[ref]), kernel.body[ref].dtype.itemsize) for ref in loads)

    @functools.cached_property
    def whole_tile_accesses(self) -> list[Op]:
        """After the products, the loads and stores that vary along both the rows and the columns."""
        kernel, sides = self.source.kernel, (self.source.rows, self.source.columns)
        needed = kernel.needed_for(outer_effects(kernel), kernel.contracts.__contains__)
        whole = (ref for ref in needed if not any(axes and kernel.varies[ref].isdisjoint(axes) for axes in sides))
        return [op for ref in whole if isinstance(op := kernel.body[ref], Load | Store)]

    def is_computed(self, number: int, side: int) -> bool:
        """Whether an operand of one side of a loop is anything but a load from a regular place, as a table's is not."""
        operands = self.loops[number].operands(side)
        return any(loads_of(self.kernel, [ref]) != [ref] for ref in operands)


def vector_bytes(op: Op, axes: Sequence[Axis]) -> int:
    """How many bytes of whole, aligned vectors Triton can see that an access has along the last of some axes."""
    if not axes or not tiling.runs_along(op, axes[-1]):
        return op.dtype.itemsize
    steps = axes[-1].extent, op.index.constant, *(weight for atom, weight in op.index.terms if atom != axes[-1])
    factors = (size if isinstance(size, int) else sizes.constant_factor(size) for size in steps)
    return math.gcd(tiling.VECTOR_BYTES, *(factor * op.dtype.itemsize for factor in factors))


def _group_length(kernel: KernelIR, depth: tuple[Axis, ...]) -> int:
    """How many terms of the innermost axis make a dimension of their own in an operand's tile. 1 if none need to."""
    operands = [ref for op in kernel.contracts.values() if op.axes == set(depth) for ref in op.args]
    is_shared = any(depth[-1] not in kernel.varies[ref] for ref in loads_of(kernel, operands))
    extent = depth[-1].extent
    factor = extent if isinstance(extent, int) else sizes.constant_factor(extent)
    length = math.gcd(factor, GROUP_BYTES // kernel.body[operands[0]].dtype.itemsize)
    return length if is_shared and length >= SHORTEST_GROUP else 1


class ProductForms:
    def __init__(self, kernel: KernelIR, chip: Chip) -> None:
        kernel = kernel if chip.has_float8 else _in_halves(kernel)
        self.kernel, self.chip = kernel if kernel.is_alone else _without_concatenations(kernel), chip
        self.products = as_products(self.kernel)
        sides = self.products.rows, self.products.columns, *self.products.by_depth
        innermost = [axes[-1] for axes in sides if axes]
        running = [(op, axis) for op in self.kernel.accesses for axis in innermost if tiling.runs_along(op, axis)]
        widths = [op.dtype.itemsize for op, _ in running if op.dtype != torch.bool]
        self.lanes = tiling.VECTOR_BYTES // min(widths, default=tiling.VECTOR_BYTES)
        # For vectors, these dynamic sizes must be multiples of `lanes`, and these buffers must be aligned.
        along = dict.fromkeys(axis for _, axis in running)
        wanted = dict.fromkeys(size for axis in along for size in tiling.sizes_to_divide(self.kernel, axis))
        self.to_divide: list[Size] = list(filter(sizes.is_symbolic, wanted))
        tiled = [axis for axes in sides for axis in axes]
        self.buffers = frozenset(
            op.buffer for op in self.kernel.accesses if any(tiling.runs_along(op, axis) for axis in tiled)
        )
        self.form = functools.cache(self._form)

    def _form(self, is_divisible: bool, is_transposed: bool) -> ProductForm:
        products = self.products
        if is_divisible and self.to_divide:
            kernel = tiling.assume_multiples(self.kernel, self.to_divide, self.lanes)
            now = dict(zip(self.kernel.axes, kernel.axes))

            def moved(axes: Iterable[Axis]) -> tuple[Axis, ...]:
                return tuple(now[axis] for axis in axes)

            each = tuple(product._replace(axes=moved(product.axes)) for product in products.products)
            products = Products(kernel, moved(products.batch), moved(products.rows), moved(products.columns), each)
        return ProductForm(products.transposed() if is_transposed else products)


def _without_concatenations(kernel: KernelIR) -> KernelIR:
    """A concatenation along the depth becomes a pair of operands for each piece, and those need no masks."""
    unrolled = unroll_concatenations(kernel, contracted=True)
    pieces = (axis.extent for axis in unrolled.contracted - kernel.contracted)
    is_too_short = any(isinstance(piece, int) and piece < SHORTEST_PIECE for piece in pieces)
    if unrolled is kernel or is_too_short or len(unrolled.contracts) < len(kernel.contracts):
        return kernel
    return merge_axes(unrolled)


def _in_halves(kernel: KernelIR) -> KernelIR:
    """Multiply 8-bit floats as bfloat16, which holds each of them exactly."""
    if not any(kernel.body[op.args[0]].dtype in dtypes.QUARTERS for op in kernel.contracts.values()):
        return kernel
    body, moved = Body(kernel.facts), dict[Ref, Ref]()
    for ref, op in enumerate(kernel.body):
        if isinstance(op, Contract) and kernel.body[op.args[0]].dtype in dtypes.QUARTERS:
            moved[ref] = body.add(replace(op, args=tuple(body.cast(moved[arg], torch.bfloat16) for arg in op.args)))
        else:
            moved[ref] = body.copy(op, moved)
    return body.finish(kernel)
