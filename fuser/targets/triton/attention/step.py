"""Write one step of the walk.

    for each inner product: scores = the sum, over the pieces of its depth, of own @ walked
    raise `top` to the scores' maximum, and rescale the sums
    for each sum: add its terms, or weights @ values

Lanes past the end of a depth are zero in both operands. Lanes past the end of the walk are `-inf` for the maximum, and
zero in the weights and the values. Rows past the end may hold anything, since no row affects another.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping

import torch

from fuser.graph.primitives.elementwise import LOG2_E
from fuser.kernel.ir import Cast, Ref
from fuser.kernel.products import Product
from fuser.loops.expressions import Dot, Expr, Literal, Matrix, Primitive, TileAxis, converted, where
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import exact_quotient
from fuser.targets.triton.attention.lanes import FlashLanes, WidthPiece
from fuser.targets.triton.attention.scope import ScoreScope
from fuser.targets.triton.attention.totals import CarriedTotal, CarriedTotals, at_least_finite

OwnOperands = Mapping[Ref, list[Expr]]  # the pieces of each inner product's, unless a loop must take its depth


class StepWriter:
    def __init__(self, head: ScoreScope, rows: ScoreScope, lanes: FlashLanes, start: Expr, is_inner: bool) -> None:
        """`head` is a scope with no rows. An inner step lies wholly inside the walk, and inside every row's bounds."""
        self.form, self.kernel, self.build = rows.form, rows.kernel, rows.build
        self.rows, self.lanes, self.is_inner = rows, lanes, is_inner
        walked, is_whole = self.form.walked, exact_quotient(self.form.length, lanes.across.width) is not None
        self.scores = rows.along(walked, start, lanes.across, is_inner or is_whole)
        self.operands = head.along(walked, start, lanes.down, is_inner or is_whole)
        self.mask, self.along = self.scores.mask(walked[:1]), frozenset([lanes.across])
        for ref, truth in self.form.skipping.inside.items() if is_inner else ():
            self.scores.known[ref] = Literal(truth, torch.bool)
        self.loaded: dict[Hashable, Expr] = {}
        self.term = functools.cache(self._term)

    def write(self, own: OwnOperands, totals: CarriedTotals) -> ScoreScope:
        """Returns the scope of the scores."""
        for product in self.form.walk.inner:
            self.scores.define(product.ref, self._inner(product, own))
        if totals.top:
            (self._raise_top_unscaled if self.is_inner and self.form.scaling else self._raise_top)(totals, totals.top)
        for total in totals.sums:
            self.build.assign(total.variable, self._added(total))
        return self.scores

    # Products

    def _walked_operand(self, product: Ref, piece: WidthPiece) -> Matrix:
        """Each is loaded once, however many products use it."""
        operand = self.form.operands[product]
        if (key := (operand.identity, piece)) not in self.loaded:
            self.loaded[key] = self.operands.along(operand.width, *piece).operand(operand.ref)
        return Matrix(self.loaded[key], frozenset([self.lanes.down]), frozenset([piece.lanes]))

    def _inner(self, product: Product, own: OwnOperands) -> Expr:
        op, build, row, across = self.kernel.contracts[product.ref], self.build, self.lanes.row, self.lanes.across

        def plus(total: Expr | None, left: Expr, piece: WidthPiece) -> Expr:
            right, positions, depth = self._walked_operand(product.ref, piece)
            return Dot(
                Matrix(left, frozenset([row]), depth), Matrix(right, depth, positions), row, across, total, op.tf32
            )

        if product.ref in own:
            total = None
            for left, piece in zip(own[product.ref], self.lanes.depth(product.axes)):
                total = build.let("scores", plus(total, left, piece))
            assert total is not None
            return total
        tiling, extent = self.lanes.tiling, extent_of(product.axes)
        scores = build.variable("scores", Literal(0, op.dtype), frozenset([row, across]))
        with build.loop("first_term", 0, extent, tiling.deepest, stages=tiling.stages) as first:
            piece = WidthPiece(
                first, TileAxis("term", tiling.deepest, 1), exact_quotient(extent, tiling.deepest) is not None
            )
            build.assign(
                scores, plus(scores, self.rows.along(product.axes, *piece).operand(product.pairs[0][0]), piece)
            )
        return scores

    def _added(self, total: CarriedTotal) -> Expr:
        op = self.kernel.body[total.ref]
        if total.piece is None:
            term, *value = (converted(self.term(arg), op.dtype) for arg in op.args)
            return total.variable + self.build.fold("sum", term * value[0] if value else term, self.along)
        weight = next(each.weight for each in self.form.outer if each.ref == total.ref)
        left = Matrix(self.term(weight), frozenset([self.lanes.row]), self.along)
        right, tf32 = self._walked_operand(total.ref, total.piece), self.kernel.contracts[total.ref].tf32
        return Dot(left, right, self.lanes.row, total.piece.lanes, total.variable, tf32)

    def _term(self, ref: Ref) -> Expr:
        """Zero past the end of the walk. A weight shares that work with the float32 that it is rounded from."""
        op, body = self.kernel.body[ref], self.kernel.body
        if self.mask is None or ref == self.form.exponential:
            return self.scores.value(ref)
        if isinstance(op, Cast) and body[op.args[0]].dtype.is_floating_point:
            return self.build.let("term", converted(self.term(op.args[0]), op.dtype))
        return self.build.let("term", where(self.mask, self.scores.value(ref), Literal(0, op.dtype)))

    # The maximum

    def _raise_top(self, totals: CarriedTotals, top: CarriedTotal) -> None:
        scores, (ref,) = self.scores, self.kernel.body[top.ref].args
        scores.define(ref, where(self.mask, scores.value(ref), totals.empty(top.ref)))
        totals.raise_top(self.build.fold("max", scores.known[ref], self.along))
        scores.known[top.ref] = top.variable

    def _raise_top_unscaled(self, totals: CarriedTotals, top: CarriedTotal) -> None:
        """For scores `x * scale` with a positive scale, this saves multiplying each of them.

        With `m` for the step's greatest x, the exponent is `(x - m) * scale + (m * scale - top)`. That is still exactly
        0 for the greatest score. `x * scale - top` in one instruction would not be, and can overflow for huge scores.
        """
        scaling, scores, let, log2_e = self.form.scaling, self.scores, self.build.let, float(LOG2_E)
        assert scaling is not None
        unscaled = scores.value(scaling.unscaled)
        greatest, at_greatest = self.build.fold("max", unscaled, self.along), scores.inner()
        at_greatest.known[scaling.unscaled] = greatest
        totals.raise_top(at_greatest.value(scaling.scaled))
        scores.known[top.ref] = top.variable
        offset = let("offset", (at_greatest.value(scaling.scaled) - at_least_finite(top.variable, top.dtype)) * log2_e)
        factor = let("factor", Primitive(scaling.name, (Literal(log2_e, top.dtype), scores.value(scaling.scale))))
        below = let("below", unscaled - at_least_finite(greatest, top.dtype))
        exponent = let("exponent", Primitive("fma", (below, factor, offset)))
        scores.define(scaling.exponential, Primitive("exp2", (exponent,), rough=True))
