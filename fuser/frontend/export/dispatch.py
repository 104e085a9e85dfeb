"""Turn an entry point's cases into the conditions that choose one at a call, and warnings about uncovered sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.frontend.export.arguments.coverage import Coverage
from fuser.frontend.export.arguments.space import renamed
from fuser.frontend.export.tracing.cases import Case, FailedTrace, Tracer
from fuser.graph.formulas import folded
from fuser.runtime.archive.manifest import Entry
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Require


class Dispatch:
    def __init__(self, tracer: Tracer, cases: Sequence[Case]) -> None:
        self.tracer, self.space, self.cases = tracer, tracer.space, cases
        coverage = Coverage(self.space.free)
        coverage.regions += [each.region for each in cases]
        self.extents = {symbol: coverage.extent(symbol, coverage.regions) for symbol in self.space.free}

    def joined(self, entries: Sequence[Entry]) -> Entry:
        """One manifest record, from a record for each case. It says when each case applies, and why none may."""
        space, cases = self.space, self.cases
        dimensions = {space.variables[symbol].name: each for symbol, each in self.extents.items()}
        if len(cases) == 1 and cases[0].layout is True:
            return replace(entries[0], dimensions=dimensions)
        values: dict[str, Formula] = {}
        sources: list[tuple[str, Formula]] = []
        requires: list[Require] = []
        for symbol, (low, high) in self.extents.items():
            variable, (leaf, dim, factor, offset) = space.variables[symbol], space.source_of(symbol)
            source, name = f"argument {space.labels[leaf]!r}", self.tracer.operand(leaf)
            sources.append((f"size {dim} of {source}", ("size", name, dim)) if variable.is_size else (source, name))
            size = folded("+", sources[-1][1], -offset)
            value = values[symbol.name] = size if factor == 1 else ("floordiv", size, factor)
            inside = folded("and", (">=", value, low), True if high is None else ("<=", value, high))
            requires.append(_require(inside, f"{variable.name} must range {_range(low, high)}", sources[-1:]))
        if labels := " and ".join(repr(space.labels[leaf]) for leaf in self.tracer.sees_layouts):
            message = (
                f"the model's result depends on the strides of {labels}; pass it contiguous, or as the example was"
            )
            requires.append(_require(folded("or", *dict.fromkeys(each.layout for each in cases)), message, ()))
        common = tuple(text for text in entries[0].conditions if all(text in each.conditions for each in entries))
        where = f"sizes where {' and '.join(common)}" if common else "other sizes"
        requires.append(_require(False, f"the model was traced for {where}", sources))

        def when(case: Case) -> Formula:
            return folded("and", case.layout, *(formula.substitute(each, values) for each in case.region.conditions))

        first, *others = (replace(entry, when=when(case)) for entry, case in zip(entries, cases))
        return replace(first, dimensions=dimensions, conditions=common, others=tuple(others), requires=tuple(requires))

    def left_out(self) -> list[str]:
        """A sentence for each kind of declared size that the program will refuse."""
        told: dict[str, str] = {}
        for failure in self.tracer.failures:
            for what in self._left_out_by(failure):
                told.setdefault(what, self._reason(failure))
        return [f"{what}: {reason}" for what, reason in told.items()]

    def _left_out_by(self, failure: FailedTrace) -> Iterator[str]:
        variables, point = self.space.free, failure.point
        eager_fails_too = not isinstance(failure.error, UnsupportedError)
        if eager_fails_too and any(each.is_size and not point[symbol] for symbol, each in variables.items()):
            return  # A plain `Dim` includes 0, which the user seldom means, so no warning is given.
        outside = [each for each, (low, high) in self.extents.items() if not low <= point[each] <= (high or math.inf)]
        for symbol in outside:
            variable, (low, high) = variables[symbol], self.extents[symbol]
            if eager_fails_too and variable.kind != "auto" and max(low, 2) == high and point[symbol] > 1:
                raise UsageError(
                    f"torch.export refused the model or its dynamic sizes: {variable.name} can only be {high}; "
                    f"dimensions that change together must all be declared dynamic: {self._reason(failure)}"
                ) from failure.error
            yield f"the model lets {variable.name} range only {_range(low, high)}"
        # `Dim.AUTO` and `Dim.DYNAMIC` leave it to the model to relate sizes, so unrelated ones need no warning.
        if not outside and (not eager_fails_too or any(each.kind == "named" for each in variables.values())):
            known = [f"{each.name} is {point[symbol]}" for symbol, each in variables.items() if point[symbol] < 2]
            if failure.where.free_symbols:
                known.append(renamed(str(failure.where), self.space.names))
            where = f" where {' and '.join(known)}," if known else ""
            yield f"the program leaves out sizes{where} such as {self.space.shown(point)}"

    def _reason(self, failure: FailedTrace) -> str:
        error = (
            failure.error if isinstance(failure.error, UnsupportedError) else failure.error.__cause__ or failure.error
        )
        return renamed(str(error).strip().partition("\n")[0] or type(error).__name__, self.space.names)


def _range(low: int, high: int | None) -> str:
    return f"from {low} to {'any size' if high is None else high}"


def _require(condition: Formula, message: str, sources: Sequence[tuple[str, Formula]]) -> Require:
    return Require(condition, message.replace("{", "{{").replace("}", "}}"), (), tuple(sources), "")
