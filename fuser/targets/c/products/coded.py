"""See a kernel's weights as the coded strips that `fuser.passes.coded_strips` has made of them.

The ops that decode such a weight are replaced by one load, at `column * depth + term`, from a buffer that does not
exist. Axes that were split only for the layout then merge again. The microkernels of include/coded.h do the decoding.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.axes import merge_axes
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Contract, KernelIR, Load, Position, Ref
from fuser.kernel.products import Product, Products, as_products
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Divide, Expr, Extent
from fuser.passes.coded_strips import STEP, WIDTH
from fuser.symbolic import sizes
from fuser.symbolic.index import Index, divide, extent_of, flatten
from fuser.targets.c.products.laid_out import is_a_multiple, with_weights_on_the_right
from fuser.targets.c.products.spans import BlockScope, at_position

_SCALES = {None: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}  # as `form` has them
_WITH_ZEROS, _ROUNDED = 4, {torch.float32: 0, torch.float16: 8, torch.bfloat16: 16}


class CodedWeight(NamedTuple):
    codes: Buffer
    scales: Buffer | None
    zeros: Buffer | None
    group: int
    dtype: torch.dtype  # to which its elements are rounded

    @property
    def terms_of_an_element(self) -> int:
        return STEP if self.codes.dtype == torch.int32 else 1

    def arguments(self, build: NestBuilder, first: Expr, length: Expr) -> tuple[Expr, ...]:
        """Those that end a microkernel's."""
        buffers = (build.address(each or self.codes, Extent(0)) for each in (self.codes, self.scales, self.zeros))
        form = _SCALES[self.scales.dtype if self.scales else None] + _WITH_ZEROS * bool(self.zeros)
        form += _ROUNDED[self.dtype] if self.scales else 0  # Half precision holds any bare code.
        return *buffers, Extent(form), Extent(self.group), first, length


@dataclass(frozen=True)
class CodedProducts:
    """From the first column on, each 16 are one strip of each weight."""

    products: Products  # The weights are the right operands.
    weights: Mapping[Buffer, CodedWeight]  # by the buffer that stands for each
    is_swapped: bool  # The results are contiguous along the rows.

    def strip(self, task: BlockScope, product: Product, column: Expr) -> tuple[CodedWeight, Expr]:
        """The weight, and the row at which that column's strip starts in the matrix of all its strips."""
        load = self.products.kernel.body[product.pairs[0][1]]
        assert isinstance(load, Load)
        corner = at_position(task, self.products.columns, column)
        return self.weights[load.buffer], Divide(corner.index(load.index - flatten(product.axes)), WIDTH)


def as_coded(kernel: KernelIR) -> CodedProducts | None:
    """None unless each product's weight is coded, and the kernel reads each strip's columns side by side."""
    if not all(op.is_coded for op in kernel.contracts.values()):
        return None
    weights, given = dict[Buffer, CodedWeight](), {}

    def in_float32(product: Contract, weight: Load, body: Body) -> Ref:
        left = body.cast(extraction.take(product.args[:1])[0], torch.float32)
        return body.add(replace(product, args=(left, body.add(weight))))

    for ref, op in kernel.contracts.items():
        if not (found := _weight_of(kernel, op)):
            return None
        buffer = Buffer(f"coded{len(weights)}", torch.float32)
        weights[buffer], place = found
        given[ref] = functools.partial(in_float32, op, Load(dtype=torch.float32, index=place, buffer=buffer))
    extraction = Extraction(kernel, given)
    extraction.take(kernel.effects)
    products = as_products(merge_axes(extraction.finish(kernel.derivation, kernel.axes, kernel.reduced, ())))
    way = with_weights_on_the_right(products)
    if not way or not all(_takes_whole_strips(way, each) for each in way.products):
        return None
    return CodedProducts(way, weights, way.rows != products.rows and bool(way.rows))


def _weight_of(kernel: KernelIR, product: Contract) -> tuple[CodedWeight, Index] | None:
    """Its buffers, which their types tell apart, and `column * depth + term`."""
    ops = [kernel.body[ref] for ref in kernel.needed_for([product.args[1]])]
    loads = [op for op in ops if isinstance(op, Load)]
    if not loads or any(op.uses for op in loads):
        return None
    codes = next((op for op in loads if op.dtype in (torch.int32, torch.int8)), loads[0])
    scales = next((op.buffer for op in loads if op is not codes and op.dtype.is_floating_point), None)
    zeros = next((op.buffer for op in loads if op.dtype == torch.uint8), None)
    if len(loads) != 1 + bool(scales) + bool(zeros):
        return None
    depth = int(extent_of(product.axes))
    weight = CodedWeight(codes.buffer, scales, zeros, depth, kernel.body[product.args[1]].dtype)
    step = weight.terms_of_an_element
    if of_groups := scales or zeros:
        weight = weight._replace(group=int(kernel.elements[codes.buffer]) * step // int(kernel.elements[of_groups]))

    # The codes' index is `lane + WIDTH * line + stride * strip`, and the column is `lane + WIDTH * strip`.
    stride, line, column = depth // step * WIDTH, Index(), Index()
    terms = {Index.of(atom): factor for atom, factor in codes.index.terms} | {Index((), 1): codes.index.constant}
    for term, factor in terms.items():
        if not isinstance(factor, int):
            return None
        if term.axes & product.axes:
            line += term * (factor // WIDTH)
        else:
            column += term * (factor - round(factor / stride) * (stride - WIDTH))
    expected = column + divide(column, WIDTH, kernel.facts) * (stride - WIDTH) + line * WIDTH
    if codes.dtype == torch.float32 or codes.index != expected:
        return None
    in_word = next((op.index for op in ops if isinstance(op, Position)), Index())
    return weight, column * depth + line * step + in_word


def _takes_whole_strips(products: Products, product: Product) -> bool:
    kernel, columns, depth = products.kernel, products.columns, extent_of(product.axes)
    top = kernel.body[product.pairs[0][1]].index - flatten(product.axes)
    for inner in (columns[first:] for first in range(len(columns))):
        start = top - flatten(inner) * depth
        if start.axes.isdisjoint((*inner, *product.axes)) and is_a_multiple(start, sizes.mul(depth, WIDTH)):
            return inner == columns or sizes.exact_quotient(extent_of(inner), WIDTH) is not None
    return False
