"""The special functions that take several primitives."""

from __future__ import annotations

import math

import sympy
import torch
from numpy.polynomial import Polynomial

from fuser.aten.rules.pointwise import isnan, whole_power
from fuser.aten.rules.registry import Unfusible, in_float, lowers
from fuser.aten.rules.series import polynomial
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value

HIGHEST_POLYGAMMA = 10  # Its powers multiply their base's rounding error by the order.
# How many terms of Hurwitz's zeta function are added one by one, and how many then correct the integral of the rest.
ZETA_TERMS = {torch.float32: (6, 5), torch.float64: (10, 8)}
# Below this probability, 2p - 1 has lost too many digits for `erfinv`. Newton's method then takes so many steps.
TAIL, NEWTON_STEPS = 0.03, {torch.float32: 2, torch.float64: 4}


@lowers("digamma")
@in_float
def digamma(b: Emitter, x: Value) -> Value:
    """Reflect to a positive argument, step it up by ten, and use the asymptotic series there."""
    negative = b.lt(x, 0)
    z = b.where(negative, b.sub(1, x), x)
    steps = b.div(1, z)
    for step in range(1, 10):
        steps = b.add(steps, b.div(1, b.add(z, step)))
    z = b.add(z, 10)
    inverse_square = b.div(1, b.mul(z, z))
    series = b.mul(inverse_square, 1 / 12)
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):  # Bernoulli numbers B(2k) / 2k
        series = b.mul(b.add(series, coefficient), inverse_square)
    positive = b.sub(b.sub(b.sub(b.log(z), b.div(0.5, z)), series), steps)
    fraction = b.sub(x, b.rint(x))
    reflected = b.sub(positive, b.div(math.pi, b.tan(b.mul(fraction, math.pi))))
    return b.where(negative, b.where(b.eq(fraction, 0), math.nan, reflected), positive)


def _trigamma(b: Emitter, x: Value) -> Value:
    """With eager's choice of terms, which is good to nine digits, and its rounding of pi x, which blunts the poles."""
    is_reflected = b.lt(x, 0.5)
    z, steps = b.where(is_reflected, b.sub(1, x), x), b.full((), 0, x.dtype, x.device)
    for _ in range(6):
        z, steps = b.add(z, 1), b.add(steps, b.div(1, b.mul(z, z)))
    positive = b.add(steps, polynomial(b, b.div(1, z), [0, 1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42]))
    sine = b.sin(b.mul(x, math.pi))
    return b.where(is_reflected, b.sub(b.div(math.pi**2, b.mul(sine, sine)), positive), positive)


def _zeta(b: Emitter, s: int, z: Value) -> Value:
    """The sum of (z + k)^-s over k >= 0, for z > 0, by Euler and Maclaurin's formula."""
    steps, corrections = ZETA_TERMS[z.dtype]
    inverse = b.div(1, b.add(z, steps))
    evens = range(2, 2 * corrections + 1, 2)
    factors = [float(sympy.bernoulli(k) * sympy.rf(s, k - 1) / math.factorial(k)) for k in evens]
    rest = b.fma(inverse, 0.5, polynomial(b, b.mul(inverse, inverse), [1 / (s - 1), *factors]))
    total = b.mul(rest, whole_power(b, inverse, s - 1))
    for step in reversed(range(steps)):
        total = b.add(total, whole_power(b, b.div(1, b.add(z, step)), s))
    return total


def _sum_over_all_poles(b: Emitter, s: int, fraction: Value) -> Value:
    """That of (fraction + k)^-s over all integers k. Each is a derivative of the first, pi cot(pi fraction)."""
    of_cotangent = Polynomial([0, math.pi])
    for k in range(1, s):
        of_cotangent = of_cotangent.deriv() * Polynomial([1, 0, 1]) * (math.pi / k)
    is_near = b.lt(b.abs(fraction), 0.25)
    tangent = b.tan(b.mul(b.where(is_near, fraction, b.sub(b.copysign(0.5, fraction), fraction)), math.pi))
    return polynomial(b, b.where(is_near, b.div(1, tangent), tangent), [float(each) for each in of_cotangent.coef])


@lowers("polygamma")
@in_float
def polygamma(b: Emitter, n: int, x: Value) -> Value:
    """From the second on, eager gives an infinity of one sign at every pole, and NaN at infinity."""
    if not 0 <= n <= HIGHEST_POLYGAMMA:
        raise Unfusible(f"its order is not from 0 to {HIGHEST_POLYGAMMA}")
    if n < 2:
        return _trigamma(b, x) if n else digamma(b, x)
    sign, is_reflected = (-1) ** (n + 1), b.le(x, 0)
    positive = _zeta(b, n + 1, b.where(is_reflected, b.sub(1, x), x))
    reflected = b.sub(_sum_over_all_poles(b, n + 1, b.sub(x, b.rint(x))), b.mul(positive, sign))
    total = b.where(is_reflected, b.where(b.eq(x, b.rint(x)), math.inf, reflected), positive)
    return b.where(b.eq(x, math.inf), math.nan, b.mul(total, float(sign * math.factorial(n))))


@lowers("special_ndtri")
@in_float
def ndtri(b: Emitter, p: Value) -> Value:
    """In a tail, Newton's method solves log(ndtr(-x)) = log(p). Its slope is -1 over Mills's ratio."""
    least = b.minimum(p, b.sub(1, p))
    target = b.add(b.log(least), math.log(2 * math.pi) / 2)
    x = b.sqrt(b.sub(b.mul(target, -2), b.log(b.mul(b.log(least), -2))))
    for _ in range(NEWTON_STEPS[p.dtype]):
        ratio = b.mul(b.erfcx(b.mul(x, math.sqrt(0.5))), math.sqrt(math.pi / 2))
        x = b.fma(b.sub(b.fma(b.mul(x, x), -0.5, b.log(ratio)), target), ratio, x)
    centred = b.fma(p, 2, -1)
    tail = b.copysign(b.where(b.eq(least, 0), math.inf, x), centred)
    return b.where(b.lt(least, TAIL), tail, b.mul(b.erfinv(centred), math.sqrt(2)))


@lowers("special_log_ndtr")
@in_float
def log_ndtr(b: Emitter, x: Value) -> Value:
    """The left tail is taken with its Gaussian factor divided out, or it would underflow."""
    t = b.mul(x, math.sqrt(0.5))
    tail = b.sub(b.log(b.mul(b.erfcx(b.neg(t)), 0.5)), b.mul(t, t))
    return b.where(b.lt(x, -1), tail, b.log1p(b.mul(b.erfc(t), -0.5)))


@lowers("angle")
def angle(b: Emitter, x: Value) -> Value:
    x = b.cast(x, b.float_type(x))
    return b.where(isnan(b, x), x, b.mul(b.cast(b.lt(x, 0), x.dtype), math.pi))
