"""Case splits that make sizes simpler, to be decided at launch.

Where it is unknown whether two sizes are equal or one of them is 1, there is a leaf for each outcome, in which the
broadcast is gone. Where a symbol is divided by a constant, there can be a leaf in which it divides exactly.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy

from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.sizes import Broadcast, BroadcastStep, FloorDiv, Size, normal

# Two unknown pairs of sizes make nine leaves. Past the limit there are just two: one where all the pairs are equal, and
# a general one that multiplies each stride by 0 or 1.
MOST_LEAVES = 16

Substitution = Mapping[sympy.Expr, Size]
Equation = tuple[Size, Size]


@dataclass(frozen=True)
class Leaf:
    substitutions: tuple[Substitution, ...] = ()  # to be applied in order
    new_symbols: Substitution = field(default_factory=dict)  # each with its value


@dataclass(frozen=True)
class BroadcastBranch:
    equations: tuple[Equation, ...]  # `then` is for when all of them hold
    then: BroadcastBranch | Leaf
    otherwise: BroadcastBranch | Leaf


def leaves_of(tree: BroadcastBranch | Leaf) -> Iterator[Leaf]:
    if isinstance(tree, Leaf):
        yield tree
    else:
        yield from leaves_of(tree.then)
        yield from leaves_of(tree.otherwise)


def _cases(expressions: Any, facts: Facts) -> list[tuple[Equation, Substitution]]:
    """The outcomes of one innermost undecided pair, equality first. For legal sizes, one of them holds."""
    steps = sizes.functions_in(expressions, BroadcastStep)
    pending = sizes.functions_in(expressions, Broadcast) or steps
    if not pending:
        return []
    pair = min(pending, key=lambda each: (len(each.atoms(Broadcast)), sizes.show(each)))
    a, b = map(normal, pair.args)
    is_broadcast = isinstance(pair, Broadcast)

    def case(equation: Equation, result: Size, stretched: Size | None) -> tuple[Equation, Substitution]:
        mapping: dict[sympy.Expr, Size] = {pair: result if is_broadcast else int(stretched is None)}
        for step in sorted(steps, key=sizes.show):
            if step.args[0] == stretched:
                mapping[step] = 0
            elif is_broadcast and step.args[1] == pair and normal(step.args[0]) in (a, b):
                mapping[step] = 1
        return equation, mapping

    cases = [case((a, b), a, None), case((a, 1), b, a), *([case((b, 1), a, b)] if is_broadcast else [])]
    return [each for each in cases if facts.equal(*each[0]) is not False] or cases[:1]


def _assuming(equation: Equation, mapping: Substitution) -> tuple[Substitution, ...]:
    return mapping, dict(Facts().with_equal(*equation).solved)


def _apply(expressions: Any, substitutions: tuple[Substitution, ...]) -> Any:
    for each in substitutions:
        expressions = sizes.substitute(expressions, each)
    return expressions


class _TooMany(Exception):
    pass


def broadcast_tree(expressions: tuple[Any, ...], facts: Facts) -> BroadcastBranch | Leaf:
    """`expressions` are scalars, in tuples to any depth."""
    count = 0

    def grow(expressions: Any, done: tuple[Substitution, ...]) -> BroadcastBranch | Leaf:
        nonlocal count
        tree: BroadcastBranch | Leaf | None = None
        for equation, mapping in reversed(_cases(expressions, facts)):
            more = _assuming(equation, mapping)
            subtree = grow(_apply(expressions, more), (*done, *more))
            tree = subtree if tree is None else BroadcastBranch((equation,), subtree, tree)
        if tree is None and (count := count + 1) > MOST_LEAVES:
            raise _TooMany
        return tree or Leaf(done)

    try:
        return grow(expressions, ())
    except _TooMany:
        equations: list[Equation] = []
        done: tuple[Substitution, ...] = ()
        while cases := _cases(expressions, facts):
            more = _assuming(*cases[0])
            equations, done, expressions = [*equations, cases[0][0]], (*done, *more), _apply(expressions, more)
        return BroadcastBranch(tuple(equations), Leaf(done), Leaf())


def division_tree(expressions: tuple[Any, ...]) -> BroadcastBranch | Leaf:
    """A leaf where each division of a symbol by a constant, such as `n // 2`, is exact, and one for the rest."""
    divisors: dict[sympy.Symbol, int] = {}
    for division in sorted(sizes.functions_in(expressions, FloorDiv), key=sizes.show):
        symbol, divisor = division.args[0].as_coeff_Add()[1], division.args[1]
        if symbol.is_Symbol and divisor.is_Integer and divisor > 1:
            divisors[symbol] = int(sympy.ilcm(divisors.get(symbol, 1), divisor))
    if not divisors:
        return Leaf()
    parts = {symbol: sizes.symbol(f"part of {symbol}") for symbol in divisors}
    exact = {symbol: sizes.mul(parts[symbol], divisor) for symbol, divisor in divisors.items()}
    values = {parts[symbol]: sizes.floordiv(symbol, divisor) for symbol, divisor in divisors.items()}
    equations = tuple((sizes.mod(symbol, divisor), 0) for symbol, divisor in divisors.items())
    return BroadcastBranch(equations, Leaf((exact,), values), Leaf())
