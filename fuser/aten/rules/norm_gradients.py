"""The gradients of softmax and the norms.

Each is written as sums of expressions over the input's whole shape, so that sums along rows and along columns can
share one pass over memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.aten.rules.registry import along, axes_of, count_of, lowers, roughly
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

Gradients = list[Value | None]


@lowers("_softmax_backward_data")
def softmax_backward(b: Emitter, grad: Value, result: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad, result = b.widen(grad), b.widen(result)
    shared = b.reduce("sum", b.mul(grad, result), axes_of(result, dim), True)
    return b.narrow(b.mul(result, b.sub(grad, shared)), input_dtype)


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Emitter, grad: Value, result: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad = b.widen(grad)
    with roughly(b, input_dtype):
        shares = b.exp(b.widen(result))
    return b.narrow(b.sub(grad, b.mul(shares, b.reduce("sum", grad, axes_of(result, dim), True))), input_dtype)


def _weighted(b: Emitter, x: Value, weight: Value | None) -> Value:
    return b.mul(x, b.widen(weight)) if weight else x


def _unrounded(b: Emitter, statistic: Value) -> Value:
    """On the CPU, forward rounds a norm's statistics to its input's type. Use the float32 value from before that."""
    return statistic.node.inputs[0] if statistic.node and statistic.op == "narrow" else b.widen(statistic)


def _mean(b: Emitter, x: Value, axes: Sequence[int]) -> Value:
    return b.div(b.reduce("sum", x, axes, True), count_of(x, axes))


def _across(b: Emitter, grad: Value, standard: Value, axes: Sequence[int]) -> Value:
    """`grad` minus its projection on `standard`, the normalised input. Normalising cancels any change along that."""
    return b.sub(grad, b.mul(standard, _mean(b, b.mul(grad, standard), axes)))


def _through_standardising(b: Emitter, grad: Value, standard: Value, axes: Sequence[int]) -> Value:
    """The input's gradient, before it is multiplied by `rstd`."""
    return b.sub(_across(b, grad, standard, axes), _mean(b, grad, axes))


def _of_scale_and_shift(b: Emitter, grad: Value, standard: Value, axes: Sequence[int]) -> list[Value]:
    return [b.reduce("sum", each, axes) for each in (b.mul(grad, standard), grad)]


def _wanted(b: Emitter, gradients: Sequence[Value], of: Sequence[Value | None], mask: Sequence[bool]) -> Gradients:
    """The gradients that `mask` asks for, each with the shape and type of its tensor in `of`, and None for the rest."""

    def shaped(gradient: Value, like: Value | None) -> Value:
        return b.narrow(b.reshape(gradient, like.shape), like.dtype) if like else gradient

    return [shaped(gradient, like) if wanted else None for gradient, like, wanted in zip(gradients, of, mask)]


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Emitter, grad: Value, x: Value, shape: Sequence[Size], centre: Value, rstd: Value,
    weight: Value | None, bias: Value | None, mask: Sequence[bool],
) -> Gradients:  # fmt: skip
    first = x.rank - len(shape)
    centre, rstd = (b.reshape(_unrounded(b, each), [*x.shape[:first], *[1] * len(shape)]) for each in (centre, rstd))
    grad, standard = b.widen(grad), b.mul(b.sub(b.widen(x), centre), rstd)
    of_input = b.mul(_through_standardising(b, _weighted(b, grad, weight), standard, range(first, x.rank)), rstd)
    return _wanted(b, [of_input, *_of_scale_and_shift(b, grad, standard, range(first))], [x, weight, bias], mask)


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    b: Emitter, grad: Value, x: Value, shape: Sequence[Size], rstd: Value, weight: Value | None, mask: Sequence[bool]
) -> Gradients:
    first = x.rank - len(shape)
    rstd = b.reshape(b.widen(rstd), [*x.shape[:first], *[1] * len(shape)])
    grad, standard = b.widen(grad), b.mul(b.widen(x), rstd)
    of_input = b.mul(_across(b, _weighted(b, grad, weight), standard, range(first, x.rank)), rstd)
    return _wanted(b, [of_input, b.reduce("sum", b.mul(grad, standard), range(first))], [x, weight], mask)


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: Emitter, grad: Value, x: Value, centre: Value, rstd: Value, weight: Value | None,
    batch: Size, channels: Size, area: Size, groups: Size, mask: Sequence[bool],
) -> Gradients:  # fmt: skip
    members, ones = sizes.floordiv(channels, groups), [1] * (x.rank - 2)
    grad, grouped = (b.reshape(b.widen(each), [batch, groups, members, *x.shape[2:]]) for each in (grad, x))
    centre, rstd = (b.reshape(_unrounded(b, each), [batch, groups, 1, *ones]) for each in (centre, rstd))
    standard = b.mul(b.sub(grouped, centre), rstd)
    weighted = _weighted(b, grad, weight and b.reshape(weight, [groups, members, *ones]))
    of_input = b.mul(_through_standardising(b, weighted, standard, range(2, grouped.rank)), rstd)
    others = (b.reshape(each, [channels]) for each in _of_scale_and_shift(b, grad, standard, [0, *range(3, grad.rank)]))
    return _wanted(b, [of_input, *others], [x, weight, weight], mask)


@lowers("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    b: Emitter, grad: Value, x: Value, weight: Value | None, running_mean: Value | None, running_var: Value | None,
    centre: Value | None, rstd: Value | None, training: bool, eps: Scalar, mask: Sequence[bool], *reserve: Value,
) -> Gradients:  # fmt: skip
    if not training:
        centre, rstd = running_mean, running_var and b.rsqrt(b.add(b.widen(running_var), eps))
    assert centre and rstd
    axes = [0, *range(2, x.rank)]
    centre, rstd = (along(b, _unrounded(b, each), 1, x.rank) for each in (centre, rstd))
    grad, standard = b.widen(grad), b.mul(b.sub(b.widen(x), centre), rstd)
    scale = _weighted(b, rstd, weight and along(b, weight, 1, x.rank))
    of_input = b.mul(_through_standardising(b, grad, standard, axes) if training else grad, scale)
    return _wanted(b, [of_input, *_of_scale_and_shift(b, grad, standard, axes)], [x, weight, weight], mask)
