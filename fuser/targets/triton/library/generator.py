"""The code generator for a GPU's kernels whose products go to the library at some sizes. The launch chooses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.graph.formulas import to_formula
from fuser.graph.products import LIBRARY_TYPES, most_rows_to_generate
from fuser.kernel.ir import KernelIR, Load, Ref
from fuser.kernel.products import as_products, points
from fuser.loops.buckets import Questions
from fuser.runtime.program.records import LibraryProduct, Step, StridedView, Tensor, Variant
from fuser.runtime.python.support.conversions import to_plain
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.generator import TritonGenerator
from fuser.targets.triton.library.parts import KernelParts, LibraryCall, StridedTensor, take_apart
from fuser.targets.triton.printer import Dialect
from fuser.targets.triton.products.generator import DotGenerator


def suits_a_library(kernel: KernelIR) -> bool:
    operands = [op.args for op in kernel.contracts.values()]
    is_plain = all(len(pair) == 2 and kernel.body[pair[0]].dtype in LIBRARY_TYPES for pair in operands)
    return bool(operands) and is_plain and not (kernel.walked or kernel.is_alone)


class ChoosingGenerator(DotGenerator):
    def __init__(
        self, kernel: KernelIR, device: torch.device, comment: str, dialect: Dialect, chip: Chip, autotune: bool
    ) -> None:
        super().__init__(kernel, device, comment, dialect, chip, autotune)
        self.products = as_products(kernel)
        self.generator_of = functools.cache(lambda part: TritonGenerator(part, device, comment, dialect, chip, False))

    def variant(self, ask: Questions) -> Variant:
        """Under `autotune`, the library keeps a large product unless a generated one is timed as faster."""
        if self._has_few_rows(ask):
            return super().variant(ask)
        if not self.autotune:
            return self._by_the_library(ask)
        generated = super().variant(ask)
        return replace(self._by_the_library(ask), rivals=(replace(generated, rivals=()), *generated.rivals))

    def _has_few_rows(self, ask: Questions) -> bool:
        """Or few columns, in which case the left operand is the weight."""
        sides = []
        for products in (self.products, self.products.transposed()):
            weights = (right for product in products.products for _, right in product.pairs)
            sides.append((extent_of(products.rows), most_rows_to_generate(any(map(self._is_decoded, weights)))))
        return any(ask.at_most(*side) for side in sorted(sides, key=lambda side: sizes.is_symbolic(side[0])))

    def _is_decoded(self, operand: Ref) -> bool:
        kernel = self.kernel
        buffers = {op.buffer for ref in kernel.needed_for([operand]) if isinstance(op := kernel.body[ref], Load)}
        read = sum(sizes.typical(kernel.elements[buffer]) * buffer.dtype.itemsize for buffer in buffers)
        is_computed = not isinstance(kernel.body[operand], Load)
        return is_computed and read < points(kernel.varies[operand]) * kernel.body[operand].dtype.itemsize

    @functools.cached_property
    def parts(self) -> KernelParts:
        return take_apart(self.products)

    def _by_the_library(self, ask: Questions) -> Variant:
        before, after = (self._steps_of(kernels, ask) for kernels in (self.parts.before, self.parts.after))
        workspaces = (
            Tensor(
                each.buffer.name, to_plain(each.buffer.dtype), (to_formula(each.length),), (1,), to_plain(self.device)
            )
            for each in self.parts.workspaces
        )
        products = tuple(map(_as_a_record, self.parts.calls))
        return Variant((*before, *after), tuple(workspaces), products=products, steps_before=len(before))

    def _steps_of(self, kernels: Sequence[KernelIR], ask: Questions) -> list[Step]:
        """These kernels reduce nothing, and so need no workspaces of their own."""
        steps: list[Step] = []
        for generator in map(self.generator_of, kernels):
            steps += generator.variant(ask).steps
            self.written += generator.written
            generator.written.clear()
        return steps


def _as_a_record(call: LibraryCall) -> LibraryProduct:
    def view(x: StridedTensor) -> StridedView:
        shape, strides = tuple(map(to_formula, x.shape)), tuple(map(to_formula, x.strides))
        return StridedView(x.buffer.name, shape, strides, to_formula(x.offset))

    def size(x: StridedTensor) -> sizes.Size:
        return sizes.product([x.buffer.dtype.itemsize, *(n for n, stride in zip(x.shape, x.strides) if stride != 0)])

    moved = to_formula(sizes.total(size(each) for each in call if each))
    return LibraryProduct(view(call.left), view(call.right), view(call.result), call.bias and view(call.bias), moved)
