"""The emitter of a built graph.

A built graph has no guards. Its size conditions are checked at run time, so later ops may take them as facts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.views import strided_layout
from fuser.options import Options
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Scalar, Size


class BuiltEmitter(Emitter):
    def __init__(self, device: torch.device, options: Options | None = None) -> None:
        """There are no `options` yet while a graph is being written or parsed."""
        super().__init__(device)
        self.options = options
        if options:
            self.follow(options)
            self.for_c = options.becomes_c(device.type)
        self.learned: list[sympy.Symbol] = []  # the symbols whose values are known only after some op has run
        self.conditions: list[Scalar] = []  # every one that a rule has asked for, repeats included
        self._buffers: dict[Value, Value] = {}

    def require(self, condition: Scalar, message: str, *shown: Size) -> None:
        self.conditions.append(condition)
        super().require(condition, message, *shown)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """Also checks the number of elements, since a wrong shape from the user would read out of bounds."""
        super().require_equal(x.numel, sizes.product(shape), "cannot reshape {} elements into a shape that holds {}")
        return super().reshape(x, shape)

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        unknown = self.facts.equal(a, b) is None
        super().require_equal(a, b, message)
        # One symbol may stand in for another only if both are known from the start.
        if unknown and sizes.symbols_of((a, b)).isdisjoint(self.learned):
            self.graph.facts = self.facts.with_equal(a, b)

    def common_size(self, a: Size, b: Size) -> Size:
        size = super().common_size(a, b)
        if a != b and 1 not in (a, b):
            self.graph.facts = self.facts.with_broadcastable(a, b)
            if self.facts.equal(a, 1) is False and self.facts.equal(b, 1) is False:
                self.require_equal(a, b, "sizes {} and {} do not broadcast")
        return size

    def step(self, size: Size, target: Size) -> Size:
        return 1 if size != 1 and self.facts.equal(size, target) else super().step(size, target)

    def new_symbol(self, kind: str = "size") -> sympy.Symbol:
        """`kind` is "size", "int" or "float"."""
        symbol = (sizes.float_symbol if kind == "float" else sizes.symbol)(f"?{len(self.learned)}")
        self.learned.append(symbol)
        if kind == "size":
            self.graph.facts = self.facts.with_range(symbol, 0, math.inf)
        return symbol

    def new_buffer(self, dtype: torch.dtype, shape: Sequence[Size]) -> Value:
        return Value(dtype, ShapeOrData(tuple(shape)), self.device, sizes.contiguous_strides(shape))

    def in_memory(self, x: Value) -> Value:
        """`x` as a buffer, for an op that only reads it."""
        if x not in self._buffers:
            self._buffers[x] = self.as_view(x) or self.store(x)
        return self._buffers[x]

    def contiguous(self, x: Value) -> Value:
        return x if x.is_buffer and x.strides == sizes.contiguous_strides(x.shape) else self.store(x)

    def as_view(self, x: Value) -> Value | None:
        """`x` as a view of a buffer. None if it is computed, or if no strides can describe it."""
        if x.is_buffer:
            return x
        if (found := strided_layout(x, self.facts)) is None:
            return None
        base, strides, offset = found
        view = Value(x.dtype, ShapeOrData(x.shape), x.device, strides, base.memory)
        return self.append("view", [base], [view], offset=offset).output

    def tensor_of(self, items: Sequence[Size]) -> Value:
        """A 1-d tensor whose contents are known."""
        return self.concat([self.full([1], item, torch.int64) for item in items] or [self.full([0], 0, torch.int64)], 0)

    def item(self, x: Any) -> Scalar:
        """The one element of `x`: at compile time if its contents are known, or else by reading it back."""
        if not isinstance(x, Value):
            return x
        self.require_equal(x.numel, 1, "a tensor of {} elements is not {} number")
        if x.sizes.data is not None:
            return x.sizes.data[0]
        symbol = self.new_symbol("float" if x.dtype.is_floating_point else "int")
        source = self.in_memory(self.cast(x, torch.int64) if dtypes.category(x.dtype) == 0 else x)
        add_call(
            self, torch.ops.aten._local_scalar_dense.default, [source], {}, [((), symbol)], "it reads a number back"
        )
        return symbol

    def shape_from(self, shape: Any) -> list[Size]:
        """Sizes, from a list of sizes or one-element tensors, or from one tensor that holds them all."""
        if isinstance(shape, Value):
            line = self.reshape(shape, [shape.numel])
            shape = line.sizes.data or [self.slice(line, 0, i, 1) for i in range(self.concrete(line.numel))]
        found = [self.item(each) for each in (shape if isinstance(shape, tuple | list) else [shape])]
        if any(dtypes.of_scalar(each) != torch.int64 for each in found):
            raise UsageError("sizes must be integers")
        return found

    def checked_shape(self, shape: Any, least: int = 0) -> list[Size]:
        """Only a literal -1 asks for a size to be inferred."""
        found = self.shape_from(shape)
        for size in found:
            self.require_at_most(least if isinstance(size, int) else 0, size, "a size must be at least {}, but is {}")
        return found
