"""The sizes that an entry point was declared to take: some variables with ranges, and each argument in their terms."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.frontend.export.arguments.strides import Layout
from fuser.graph.formulas import to_formula
from fuser.runtime.errors import UsageError
from fuser.runtime.program.formula import Formula
from fuser.torch_private import exported_programs
from fuser.torch_private.export_tracing import Tracing
from fuser.torch_private.fakes import expression_of

Point = Mapping[sympy.Symbol, int]  # a value for each variable


@dataclass(frozen=True)
class Variable:
    name: str  # as the user knows it
    low: int
    high: int | None
    example: int
    kind: str  # "named", or "dynamic" or "auto" for `Dim.DYNAMIC` and `Dim.AUTO`
    is_size: bool = True  # False for an int argument


class SizeSpace:
    def __init__(self, leaves: Sequence[Any], labels: Sequence[str]) -> None:
        """`leaves` are examples of all the leaves of the arguments, each with a label."""
        self.leaves, self.labels = leaves, labels
        self.variables: dict[sympy.Symbol, Variable] = {}
        self.sizes: dict[tuple[int, int], sympy.Expr] = {}  # the dynamic ones, by leaf and dimension. An int's is 0.
        self.ties: dict[sympy.Symbol, sympy.Expr] = {}  # variables that tracing found to be fixed, or equal to others
        self._declared = Tracing()  # It has the variables' ranges, and no trace's guards.

    def add(self, variable: Variable) -> sympy.Symbol:
        symbol = expression_of(self._declared.symbol(variable.example, variable.low, variable.high))[0]
        self.variables[symbol] = variable
        return symbol

    @property
    def free(self) -> dict[sympy.Symbol, Variable]:
        return {symbol: each for symbol, each in self.variables.items() if symbol not in self.ties}

    @property
    def names(self) -> dict[str, str]:
        return {symbol.name: each.name for symbol, each in self.variables.items()}

    @property
    def example(self) -> Point:
        return {symbol: each.example for symbol, each in self.variables.items()}

    def values(self, tracing: Tracing, point: Point) -> dict[sympy.Symbol, Any]:
        """What stands for each variable, in a trace at `point`. A size of 0 or 1 is traced as a constant."""
        tied = {symbol: int(each.xreplace(dict(point))) for symbol, each in self.ties.items()}
        found: dict[sympy.Symbol, Any] = {}
        for symbol, each in self.variables.items():  # Each is made, so that it has one name in every trace.
            value = tied.get(symbol, point.get(symbol, 0))
            made = tracing.symbol(each.example if symbol in tied else value, each.low, each.high)
            found[symbol] = value if each.is_size and value < 2 else made
        return found | {symbol: exported_programs.evaluated(each, found) for symbol, each in self.ties.items()}

    def stand_ins(
        self, tracing: Tracing, values: Mapping[sympy.Symbol, Any], layouts: Mapping[int, Layout], on_cpu: bool
    ) -> list[Any]:
        """A fake value for each leaf. A tensor is dense in its example's order, unless it is in `layouts`."""
        found = []
        for position, leaf in enumerate(self.leaves):
            shape = [
                exported_programs.evaluated(self.sizes[position, dim], values)
                if (position, dim) in self.sizes
                else size
                for dim, size in enumerate(getattr(leaf, "shape", [leaf]))
            ]
            if not isinstance(leaf, torch.Tensor):
                found.append(shape[0])
                continue
            strides = (layouts.get(position) or Layout.dense_like(leaf)).strides(shape)
            found.append(tracing.tensor(shape, strides, leaf.dtype, "cpu" if on_cpu else leaf.device))
        return found

    def formula(self, expression: sympy.Basic) -> Formula:
        """The expression as a formula of the free variables."""
        return to_formula(TracedEmitter().scalar(self._declared.wrapped(expression.xreplace(self.ties))))

    def source_of(self, symbol: sympy.Symbol) -> tuple[int, int, int, int]:
        """`(leaf, dim, factor, offset)`, where that dimension of that leaf has the size `factor * symbol + offset`."""
        places = (place for place, size in self.sizes.items() if size.free_symbols == {symbol})
        place = min(places, key=lambda each: self.sizes[each] != symbol)
        offset = int(self.sizes[place].subs(symbol, 0))
        return *place, int(self.sizes[place].subs(symbol, 1)) - offset, offset

    def shown(self, point: Point) -> str:
        return ", ".join(f"{each.name} = {point[symbol]}" for symbol, each in self.free.items())

    def label_of(self, position: int, dim: int) -> str:
        label = self.labels[position]
        return f"{label}.shape[{dim}]" if isinstance(self.leaves[position], torch.Tensor) else label


def renamed(text: str, names: Mapping[str, str]) -> str:
    """The text, with the user's names in place of tracing's symbols such as `s0`."""
    return re.sub(r"(?<![\w'.])s\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), text)


def declared(leaves: Sequence[Any], labels: Sequence[str], dims: Sequence[Mapping[int, Any]]) -> SizeSpace:
    """`dims` has the `Dim`s of each leaf, by dimension."""
    space, named = SizeSpace(leaves, labels), dict[str, sympy.Symbol]()
    for position, leaf in enumerate(leaves):
        is_size, shape = isinstance(leaf, torch.Tensor), list(getattr(leaf, "shape", [leaf]))
        for dim, each in dims[position].items():
            if not -len(shape) <= dim < len(shape):
                raise UsageError(f"an example has shape {shape}, so its dimension {dim} cannot be dynamic")
            place, root, kind = (
                (position, dim % len(shape)),
                getattr(each, "root", each),
                exported_programs.kind_of(each),
            )
            if kind == "auto" and is_size and shape[dim] < 2:
                continue
            name = root.__name__ if kind == "named" else space.label_of(*place)
            size = getattr(each, "fn", lambda size: size)
            value, rest = divmod(shape[dim] - size(0), size(1) - size(0))
            low, high = int(is_size) if root.min is None else root.min, root.max if isinstance(root.max, int) else None
            # The first trace is for sizes in general, so its example is not 0 or 1.
            example = max(value, low, min(2, 2 if high is None else high)) if is_size and 0 <= value < 2 else value
            if name not in named and not rest and low <= example <= (math.inf if high is None else high):
                named[name] = space.add(Variable(name, low, high, example, kind, is_size))
            if rest or name not in named or space.variables[named[name]].example != example:
                found = f"{name} is {space.variables[named[name]].example} elsewhere" if name in named else ""
                raise UsageError(
                    f"the example's {space.label_of(*place)} is {shape[dim]}, but was declared to be "
                    f"{getattr(each, '__name__', name)}, and {found or f'{name} to range from {low} to {high}'}"
                )
            space.sizes[place] = size(named[name])
    return space


def of_program(program: ExportedProgram, traced: Sequence[Any], labels: Sequence[str]) -> SizeSpace:
    """`traced` has the program's own stand-in for each leaf, or its constant."""
    space = SizeSpace([_example(each) for each in traced], labels)
    places = {
        (position, dim): expression_of(size)
        for position, leaf in enumerate(traced)
        for dim, size in enumerate(getattr(leaf, "shape", [leaf]))
        if isinstance(size, torch.SymInt)
    }
    ours: dict[sympy.Symbol, sympy.Symbol] = {}
    # A variable is named after a dimension that is the variable alone, if there is one.
    for place, (size, environment) in sorted(places.items(), key=lambda each: not each[1][0].is_Symbol):
        for theirs in sorted(size.free_symbols - ours.keys(), key=str):
            low, high = exported_programs.exported_range(program, environment, theirs)
            low = 1 if (low, high) == (2, math.inf) else max(low, 0)  # `Dim.DYNAMIC`'s 2 is the tracer's assumption.
            name = space.label_of(*place) if theirs == size else f"n{len(ours)}"
            example, is_size = exported_programs.hint_of(environment, theirs), torch.is_tensor(traced[place[0]])
            variable = Variable(name, int(low), None if high == math.inf else int(high), example, "named", is_size)
            ours[theirs] = space.add(variable)
        space.sizes[place] = size.xreplace(ours)
    return space


def _example(traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return exported_programs.example_value(traced)
    shape, strides = (list(map(exported_programs.example_value, each)) for each in (traced.shape, traced.stride()))
    return torch.empty_strided(shape, strides, dtype=traced.dtype, device="meta")
