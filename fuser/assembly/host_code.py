"""Collects a block's instructions, and adds the size arithmetic and the size checks that they need."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy

from fuser.graph.formulas import to_formula
from fuser.runtime.errors import CompilerError
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Compute, Instruction, Require
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.sizes import Scalar


class Witness(NamedTuple):
    """A place where the value of a size expression can be read at run time.

    If an input `t0` has shape `[2*s0]`, there is a witness with `value=2*s0` and `reading=("size", "t0", 0)`.
    """

    value: Any
    reading: Formula
    source: str  # what the user calls it: "size 0 of argument 'x'"
    line: str


def _literally(text: str) -> str:
    """Escaped for `str.format`."""
    return text.replace("{", "{{").replace("}", "}}")


class HostCode:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._instructions: list[Instruction] = []
        self._names: dict[Scalar, str] = {}  # of symbols, and of expressions already computed
        self._binders: dict[sympy.Symbol, Witness] = {}

    def add(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def take(self) -> tuple[Any, ...]:
        """The instructions added since the last time."""
        taken, self._instructions = self._instructions, []
        return tuple(taken)

    def formula(self, value: Scalar) -> Formula:
        if unbound := sizes.symbols_of(value) - self._names.keys():
            raise CompilerError(f"nothing supplies {', '.join(sorted(map(str, unbound)))}")
        return to_formula(value, self._names.__getitem__)

    def computed(self, value: Scalar) -> Formula:
        """A constant, or the name of a local that holds the value. Each expression is computed only once."""
        if not sizes.is_symbolic(value):
            return value
        if value not in self._names:
            self._define(value, self.formula(value))
        return self._names[value]

    def _define(self, value: Scalar, formula: Formula) -> None:
        self._names[value] = f"n{len(self._names)}"
        self.add(Compute(self._names[value], formula))

    def bind(self, witnesses: Iterable[Witness]) -> list[sympy.Symbol]:
        """Emit code that gives each new symbol its value, and return those symbols.

        A witness of the symbol alone is preferred. Failing that, one that is linear in the symbol is solved for it: a
        size `2*s0 + 1` gives `s0 = (size - 1) // 2`.
        """
        pending, before = [each for each in witnesses if sizes.is_symbolic(each.value)], len(self._binders)
        for alone in (True, False, False):  # The third round solves what needs a symbol from the second.
            for witness in pending:
                unknown = witness.value.free_symbols - self._names.keys()
                if len(unknown) != 1 or (alone and not witness.value.is_Symbol):
                    continue
                if (line := sizes.linear_in(witness.value, symbol := unknown.pop())) is not None:
                    factor, rest = map(self.formula, line)
                    reading = witness.reading if rest == 0 else ("-", witness.reading, rest)
                    self._define(symbol, reading if factor == 1 else ("floordiv", reading, ("or", factor, 1)))
                    self._binders[symbol] = witness
        return list(self._binders)[before:]

    def require(self, condition: Formula, message: str, shown: Iterable[Scalar], line: str) -> None:
        """Emit a check. Its message also says which argument each symbol in `shown` was read from."""
        shown = list(shown)
        self.add(self._requirement(condition, message, list(map(self.formula, shown)), shown, line))

    def _requirement(self, condition: Formula, message: str, shown: list[Formula], about: Any, line: str) -> Require:
        binders = sorted({self._binders[each] for each in sizes.symbols_of(about)}, key=lambda each: each.source)
        sources = tuple((each.source, self.formula(each.value)) for each in binders)
        return Require(condition, message, tuple(shown), sources, line)

    def require_limits(self, symbols: Iterable[sympy.Symbol]) -> None:
        """Emit checks that each symbol is within its range, and is a multiple of its divisor."""
        for symbol in symbols:
            name, witness = self._names[symbol], self._binders[symbol]
            (low, high), divisor = self.facts.interval(symbol), self.facts.divisor_of(symbol)
            is_a_size = witness.value == symbol and witness.source.startswith("size")
            limits = [
                (low > (0 if is_a_size else -math.inf), (">=", name, low), f"at least {low}"),
                (high < math.inf, ("<=", name, high), f"at most {high}"),
                (divisor > 1, ("==", ("mod", name, divisor), 0), f"a multiple of {divisor}"),
            ]
            for applies, condition, limit in limits:
                message = f"{_literally(str(symbol))} is {{}}, but must be {limit}"
                if applies:
                    self.require(condition, message, [symbol], witness.line)

    def require_agreement(self, witnesses: Iterable[Witness]) -> None:
        """Emit checks that each witness reads as its expression says, unless it is what gave the symbol its value."""
        for each in witnesses:
            if self._binders.get(each.value) == each:
                continue
            expected, source = self.formula(each.value), _literally(each.source)
            if any(self._binders[symbol] == each for symbol in sizes.symbols_of(each.value)):
                message = f"{source} is {{}}, which does not have the form {_literally(sizes.show(each.value))}"
                self.add(Require(("==", each.reading, expected), message, (each.reading,), (), each.line))
            else:
                message, shown = f"{source} is {{}}, but must be {{}}", [each.reading, expected]
                self.add(self._requirement(("==", each.reading, expected), message, shown, each.value, each.line))
