"""Size expressions, lowered to the plain formulas that a program runs without SymPy."""

from __future__ import annotations

from collections.abc import Callable

import sympy

from runtime.errors import CompilerError
from runtime.formula import Formula
from symbolic import sizes
from symbolic.sizes import Scalar


def to_formula(value: Scalar, name_of: Callable[[sympy.Symbol], str] = sizes.show) -> Formula:
    if not isinstance(value, sympy.Basic):
        return value
    if value.is_Symbol:
        return name_of(value)
    if value.is_Number:
        return int(value) if value.is_Integer else float(value)
    operator = (
        "+" if value.is_Add else "*" if value.is_Mul else "**" if value.is_Pow else getattr(value, "spelling", None)
    )
    if operator is None:
        raise CompilerError(f"cannot compute {value} at run time")
    return (operator, *(to_formula(arg, name_of) for arg in value.args))
