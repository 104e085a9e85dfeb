"""Trace an entry point until its declared sizes are covered.

A trace is right for the sizes that meet its guards. Wherever some are left over, the model is traced again at one of
them, and that is one more case. A trace that fails has guards too, which tell the sizes that are left out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from fuser.aot.capture import Captured, Exported, Model
from fuser.aot.coverage import Coverage, Region
from fuser.aot.retrace import Retraced, retrace
from fuser.aot.space import Point, renamed
from fuser.aot.state import AttributesAreState
from fuser.aot.strides import Layout, layouts_for
from fuser.aot.torch_private import failing_quietly
from fuser.aot.tracing.torch_private import Tracing
from fuser.aot.weight_table import Held, WeightTable
from fuser.formulas import folded
from runtime import formula
from runtime.archive.calling import operand_name
from runtime.errors import CompilerError, UnsupportedError, UsageError
from runtime.formula import Formula
from runtime.program import Require

# Each case is compiled, so these bound the time and the file for a model that is another graph at every size.
MOST_TRACES, MOST_OPS, FEWEST_TRACES = 128, 20_000, 16
# In a larger model than this, it does not pay to trace each way in which dimensions with no name could broadcast.
_MOST_OPS_UNTIED = 50


@dataclass
class Case:
    point: Point
    tracing: Tracing
    values: Mapping[sympy.Symbol, object]
    layouts: Mapping[int, Layout]
    layout: Formula = True  # the condition on the operands' strides
    when: Formula = True  # that, and the condition on their sizes

    captured: Captured = None  # type: ignore[assignment]
    weights: Mapping[str, Sequence[Held]] = None  # type: ignore[assignment]
    retraced: Retraced = None  # type: ignore[assignment]
    conditions: Sequence[torch.SymBool] = ()  # what its program is to check, beyond its symbols' ranges


@dataclass(frozen=True)
class Cases:
    traced: Sequence[Case]
    ranges: Mapping[str, tuple[int, int | None]]
    conditions: tuple[str, ...]  # what else all of them need, for the reader
    requires: tuple[Require, ...]


@dataclass(frozen=True)
class _Failure:
    point: Point
    where: sympy.Basic  # the last thing that was found out about the sizes
    error: Exception


class Tracer:
    """The model is run at its example at once. It is traced further only when the weights' layouts are chosen."""

    def __init__(self, name: str, origin: Model | Exported, table: WeightTable) -> None:
        self.name, self.origin, self.space, self.table = name, origin, origin.space, table
        self.left_out: list[str] = []  # what to tell the user
        self._failures: list[_Failure] = []
        self._traces = self._ops = 0
        self.first = self._capture(self._begin(self.space.example, {}))

    def _begin(self, point: Point, layouts: Mapping[int, Layout]) -> Case:
        tracing = Tracing()
        return Case(point, tracing, self.space.values(tracing, point), layouts)

    def _capture(self, case: Case) -> Case:
        self._traces += 1
        case.captured = self.origin.capture(case.tracing, case.point, case.values, case.layouts)
        case.weights = self.table.held_by(self.name, case.captured)
        self._ops += len(case.captured.program.graph.nodes)
        return case

    def _retrace(self, case: Case) -> Case:
        leaves = self.space.stand_ins(case.tracing, case.values, case.layouts, on_cpu=True)
        case.retraced = retrace(case.captured, case.weights, case.tracing, leaves)
        case.conditions = case.tracing.conditions()
        return case

    def cases(self) -> Cases:
        self._tie(self._retrace(self.first))
        seen: dict[int, bool] = {}
        found = self._cover(Coverage(self.space.free), self.first, {})
        while (now := _layouts_seen(seen, (case for case, _ in found))) != seen:
            seen, found, self._failures = now, [], []
            for layouts, condition in self._layouts(seen):
                for case, region in self._cover(Coverage(self.space.free), None, layouts):
                    case.layout = condition
                    found.append((case, region))
        if not found:
            raise self._failures[0].error
        return self._summary(found, seen)

    def _layouts(self, seen: Mapping[int, bool]) -> Iterator[tuple[dict[int, Layout], Formula]]:
        choices = (layouts_for(self.space.leaves[leaf], self._operand(leaf), only) for leaf, only in seen.items())
        for chosen in itertools.islice(itertools.product(*choices), FEWEST_TRACES):
            yield dict(zip(seen, (layout for layout, _ in chosen))), folded("and", *(each for _, each in chosen))

    def _operand(self, leaf: int) -> str:
        return operand_name(self.origin.operands.index(leaf))

    def _tie(self, first: Case) -> None:
        """`Dim.AUTO` asks tracing whether a size can change, and `Dim.DYNAMIC` which others it is equal to."""
        environment, variables = first.tracing.environment, self.space.variables
        asked = {
            symbol for each in environment.models_answers if isinstance(each, sympy.Eq) for symbol in each.free_symbols
        }
        is_large = len(first.captured.program.graph.nodes) > _MOST_OPS_UNTIED
        for symbol, variable in variables.items():
            size = environment.replace(symbol)
            if variable.kind == "named" or size == symbol or not size.free_symbols <= variables.keys():
                continue
            if variable.kind == "auto" and symbol not in asked if size.is_Integer else is_large:
                self.space.ties[symbol] = size

    def _cover(
        self, coverage: Coverage, first: Case | None, layouts: Mapping[int, Layout]
    ) -> list[tuple[Case, Region]]:
        """`first` is the trace at the example, if there is one already."""
        found: list[tuple[Case, Region]] = []
        point: Point | None = self.space.example
        while point is not None:
            if self._traces >= MOST_TRACES or (self._traces >= FEWEST_TRACES and self._ops > MOST_OPS):
                reason = f"the model has been traced for {self._traces} cases, which is the limit"
                self._failures.append(_Failure(point, sympy.false, UnsupportedError(reason)))
                break
            case = first or self._begin(point, layouts)
            try:
                if not first:
                    with failing_quietly():
                        self._retrace(self._capture(case))
            except (AttributesAreState, CompilerError):
                raise
            except Exception as error:
                coverage.regions.append(self._failed(case, error))
            else:
                coverage.regions.append(region := self._region(case, case.tracing.assumptions()))
                found.append((case, region))
            first, point = None, coverage.uncovered()
        needed = coverage.needed([region for _, region in found])
        return [(case, region) for case, region in found if region in needed]

    def _region(self, case: Case, guards: Sequence[sympy.Basic]) -> Region:
        constants = [sympy.Eq(each, case.values[each]) for each in self.space.free if type(case.values[each]) is int]
        own = [each for each in guards if each.free_symbols <= self.space.variables.keys()]
        conditions = [each for each in map(self.space.formula, [*constants, *own]) if each is not True]
        values = {symbol.name: value for symbol, value in case.point.items()}
        if not formula.evaluate(folded("and", *conditions), values):
            raise CompilerError(f"the trace at {self._shown(case.point)} is not right for those very sizes")
        return Region(case.point, list(dict.fromkeys(conditions)))

    def _failed(self, case: Case, error: Exception) -> Region:
        """Sizes that differ may still broadcast, so the failure tells nothing of a size of 1 that it did not have."""
        environment = case.tracing.environment
        last = environment.last_answer
        last = last if last.free_symbols <= self.space.variables.keys() else sympy.true
        sizes = [each for each in self.space.free if each in last.free_symbols and case.point[each] > 1]
        self._failures.append(_Failure(case.point, last, error))
        guards = [*case.tracing.assumptions(), *environment.unguarded, last]
        return self._region(case, [*guards, *(each > 1 for each in sizes)])

    def _shown(self, point: Point) -> str:
        return ", ".join(f"{each.name} = {point[symbol]}" for symbol, each in self.space.free.items())

    def _summary(self, found: Sequence[tuple[Case, Region]], seen: Mapping[int, bool]) -> Cases:
        space, coverage = self.space, Coverage(self.space.free)
        coverage.regions += [region for _, region in found]
        extents = {symbol: coverage.extent(symbol, coverage.regions) for symbol in space.free}
        self._report(extents, coverage.regions)
        bound: dict[str, Formula] = {}
        sources: list[tuple[str, Formula]] = []
        ranges: list[Require] = []
        for symbol, variable in space.free.items():
            leaf, dim, factor, offset = space.source_of(symbol)
            source, name = f"argument {space.labels[leaf]!r}", self._operand(leaf)
            sources.append((f"size {dim} of {source}", ("size", name, dim)) if variable.is_size else (source, name))
            size = folded("+", sources[-1][1], -offset)
            value = bound[symbol.name] = size if factor == 1 else ("floordiv", size, factor)
            low, high = extents[symbol]
            inside = folded("and", (">=", value, low), True if high is None else ("<=", value, high))
            ranges.append(_require(inside, f"{variable.name} must range {_range(low, high)}", sources[-1:]))
        for case, region in found:
            case.when = folded("and", case.layout, *(formula.substitute(each, bound) for each in region.conditions))
        common = set.intersection(*({str(each) for each in case.conditions} for case, _ in found))
        conditions = tuple(renamed(each, space.names) for each in sorted(common))
        labels = " and ".join(repr(space.labels[leaf]) for leaf in seen)
        strides = f"the model's result depends on the strides of {labels}; make them contiguous, or as the example's"
        sizes = f"the model was traced for sizes where {' and '.join(conditions)}" if conditions else _NO_CASE
        requires = (
            *ranges,
            _require(folded("or", *dict.fromkeys(case.layout for case, _ in found)), strides, ()),
            _require(False, sizes, sources),
        )
        dimensions = {space.variables[symbol].name: each for symbol, each in extents.items()}
        return Cases([case for case, _ in found], dimensions, conditions, requires)

    def _report(self, extents: Mapping[sympy.Symbol, tuple[int, int | None]], regions: Sequence[Region]) -> None:
        """Nothing is said of a size of 0 that the model itself refuses, which a plain `Dim` allows unasked."""
        variables, told = self.space.variables, dict[str, str]()
        for failure in self._failures:
            point, is_ours = failure.point, isinstance(failure.error, UnsupportedError)
            lines = str(failure.error.__cause__ or failure.error).strip().splitlines() or [type(failure.error).__name__]
            reason = renamed(str(failure.error) if is_ours else lines[0], self.space.names)
            if not is_ours and any(variables[each].is_size and not point[each] for each in extents):
                continue
            outside = [each for each, (low, high) in extents.items() if not low <= point[each] <= (high or math.inf)]
            for symbol in outside:
                variable, (low, high) = variables[symbol], extents[symbol]
                if not is_ours and variable.kind != "auto" and max(low, 2) == high and point[symbol] > 1:
                    raise UsageError(
                        f"torch.export refused the model or its dynamic sizes: {variable.name} can only be {high}; "
                        f"dimensions that change together must all be declared dynamic: {reason}"
                    ) from failure.error
                told.setdefault(f"the model lets {variable.name} range only {_range(low, high)}", reason)
            if not outside and (is_ours or any(variables[each].kind == "named" for each in extents)):
                small = [f"{variables[each].name} is {point[each]}" for each in extents if point[each] < 2]
                last = [renamed(str(failure.where), self.space.names)] * bool(failure.where.free_symbols)
                where = f" where {' and '.join(small + last)}," * bool(small or last) or ","
                told.setdefault(f"the program leaves out sizes{where} such as {self._shown(point)}", reason)
        self.left_out = [f"{what}: {reason}" for what, reason in told.items()]


_NO_CASE = "the model could not be traced for these sizes"


def _layouts_seen(seen: Mapping[int, bool], cases: Iterator[Case]) -> dict[int, bool]:
    found = dict(seen)
    for leaf, only_contiguity in (pair for each in cases for pair in each.captured.sees_layouts.items()):
        found[leaf] = found.get(leaf, True) and only_contiguity
    return found


def _range(low: int, high: int | None) -> str:
    return f"from {low} to {'any size' if high is None else high}"


def _require(condition: Formula, message: str, sources: Sequence[tuple[str, Formula]]) -> Require:
    return Require(condition, message.replace("{", "{{").replace("}", "}}"), (), tuple(sources), "")
