"""Trace an entry point until its declared sizes are covered.

A trace is right for the sizes that meet its guards. Wherever some are left over, the model is traced again at one of
them, and that is one more case. A trace that fails has guards too, which tell the sizes that are left out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from fuser.frontend.export.arguments.coverage import Coverage, SizeRegion
from fuser.frontend.export.arguments.space import Point
from fuser.frontend.export.arguments.strides import Layout, layouts_for
from fuser.frontend.export.state.keeping import AttributesAreState
from fuser.frontend.export.tracing.capture import Captured, Exported, Model
from fuser.frontend.export.tracing.retrace import Retraced, retrace
from fuser.frontend.export.tracing.weight_table import Held, WeightTable
from fuser.graph.formulas import folded
from fuser.runtime.archive.trees import operand_name
from fuser.runtime.errors import CompilerError, UnsupportedError
from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula
from fuser.torch_private.export_tracing import Tracing
from fuser.torch_private.patches import failing_quietly

# Each case is compiled, so these bound the time and the file for a model that is another graph at every size.
MOST_TRACES, MOST_OPS, FEWEST_TRACES = 128, 20_000, 16
# Two unnamed dimensions that meet in an op make three cases: equal, or either one 1. Past these limits, dimensions that
# the example has equal are taken to be always equal.
_MOST_OPS_UNTIED, _MOST_PAIRS_UNTIED = 50, 2


@dataclass(frozen=True)
class Case:
    captured: Captured
    retraced: Retraced
    conditions: Sequence[torch.SymBool]  # what its program is to check, beyond its symbols' ranges
    region: SizeRegion
    layout: Formula = True  # the condition on the operands' strides


@dataclass(frozen=True)
class FailedTrace:
    point: Point
    where: sympy.Basic  # the last thing that was found out about the sizes
    error: Exception


class _Trace:
    """One attempt, at some sizes and layouts. If `capture` or `retrace` fails, its guards say at which sizes."""

    captured: Captured
    weights: Mapping[str, Sequence[Held]]

    def __init__(self, origin: Model | Exported, point: Point, layouts: Mapping[int, Layout]) -> None:
        self.origin, self.space, self.point, self.layouts = origin, origin.space, point, layouts
        self.tracing = Tracing()
        self.values = self.space.values(self.tracing, point)

    def capture(self, entry: str, table: WeightTable) -> None:
        self.captured = self.origin.capture(self.tracing, self.point, self.values, self.layouts)
        self.weights = table.held_by(entry, self.captured)

    def retrace(self) -> Retraced:
        leaves = self.space.stand_ins(self.tracing, self.values, self.layouts, on_cpu=True)
        return retrace(self.captured, self.weights, self.tracing, leaves)

    def case(self, retraced: Retraced) -> Case:
        return Case(self.captured, retraced, self.tracing.conditions(), self._region(self.tracing.assumptions()))

    def failure(self, error: Exception) -> tuple[FailedTrace, SizeRegion]:
        """The failure, and the sizes at which the model is taken to fail alike.

        A mismatch of two sizes says nothing about a size of 1, which may broadcast. So the region leaves that out.
        """
        environment = self.tracing.environment
        last = environment.last_answer
        last = last if last.free_symbols <= self.space.variables.keys() else sympy.true
        large = [each > 1 for each in self.space.free if each in last.free_symbols and self.point[each] > 1]
        guards = [*self.tracing.assumptions(), *environment.unguarded, last, *large]
        return FailedTrace(self.point, last, error), self._region(guards)

    def _region(self, guards: Sequence[sympy.Basic]) -> SizeRegion:
        space, values = self.space, self.values
        constants = [sympy.Eq(each, values[each]) for each in space.free if type(values[each]) is int]
        own = [each for each in guards if each.free_symbols <= space.variables.keys()]
        conditions = [each for each in map(space.formula, [*constants, *own]) if each is not True]
        if not formula.evaluate(folded("and", *conditions), {each.name: size for each, size in self.point.items()}):
            raise CompilerError(f"the trace at {space.shown(self.point)} is not right for those very sizes")
        return SizeRegion(self.point, list(dict.fromkeys(conditions)))

    def fixes_a_wide_range(self) -> bool:
        """Whether the model took a size as a Python number, and there are too many such numbers to trace each."""
        return any(
            self.tracing.resolved(symbol).is_Integer
            for symbol, each in self.space.free.items()
            if each.high is None or each.high - each.low >= MOST_TRACES
        )


class Tracer:
    """The model is run at its example at once. It is traced further only when the weights' layouts are chosen."""

    def __init__(self, name: str, origin: Model | Exported, table: WeightTable) -> None:
        self.name, self.origin, self.space, self.table = name, origin, origin.space, table
        self.failures: list[FailedTrace] = []
        self.sees_layouts: dict[int, bool] = {}  # of all the cases together
        self.first = _Trace(origin, self.space.example, {})
        self.first.capture(name, table)
        self._traces = self._ops = self._fixed = 0

    def cases(self) -> list[Case]:
        retraced = self.first.retrace()
        self._tie()
        found = self._cover(self.first.case(retraced), {})
        while self._note_layouts(found):
            self.failures = []
            found = [replace(case, layout=when) for each, when in self._layouts() for case in self._cover(None, each)]
        if not found:
            raise self.failures[0].error
        return found

    def _note_layouts(self, cases: Sequence[Case]) -> bool:
        """Records which arguments' strides these cases can observe. Returns whether any of that is new."""
        seen, before = self.sees_layouts, dict(self.sees_layouts)
        for leaf, only_contiguity in (pair for each in cases for pair in each.captured.sees_layouts.items()):
            seen[leaf] = seen.get(leaf, True) and only_contiguity
        return seen != before

    def _layouts(self) -> Iterator[tuple[dict[int, Layout], Formula]]:
        seen = self.sees_layouts
        choices = (layouts_for(self.space.leaves[leaf], self.operand(leaf), only) for leaf, only in seen.items())
        for chosen in itertools.islice(itertools.product(*choices), FEWEST_TRACES):
            yield dict(zip(seen, (layout for layout, _ in chosen))), folded("and", *(each for _, each in chosen))

    def operand(self, leaf: int) -> str:
        """What formulas call a leaf of the arguments."""
        return operand_name(self.origin.operands.index(leaf))

    def _tie(self) -> None:
        """Fix the unnamed dimensions that the first trace found to be constant (`Dim.AUTO` only) or equal to others."""
        environment, variables = self.first.tracing.environment, self.space.variables
        equalities = (each for each in environment.models_answers if isinstance(each, sympy.Eq))
        asked = {symbol for each in equalities for symbol in each.free_symbols}
        pairs = sum(
            size != each and not size.is_Integer for each in variables for size in [self.first.tracing.resolved(each)]
        )
        is_large = len(self.first.captured.program.graph.nodes) > _MOST_OPS_UNTIED or pairs > _MOST_PAIRS_UNTIED
        for symbol, variable in variables.items():
            size = self.first.tracing.resolved(symbol)
            if variable.kind == "named" or size == symbol or not size.free_symbols <= variables.keys():
                continue
            is_fixed = size.is_Integer and variable.kind == "auto" and symbol not in asked
            if is_fixed or (is_large and not size.is_Integer):
                self.space.ties[symbol] = size

    def _cover(self, first: Case | None, layouts: Mapping[int, Layout]) -> list[Case]:
        """`first` is the case of the example, if there is one already."""
        coverage, found = Coverage(self.space.free), [first] if first else []
        coverage.regions += [each.region for each in found]
        while (point := coverage.uncovered() if coverage.regions else self.space.example) is not None:
            if reason := self._reason_to_stop():
                self.failures.append(FailedTrace(point, sympy.false, UnsupportedError(reason)))
                break
            trace, self._traces = _Trace(self.origin, point, layouts), self._traces + 1
            try:
                with failing_quietly():
                    trace.capture(self.name, self.table)
                    retraced = trace.retrace()
            except (AttributesAreState, CompilerError):
                raise
            except Exception as error:
                failure, region = trace.failure(error)
                self.failures.append(failure)
                coverage.regions.append(region)
            else:
                found.append(trace.case(retraced))
                coverage.regions.append(found[-1].region)
                self._ops += len(trace.captured.program.graph.nodes)
                self._fixed += trace.fixes_a_wide_range()
        needed = coverage.needed([each.region for each in found])
        return [each for each in found if each.region in needed]

    def _reason_to_stop(self) -> str:
        if self._fixed >= FEWEST_TRACES:
            return (
                "the model takes a size as a Python number, so each one needs a trace of its own; narrow the range, or "
                "write `x.shape[0]` for `len(x)` and `n ** 0.5` for `math.sqrt(n)`, and do not loop over a dynamic size"
            )
        if self._traces >= MOST_TRACES or (self._traces >= FEWEST_TRACES and self._ops > MOST_OPS):
            return f"the model has been traced for {self._traces} other cases, which is the limit; narrow the ranges"
        return ""
