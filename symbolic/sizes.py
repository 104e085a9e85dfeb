"""Size expressions.

A size is a SymPy integer polynomial over symbols and the functions below. Two invariants make `==` a useful test:
a size is always expanded, and a constant one is a Python `int`. Build sizes with the helpers here, which keep both
and remember their results, since SymPy is slow.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
from sympy.polys.rings import sring

Size: TypeAlias = "int | sympy.Expr"
Scalar: TypeAlias = "bool | int | float | sympy.Expr"  # what a host computes: a size, or a float or truth value
Shape: TypeAlias = "tuple[Size, ...]"

memoised = functools.lru_cache(maxsize=1 << 16, typed=True)


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True)


def float_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, real=True)


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Basic)


def symbols_of(value: object) -> set[sympy.Symbol]:
    """The symbols in a scalar, or anywhere in nested tuples and lists."""
    if isinstance(value, (tuple, list)):
        return set().union(*(symbols_of(each) for each in value if type(each) is not int))
    return set(_free_symbols(value)) if isinstance(value, sympy.Basic) else set()


@memoised
def _free_symbols(value: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(value.free_symbols)


@memoised
def normal(value: Scalar) -> Scalar:
    if not isinstance(value, sympy.Basic):
        return value
    if value.is_integer:
        value = sympy.expand(value, deep=False)
    return int(value) if value.is_Integer else float(value) if value.is_Float else value


def add(a: Size, b: Size) -> Size:
    total = a + b
    return total if type(total) is int else normal(total)


def sub(a: Size, b: Size) -> Size:
    return add(a, mul(b, -1))


def mul(a: Size, b: Size) -> Size:
    return a * b if type(a) is int and type(b) is int else _mul(a, b)


@memoised
def _mul(a: Size, b: Size) -> Size:
    return normal(a * b)


def total(sizes: Iterable[Size]) -> Size:
    return functools.reduce(add, sizes, 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size if type(result) is type(size) is int else _mul(result, size)
    return result


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The size `q` with `a == q * b` whatever the symbols are, if there is one."""
    if type(a) is int and type(b) is int:
        return a // b if b and a % b == 0 else None
    if a == 0 or a == b:
        return int(a != 0)
    return None if type(a) is int or b == 0 else _divide_polynomials(a, b)


@memoised
def _divide_polynomials(a: Size, b: Size) -> Size | None:
    if isinstance(b, int):  # The usual case, which needs no polynomial ring. Making one is slow.
        terms = sympy.sympify(a).as_coefficients_dict()
        is_whole = all(coefficient % b == 0 for coefficient in terms.values())
        return normal(sympy.Add(*(term * (factor / b) for term, factor in terms.items()))) if is_whole else None
    if not symbols_of(b) <= symbols_of(a):
        return None
    _, (top, bottom) = sring([a, b], domain=sympy.QQ, expand=False)
    quotient, remainder = top.div(bottom)
    if remainder or any(coefficient.denominator != 1 for coefficient in quotient.values()):
        return None
    return normal(quotient.as_expr())


def constant_factor(size: Size) -> int:
    """The greatest integer that divides every coefficient."""
    return abs(size) if isinstance(size, int) else int(size.as_content_primitive()[0])


def greatest_coefficient(size: Size) -> int:
    """The greatest absolute value among the coefficients, the constant term included."""
    return abs(size) if isinstance(size, int) else max(abs(int(each)) for each in size.as_coefficients_dict().values())


class IntegerFunction(sympy.Function):
    is_integer = True
    spelling: str

    def _sympystr(self, printer: Any) -> str:
        return f"{self.spelling}({', '.join(map(printer.doprint, self.args))})"


class FloorDiv(IntegerFunction):
    spelling = "floordiv"

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        top, bottom = normal(a), normal(b)
        if isinstance(top, int) and isinstance(bottom, int):
            return top // bottom if bottom else None
        if (quotient := exact_quotient(top, bottom)) is not None:
            return quotient
        if not isinstance(bottom, int) or bottom <= 0:
            return None
        whole = [term for term in sympy.Add.make_args(top) if term.as_coeff_Mul()[0] % bottom == 0]
        if whole:
            return sympy.Add(*(term / bottom for term in whole)) + cls(top - sympy.Add(*whole), bottom)
        if isinstance(top, FloorDiv) and top.args[1].is_Integer and top.args[1] > 0:
            return cls(top.args[0], top.args[1] * bottom)
        if (common := sympy.igcd(constant_factor(top), bottom)) > 1:
            return cls(sympy.expand(top / common), bottom // common)
        return None


class Mod(IntegerFunction):
    """Takes the divisor's sign, as Python's `%` does."""

    spelling = "mod"

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        top, bottom = normal(a), normal(b)
        if isinstance(top, int) and isinstance(bottom, int):
            return top % bottom if bottom else None
        return 0 if exact_quotient(top, bottom) is not None else None


class _Commutative(IntegerFunction):
    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        if (known := cls.resolve(a, b)) is not None:
            return known
        return cls(b, a) if sympy.default_sort_key(b) < sympy.default_sort_key(a) else None

    @classmethod
    def resolve(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        raise NotImplementedError


class Min(_Commutative):
    spelling = "min"

    @classmethod
    def resolve(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        return (a if a - b <= 0 else b) if (a - b).is_Integer else None


class Max(_Commutative):
    spelling = "max"

    @classmethod
    def resolve(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        return (a if a - b >= 0 else b) if (a - b).is_Integer else None


class Broadcast(_Commutative):
    """The size that two broadcastable sizes expand to."""

    spelling = "broadcast"

    @classmethod
    def resolve(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        for one, other in ((a, b), (b, a)):
            if one == 1 or broadcast_operands(one) <= broadcast_operands(other):
                return other
        return next((size for size in (a, b) if size.is_Integer), None)


def broadcast_operands(size: Size) -> frozenset[Size]:
    if isinstance(size, Broadcast):
        return frozenset().union(*map(broadcast_operands, size.args))
    return frozenset([normal(size)])


class BroadcastStep(IntegerFunction):
    """How far an operand of size `a` advances along a result of size `b`: 1, or 0 where it is stretched."""

    spelling = "step"

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> Size | None:
        return 0 if a == 1 else 1 if a == b or a.is_Integer else None


class HostFunction(sympy.Function):
    """Float arithmetic, a comparison or the like. It is opaque here, and computed as Python would at run time."""

    spelling: str
    _sympystr = IntegerFunction._sympystr


@functools.cache
def host_function(spelling: str, integer: bool) -> Any:
    """The SymPy function of that spelling. `integer` says that its result is an integer or a truth value."""
    attributes = {"spelling": spelling, "is_integer": integer or None, "is_real": True}
    return type(f"{spelling}_{'int' if integer else 'float'}", (HostFunction,), attributes)


@memoised
def apply(function: Any, *args: Scalar) -> Size:
    return normal(function(*(int(arg) if isinstance(arg, bool) else arg for arg in args)))


def floordiv(a: Size, b: Size) -> Size:
    return a // b if type(a) is int and type(b) is int else apply(FloorDiv, a, b)


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(add(a, sub(b, 1)), b)


def mod(a: Size, b: Size) -> Size:
    return a % b if type(a) is int and type(b) is int else apply(Mod, a, b)


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if type(a) is int and type(b) is int else apply(Min, a, b)


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if type(a) is int and type(b) is int else apply(Max, a, b)


def substitute(value: Any, mapping: Mapping[sympy.Expr, Scalar]) -> Any:
    """Replace subexpressions in a scalar, or anywhere in nested tuples."""
    items = tuple(mapping.items())

    def visit(item: Any) -> Any:
        if isinstance(item, sympy.Basic):
            return _substitute(item, items)
        return tuple(map(visit, item)) if type(item) is tuple else item

    return visit(value) if items else value


@memoised
def _substitute(value: sympy.Expr, items: tuple[tuple[sympy.Expr, Scalar], ...]) -> Scalar:
    replaced = value.xreplace({old: sympy.sympify(new) for old, new in items})
    return normal(sympy.expand(replaced) if replaced.is_integer else replaced)


def functions_in(value: object, *kinds: type) -> set[sympy.Expr]:
    """The applications of some functions in a scalar, or anywhere in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return set().union(*(functions_in(item, *kinds) for item in value))
    return _functions_in(value, kinds) if isinstance(value, sympy.Basic) else set()


@memoised
def _functions_in(value: sympy.Basic, kinds: tuple[type, ...]) -> set[sympy.Expr]:
    return value.atoms(*kinds)


def linear_in(size: Scalar, symbol: sympy.Symbol) -> tuple[Size, Size] | None:
    """`(factor, rest)` with `size == factor * symbol + rest`, if neither need mention the symbol."""
    if size == symbol:
        return 1, 0
    rest = substitute(size, {symbol: 0})
    factor = exact_quotient(sub(size, rest), symbol)
    return (factor, rest) if factor is not None and factor != 0 and symbol not in symbols_of(factor) else None


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


@memoised
def typical(size: Size) -> int:
    """A stand-in magnitude, for ordering strides and weighing bytes. It never decides a result."""
    if isinstance(size, int):
        return size
    guess = size.xreplace({each: sympy.Integer(1024) for each in size.atoms(HostFunction)})
    guess = guess.xreplace({each: sympy.Integer(1024) for each in guess.free_symbols})
    return int(guess) if guess.is_Integer and guess else 1024  # A difference of two sizes is seldom 0.


def show(value: Scalar) -> str:
    return _show(value) if isinstance(value, sympy.Basic) else repr(value)


@memoised
def _show(value: sympy.Expr) -> str:
    return sympy.sstr(value, full_prec=True)
