"""Symbolic sizes for tracing an exported program again, over just the ranges that were declared.

`torch.export` assumes that no size is 0 or 1. Here nothing is assumed, and what tracing must settle on its way is kept
as a condition for the program to check.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from fuser.aot import torch_private
from fuser.aot.capture import Captured, Declared
from fuser.aot.weight_table import Held, order_of
from fuser.frontend.torch_private.fakes import expression_of, range_in
from runtime.archive.weights import strides_of
from runtime.errors import UsageError

Range = tuple[int, int | None]


class Dimensions:
    def __init__(self, captured: Captured, leaves: list[Any], labels: list[str]) -> None:
        """`leaves` are the exported program's own stand-ins for its arguments, each with a label."""
        self.tracing = torch_private.Tracing()
        self._ours: dict[sympy.Symbol, torch.SymInt] = {}
        self._declared: dict[str, tuple[torch.SymInt, Range]] = {}
        self.names: dict[str, str] = {}
        self._trial, self._answers = captured.trial, captured.answers
        self._not_all_one: list[torch.SymInt] = []
        places = [
            (size, captured.declared.get((position, dim)), f"{label}.shape[{dim}]" if size is not leaf else label)
            for position, (leaf, label) in enumerate(zip(leaves, labels))
            for dim, size in enumerate(getattr(leaf, "shape", [leaf]))
            if isinstance(size, torch.SymInt)
        ]
        # A symbol is named after a dimension that is the symbol alone, if there is one.
        for size, declared, label in sorted(places, key=lambda each: not expression_of(each[0])[0].is_Symbol):
            expression, theirs = expression_of(size)
            for symbol in sorted(expression.free_symbols - self._ours.keys(), key=str):
                known = declared if symbol == expression else None
                name = (known and known.name) or (label if symbol == expression else f"n{len(self._ours)}")
                low, high = _range(torch_private.exported_range(captured.program, theirs, symbol), known)
                ours = self._ours[symbol] = self.tracing.symbol(torch_private.hint_of(theirs, symbol), low, high)
                asked = (known.least or low, known.most or high) if known else (low, high)
                self.names[str(ours)], self._declared[name] = name, (ours, asked)

    def like(self, theirs: Any) -> Any:
        """Our stand-in for a tensor, which is dense and on the CPU, or for a number."""
        if isinstance(theirs, torch.SymInt):
            return torch_private.evaluated(expression_of(theirs)[0], self._ours)
        if not isinstance(theirs, torch.Tensor):
            return theirs
        shape = tuple(map(self.like, theirs.shape))
        return self.tracing.tensor(shape, strides_of(shape, layout_of(theirs)), theirs.dtype)

    def weight(self, held: Held) -> torch.Tensor:
        shape = tuple(held.tensor.shape)
        return self.tracing.tensor(shape, strides_of(shape, held.order), held.tensor.dtype)

    def assume(self, guards: Iterable[Any]) -> None:
        """To ask a guard again makes it a guard again. One that only rules out 0 or 1 is left to the trial."""
        with self.tracing.mode:
            for guard in guards:
                is_small = isinstance(guard, torch.SymBool) and _only_rules_out_small(expression_of(guard)[0])
                if not (self._trial and is_small) and not guard:
                    raise UsageError(f"the exported program's own example breaks its guard {guard}")

    def exclude_other_paths(self, state: Sequence[torch.Tensor]) -> None:
        """Leave out the least sizes, if there the model does something that was not traced. It writes `state`."""
        if not (trial := self._trial):
            return
        ones: dict[sympy.Symbol, int] = {}
        for theirs, ours in self._ours.items():
            expression, environment = expression_of(ours)
            low = range_in(environment, expression)[0] if expression.is_Symbol else 2
            if (size := next((n for n in (1, 0) if n >= low and trial.differs({theirs: n}, state)), None)) is not None:
                self.tracing.raise_least(expression, size + 1)
                name = self.names[expression.name]
                self._declared[name] = ours, (size + 1, self._declared[name][1][1])
                warnings.warn(
                    f"the model takes another path when {name} is {size}, so the program refuses that size",
                    stacklevel=1,
                )
            ones |= {theirs: 1} if low <= 1 and size != 1 else {}
        if len(ones) > 1 and trial.differs(ones, state):
            for symbol in list(ones):
                fewer = {each: 1 for each in ones if each != symbol}
                ones = fewer if len(fewer) > 1 and trial.differs(fewer, state) else ones
            self._not_all_one = [self._ours[each] for each in ones]
            names = " and ".join(self.names[str(each)] for each in self._not_all_one)
            message = f"the model takes another path when {names} are all 1, so the program refuses those sizes"
            warnings.warn(message, stacklevel=1)

    def ranges(self) -> dict[str, Range]:
        """After tracing, which may have narrowed them."""
        found = {}
        for name, (ours, declared) in self._declared.items():
            expression, environment = expression_of(ours)
            if expression.is_Symbol and self.names[expression.name] == name:
                low, high = range_in(environment, expression)
                found[name] = int(low), None if high == math.inf else int(high)
            left = found.get(name, (int(expression),) * 2 if expression.is_Integer else declared)
            if left[0] > max(declared[0], 1) or left[1] != declared[1]:
                warnings.warn(
                    f"the model lets {name} range only from {left[0]} to {left[1] or 'any size'}", stacklevel=1
                )
        return found

    def conditions(self) -> list[torch.SymBool]:
        """What the model's own code asked about is one, though it may look like PyTorch's choice of a layout."""
        own = (
            torch_private.evaluated(each, self._ours)
            for each in self._answers
            if isinstance(each, sympy.Ne) and each.free_symbols <= self._ours.keys() and not _only_rules_out_small(each)
        )
        guards = (each for each in self.tracing.guards() if not _picks_a_layout(expression_of(each)[0]))
        tried: list[Any] = [math.prod(self._not_all_one) != 1] if self._not_all_one else []
        return [*guards, *(each for each in own if isinstance(each, torch.SymBool)), *tried]


def example_of(value: Any) -> Any:
    return tuple(map(example_of, value)) if isinstance(value, tuple) else torch_private.example_value(value)


def layout_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return order_of(torch.empty_strided(example_of(tensor.shape), example_of(tensor.stride()), device="meta"))


def _range(exported: tuple[float, float], declared: Declared | None) -> Range:
    """For `Dim.AUTO` and `Dim.DYNAMIC`, a least size of 2 is only the tracer's assumption."""
    low, high = max(int(exported[0]), 0) if exported[0] > -math.inf else 0, exported[1]
    if low <= 2 and declared:
        low = min(low, 1) if declared.least is None else declared.least
    elif low == 2 and high == math.inf:
        low = 1
    return low, None if high == math.inf else int(high)


def _picks_a_layout(guard: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to take a short cut, and the long way serves those sizes too."""
    has_remainder = any(type(each).__name__.endswith("Mod") for each in sympy.preorder_traversal(guard))
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1) and not has_remainder and not _is_a_difference(guard.lhs)


def _is_a_difference(size: sympy.Expr) -> bool:
    return any(term.free_symbols and term.could_extract_minus_sign() for term in sympy.Add.make_args(size))


def _only_rules_out_small(guard: sympy.Basic) -> bool:
    """Whether it says no more than that a size, or a product of sizes, is not 0 or 1."""
    bounds = {sympy.Ne: (0, 1), sympy.Gt: (0, 1), sympy.Ge: (1, 2)}.get(type(guard), ())
    return bool(bounds) and guard.rhs in bounds and all(each.is_Symbol for each in sympy.Mul.make_args(guard.lhs))
