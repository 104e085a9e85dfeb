"""A value's shape and, for a small integer tensor, its symbolic contents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import sympy

from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Shape, Size

MOST_ELEMENTS = 16  # Contents are for shapes and what is computed from them; no tensor has more dimensions in practice.


@dataclass(frozen=True)
class ShapeOrData:
    shape: Shape
    data: tuple[Size, ...] | None = None  # in row-major order

    @cached_property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def substitute(self, mapping: Mapping[sympy.Expr, Scalar]) -> ShapeOrData:
        return ShapeOrData(sizes.substitute(self.shape, mapping), sizes.substitute(self.data, mapping))

    def __str__(self) -> str:
        shape, data = (f"[{', '.join(map(sizes.show, each or ()))}]" for each in (self.shape, self.data))
        return shape if self.data is None else f"{shape} = {data}"


@dataclass(frozen=True)
class ShapeOrDataList:
    """A `ShapeOrData` for each tensor of a list."""

    items: tuple[ShapeOrData, ...]

    def substitute(self, mapping: Mapping[sympy.Expr, Scalar]) -> ShapeOrDataList:
        return ShapeOrDataList(tuple(item.substitute(mapping) for item in self.items))

    def __str__(self) -> str:
        return "; ".join(map(str, self.items))
