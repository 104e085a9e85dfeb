"""What is known about sizes. A question is answered True, False or None (unknown), and never wrongly."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import sympy

from fuser.symbolic import sizes
from fuser.symbolic.sizes import Broadcast, BroadcastStep, FloorDiv, Max, Min, Mod, Size, memoised, normal, sub

Answer: TypeAlias = bool | None
Interval: TypeAlias = tuple[float, float]  # integers, or an infinity

UNBOUNDED: Interval = (-math.inf, math.inf)


@dataclass(frozen=True)
class Facts:
    """Immutable, so that a group can carry its own and answers can be remembered."""

    ranges: frozenset[tuple[sympy.Symbol, Interval]] = frozenset()
    multiples: frozenset[tuple[sympy.Symbol, int]] = frozenset()
    solved: frozenset[tuple[sympy.Symbol, Size]] = frozenset()  # No solved symbol appears on a right-hand side.
    zeros: frozenset[Size] = frozenset()  # the differences of equal sizes that solve for no symbol
    broadcasts: frozenset[frozenset[Size]] = frozenset()

    @functools.cached_property
    def range_of(self) -> Mapping[sympy.Symbol, Interval]:
        return dict(self.ranges)

    def with_range(self, symbol: sympy.Symbol, low: float = 0, high: float = math.inf) -> Facts:
        known_low, known_high = self.range_of.get(symbol, UNBOUNDED)
        ranges = {**self.range_of, symbol: (max(low, known_low), min(high, known_high))}
        return replace(self, ranges=frozenset(ranges.items()))

    def with_multiple(self, symbol: sympy.Symbol, divisor: int) -> Facts:
        multiples = {**dict(self.multiples), symbol: math.lcm(divisor, self.divisor_of(symbol))}
        return replace(self, multiples=frozenset(multiples.items()))

    def with_equal(self, a: Size, b: Size, keep: Collection[sympy.Symbol] = ()) -> Facts:
        """Records `a == b`. If `b`, or else `a`, is a symbol that is not in `keep`, the other side replaces it."""
        a, b = self.simplify(a), self.simplify(b)
        for symbol, value in ((b, a), (a, b)):
            if isinstance(symbol, sympy.Symbol) and symbol not in keep and symbol not in sizes.symbols_of(value):
                solved = {old: sizes.substitute(known, {symbol: value}) for old, known in self.solved}
                return replace(self, solved=frozenset({**solved, symbol: value}.items()))
        return replace(self, zeros=self.zeros | {sub(a, b), sub(b, a)})

    def with_broadcastable(self, a: Size, b: Size) -> Facts:
        return replace(self, broadcasts=self.broadcasts | {frozenset((a, b))})

    def renamed(self, names: Mapping[sympy.Symbol, sympy.Symbol]) -> Facts:
        """The ranges and divisors of the given symbols alone, under their new names."""
        ranges, multiples = ((names[old], known) for old, known in self.ranges if old in names), self.multiples
        return Facts(frozenset(ranges), frozenset((names[old], known) for old, known in multiples if old in names))

    def divisor_of(self, symbol: sympy.Symbol) -> int:
        return dict(self.multiples).get(symbol, 1)

    def simplify(self, value: Any) -> Any:
        """A scalar, or nested tuples of them, without the solved symbols."""
        return sizes.substitute(value, dict(self.solved)) if self.solved else value

    def interval(self, size: Size) -> Interval:
        return (size, size) if isinstance(size, int) else _interval(self, size)

    def at_most(self, a: Size, b: Size) -> Answer:
        gap = sub(b, a)
        if isinstance(gap, int):
            return gap >= 0
        for form in dict.fromkeys((gap, self.simplify(gap))):
            if form in self.zeros or _nonnegative(self, form):
                return True
            if _nonnegative(self, sub(-1, form)):
                return False
        return None

    def less(self, a: Size, b: Size) -> Answer:
        return self.at_most(sizes.add(a, 1), b)

    def equal(self, a: Size, b: Size) -> Answer:
        if a == b:
            return True
        below, above = self.at_most(a, b), self.at_most(b, a)
        return False if below is False or above is False else below and above

    def broadcastable(self, a: Size, b: Size) -> Answer:
        answers = self.equal(a, b), self.equal(a, 1), self.equal(b, 1)
        if frozenset((a, b)) in self.broadcasts:
            return True
        return True if any(answers) else None if None in answers else False

    def divisible(self, a: Size, b: Size) -> Answer:
        # A symbol `n` that is known to be a multiple of 4 becomes `4 * n`, which puts the factor in plain view.
        exposed = {symbol: symbol * divisor for symbol, divisor in self.multiples}
        top, bottom = sizes.substitute(self.simplify((a, b)), exposed)
        if sizes.exact_quotient(top, bottom) is not None:
            return True
        if isinstance(b, int) and b > 0:
            constant, rest = sympy.sympify(top).as_coeff_Add()
            common = math.gcd(sizes.constant_factor(normal(rest)), b)
            if constant % common:
                return False
        return False if self.less(0, a) and self.less(a, b) else None

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else sizes.minimum(a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        return b if self.at_most(a, b) else a if self.at_most(b, a) else sizes.maximum(a, b)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor(a: float, b: float) -> float:
    """`a // b` for a positive `b`, either of which may be infinite."""
    return a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b


@memoised
def _interval(facts: Facts, size: sympy.Expr) -> Interval:
    if size.is_Symbol:
        return facts.range_of.get(size, UNBOUNDED)
    if not size.is_integer or isinstance(size, sizes.HostFunction):
        return UNBOUNDED
    parts = [facts.interval(normal(arg)) for arg in size.args]
    lows, highs = zip(*parts)
    if size.is_Add:
        return sum(lows), sum(highs)
    if size.is_Mul:
        return functools.reduce(_times, parts)
    if size.is_Pow:
        return functools.reduce(_times, [parts[0]] * int(size.exp))
    if isinstance(size, Min):
        return min(lows), min(highs)
    if isinstance(size, Max):
        return max(lows), max(highs)
    if isinstance(size, Broadcast):
        return max(lows) if max(lows) > 1 or min(lows) > 0 else min(lows), max(highs)
    if isinstance(size, BroadcastStep):
        return 0, 1
    if lows[1] < 0:
        return UNBOUNDED
    # A divisor of zero has no result to bound.
    divisors = max(lows[1], 1), max(highs[1], 1)
    if isinstance(size, Mod):
        return 0, min(divisors[1] - 1, highs[0] if lows[0] >= 0 else math.inf)
    return min(_floor(lows[0], d) for d in divisors), max(_floor(highs[0], d) for d in divisors)


@memoised
def _nonnegative(facts: Facts, size: Size, depth: int = 3) -> bool:
    if facts.interval(size)[0] >= 0:
        return True
    if isinstance(size, int) or not size.is_integer:
        return False
    if _positive_from_lower_bounds(facts, size):
        return True
    return depth > 0 and any(
        all(_nonnegative(facts, normal(bound), depth - 1) for bound in bounds) for bounds in _relaxations(size)
    )


def _positive_from_lower_bounds(facts: Facts, size: sympy.Expr) -> bool:
    """Write each factor as its lower bound plus something non-negative; is every coefficient then non-negative?"""
    factors = {
        factor.as_base_exp()[0]
        for term in sympy.Add.make_args(size)
        for factor in sympy.Mul.make_args(term)
        if not factor.is_Number
    }
    lows = {factor: facts.interval(factor)[0] for factor in factors}
    if -math.inf in lows.values():
        return False
    shifted = size.xreplace({factor: int(low) + sympy.Dummy() for factor, low in lows.items()})
    return all(coefficient >= 0 for coefficient in sympy.expand(shifted).as_coefficients_dict().values())


def _relaxations(size: sympy.Expr) -> Iterator[list[sympy.Expr]]:
    """Lists of simpler sizes; if all of one list are non-negative, so is `size`."""
    for term in sympy.Add.make_args(size):
        weight, function = term.as_coeff_Mul()
        rest = size - term
        if isinstance(function, Min | Max):
            cases = [rest + weight * arg for arg in function.args]
            needs_all = (weight > 0) == isinstance(function, Min)
            yield from [cases] if needs_all else ([case] for case in cases)
        elif isinstance(function, FloorDiv) and function.args[1].is_Integer and function.args[1] > 0:
            top, bottom = function.args
            # The size is an integer, so it is enough that it exceeds -1.
            yield [rest * bottom + weight * (top - (bottom - 1 if weight > 0 else 0)) + bottom - 1]
