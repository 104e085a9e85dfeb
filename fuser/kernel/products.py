"""A kernel that has matrix products, seen as a schedule needs it: which axes are rows, columns and batches.

    for each point of the batch axes, each row and each column:
        for each product: sum `left * right` over its own axes
        do the effects, which may use those sums

No left operand varies along a column axis, and no right operand along a row axis. So a tile of rows and columns needs
only a strip of each operand. Any other axis counts as a batch, and so every kernel has this form.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.kernel.ir import KernelIR, Ref, Store
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import typical


class Product(NamedTuple):
    ref: Ref  # of its `Contract`
    pairs: tuple[tuple[Ref, Ref], ...]  # each a left operand and a right one
    axes: tuple[Axis, ...]  # that it sums over


@dataclass(frozen=True)
class Products:
    """Each tuple of axes is in the kernel's order, and may be empty."""

    kernel: KernelIR
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    products: tuple[Product, ...]

    def transposed(self) -> Products:
        """With rows for columns, and left for right."""
        swapped = (each._replace(pairs=tuple((b, a) for a, b in each.pairs)) for each in self.products)
        return replace(self, rows=self.columns, columns=self.rows, products=tuple(swapped))

    @property
    def by_depth(self) -> dict[tuple[Axis, ...], list[Product]]:
        """The products that sum over the same axes, which one loop can serve."""
        found: dict[tuple[Axis, ...], list[Product]] = {}
        for product in self.products:
            found.setdefault(product.axes, []).append(product)
        return found

    def checks(self, depth: tuple[Axis, ...], of_left: bool) -> list[Ref]:
        """The `Assert`s to make as the operands of one side are computed, such as that of a lookup table's index."""
        varies = self.kernel.varies
        inner = (ref for ref in self.kernel.effects if not varies[ref].isdisjoint(depth))
        return [ref for ref in inner if varies[ref].isdisjoint(self.columns) == of_left]


def outer_effects(kernel: KernelIR) -> list[Ref]:
    """Those that come after the products: all but the checks that are part of an operand."""
    return [ref for ref in kernel.effects if kernel.varies[ref].isdisjoint(kernel.contracted)]


def points(axes: Iterable[Axis]) -> int:
    """A guess at how many there are."""
    return math.prod(typical(axis.extent) for axis in axes)


def as_products(kernel: KernelIR) -> Products:
    """The columns are the side along which the first result is the more nearly contiguous."""
    if kernel.is_alone:
        batch, row, column, depth = kernel.axes
        each = tuple(Product(ref, tuple(op.pairs), (depth,)) for ref, op in kernel.contracts.items())
        return Products(kernel, (batch,), (row,), (column,), each)
    free, varies = [axis for axis in kernel.axes if axis not in kernel.contracted], kernel.varies
    not_right, not_left, products = set(free), set(free), []
    for ref, op in kernel.contracts.items():
        pairs = []
        for pair in op.pairs:
            left, right = max(
                (pair, pair[::-1]),
                key=lambda way: points(not_right - varies[way[1]]) * points(not_left - varies[way[0]]),
            )
            not_right, not_left = not_right - varies[right], not_left - varies[left]
            pairs.append((left, right))
        products.append(Product(ref, tuple(pairs), tuple(axis for axis in kernel.axes if axis in op.axes)))
    rows, columns = not_right, not_left - not_right
    for ref in set(kernel.effects).difference(outer_effects(kernel)):  # A check must belong to one side.
        rows = rows - varies[ref] if varies[ref] & columns else rows

    def in_order(axes: set[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in free if axis in axes)

    found = Products(kernel, in_order(set(free) - rows - columns), in_order(rows), in_order(columns), tuple(products))
    return found.transposed() if _least_stride(kernel, found.rows) < _least_stride(kernel, found.columns) else found


def _least_stride(kernel: KernelIR, axes: Iterable[Axis]) -> float:
    stores = [op for op in kernel.body if isinstance(op, Store)][:1]
    return min(
        (abs(typical(op.index.coefficient(axis))) or math.inf for op in stores for axis in axes), default=math.inf
    )
