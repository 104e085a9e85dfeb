"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from fuser.aten.rules.registry import RULES, Rule, Unfusible, in_float, lowers
from fuser.aten.rules.shapes import expand
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes

DIVISION_BY_ZERO = Failure("RuntimeError", "ZeroDivisionError")


def _primitive(name: str, b: Emitter, *operands: Term) -> Value:
    return b.apply(name, *operands)


def _logical(name: str, b: Emitter, *operands: Value) -> Value:
    return b.apply(name, *(b.cast(each, torch.bool) for each in operands))


def _rounding(name: str, b: Emitter, x: Value) -> Value:
    return b.apply(name, x) if x.dtype.is_floating_point else x


_SAME_NAME = """
    mul neg sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc erfinv lgamma sigmoid atan2 hypot copysign maximum minimum eq ne lt le gt ge
"""
_RENAMED = {"max.other": "maximum", "min.other": "minimum", "special_erfcx": "erfcx"}
_RENAMED |= {"clamp_min": "maximum", "clamp_max": "minimum"}
for _name in ("and", "or", "xor", "not"):
    _RENAMED |= {f"bitwise_{_name}": _name, f"__{_name}__": _name}
    RULES[f"logical_{_name}"] = functools.partial(_logical, _name)
for _op, _name in {**{name: name for name in _SAME_NAME.split()}, **_RENAMED}.items():
    RULES[_op] = functools.partial(_primitive, _name)
for _op, _name in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    RULES[_op] = functools.partial(_rounding, _name)


def _scaled(b: Emitter, x: Term, alpha: Term, dtype: torch.dtype) -> Term:
    if alpha == 1:
        return x
    x = b.cast(x, dtype) if isinstance(x, Value) else b.full((), x, dtypes.wide(dtype))
    return b.mul(x, bool(alpha) if dtype == torch.bool else alpha)


@lowers("add")
def add(b: Emitter, x: Term, y: Term, alpha: Term = 1) -> Value:
    dtype = b.common_type(x, y)
    return b.narrow(b.add(x, _scaled(b, y, alpha, dtype)), dtype)


@lowers("sub")
def sub(b: Emitter, x: Term, y: Term, alpha: Term = 1) -> Value:
    dtype = b.common_type(x, y)
    return b.narrow(b.sub(x, _scaled(b, y, alpha, dtype)), dtype)


@lowers("rsub")
def rsub(b: Emitter, x: Term, y: Term, alpha: Term = 1) -> Value:
    return sub(b, y, x, alpha)


@lowers("abs")
def absolute(b: Emitter, x: Value) -> Value:
    return b.abs(x) if x.dtype.is_signed else x


@lowers("reciprocal")
def reciprocal(b: Emitter, x: Value) -> Value:
    return b.div(1, x)


@lowers("sign", "sgn")
def sign(b: Emitter, x: Value) -> Value:
    return x if x.dtype == torch.bool else b.sub(b.cast(b.gt(x, 0), x.dtype), b.cast(b.lt(x, 0), x.dtype))


@lowers("signbit")
def signbit(b: Emitter, x: Value) -> Value:
    return b.signbit(x) if x.dtype.is_floating_point else b.lt(x, 0)


@lowers("isnan")
def isnan(b: Emitter, x: Value) -> Value:
    return b.ne(x, x) if x.dtype.is_floating_point else b.full(x.shape, False, torch.bool, x.device)


@lowers("isinf")
def isinf(b: Emitter, x: Value) -> Value:
    return b.eq(b.abs(x), math.inf) if x.dtype.is_floating_point else b.full(x.shape, False, torch.bool, x.device)


@lowers("frac")
def frac(b: Emitter, x: Value) -> Value:
    x = rounded(b, x)
    return b.sub(x, b.trunc(x))


@lowers("round.decimals")
def round_decimals(b: Emitter, x: Value, *, decimals: int) -> Value:
    scale, wide = 10.0 ** abs(decimals), b.widen(rounded(b, x))
    there, back = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    return b.narrow(back(b.rint(there(wide, scale)), scale), x.dtype) if decimals or x.dtype.is_floating_point else x


@lowers("frexp")
def frexp(b: Emitter, x: Value) -> tuple[Value, Value]:
    """A logarithm gives the exponent to within 1. Its power is divided out in two halves, so that neither overflows."""
    wide = b.widen(rounded(b, x))
    is_ordinary = b.and_(b.ne(wide, 0), b.lt(b.abs(wide), math.inf))
    guess = b.where(is_ordinary, b.rint(b.log2(b.abs(wide))), 0)
    half = b.floor(b.mul(guess, 0.5))
    scaled = b.mul(b.mul(wide, b.exp2(b.neg(half))), b.exp2(b.sub(half, guess)))
    is_high = b.and_(is_ordinary, b.ge(b.abs(scaled), 1))
    return b.narrow(b.where(is_high, b.mul(scaled, 0.5), scaled), x.dtype), b.cast(b.add(guess, is_high), torch.int32)


def rounded(b: Emitter, x: Value) -> Value:
    """`x` really rounded to its type. Kernels keep halves in float32, which a discontinuous op would reveal."""
    return b.cast(b.widen(x), x.dtype)


# Division


def _operands(b: Emitter, x: Term, y: Term) -> tuple[Value, Value, torch.dtype]:
    """A division's operands, widened, and their common type. On the CPU an integer divisor of 0 raises, as in eager."""
    dtype = b.common_type(x, y)
    (left, right), device = b.align([x, y], [dtype, dtype])
    if dtype.is_floating_point:
        return b.widen(rounded(b, left)), b.widen(rounded(b, right)), dtype
    if device.type == "cpu" and (isinstance(y, Value) or sizes.is_symbolic(y) or dtypes.convert(y, dtype) == 0):
        right = b.checked(right, b.ne(right, 0), DIVISION_BY_ZERO)
    return left, right, dtype


def _wrong_side(b: Emitter, rest: Value, divisor: Value) -> Value:
    """Where the truncated remainder and the divisor have opposite signs, so that flooring gives another result."""
    return b.and_(b.ne(rest, 0), b.ne(b.lt(rest, 0), b.lt(divisor, 0)))


def _divides_halves_by_scalar(b: Emitter, x: Term, y: Term) -> bool:
    """Whether halves are divided by a scalar. Eager then rounds neither the divisor nor the quotient."""
    is_scalar = not isinstance(y, Value) or (y.numel == 1 and y.device.type == "cpu")
    return isinstance(x, Value) and b.common_type(x, y) in dtypes.HALVES and is_scalar


def _in_float32(rule: Rule, b: Emitter, x: Term, y: Term) -> Value:
    assert isinstance(x, Value)
    dtype = b.common_type(x, y)
    divisor = b.cast(rounded(b, y), torch.float32) if isinstance(y, Value) else y
    return b.narrow(rule(b, b.widen(rounded(b, b.cast(x, dtype))), divisor), dtype)


@lowers("fmod")
def fmod(b: Emitter, x: Term, y: Term) -> Value:
    x, y, dtype = _operands(b, x, y)
    return b.narrow(b.fmod(x, y), dtype)


@lowers("remainder")
def remainder(b: Emitter, x: Term, y: Term) -> Value:
    x, y, dtype = _operands(b, x, y)
    rest = b.fmod(x, y)
    return b.narrow(b.where(_wrong_side(b, rest, y), b.add(rest, y), rest), dtype)


@lowers("floor_divide")
def floor_divide(b: Emitter, x: Term, y: Term) -> Value:
    if _divides_halves_by_scalar(b, x, y):
        return _in_float32(floor_divide, b, x, y)
    x, y, dtype = _operands(b, x, y)
    rest = b.fmod(x, y)
    correction = b.cast(_wrong_side(b, rest, y), x.dtype)
    if not dtype.is_floating_point:
        return b.sub(b.quotient(x, y), correction)
    # floor(x / y) is wrong if x / y rounds up to a whole number. (x - rest) / y is whole but for rounding, so round it.
    plain, whole = b.div(x, y), b.sub(b.div(b.sub(x, rest), y), correction)
    floor = b.floor(whole)
    nearest = b.where(b.gt(b.sub(whole, floor), 0.5), b.add(floor, 1), floor)
    return b.narrow(b.where(b.eq(y, 0), plain, b.where(b.eq(whole, 0), b.copysign(0.0, plain), nearest)), dtype)


@lowers("div", "true_divide")
def div(b: Emitter, x: Term, y: Term, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if rounding_mode is None:
        return b.div(x, y)
    if _divides_halves_by_scalar(b, x, y):
        return _in_float32(functools.partial(div, rounding_mode="trunc"), b, x, y)
    x, y, dtype = _operands(b, x, y)
    return b.trunc(b.cast(b.div(x, y), dtype)) if dtype.is_floating_point else b.quotient(x, y)


def _integers(b: Emitter, x: Term, y: Term) -> tuple[Value, Value, torch.dtype]:
    """The operands in at least 32 bits, and their common type."""
    dtype = b.common_type(x, y)
    if dtype == torch.bool or dtype.is_floating_point:
        raise Unfusible("eager takes only integers")
    (left, right), _ = b.align([x, y], [dtype, dtype])
    return b.cast(left, dtypes.working(dtype)), b.cast(right, dtypes.working(dtype)), dtype


@lowers("gcd")
def gcd(b: Emitter, x: Value, y: Value) -> Value:
    """The least integer has no absolute value in its own type, so it may give a negative result, as in eager."""
    x, y, dtype = _integers(b, x, y)
    left, right, _ = _integers(b, b.cast(b.abs(x), dtype), b.cast(b.abs(y), dtype))
    return b.cast(b.gcd(left, right), dtype)


@lowers("lcm")
def lcm(b: Emitter, x: Value, y: Value) -> Value:
    left, right, dtype = _integers(b, x, y)
    divisor = b.cast(gcd(b, x, y), left.dtype)
    return b.cast(b.abs(b.mul(b.quotient(left, b.where(b.eq(divisor, 0), 1, divisor)), right)), dtype)


# Powers and shifts


def whole_power(b: Emitter, x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else b.full(x.shape, 1, x.dtype, x.device)
    half = whole_power(b, x, exponent // 2)
    return b.mul(b.mul(half, half), x) if exponent % 2 else b.mul(half, half)


@lowers("pow")
def power(b: Emitter, x: Term, y: Term) -> Value:
    dtype = b.common_type(x, y)
    if isinstance(x, Value) and isinstance(y, int | float):
        base = b.cast(x, dtype)
        if y in (0, 1, 2, 3) or (y >= 0 and not dtype.is_floating_point):
            return b.narrow(whole_power(b, b.widen(base), int(y)), dtype)
        if y in (0.5, -0.5):
            return b.sqrt(base) if y > 0 else b.rsqrt(base)
        if y in (-1, -2) and dtype.is_floating_point:
            return b.narrow(b.div(1, whole_power(b, b.widen(base), int(-y))), dtype)
    if not dtype.is_floating_point and x == 2:
        return _shift("shift_left", b, 1, y)
    return b.pow(x, y) if dtype.is_floating_point else _integer_power(b, x, y)


def _integer_power(b: Emitter, x: Term, y: Term) -> Value:
    """A negative exponent in a tensor gives 0, unless the base is 1 or -1. Eager refuses one that is a number."""
    if isinstance(y, int) and y < 0:
        raise Unfusible("eager refuses its exponent")
    if not isinstance(y, Value):
        b.check_at_most(0, y, "an integer's exponent must be at least {}, but is {}")
    base, exponent, dtype = _integers(b, x, y)
    is_negative = b.lt(exponent, 0)
    found = b.whole_power(base, b.where(is_negative, b.and_(exponent, 1), exponent))
    return b.cast(b.where(b.and_(is_negative, b.ne(b.abs(base), 1)), 0, found), dtype)


def _shift(name: str, b: Emitter, x: Term, y: Term) -> Value:
    """A count that is negative, or the type's width or more, shifts every bit out.

    The shift is done in two halves. Selecting between one shift and 0 is simpler, but LLVM then ignores the upper 32
    bits of a 64-bit count.
    """
    dtype = b.common_type(x, y)
    (value, count), _ = b.align([x, y], [dtype, dtype])
    width = 8 * dtype.itemsize
    if isinstance(y, int) and 0 <= y < width:
        return b.apply(name, value, count)
    count = b.where(b.lt(count, 0), width, b.minimum(count, width))
    half = b.shift_right(count, 1)
    return b.apply(name, b.apply(name, value, half), b.sub(count, half))


RULES["bitwise_left_shift"] = RULES["__lshift__"] = functools.partial(_shift, "shift_left")
RULES["bitwise_right_shift"] = RULES["__rshift__"] = functools.partial(_shift, "shift_right")


# Choosing and blending


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(b: Emitter, condition: Value, x: Term, y: Term) -> Value:
    return b.where(condition, x, y)


@lowers("masked_fill")
def masked_fill(b: Emitter, x: Value, mask: Value, value: Term) -> Value:
    return b.where(
        mask, b.cast(value, x.dtype) if isinstance(value, Value) else b.full((), value, x.dtype, x.device), x
    )


@lowers("clamp")
def clamp(b: Emitter, x: Value, min: Term | None = None, max: Term | None = None) -> Value:
    dtype = b.common_type(x, *(each for each in (min, max) if each is not None))
    x = b.cast(x, dtype)
    x = x if min is None else b.maximum(x, min)
    return x if max is None else b.minimum(x, max)


@lowers("fmax")
def fmax(b: Emitter, x: Value, y: Value) -> Value:
    return b.where(b.or_(b.gt(x, y), isnan(b, y)), x, y)


@lowers("fmin")
def fmin(b: Emitter, x: Value, y: Value) -> Value:
    return b.where(b.or_(b.lt(x, y), isnan(b, y)), x, y)


@lowers("lerp")
@in_float
def lerp(b: Emitter, start: Value, end: Value, weight: Term) -> Value:
    """Interpolate from the nearer end, so that weights of 0 and 1 give exact results."""
    gap = b.sub(end, start)
    if isinstance(weight, int | float):
        return b.fma(weight, gap, start) if abs(weight) < 0.5 else b.fma(weight - 1, gap, end)
    weight = weight if isinstance(weight, Value) else b.full((), weight, start.dtype, start.device)
    near = b.lt(b.abs(weight), 0.5)
    return b.fma(b.where(near, weight, b.sub(weight, 1)), gap, b.where(near, start, end))


@lowers("fma")
def fma(b: Emitter, x: Term, y: Term, z: Term) -> Value:
    """Dynamo spells `add_` with an `alpha`, and `addcmul_`, with this."""
    return b.fma(x, y, z) if b.common_type(x, y, z).is_floating_point else b.add(b.mul(x, y), z)


@lowers("addcmul")
def addcmul(b: Emitter, x: Value, y: Value, z: Value, value: Term = 1) -> Value:
    dtype = b.common_type(x, y, z)
    x, y, z = (b.cast(each, dtypes.wide(dtype)) for each in (x, y, z))
    return b.narrow(b.add(x, b.mul(_scaled(b, y, value, y.dtype), z)), dtype)


@lowers("addcdiv")
@in_float
def addcdiv(b: Emitter, x: Value, y: Value, z: Value, value: Term = 1) -> Value:
    return b.add(x, b.div(_scaled(b, y, value, y.dtype), z))


# Copies


@lowers("clone", "alias", "detach", "lift_fresh_copy", "alias_copy", "detach_copy")
def identity(b: Emitter, x: Value, **layout: Any) -> Value:
    return x


@lowers("_to_copy", "convert_element_type")
def to_copy(b: Emitter, x: Term, dtype: torch.dtype | None = None, **placement: Any) -> Value:
    if not isinstance(x, Value):  # `vmap` converts a number as if it were a tensor.
        return b.full((), x, dtype or dtypes.of_scalar(x))
    if placement.get("device") is not None and b.device != x.device:
        raise Unfusible("it copies between devices")
    return b.cast(x, dtype or x.dtype)


@lowers("copy")
def copy(b: Emitter, target: Value, source: Term, non_blocking: bool = False) -> Value:
    if not isinstance(source, Value):
        return b.full(target.shape, source, target.dtype, target.device)
    if source.device != target.device:
        raise Unfusible("it copies between devices")
    source = b.reshape(source, source.shape[max(source.rank - target.rank, 0) :])
    return expand(b, b.cast(source, target.dtype), target.shape)
