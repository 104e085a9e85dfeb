"""Formulas as C. They mean what they do in Python, but an integer that does not fit in 64 bits raises an error."""

from __future__ import annotations

import functools
import math
import string as formats
from collections.abc import Mapping, Sequence

from fuser.runtime.native.printing.source import Array, Number, Unprintable, Value, dtype_of, string
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Require

Scope = Mapping[str, Value]

# For integers, and for floats.
_ARITHMETIC = {
    "+": ("fz_add(run, {0}, {1})", "({0} + {1})"),
    "-": ("fz_subtract(run, {0}, {1})", "({0} - {1})"),
    "*": ("fz_multiply(run, {0}, {1})", "({0} * {1})"),
    "**": ("fz_power(run, {0}, {1})", "fz_float_power(run, {0}, {1})"),
    "floordiv": ("fz_floordiv(run, {0}, {1})", "fz_float_floordiv(run, {0}, {1})"),
    "mod": ("fz_mod(run, {0}, {1})", "fz_float_mod(run, {0}, {1})"),
    "min": ("fz_least({0}, {1})", "fz_float_least({0}, {1})"),
    "max": ("fz_greatest({0}, {1})", "fz_float_greatest({0}, {1})"),
    "abs": ("fz_abs(run, {0})", "fabs({0})"),
    "broadcast": ("({0} == 1 ? {1} : {0})",) * 2,
}
_TESTS = {
    **{sign: f"({{0}} {sign} {{1}})" for sign in ("==", "!=", "<", "<=", ">", ">=")},
    "not": "(!{0})",
    "bool": "({0} != 0)",
}
_INTEGERS = {"step": "({0} != 1)", "shift": "fz_shift({0})", "multiplier": "fz_multiplier({0}, {1})"}
_FLOATS = {
    **{name: f"fz_math(run, {name}, {{0}})" for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan")},
    **{name: f"fz_math(run, {name}, {{0}})" for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan")},
    "/": "fz_float_divide(run, {0}, {1})",
    "float": "(double){0}",
}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "int": "trunc", "round": "rint"}
_BITWISE = "|", "&", "^"


def to_c(formula: Formula, scope: Scope) -> Number:
    """A tensor's name stands for its one element."""
    match formula:
        case bool() | int() | float():
            return literal(formula)
        case str():
            return as_number(value_of(formula, scope))
        case ("size" | "stride" as what, str(name), int(dim)):
            return Number((array(name, scope).shape if what == "size" else array(name, scope).strides)[dim], "int")
        case ("offset", _):  # Every tensor is taken to start its own memory.
            return literal(0)
        case ("address", str(name)):
            return Number(f"(int64_t){array(name, scope).data}", "int")
        case ("item", str(name)):
            return to_c(name, scope)
        case ("**", base, int(exponent)) if exponent < 0:
            return to_c(("**", base, float(exponent)), scope)
    operator, *parts = formula
    operands = [to_c(each, scope) for each in parts]
    if operator in ("+", "*", "|", "and", "or"):
        return functools.reduce(lambda left, right: _applied(operator, [left, right]), operands)
    return _applied(operator, operands)


def value_of(formula: Formula, scope: Scope) -> Value:
    if isinstance(formula, str) and formula not in scope:
        raise Unprintable("a value that is neither a tensor nor a number")
    return scope[formula] if isinstance(formula, str) else to_c(formula, scope)


def array(name: str, scope: Scope) -> Array:
    found = value_of(name, scope)
    assert isinstance(found, Array)
    return found


def as_number(value: Value) -> Number:
    if isinstance(value, Number):
        return value
    name, operands = value.dtype.name, f"run, {value.data}, {dtype_of(value.dtype)}"
    if name.startswith(("complex", "float8")):
        raise Unprintable(f"reading a number of {name}")
    if "float" in name:
        return Number(f"fz_float_item({operands})", "float")
    return Number(f"fz_int_item({operands})", "bool" if name == "bool" else "int")


def literal(number: bool | int | float) -> Number:
    if isinstance(number, bool):
        return Number(str(int(number)), "bool")
    if isinstance(number, int):
        if not -(1 << 63) <= number < 1 << 63:
            raise Unprintable("arithmetic on an integer of more than 64 bits")
        return Number("INT64_MIN" if number == -(1 << 63) else f"({number})" if number < 0 else str(number), "int")
    if math.isfinite(number):
        return Number(f"({number!r})", "float")
    return Number("NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)", "float")


def _applied(operator: str, operands: Sequence[Number]) -> Number:
    texts, kinds = [each.text for each in operands], {each.kind for each in operands}
    if operator in _ARITHMETIC:
        return Number(_ARITHMETIC[operator]["float" in kinds].format(*texts), "float" if "float" in kinds else "int")
    if operator in _TESTS:
        return Number(_TESTS[operator].format(*texts), "bool")
    if operator in _INTEGERS:
        return Number(_INTEGERS[operator].format(*texts), "int")
    if operator in _FLOATS:
        return Number(_FLOATS[operator].format(*texts), "float")
    if operator in _ROUNDINGS:
        return Number(f"fz_to_int(run, {_ROUNDINGS[operator]}({texts[0]}))" if "float" in kinds else texts[0], "int")
    if operator in _BITWISE:
        return either(f"({texts[0]} {operator} {texts[1]})", operands)
    if operator == "if":
        return either("({} ? {} : {})".format(*texts), operands[1:])
    if operator == "and":
        return either(("({0} && {1})" if kinds == {"bool"} else "({0} ? {1} : {0})").format(*texts), operands)
    if operator == "or":
        return either(("({0} || {1})" if kinds == {"bool"} else "({0} ?: {1})").format(*texts), operands)
    raise Unprintable(f"the operator {operator!r} on a number")


def either(text: str, alternatives: Sequence[Number]) -> Number:
    """An expression of a kind that holds each of the alternatives."""
    kinds = {each.kind for each in alternatives}
    return Number(text, "float" if "float" in kinds else "int" if "int" in kinds else "bool")


def requirement(require: Require, scope: Scope) -> str:
    """A statement that raises what `checks.refuse` does in Python."""
    template, shown = "", [to_c(each, scope) for each in require.shown]
    values, pending = list[Number](), iter(shown)
    for text, field, _, _ in formats.Formatter().parse(require.message):
        template += text.replace("%", "%%")
        if field is not None:
            values.append(shown[int(field)] if field else next(pending))
            template += _placeholder(values[-1])
    sources = []
    for source, formula in require.sources:
        values.append(to_c(formula, scope))
        sources.append(f"{source.replace('%', '%%')} is {_placeholder(values[-1])}")
    template += f" ({', '.join(sources)})" if sources else ""
    template += f", at {require.line.replace('%', '%%')}" if require.line else ""
    arguments = ", ".join([string(template), *map(_shown, values)])
    return f"if (!{to_c(require.condition, scope).text}) fz_raise(run, FUSER_SIZE_ERROR, {arguments});"


def _placeholder(number: Number) -> str:
    return "%lld" if number.kind == "int" else "%s"


def _shown(number: Number) -> str:
    forms = {"bool": '{} ? "True" : "False"', "int": "(long long){}", "float": "fz_show_float({}).text"}
    return forms[number.kind].format(number.text)
