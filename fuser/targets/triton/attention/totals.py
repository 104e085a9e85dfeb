"""What a walk carries from step to step: the running maximum, the sums, and the pieces of the outer products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel.ir import Ref
from fuser.loops.expressions import Expr, Literal, Primitive, converted
from fuser.targets.triton.attention.lanes import FlashLanes, WidthPiece
from fuser.targets.triton.attention.scope import ScoreScope


class CarriedTotal(NamedTuple):
    ref: Ref
    variable: Expr
    dtype: torch.dtype
    piece: WidthPiece | None  # of an outer product's columns


class CarriedTotals:
    def __init__(self, rows: ScoreScope, lanes: FlashLanes) -> None:
        """Declares the variables. An outer product with no column axes is one more sum."""
        form = rows.form
        self.rows, self.build, self.walk = rows, rows.build, form.walk

        def declared(ref: Ref, piece: WidthPiece | None = None) -> CarriedTotal:
            name, dtype = "top" if ref == self.walk.top else "sum", form.kernel.body[ref].dtype
            tile = frozenset([lanes.row, *([piece.lanes] if piece else [])])
            return CarriedTotal(ref, self.build.variable(name, self.empty(ref), tile), dtype, piece)

        self.top = None if self.walk.top is None else declared(self.walk.top)
        self.sums = [declared(ref) for ref in (*self.walk.sums, *(each.ref for each in form.of_one_column))]
        self.sums += (declared(each.ref, piece) for each in form.outer for piece in lanes.columns_of(each.ref))
        self.all = [*([self.top] if self.top else []), *self.sums]

    def empty(self, ref: Ref) -> Expr:
        dtype = self.rows.kernel.body[ref].dtype
        return Literal(REDUCTIONS["max" if ref == self.walk.top else "sum"].identity(dtype), dtype)

    def clear(self) -> None:
        for total in self.all:
            self.build.assign(total.variable, self.empty(total.ref))

    def raise_top(self, greatest: Expr) -> None:
        """Rescale the sums too."""
        assert self.top is not None
        old = self.build.copy("old_top", self.top.variable)
        self.build.assign(self.top.variable, Primitive("maximum", (old, self.build.let("greatest", greatest))))
        if self.walk.rescaled:
            factor = self._factor(old)
            for total in (total for total in self.sums if total.ref in self.walk.rescaled):
                self.build.assign(total.variable, total.variable * converted(factor, total.dtype))

    def merge(self, parts: Sequence[Expr]) -> None:
        """Take in another share's totals, which are in the order of `all`."""
        if self.top:
            self.raise_top(parts[0])
        factor = self._factor(parts[0]) if self.walk.rescaled else None
        for total, part in zip(self.sums, parts[bool(self.top) :]):
            scaled = part * converted(factor, total.dtype) if factor and total.ref in self.walk.rescaled else part
            self.build.assign(total.variable, total.variable + scaled)

    def _factor(self, earlier_top: Expr) -> Expr:
        """For sums that were taken under another `top` than the present one."""
        assert self.top is not None
        earlier, now = (at_least_finite(each, self.top.dtype) for each in (earlier_top, self.top.variable))
        return self.build.let("factor", self.rows.exponential(earlier - now))


def at_least_finite(value: Expr, dtype: torch.dtype) -> Expr:
    """Subtracting this from `-inf` gives no NaN."""
    return Primitive("maximum", (value, Literal(torch.finfo(dtype).min, dtype)))
