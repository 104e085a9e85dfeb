"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.aten.reductions import mean, moments
from fuser.aten.registry import Unfusible, along, axes_of, count_of, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from symbolic import sizes
from symbolic.sizes import Scalar, Size


def _shifted(b: Emitter, x: Value, dim: int) -> tuple[Value, Value, Value]:
    """A row's greatest element, the row less that, and the sum of its exponentials."""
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


def _standardise(b: Emitter, x: Value, axes: Sequence[int], eps: Scalar) -> tuple[Value, Value, Value, Value]:
    """The mean, the distances from it, the sum of their squares, and the reciprocal of the standard deviation."""
    centre, distance, squares = moments(b, b.widen(x), axes)
    return centre, distance, squares, b.rsqrt(b.add(b.div(squares, count_of(x, axes)), eps))


def _last_axes(b: Emitter, x: Value, shape: Sequence[Size]) -> range:
    axes = range(x.rank - len(shape), x.rank)
    for axis, size in zip(axes, shape):
        b.require_equal(x.shape[axis], size, "a dimension of size {} cannot be normalised as one of size {}")
    return axes


@lowers("native_layer_norm")
def layer_norm(
    b: Emitter, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: Scalar
) -> tuple[Value, ...]:
    centre, distance, _, rstd = _standardise(b, x, _last_axes(b, x, shape), eps)
    return b.narrow(_scale_and_shift(b, b.mul(distance, rstd), weight, bias), x.dtype), centre, rstd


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
    centre, distance, _, rstd = _standardise(b, grouped, range(2, grouped.rank), eps)
    weight, bias = (each and b.reshape(each, [groups, members, *[1] * (x.rank - 2)]) for each in (weight, bias))
    result = _scale_and_shift(b, distance, _scale_and_shift(b, rstd, weight, None), bias)
    return b.narrow(b.reshape(result, x.shape), x.dtype), *(b.reshape(each, [batch, groups]) for each in (centre, rstd))


def _per_channel(b: Emitter, x: Value, distance: Value, rstd: Value, weight: Value | None, bias: Value | None) -> Value:
    weight, bias = (each and along(b, each, 1, x.rank) for each in (weight, bias))
    return b.narrow(_scale_and_shift(b, distance, _scale_and_shift(b, rstd, weight, None), bias), x.dtype)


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
    result = _per_channel(b, x, b.sub(b.widen(x), along(b, centre, 1, x.rank)), along(b, rstd, 1, x.rank), weight, bias)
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
    centre, distance, squares, rstd = _standardise(b, x, axes, eps)
    result = _per_channel(b, x, distance, rstd, weight, bias)
    centre, squares, rstd = (b.reshape(each, x.shape[1:2]) for each in (centre, squares, rstd))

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
