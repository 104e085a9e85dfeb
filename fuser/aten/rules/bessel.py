"""Bessel functions of orders 0 and 1. Each has one formula near 0 and another far from it."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import numpy as np
import torch

from fuser.aten.rules.registry import RULES, Unfusible, in_float
from fuser.aten.rules.series import Function, fitted, polynomial
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value

# For |x| >= 60, twelve terms of I's asymptotic series reach float64's precision. For |x| < 60, e^x fits in float32.
I_FAR, I_TERMS = 60, 12
# Further out, the terms of the power series cancel each other's digits.
K_FAR, WAVE_FAR = 2, 4


def _modified_i(order: int, scaled: bool, b: Emitter, x: Value) -> Value:
    """I, divided by e^|x| if `scaled`. It overflows where e^|x| does, as in eager."""
    size = b.abs(x)
    near = b.apply(f"cyl_bessel_i{order}", b.minimum(size, I_FAR))
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, I_TERMS))
    coefficients = [*itertools.accumulate(ratios, operator.mul, initial=1 / math.sqrt(2 * math.pi))]
    far = b.mul(polynomial(b, b.div(1, size), coefficients), b.rsqrt(size))
    near, far = (b.div(near, b.exp(size)), far) if scaled else (near, b.mul(far, b.exp(size)))
    result = b.where(b.lt(size, I_FAR), near, far)
    return b.copysign(result, x) if order else result


def _power_series(b: Emitter, x: Value, order: int, sign: int, end: float) -> tuple[Value, Value]:
    """J if `sign` is -1 and I if it is 1, for `x` up to `end`. Then its partner in the formulas for Y and K.

    The first is the sum of sign^k (x/2)^(2k + order) / (k! (k + order)!). The second multiplies each of those terms by
    log(x/2), less the mean of digamma(k + 1) and digamma(k + order + 1).
    """

    def coefficient(k: int) -> float:
        return sign**k / (math.factorial(k) * math.factorial(k + order))

    def digamma(n: int) -> float:
        return sum(1 / k for k in range(1, n)) - float(np.euler_gamma)

    least = torch.finfo(x.dtype).eps / 16
    steps = range(next(k for k in itertools.count() if abs(coefficient(k)) * (end / 2) ** (2 * k) < least))
    square = b.mul(half := b.mul(x, 0.5), half)
    plain = polynomial(b, square, [coefficient(k) for k in steps])
    shifted = polynomial(b, square, [-coefficient(k) * (digamma(k + 1) + digamma(k + order + 1)) / 2 for k in steps])
    partner = b.fma(b.log(half), plain, shifted)
    return (b.mul(plain, half), b.mul(partner, half)) if order else (plain, partner)


def _amplitude(order: int, w: np.ndarray) -> np.ndarray:
    """K(z) / (sqrt(pi / 2z) e^-z), at z = 1 / w. On the imaginary axis, that is the slowly changing factor of J + iY.

    It is the mean of (1 + v^2 w / 2)^(order - 1/2) over real v, with the weight v^(2 order) e^(-v^2). The integrand is
    analytic in a wide strip, so evenly spaced points give all of float64's digits.
    """
    squares = np.linspace(-7, 7, 71)[:, None] ** 2
    weights = squares**order * np.exp(-squares)
    return (weights * (1 + squares * w / 2) ** (order - 0.5)).sum(0) / weights.sum()


@functools.cache
def _amplitudes(order: int) -> tuple[Function, Function, Function]:
    """K's, of 1 / x. Then the real part of that of J + iY, and x times its imaginary part, both of 1 / x^2."""
    return (
        functools.partial(_amplitude, order),
        lambda u: _amplitude(order, 1j * np.sqrt(u)).real,
        lambda u: _amplitude(order, 1j * np.sqrt(u)).imag / np.sqrt(u),
    )


def _modified_k(order: int, scaled: bool, b: Emitter, x: Value) -> Value:
    """K, times e^x if `scaled`."""
    _, partner = _power_series(b, x, order, 1, K_FAR)
    near = b.add(partner, b.div(1, x)) if order else b.neg(partner)
    far = b.mul(fitted(b, b.div(1, x), _amplitudes(order)[0], 1 / K_FAR), b.mul(b.rsqrt(x), math.sqrt(math.pi / 2)))
    near, far = (b.mul(near, b.exp(x)), far) if scaled else (near, b.mul(far, b.exp(b.neg(x))))
    return b.where(b.eq(x, 0), math.inf, b.where(b.le(x, K_FAR), near, far))


def _waves(b: Emitter, x: Value, order: int) -> tuple[Value, Value]:
    """J and Y far from 0. The phase, x - pi/4 - order pi/2, is never rounded: it enters through sin x and cos x."""
    if x.dtype == torch.float64:
        raise Unfusible("eager's is good to only about seven digits in float64, and a kernel's would differ from it")
    inverse, sine, cosine = b.div(1, x), b.sin(x), b.cos(x)
    real, imag = (fitted(b, b.mul(inverse, inverse), each, WAVE_FAR**-2) for each in _amplitudes(order)[1:])
    imag, scale = b.mul(imag, inverse), b.mul(b.rsqrt(x), 1 / math.sqrt(math.pi))
    across, up = b.add(sine, cosine), b.sub(sine, cosine)
    across, up = (up, b.neg(across)) if order else (across, up)
    j, y = b.sub(b.mul(real, across), b.mul(imag, up)), b.add(b.mul(real, up), b.mul(imag, across))
    return b.mul(j, scale), b.mul(y, scale)


def _first_kind(order: int, b: Emitter, x: Value) -> Value:
    size = b.abs(x)
    far = _waves(b, size, order)[0]
    far = b.where(b.lt(x, 0), b.neg(far), far) if order else far
    return b.where(b.le(size, WAVE_FAR), _power_series(b, x, order, -1, WAVE_FAR)[0], far)


def _second_kind(order: int, b: Emitter, x: Value) -> Value:
    _, partner = _power_series(b, x, order, -1, WAVE_FAR)
    near = b.mul(b.sub(partner, b.div(1, x)) if order else partner, 2 / math.pi)
    return b.where(b.eq(x, 0), -math.inf, b.where(b.le(x, WAVE_FAR), near, _waves(b, x, order)[1]))


for _order, _short_name in enumerate(("i0", "special_i1")):
    RULES[_short_name] = in_float(functools.partial(_modified_i, _order, False))
    RULES[f"special_modified_bessel_i{_order}"] = RULES[_short_name]
    RULES[f"special_i{_order}e"] = in_float(functools.partial(_modified_i, _order, True))
    RULES[f"special_modified_bessel_k{_order}"] = in_float(functools.partial(_modified_k, _order, False))
    RULES[f"special_scaled_modified_bessel_k{_order}"] = in_float(functools.partial(_modified_k, _order, True))
    RULES[f"special_bessel_j{_order}"] = in_float(functools.partial(_first_kind, _order))
    RULES[f"special_bessel_y{_order}"] = in_float(functools.partial(_second_kind, _order))
