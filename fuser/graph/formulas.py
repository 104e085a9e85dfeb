"""Size expressions, lowered to the plain formulas that a program runs without SymPy."""

from __future__ import annotations

from collections.abc import Callable

import sympy

from fuser.runtime.errors import CompilerError
from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar

_NEUTRAL = {"+": 0, "*": 1, "and": True, "or": False}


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


def folded(operator: str, *operands: Formula) -> Formula:
    """The formula `(operator, *operands)`, with its constant operands folded."""
    known = [each for each in operands if isinstance(each, int)]
    unknown = [each for each in operands if not isinstance(each, int)]
    if operator == "if" and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    if operator not in _NEUTRAL:
        return (operator, *operands) if unknown else formula.evaluate((operator, *operands), {})
    constant = formula.evaluate((operator, _NEUTRAL[operator], *known), {})
    if not unknown or (operator != "+" and constant == (operator == "or")):
        return constant
    rest = unknown if constant == _NEUTRAL[operator] else [*unknown, constant]
    return rest[0] if len(rest) == 1 else (operator, *rest)
