"""Random numbers, as pure functions of a seed and an element's logical position.

The numbers therefore do not depend on layout or schedule, and backward can compute them again. A graph draws one seed
from PyTorch's generator each time that it runs, and every random op adds its own offset to that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.aten.rules.activation_gradients import leaky_relu_backward
from fuser.aten.rules.activations import leaky_relu
from fuser.aten.rules.registry import Unfusible, lowers
from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Phase, Value
from fuser.graph.primitives import dtypes
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Scalar, Size

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples lie far apart in both of their halves


def _seed(b: Emitter) -> Value:
    if (key := (b.device, b.origin.phase is Phase.BACKWARD)) not in b.seeds:
        b.seeds[key] = Value(torch.int64, ShapeOrData(()), b.device, ())
        arguments: list[Any] = [dtypes.lowest(torch.int64), dtypes.highest(torch.int64), []]
        add_call(b, torch.ops.aten.randint.low, arguments, {"device": b.device}, [((), b.seeds[key])], "")
    return b.seeds[key]


def _bits(b: Emitter, shape: Sequence[Size], generator: Any = None, **_: Any) -> Value:
    """64 random bits for each element."""
    if generator is not None or b.eager_random:
        raise Unfusible("it has a generator of its own" if generator is not None else "eager_random is on")
    b.draws += 1
    offset = b.pure(
        "full", [], (), torch.int64, b.device, value=dtypes.convert(b.draws * GOLDEN, torch.int64), own=True
    )
    return b.philox(b.add(_seed(b), offset), b.reshape(b.iota(sizes.product(shape)), shape))


def _fraction(b: Emitter, bits: Value, dtype: torch.dtype) -> Value:
    """In [0, 1), with as many bits as `dtype` holds exactly, so that rounding cannot make it 1."""
    count = 1 - int(math.log2(torch.finfo(dtype).eps))
    word = bits if count > 31 else b.cast(bits, torch.int32)
    return b.mul(b.cast(b.and_(word, (1 << count) - 1), dtypes.wide(dtype)), 2.0**-count)


def _uniform(b: Emitter, shape: Sequence[Size], dtype: torch.dtype, **options: Any) -> Value:
    """Fractions in [0, 1) with at least 24 bits, even for a half-precision `dtype`."""
    return _fraction(b, _bits(b, shape, **options), torch.float64 if dtype == torch.float64 else torch.float32)


def _cosine_of_turns(b: Emitter, turns: Value) -> Value:
    """cos(2 pi turns), for turns in [0, 1). In float32 a short Taylor series is far cheaper than a general cosine."""
    if turns.dtype == torch.float64:
        return b.cos(b.mul(turns, 2 * math.pi))
    x = b.sub(b.abs(b.sub(turns, 0.5)), 0.25)  # The result is sin(2 pi x), with |x| <= 1/4.
    *lower, highest = ((-1) ** (n // 2) * (2 * math.pi) ** n / math.factorial(n) for n in range(1, 13, 2))
    square, series = b.mul(x, x), b.full((), highest, x.dtype, x.device)
    for coefficient in reversed(lower):
        series = b.fma(series, square, coefficient)
    return b.mul(series, x)


def _normal(b: Emitter, shape: Sequence[Size], dtype: torch.dtype, **options: Any) -> Value:
    """By Box and Muller's method."""
    bits, dtype = _bits(b, shape, **options), dtypes.wide(dtype)
    more = _bits(b, shape) if dtype == torch.float64 else b.shift_right(bits, 32)
    radius = b.sqrt(b.mul(b.log(b.sub(1, _fraction(b, bits, dtype))), -2))
    return b.mul(radius, _cosine_of_turns(b, _fraction(b, more, dtype)))


def _float_type(dtype: torch.dtype | None) -> torch.dtype:
    if dtype and not dtype.is_floating_point:
        raise Unfusible("it asks for fractions in an integer type")
    return dtype or torch.get_default_dtype()


def _require(holds: bool | None) -> None:
    """A parameter that is out of range, or may be, is left for eager to check."""
    if holds is not True:
        raise Unfusible("a parameter of its distribution is not a constant in range")


def _constant(*numbers: Any) -> bool:
    return all(isinstance(each, int | float) and math.isfinite(each) for each in numbers)


@lowers("rand")
def rand(b: Emitter, shape: Sequence[Size], *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    dtype = _float_type(dtype)
    return b.narrow(_fraction(b, _bits(b, shape, **options), dtype), dtype)


@lowers("randn")
def randn(b: Emitter, shape: Sequence[Size], *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    dtype = _float_type(dtype)
    return b.narrow(_normal(b, shape, dtype, **options), dtype)


@lowers("randint")
def randint(b: Emitter, *arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Value:
    *bounds, shape = arguments
    low, high = (0, *bounds)[-2:]
    dtype, count = dtype or torch.int64, sizes.sub(high, low)
    most = int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else dtypes.highest(dtype)
    fits = b.facts.at_most(max(dtypes.lowest(dtype), -most - 1), low) and b.facts.at_most(high, most + 1)
    _require(b.facts.less(0, count) and (fits or (dtype == torch.int64 and sizes.is_symbolic(count))))
    if b.facts.less(1 << 40, count):  # A remainder would favour low values by more than one part in 2**23.
        raise Unfusible("its range is too wide")
    bits = _bits(b, shape, **options)
    if b.facts.at_most(count, 1 << 20):  # Scaling a 43-bit fraction stays within that bias, with no division.
        drawn = b.shift_right(b.mul(b.and_(bits, (1 << 43) - 1), count), 43)
    else:
        drawn = b.fmod(b.and_(bits, dtypes.highest(torch.int64)), count)
    return b.cast(b.add(drawn, low), dtype)


@lowers("rand_like")
def rand_like(b: Emitter, x: Value, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    return rand(b, x.shape, dtype=dtype or x.dtype, **options)


@lowers("randn_like")
def randn_like(b: Emitter, x: Value, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    return randn(b, x.shape, dtype=dtype or x.dtype, **options)


@lowers("randint_like.default", "randint_like.low_dtype")
def randint_like(b: Emitter, x: Value, *bounds: Size, dtype: torch.dtype | None = None, **options: Any) -> Value:
    return randint(b, *bounds, x.shape, dtype=dtype or x.dtype, **options)


@lowers("uniform")
def uniform(b: Emitter, x: Value, low: Scalar = 0.0, high: Scalar = 1.0, **options: Any) -> Value:
    _require(_constant(low, high) and 0 <= high - low < torch.finfo(_float_type(x.dtype)).max)
    drawn = b.cast(b.fma(_uniform(b, x.shape, x.dtype, **options), high - low, low), x.dtype)
    return b.where(b.eq(drawn, high), low, drawn)  # Rounding can give `high`, which the range excludes.


@lowers("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(b: Emitter, mean: Term, std: Term = 1.0, **options: Any) -> Value:
    tensors = [each for each in (mean, std) if isinstance(each, Value)]
    if isinstance(std, Value):
        std = b.checked(std, b.ge(std, 0), Failure("RuntimeError", "normal expects all elements of std >= 0.0"))
    else:
        _require(_constant(std) and std >= 0)
    dtype = _float_type(tensors[0].dtype)
    drawn = _normal(b, b.common_shape(*(each.shape for each in tensors)), dtype, **options)
    return b.narrow(b.fma(drawn, std, mean), dtype)


@lowers("normal_functional")
def normal_like(b: Emitter, x: Value, mean: Scalar = 0.0, std: Scalar = 1.0, **options: Any) -> Value:
    _require(_constant(std) and std >= 0)
    return b.narrow(b.fma(_normal(b, x.shape, _float_type(x.dtype), **options), std, mean), x.dtype)


@lowers("normal.float_float")
def normal_of_shape(
    b: Emitter, mean: Scalar, std: Scalar, shape: Sequence[Size], *, dtype: torch.dtype | None = None, **options: Any
) -> Value:
    return normal_like(b, b.full(shape, 0, _float_type(dtype)), mean, std, **options)


@lowers("log_normal")
def log_normal(b: Emitter, x: Value, mean: Scalar = 1.0, std: Scalar = 2.0, **options: Any) -> Value:
    _require(_constant(std) and std > 0)
    return b.narrow(b.exp(b.fma(_normal(b, x.shape, _float_type(x.dtype), **options), std, mean)), x.dtype)


@lowers("cauchy")
def cauchy(b: Emitter, x: Value, median: Scalar = 0.0, sigma: Scalar = 1.0, **options: Any) -> Value:
    _require(_constant(sigma) and sigma > 0)
    fraction = _uniform(b, x.shape, _float_type(x.dtype), **options)
    # Half a step more keeps the angle off the tangent's pole, and makes its range symmetric.
    angle = b.mul(b.sub(fraction, 0.5 - torch.finfo(fraction.dtype).eps / 4), math.pi)
    return b.narrow(b.fma(b.tan(angle), sigma, median), x.dtype)


def _exponential(b: Emitter, fraction: Value, rate: float) -> Value:
    """Never 0: callers divide by it, or take its logarithm."""
    return b.div(b.log1p(b.neg(b.maximum(fraction, torch.finfo(fraction.dtype).eps / 2))), -rate)


@lowers("exponential")
def exponential(b: Emitter, x: Value, rate: Scalar = 1.0, **options: Any) -> Value:
    _require(_constant(rate) and rate > 0)
    return b.narrow(_exponential(b, _uniform(b, x.shape, _float_type(x.dtype), **options), rate), x.dtype)


@lowers("geometric")
def geometric(b: Emitter, x: Value, p: Scalar, **options: Any) -> Value:
    """An exponential, rounded up. With a small `p` the counts are large, and float32's fractions would skip some."""
    _require(_constant(p) and 0 < p < 1 and x.dtype != torch.bool)
    fraction = _uniform(b, x.shape, torch.float64 if p < 1e-3 else x.dtype, **options)
    count = b.ceil(_exponential(b, fraction, -math.log1p(-p)))
    return b.cast(count if x.dtype.is_floating_point else b.cast(count, torch.int64), x.dtype)


@lowers("rrelu_with_noise_functional")
def rrelu(
    b: Emitter, x: Value, noise: Value, lower: Scalar = 1 / 8, upper: Scalar = 1 / 3, training: bool = False,
    generator: Any = None,
) -> tuple[Value, Value]:  # fmt: skip
    """The result, and the slopes that were drawn."""
    _require(_constant(lower, upper) and lower <= upper and x.dtype.is_floating_point and noise.dtype == x.dtype)
    if not training:
        return leaky_relu(b, x, (lower + upper) / 2), noise
    drawn = b.cast(b.fma(_uniform(b, x.shape, x.dtype, generator=generator), upper - lower, lower), x.dtype)
    slopes = b.where(b.le(x, 0), drawn, 1)
    return b.mul(x, slopes), slopes


@lowers("rrelu_with_noise_backward")
def rrelu_backward(
    b: Emitter, grad: Value, x: Value, noise: Value, lower: Scalar, upper: Scalar, training: bool, is_result: bool
) -> Value:
    _require(_constant(lower, upper))
    return b.mul(grad, noise) if training else leaky_relu_backward(b, grad, x, (lower + upper) / 2, is_result)


def _probability(b: Emitter, p: Term) -> Term:
    if _constant(p):
        _require(0 <= p <= 1)  # type: ignore[operator]
        return p
    p = p if isinstance(p, Value) else b.full((), p, torch.float32)
    return b.checked(p, b.and_(b.ge(p, 0), b.le(p, 1)), Failure("RuntimeError", "a probability must lie in [0, 1]"))


@lowers("bernoulli")
def bernoulli(b: Emitter, x: Value, p: Term | None = None, **options: Any) -> Value:
    p = x if p is None else p
    if isinstance(p, Value) and p.rank and p.device != x.device:
        raise Unfusible("its probabilities are on another device")
    drawn = _uniform(b, x.shape, p.dtype if isinstance(p, Value) else x.dtype, **options)
    return b.cast(b.lt(drawn, _probability(b, p)), x.dtype)


@lowers("native_dropout")
def dropout(b: Emitter, x: Value, p: Scalar, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, b.full(x.shape, True, torch.bool, x.device)
    _require(_constant(p) and 0 <= p <= 1 and x.dtype.is_floating_point)
    keep = b.ge(_uniform(b, x.shape, torch.float32), p)
    return b.narrow(b.mul(b.mul(b.widen(x), keep), 0 if p == 1 else 1 / (1 - p)), x.dtype), keep
