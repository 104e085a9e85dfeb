"""The special functions that take several primitives."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from fuser.aten.rules.pointwise import isnan
from fuser.aten.rules.registry import RULES, in_float, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value

# For |x| >= 60, twelve terms of the asymptotic series reach float64's precision. For |x| < 60, e^x fits in float32.
BESSEL_FAR, BESSEL_TERMS = 60, 12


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


def _bessel(order: int, scaled: bool, b: Emitter, x: Value) -> Value:
    """The modified Bessel function I, divided by e^|x| if `scaled`. It overflows where e^|x| does, as in eager."""
    size = b.abs(x)
    near = b.apply(f"cyl_bessel_i{order}", b.minimum(size, BESSEL_FAR))
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, BESSEL_TERMS))
    inverse, series = b.div(1, size), b.full((), 0, x.dtype, x.device)
    for coefficient in reversed([*itertools.accumulate(ratios, operator.mul, initial=1 / math.sqrt(2 * math.pi))]):
        series = b.fma(series, inverse, coefficient)
    far = b.mul(series, b.rsqrt(size))
    near, far = (b.div(near, b.exp(size)), far) if scaled else (near, b.mul(far, b.exp(size)))
    result = b.where(b.lt(size, BESSEL_FAR), near, far)
    return b.copysign(result, x) if order else result


RULES["i0"] = RULES["special_modified_bessel_i0"] = in_float(functools.partial(_bessel, 0, False))
RULES["special_i1"] = RULES["special_modified_bessel_i1"] = in_float(functools.partial(_bessel, 1, False))
RULES["special_i0e"] = in_float(functools.partial(_bessel, 0, True))
RULES["special_i1e"] = in_float(functools.partial(_bessel, 1, True))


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
