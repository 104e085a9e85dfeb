"""Find declared sizes that no trace is right for yet.

Conditions such as `h // 14 * (w // 14) == 1369` are beyond a solver, so they are evaluated on grids: for the variables
of each condition together, through each point that has been traced. Sizes that the search misses are refused at the
call, since each program checks its own conditions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import sympy

from fuser.frontend.export.arguments.space import Point, Variable
from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula

_GRID = 1 << 22  # A grid of up to this many points is searched in full.
_SPARSE_GRID = 1 << 15  # the number of points to sample from a larger one
_AXIS = 1 << 17  # values of one variable
_LARGEST = 1 << 31  # stands for the end of a range that has none
_PRODUCT_BITS = 48  # the most bits in a product of sampled sizes, since NumPy's integers wrap at 64
_FUNCTIONS: dict[str, Any] = {
    "+": numpy.add, "*": numpy.multiply, "-": numpy.subtract, "/": numpy.true_divide, "floordiv": numpy.floor_divide,
    "mod": numpy.mod, "min": numpy.minimum, "max": numpy.maximum, "==": numpy.equal, "!=": numpy.not_equal,
    "<": numpy.less, "<=": numpy.less_equal, ">": numpy.greater, ">=": numpy.greater_equal, "and": numpy.logical_and,
    "or": numpy.logical_or,
}  # fmt: skip
_UNARY: dict[str, Any] = {
    "not": numpy.logical_not, "float": numpy.float64, "int": numpy.trunc, "trunc": numpy.trunc, "floor": numpy.floor,
    "ceil": numpy.ceil, "round": numpy.rint, "sqrt": numpy.sqrt, "abs": numpy.abs,
}  # fmt: skip


def _evaluated(term: Formula, values: Mapping[str, Any]) -> Any:
    if not isinstance(term, tuple):
        return values[term] if isinstance(term, str) else term
    operator, operands = term[0], [_evaluated(each, values) for each in term[1:]]
    if operator in _FUNCTIONS:
        return functools.reduce(_FUNCTIONS[operator], operands)
    if operator in _UNARY:
        return _UNARY[operator](*operands)
    if operator in ("**", "if"):
        return numpy.float_power(*operands) if operator == "**" else numpy.where(*operands)

    def one(*numbers: Any) -> Any:
        try:
            return formula.evaluate((operator, *numbers), {})
        except (ArithmeticError, ValueError):
            return numpy.nan

    return numpy.asarray(numpy.frompyfunc(one, len(operands), 1)(*operands), dtype=float)


def _holds(conditions: Iterable[Formula], values: Mapping[str, Any]) -> Any:
    with numpy.errstate(all="ignore"):
        answers = sorted((_evaluated(each, values) for each in conditions), key=numpy.size)
    return functools.reduce(numpy.logical_and, answers, numpy.True_)


def _holds_exactly(conditions: Iterable[Formula], point: Point) -> bool:
    """As `_holds`, in Python's integers. A point that only an overflow left uncovered would be traced for ever."""
    try:
        return formula.evaluate(("and", True, *conditions), {symbol.name: size for symbol, size in point.items()})
    except (ArithmeticError, ValueError):
        return False


def _constants(term: Formula) -> Iterator[int]:
    if isinstance(term, tuple):
        yield from (found for each in term[1:] for found in _constants(each))
    elif not isinstance(term, str) and abs(term) < _LARGEST**2:
        yield abs(int(term))


@dataclass(frozen=True, eq=False)
class SizeRegion:
    """The sizes that meet all the conditions. `point` is among them."""

    point: Point
    conditions: Sequence[Formula]


class Coverage:
    def __init__(self, variables: Mapping[sympy.Symbol, Variable]) -> None:
        self.variables = variables
        self.regions: list[SizeRegion] = []
        self._covered: set[Any] = set()  # the grids that have been searched, and have no uncovered point

    def uncovered(self) -> Point | None:
        """Sizes that are in no region. It avoids 0 and 1 where it can, since a trace at those serves no other size."""
        groups = {frozenset(formula.names_in(each)) for region in self.regions for each in region.conditions}
        groups.add(frozenset().union(*groups))
        found: list[dict[sympy.Symbol, int]] = []
        for group in sorted(groups - {frozenset()}, key=lambda each: (len(each), sorted(each))):
            varied = [each for each in self.variables if each.name in group]
            for region in self.regions:
                fixed = {each: region.point[each] for each in self.variables if each not in varied}
                if (key := (group, *fixed.values())) not in self._covered:
                    if point := self._search(varied, fixed):
                        found.append(point)
                        break
                    self._covered.add(key)
            if found and min(found[-1].values()) > 1:
                break
        return min(found, key=lambda point: sum(max(2 - each, 0) for each in point.values()), default=None)

    def needed(self, regions: Sequence[SizeRegion]) -> list[SizeRegion]:
        """The regions, without any that the others cover between them. The first is always kept."""
        kept = list(regions)
        for region in regions[1:]:
            others = [each for each in kept if each is not region]
            values = {symbol.name: numpy.int64(each) for symbol, each in region.point.items()}
            if any(_holds(each.conditions, values) for each in others):
                rest = Coverage(self.variables)
                rest.regions = [*others, SizeRegion(region.point, [("not", ("and", True, *region.conditions))])]
                kept = kept if rest.uncovered() else others
        return kept

    def _search(self, varied: Sequence[sympy.Symbol], fixed: Point) -> dict[sympy.Symbol, int] | None:
        ranges = (self.variables[each] for each in varied)
        whole = math.prod(_LARGEST if each.high is None else each.high - each.low + 1 for each in ranges)
        count = _AXIS if whole <= _GRID or len(varied) == 1 else max(int(_SPARSE_GRID ** (1 / len(varied))), 2)
        axes = numpy.ix_(*(self._axis(each, count, 1 << (_PRODUCT_BITS // len(varied))) for each in varied))
        values = {symbol.name: each for symbol, each in (*fixed.items(), *zip(varied, axes))}
        left = numpy.ones([each.size for each in axes], dtype=bool)
        for region in self.regions:
            left &= ~_holds(region.conditions, values)
            if not left.any():
                return None
        # Near the example, sizes that are computed from these are unlikely to be 0 or 1 either.
        distance = sum(
            abs(axis - self.variables[symbol].example) + (2 - axis).clip(0) * _LARGEST * 4
            for symbol, axis in zip(varied, axes)
        )
        best = numpy.unravel_index(numpy.where(left, distance, numpy.iinfo(numpy.int64).max).argmin(), left.shape)
        point = {**fixed, **{symbol: int(axis.flat[index]) for symbol, axis, index in zip(varied, axes, best)}}
        return None if any(_holds_exactly(each.conditions, point) for each in self.regions) else point

    def _axis(self, symbol: sympy.Symbol, count: int, farthest: int = _LARGEST) -> Any:
        """The values to try for one variable.

        A range of over `count` is sampled: its least values, a spread of others, and those near conditions' constants.
        """
        variable = self.variables[symbol]
        low, high = variable.low, _LARGEST if variable.high is None else variable.high
        if high - low < count:
            return numpy.arange(low, high + 1)
        conditions = (each for region in self.regions for each in region.conditions)
        constants = {c for each in conditions if symbol.name in formula.names_in(each) for c in _constants(each)}
        near = [each + step for each in sorted(constants) for step in (-1, 0, 1)]
        suggested = [variable.example, *near, *(d for each in sorted(constants) for d in sympy.divisors(each))]
        spread = numpy.geomspace(max(low, 1), min(high, farthest), min(count // 8 + 2, 256)).round().astype(numpy.int64)
        end = low + max(count // 2, 1)
        rest = sorted({int(each) for each in (*spread, *suggested[:count]) if end <= each <= high})
        return numpy.concatenate([numpy.arange(low, end), numpy.array(rest, dtype=numpy.int64)])

    def extent(self, symbol: sympy.Symbol, regions: Iterable[SizeRegion]) -> tuple[int, int | None]:
        """The least and the greatest value that a variable has in these regions, on lines through their points."""
        variable, regions = self.variables[symbol], list(regions)
        if not any(symbol.name in formula.names_in(each) for region in regions for each in region.conditions):
            return variable.low, variable.high
        axis, ends = self._axis(symbol, _AXIS), []
        for region in regions:
            values = {each.name: value for each, value in region.point.items()} | {symbol.name: axis}
            inside = axis[numpy.broadcast_to(_holds(region.conditions, values), axis.shape)]
            ends += [region.point[symbol], *inside[:1], *inside[-1:]]
        return int(min(ends)), variable.high if max(ends) >= min(axis[-1], _LARGEST // 4) else int(max(ends))
