"""A kernel as it is saved: a decision tree that picks a variant from the arguments, and each variant's launches.

The formulas in a kernel refer to its own parameters, and not to the names of the program that calls it.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula, substitute
from fuser.runtime.program.records.operands import Tensor
from fuser.runtime.program.values import Device

COUNTERS = "counters0"  # The argument of a step that stands for the counters of `runtime/python/gpu/counters.py`.


@dataclass(frozen=True)
class Failure:
    """What a kernel raises when it meets a bad index or divisor."""

    exception: str  # "IndexError" or "RuntimeError", whichever eager raises
    message: str

    @property
    def report(self) -> Formula:
        """The argument of an exported GPU kernel that says where to mark this failure: an int32's address.

        Only the executor in C gives one. In Python it is 0, and the kernel fails with a device assert.
        """
        return "report", zlib.crc32(f"{self.exception}: {self.message}".encode(errors="replace"))


@dataclass(frozen=True)
class Step:
    """One launch. On the CPU the grid is empty, because a C function divides its work among threads itself."""

    code: Code
    grid: tuple[Formula, ...]
    arguments: tuple[Formula, ...]
    failures: tuple[Failure, ...] = ()  # A C function reports failure i by setting bit i of its result.
    bytes: Formula = 0  # the cost model's estimate of its memory traffic
    counters: int = 0  # how many counters it needs in `COUNTERS`


@dataclass(frozen=True)
class Delegate:
    """A call of another of the program's kernels."""

    kernel: str
    arguments: tuple[Formula, ...]


@dataclass(frozen=True)
class StridedView:
    base: str  # a parameter or a workspace
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    offset: Formula  # from the base's first element

    def substituted(self, values: Mapping[str, Any]) -> StridedView:
        shape, strides = (tuple(substitute(each, values) for each in sizes) for sizes in (self.shape, self.strides))
        return StridedView(values.get(self.base, self.base), shape, strides, substitute(self.offset, values))


@dataclass(frozen=True)
class LibraryProduct:
    """`result = left @ right + bias`, by the device's library. They are matrices, or else batches with no bias."""

    left: StridedView
    right: StridedView
    result: StridedView  # It has the factors' type, or else float32.
    bias: StridedView | None = None  # one number for each column
    bytes: Formula = 0

    @property
    def views(self) -> list[StridedView]:
        return [each for each in (self.left, self.right, self.result, self.bias) if each]

    def substituted(self, values: Mapping[str, Any]) -> LibraryProduct:
        left, right, result = (each.substituted(values) for each in self.views[:3])
        bias = self.bias and self.bias.substituted(values)
        return LibraryProduct(left, right, result, bias, substitute(self.bytes, values))


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel: allocate the workspaces, launch the steps, and then call the delegates."""

    steps: tuple[Step, ...]
    workspaces: tuple[Tensor, ...] = ()
    delegates: tuple[Delegate, ...] = ()
    rivals: tuple[Variant, ...] = ()  # other ways to do the same work, among which autotuning picks the fastest
    products: tuple[LibraryProduct, ...] = ()
    steps_before: int = 0  # how many of the steps come before the products

    @property
    def calls_a_library(self) -> bool:
        return any(variant.products for variant in (self, *self.rivals))

    @property
    def codes(self) -> list[Code]:
        return [step.code for variant in (self, *self.rivals) for step in variant.steps]

    def substituted(self, values: Mapping[str, Any]) -> Variant:
        """A copy in which each name in `values` is replaced: a tensor's by a name, and a scalar's by any formula."""

        def in_each(formulas: Iterable[Formula]) -> tuple[Formula, ...]:
            return tuple(substitute(formula, values) for formula in formulas)

        return Variant(
            tuple(
                replace(s, grid=in_each(s.grid), arguments=in_each(s.arguments), bytes=substitute(s.bytes, values))
                for s in self.steps
            ),
            tuple(replace(w, name=values.get(w.name, w.name), shape=in_each(w.shape)) for w in self.workspaces),
            tuple(replace(delegate, arguments=in_each(delegate.arguments)) for delegate in self.delegates),
            tuple(rival.substituted(values) for rival in self.rivals),
            tuple(product.substituted(values) for product in self.products),
            self.steps_before,
        )


@dataclass(frozen=True)
class Choice:
    """A node of a decision tree. Every input reaches exactly one variant."""

    condition: Formula
    then: Choice | Variant
    otherwise: Choice | Variant


def variants_of(tree: Choice | Variant) -> Iterator[Variant]:
    if isinstance(tree, Variant):
        yield tree
    else:
        yield from variants_of(tree.then)
        yield from variants_of(tree.otherwise)


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[str, ...]  # tensors, then scalars
    device: Device
    buckets: Choice | Variant
