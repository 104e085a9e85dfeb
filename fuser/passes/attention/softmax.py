"""Rewrite the exits of a softmax so that one walk over the scores serves them all. Only rounding changes.

As written, a softmax needs the scores `s` three times: for their maximum, for the total, and for the product. But for
any `c` that is the same along a row,

    exp(s - c) = exp(s - top) * exp(top - c),   where top is the greatest s, or the least finite float if that is more

and the second factor can be applied after a sum or a product, as can a division by the total. A kernel then keeps `top`
as a running maximum, and rescales its sums when that grows. A row with no finite score still comes out as in eager,
since its sums are 0 and its factor is `exp(top - c)` for the user's own `c`.

Backward sums `weights * (gradient @ values.mT)` along each row. That equals a sum of `gradient * (weights @ values)`,
which is forward's result, and so needs no scores at all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.movement import MOVEMENT, Point
from fuser.graph.uses import Users
from fuser.passes.attention.factors import Factor, Factoring, FactorRole
from fuser.passes.attention.places import Placed, in_operand, in_result, keeps_elements, rearranged
from fuser.passes.attention.scores import Exit, Scores, Side, dimensions_taken
from fuser.passes.rewriting import Rewriter
from fuser.symbolic.index import Index


class SoftmaxRewriter:
    def __init__(self, graph: Graph, scores: Scores, side: Side, users: Users) -> None:
        """`users` has forward's nodes only."""
        self.b, self.scores, self.users = Rewriter(graph), scores, users
        self.factoring = Factoring(scores, side)
        self.exits = [each for each in scores.exits if each.side is side]
        self.tops: dict[Placed, Placed] = {}  # for some scores, their maximum
        self.maximised: set[Value] = set()  # the scores whose maximum the user's own code takes

    def rewrite(self, late: set[Node], position: dict[Node, int]) -> dict[Node, list[Node]]:
        """Each rewritten exit becomes a copy of a new value. Returns the nodes to put before it."""
        exits = sorted(self.exits, key=lambda each: position[each.node])
        factors = {each: list(self.factoring.of(self.scores.placed(each.operand))) for each in exits}
        products = [each for each in exits if each.node.op == "contract" and each.node not in late]
        before, rewritten = {}, {}
        for exit_ in exits:
            self.b.origin = exit_.node.origin
            if exit_.node.attrs.get("kind") == "max":
                new = None if exit_.node in late else self.maximum(exit_)
            elif exit_.node in late:
                found = (self.from_result(exit_, factors[exit_], each, factors[each]) for each in products)
                new = next(filter(None, found), None) if exit_.node.op == "reduce" else None
            else:
                new = self.in_one_walk(exit_, factors[exit_])
            if new is not None:
                before[exit_.node], rewritten[exit_.node], self.b.graph.nodes = self.b.graph.nodes, new, []
        for node, new in rewritten.items():
            node.op, node.inputs, node.attrs = "reshape", (new,), {}
        return before

    def at(self, placed: Placed, to: Point, like: Value, dtype: torch.dtype) -> Value:
        """`placed` in the layout of `like`, whose elements are at `to`."""
        value, now = placed.value, self.scores.now
        if value.node and value.op == "full":
            return self.b.cast(self.b.pure("full", [], like.shape, value.dtype, like.device, **value.node.attrs), dtype)
        return rearranged(self.b, Placed(self.b.cast(value, dtype), now(placed.at)), now(to), like.shape)

    def with_row_factors(self, total: Value, to: Point, factors: Sequence[Factor], scale: Value | None = None) -> Value:
        """The factors are multiplied together first, since some may be huge and others tiny."""
        b, ordered = self.b, sorted(factors, key=lambda factor: factor.role is FactorRole.ZERO_IF)
        scale = scale or b.full(total.shape, 1.0, total.dtype, total.device)
        for role, placed in (factor for factor in ordered if factor.role is not FactorRole.ZERO_IF):
            if role is FactorRole.NEGATED:
                scale = b.neg(scale)
            else:
                scale = (b.mul if role is FactorRole.TIMES else b.div)(scale, self.at(placed, to, total, total.dtype))
        total = b.mul(total, scale)
        for _, placed in (factor for factor in ordered if factor.role is FactorRole.ZERO_IF):
            total = b.where(self.at(placed, to, total, torch.bool), 0, total)
        return total

    # Forward

    def unshifted(self, placed: Placed) -> tuple[Placed, list[Placed]]:
        """`s` and each `c`, for a value that is `s - c - ...`."""
        shifts: list[Placed] = []
        while (placed := self.factoring.source(placed, may_round=False)).value.op == "sub" and placed.value.node:
            scores, shift = (Placed(operand, placed.at) for operand in placed.value.node.inputs)
            if not self.factoring.is_of_the_row(shift := self.factoring.source(shift, may_round=False)):
                break
            placed, shifts = scores, [*shifts, shift]
        return placed, shifts[::-1]

    def top_of(self, scores: Placed) -> Placed:
        at, walked = self.scores.now(scores.at), self.scores.axes(self.factoring.side)
        key = next((known for known in self.tops if known.value is scores.value), scores)
        if key not in self.tops:
            dims = tuple(dim for dim, index in enumerate(at) if index.axes & walked)
            kept = [size for dim, size in enumerate(scores.value.shape) if dim not in dims]
            top = self.b.pure("reduce", [self.b.widen(scores.value)], kept, kind="max", axes=dims)
            self.tops[key] = Placed(top, tuple(index for dim, index in enumerate(at) if dim not in dims))
        return self.tops[key]

    def can_take_top(self, scores: Placed) -> bool:
        """Whether the side is whole dimensions of it."""
        walked = self.scores.axes(self.factoring.side)
        dimensions = (index.axes for index in self.scores.now(scores.at))
        return scores.value in self.scores and all(axes <= walked or axes.isdisjoint(walked) for axes in dimensions)

    def shifted(self, value: Value, to: Point, shifts: Sequence[Placed]) -> Value:
        for shift in shifts:
            value = self.b.sub(value, self.at(shift, to, value, value.dtype))
        return value

    def maximum(self, exit_: Exit) -> Value | None:
        """max(s - c) = max(s) - c"""
        scores, shifts = self.unshifted(self.scores.placed(exit_.operand))
        if not self.can_take_top(scores):
            return None
        self.maximised.add(scores.value)
        result = self.scores.result_of(exit_, Index())
        return self.shifted(
            self.at(self.top_of(scores), result.at, result.value, result.value.dtype), result.at, shifts
        )

    def in_one_walk(self, exit_: Exit, factors: Sequence[Factor]) -> Value | None:
        b, node, operand = self.b, exit_.node, self.scores.placed(exit_.operand)
        of_row = [
            each for each in factors if each.role is not FactorRole.TIMES or self.factoring.is_of_the_row(each.placed)
        ]
        others = [each.placed for each in factors if each not in of_row]
        exponentials = [each for each in others if each.value in self.scores]
        match exponentials:
            case [Placed(Value(node=Node(op="exp" | "exp_nonpositive", inputs=(exponent,))), at)]:
                scores, shifts = self.unshifted(Placed(exponent, at))
            case _:
                return None
        # In `exp(scores) * mask`, the greatest score may be a hidden one, beside which the others would underflow.
        may_hide_the_top = len(others) > 1 and not (shifts and scores.value in self.maximised)
        if may_hide_the_top or not self.can_take_top(scores):
            return None
        top, wide = self.top_of(scores), dtypes.wide(scores.value.dtype)
        least = b.full(top.value.shape, torch.finfo(wide).min, wide, top.value.device)
        top = Placed(b.pure("maximum", [top.value, least], least.shape, running=True), top.at)
        weights = b.exp_nonpositive(self.shifted(b.widen(scores.value), scores.at, [top]))
        working = dtypes.wide(operand.value.dtype)
        weights = self.at(Placed(weights, scores.at), operand.at, operand.value, working)
        for other in (each for each in others if each not in exponentials):
            weights = b.mul(weights, self.at(other, operand.at, weights, working))
        operands = [b.narrow(weights, each.dtype) if each is operand.value else each for each in node.inputs]
        total = b.pure(node.op, operands, node.output.shape, working, **node.attrs)

        column = (
            Index.of(self.scores.route.new_axis(node.output.shape[-1 - exit_.position]))
            if node.op == "contract"
            else Index()
        )
        to = self.scores.result_of(exit_, column).at
        scale = b.exp(self.shifted(self.at(top, to, total, working), to, shifts))
        return b.narrow(self.unless_empty(self.with_row_factors(total, to, of_row, scale)), node.output.dtype)

    def unless_empty(self, result: Value) -> Value:
        """A sum over no keys is 0, whatever the row's factors are."""
        b, length = self.b, self.scores.first.output.shape[self.factoring.side.value]
        if b.facts.less(0, length):
            return result
        return b.where(b.eq(b.full((), length, torch.int64, result.device), 0), 0, result)

    # Backward

    def from_result(
        self, exit_: Exit, factors: Sequence[Factor], forward: Exit, weights: Sequence[Factor]
    ) -> Value | None:
        """The sum `exit_`, if its factors are `forward`'s weights, a product with its values, and row factors."""
        b, identity, scores = self.b, self.factoring.identity, self.scores
        wanted, rest = Counter(map(identity, weights)), []
        for factor in factors:
            wanted[key := identity(factor)] -= 1
            rest += [factor] if wanted[key] < 0 else []
        of_row = [
            each for each in rest if each.role is not FactorRole.TIMES or self.factoring.is_of_the_row(each.placed)
        ]
        match [each.placed for each in rest if each not in of_row]:
            case [Placed(Value(node=Node(op="contract") as product), at)] if not +wanted and product in scores.products:
                *batch, row, column = scores.now(at)
            case _:
                return None
        left, right = product.inputs
        depth = Index.of(scores.route.new_axis(left.shape[-1]))
        gradient, values = Placed(left, (*batch, row, depth)), Placed(right, (*batch, depth, column))
        if row.axes & scores.axes(self.factoring.side):
            gradient, values = values, gradient
        if self.origin_of(values) != self.origin_of(self.values_of(forward, depth)):
            return None
        result, working = self.furthest(scores.result_of(forward, depth)), exit_.node.output.dtype
        terms = b.mul(b.cast(result.value, working), self.at(gradient, result.at, result.value, working))
        kept = scores.result_of(exit_, Index())
        to = (*kept.at, depth)
        terms = rearranged(b, Placed(terms, scores.now(result.at)), scores.now(to), (*kept.value.shape, left.shape[-1]))
        return self.with_row_factors(b.reduce("sum", terms, [terms.rank - 1]), kept.at, of_row)

    def values_of(self, exit_: Exit, column: Index) -> Placed:
        """A product's operand that is not the scores."""
        at = self.scores.at(exit_.operand)
        (taken,) = dimensions_taken(exit_)
        matrix = (column, at[taken]) if exit_.position else (at[taken], column)
        return Placed(exit_.node.inputs[1 - exit_.position], (*at[:-2], *matrix))

    def origin_of(self, placed: Placed) -> Placed:
        value, at = placed.value, self.scores.now(placed.at)
        while (node := value.node) and node.op in MOVEMENT:
            value, at = node.inputs[0], in_operand(node, at, self.scores.route)
        return Placed(value, at)

    def furthest(self, placed: Placed) -> Placed:
        """The last layout that forward gives it, which is the one that is in memory anyway."""
        while len(users := self.users.get(placed.value, [])) == 1 and keeps_elements(users[0]):
            if (at := in_result(users[0], self.scores.now(placed.at), self.scores.route)) is None:
                break
            placed = Placed(users[0].output, at)
        return placed
