"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.aten.rules.reductions import CentralMoments, mean, moments
from fuser.aten.rules.registry import Unfusible, along, axes_of, count_of, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size


def _shifted(b: Emitter, x: Value, dim: int) -> tuple[Value, Value, Value]:
    """Each row's maximum, `x - maximum`, and `sum(exp(x - maximum))`."""
    axes, x = axes_of(x, dim), b.widen(x)
    greatest = b.reduce("max", x, axes, True)
    shifted = b.sub(x, greatest)
    return greatest, shifted, b.reduce("sum", b.exp_nonpositive(shifted), axes, True)


@lowers("_softmax")
def softmax(b: Emitter, x: Value, dim: int, half_to_float: bool = False) -> Value:
    _, shifted, total = _shifted(b, x, dim)
    result = b.mul(b.exp_nonpositive(shifted), b.div(1, total))
    return result if half_to_float else b.narrow(result, x.dtype)


@lowers("_safe_softmax")
def safe_softmax(b: Emitter, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = b.cast(x, dtype or x.dtype)
    return b.where(b.eq(_shifted(b, x, dim)[0], -math.inf), 0, softmax(b, x, dim))


@lowers("_log_softmax")
def log_softmax(b: Emitter, x: Value, dim: int, half_to_float: bool = False) -> Value:
    _, shifted, total = _shifted(b, x, dim)
    result = b.sub(shifted, b.log(total))
    return result if half_to_float else b.narrow(result, x.dtype)


def _scale_and_shift(b: Emitter, x: Value, scale: Value | None, shift: Value | None) -> Value:
    if scale and shift:
        return b.fma(x, b.widen(scale), b.widen(shift))
    return b.mul(x, b.widen(scale)) if scale else b.add(x, b.widen(shift)) if shift else x


def _statistics(b: Emitter, x: Value, axes: Sequence[int], eps: Scalar) -> tuple[CentralMoments, Value]:
    """The moments of `x`, and `rstd`, the reciprocal of its standard deviation."""
    found = moments(b, b.widen(x), axes)
    return found, b.rsqrt(b.add(b.div(found.squares, count_of(x, axes)), eps))


def _standardised(b: Emitter, found: CentralMoments, rstd: Value, weight: Value | None, bias: Value | None) -> Value:
    """`(x - mean) * rstd * weight + bias`, as one fma for each element. The factors are folded for each row first."""
    scale = _scale_and_shift(b, b.where(found.is_constant, b.mul(rstd, 0), rstd), weight, None)
    return b.fma(found.offsets, scale, _scale_and_shift(b, b.mul(b.neg(found.error), scale), None, bias))


def _last_axes(b: Emitter, x: Value, shape: Sequence[Size]) -> range:
    axes = range(x.rank - len(shape), x.rank)
    for axis, size in zip(axes, shape):
        b.require_equal(x.shape[axis], size, "a dimension of size {} cannot be normalised as one of size {}")
    return axes


@lowers("native_layer_norm")
def layer_norm(
    b: Emitter, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: Scalar
) -> tuple[Value, ...]:
    found, rstd = _statistics(b, x, _last_axes(b, x, shape), eps)
    result = _scale_and_shift(b, _standardised(b, found, rstd, None, None), weight, bias)
    return b.narrow(result, x.dtype), found.mean, rstd


@lowers("_fused_rms_norm")
def rms_norm(
    b: Emitter, x: Value, shape: Sequence[Size], weight: Value | None, eps: Scalar | None
) -> tuple[Value, ...]:
    wide = b.widen(x)
    square = mean(b, b.mul(wide, wide), list(_last_axes(b, x, shape)), True)
    rstd = b.rsqrt(b.add(square, torch.finfo(wide.dtype).eps if eps is None else eps))
    return b.narrow(_scale_and_shift(b, b.mul(wide, rstd), weight, None), x.dtype), rstd


@lowers("native_group_norm")
def group_norm(
    b: Emitter,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
    eps: Scalar,
) -> tuple[Value, ...]:
    members = sizes.floordiv(channels, groups)
    b.require_equal(sizes.mul(members, groups), channels, "the groups hold {} channels, but there are {}")
    grouped = b.reshape(x, [batch, groups, members, *x.shape[2:]])
    found, rstd = _statistics(b, grouped, range(2, grouped.rank), eps)
    weight, bias = (each and b.reshape(each, [groups, members, *[1] * (x.rank - 2)]) for each in (weight, bias))
    result = b.narrow(b.reshape(_standardised(b, found, rstd, weight, bias), x.shape), x.dtype)
    return result, *(b.reshape(each, [batch, groups]) for each in (found.mean, rstd))


def _by_channel(b: Emitter, x: Value, *lines: Value | None) -> list[Any]:
    return [each and along(b, each, 1, x.rank) for each in lines]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    b: Emitter,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    centre: Value,
    variance: Value,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[Value, ...]:
    centre, rstd = b.widen(centre), b.rsqrt(b.add(b.widen(variance), eps))
    middle, scale, weight, bias = _by_channel(b, x, centre, rstd, weight, bias)
    result = _scale_and_shift(b, b.sub(b.widen(x), middle), _scale_and_shift(b, scale, weight, None), bias)
    result = b.narrow(result, x.dtype)
    return result, *(b.slice(each, 0, 0, 0) if x.device.type == "cpu" else each for each in (centre, rstd))


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    b: Emitter, x: Value, weight: Value | None, bias: Value | None,
    running_mean: Value | None, running_var: Value | None, training: bool, momentum: Scalar, eps: Scalar,
) -> tuple[Value | None, ...]:  # fmt: skip
    if not training:
        assert running_mean and running_var
        return (
            *batch_norm_inference(b, x, weight, bias, running_mean, running_var, momentum, eps),
            running_mean,
            running_var,
        )
    axes = [0, *range(2, x.rank)]
    found, rstd = _statistics(b, x, axes, eps)
    result = b.narrow(_standardised(b, found, rstd, *_by_channel(b, x, weight, bias)), x.dtype)
    centre, squares, rstd = (b.reshape(each, x.shape[1:2]) for each in (found.mean, found.squares, rstd))

    def updated(old: Value | None, new: Value) -> Value | None:
        keep = b.sub(1, b.full((), momentum, new.dtype, x.device)) if sizes.is_symbolic(momentum) else 1 - momentum
        return old and b.narrow(b.add(b.mul(new, momentum), b.mul(b.widen(old), keep)), old.dtype)

    unbiased = b.div(squares, sizes.sub(count_of(x, axes), 1))
    return result, centre, rstd, updated(running_mean, centre), updated(running_var, unbiased)


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    b: Emitter, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: Scalar, eps: Scalar
) -> tuple[Value | None, ...]:
    return batch_norm(b, x, weight, bias, None, None, training, momentum, eps)[:3]


@lowers("_batch_norm_with_update_functional")
def batch_norm_with_update(b: Emitter, x: Value, *args: Any) -> tuple[Value | None, ...]:
    """Its fourth result is space that only cuDNN uses."""
    if x.device.type != "cpu":
        raise Unfusible("only the library knows the size of its reserved space")
    weight, bias, running_mean, running_var, momentum, eps = args
    results = batch_norm(b, x, weight, bias, running_mean, running_var, True, momentum, eps)
    return *results[:3], b.full([0], 0, torch.uint8, x.device), *results[3:]
