"""Host arithmetic as plain data.

A formula is a number, the name of a value, or a tuple of an operator and its operands, such as `("*", "s0", 4)`.
It is printed as a Python expression once, when a program is loaded. Only checked names and the templates below reach
that source.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from fuser.runtime.errors import UsageError, unknown_here

Formula: TypeAlias = "bool | int | float | str | tuple[Any, ...]"

_CHAINS = ("+", "*", "|", "and", "or")
_MATH = ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh")
_INVERSES = ("asin", "acos", "atan")
_TEMPLATES = {
    **{sign: f"({{0}} {sign} {{1}})" for sign in ("-", "/", "**", "&", "^", "==", "!=", "<", "<=", ">", ">=")},
    **{name: f"math.{name}({{0}})" for name in (*_MATH, *_INVERSES)},
    **{name: f"{name}({{0}})" for name in ("abs", "float", "int", "bool", "round")},
    "floordiv": "({0} // {1})",
    "mod": "({0} % {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "round_to": "round({0}, {1})",
    "not": "(not {0})",
    "if": "({1} if {0} else {2})",
    "broadcast": "({1} if {0} == 1 else {0})",
    "step": "int({0} != 1)",
    # For 0 <= n < 2**(w - 1): n // d == (umulhi(n, multiplier(d, w)) + n) >> shift(d), by Granlund and Montgomery.
    "shift": "({0} - 1).bit_length()",
    "multiplier": "multiplier({0}, {1})",
    "report": "0",  # See `Failure.report`.
    "size": "{0}.shape[{1}]",
    "stride": "{0}.stride({1})",
    "offset": "{0}.storage_offset()",
    "address": "{0}.data_ptr()",
    "item": "{0}.item()",
}


def multiplier(divisor: int, width: int) -> int:
    """The constant by which a kernel divides by `divisor`, as a signed integer of `width` bits."""
    bits = (((1 << (divisor - 1).bit_length()) - divisor) << width) // divisor + 1 if divisor > 0 else 0
    return bits - (bits >> (width - 1) << width)


NAMESPACE = {"math": math, "multiplier": multiplier}


@functools.lru_cache(maxsize=1 << 14)
def checked_name(name: str) -> str:
    """A value's name must end in a digit, so that it cannot shadow a name that the printed source relies on."""
    if not re.fullmatch(r"[a-z]+[0-9]+", name):
        raise UsageError(f"the program names a value {name!r}; expected letters and then digits")
    return name


def to_python(formula: Formula) -> str:
    if isinstance(formula, str):
        return checked_name(formula)
    if isinstance(formula, float):
        return f"({formula!r})" if math.isfinite(formula) else f"float('{formula}')"
    if isinstance(formula, int):
        return repr(formula) if formula >= 0 else f"({formula})"
    operator, *operands = formula
    printed = [to_python(operand) for operand in operands]
    if operator in _CHAINS:
        return f"({f' {operator} '.join(printed)})"
    if operator not in _TEMPLATES:
        raise unknown_here(f"the program uses the operator {operator!r:.60}")
    return _TEMPLATES[operator].format(*printed)


def names_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, tuple):
        for operand in formula[1:]:
            yield from names_in(operand)


def reads_a_tensor(formula: Formula) -> bool:
    operator, *operands = formula if isinstance(formula, tuple) else [""]
    return operator in ("size", "stride", "offset", "address", "item") or any(map(reads_a_tensor, operands))


def substitute(formula: Formula, mapping: Mapping[str, Formula]) -> Formula:
    if isinstance(formula, tuple):
        return (formula[0], *(substitute(operand, mapping) for operand in formula[1:]))
    return mapping.get(formula, formula) if isinstance(formula, str) else formula


def evaluate(formula: Formula, values: dict[str, Any]) -> Any:
    return eval(to_python(formula), dict(NAMESPACE), values)
