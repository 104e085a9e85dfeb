"""Rules for the ATen ops that tracing takes apart before the importer sees them. Arguments follow their schemas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.aten.rules import Unfusible
from fuser.aten.rules.registry import RULES, along, axis_of, in_float
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

COMPOSITES: dict[str, Callable[..., Any]] = {}
SELU = 1.6732632423543772, 1.0507009873554805


def composite(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(names, function))
        return function

    return register


_ALIASES = {
    "clip": "clamp", "narrow.default": "narrow_copy", "swapaxes": "transpose", "swapdims": "transpose",
    "contiguous": "clone", "concatenate": "cat", "absolute": "abs", "negative": "neg", "multiply": "mul",
    "subtract": "sub", "divide": "div", "special_expit": "sigmoid", "adaptive_avg_pool2d": "_adaptive_avg_pool2d",
    "adaptive_avg_pool3d": "_adaptive_avg_pool3d",
}  # fmt: skip
COMPOSITES.update({alias: RULES[name] for alias, name in _ALIASES.items()})

# Elementwise


@composite("elu")
@in_float
def elu(b: Emitter, x: Value, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Value:
    return b.mul(b.where(b.gt(x, 0), x, b.mul(b.expm1(b.mul(x, input_scale)), alpha)), scale)


@composite("celu")
@in_float
def celu(b: Emitter, x: Value, alpha: Scalar = 1) -> Value:
    return b.where(b.gt(x, 0), x, b.mul(b.expm1(b.div(x, alpha)), alpha))


@composite("softplus")
@in_float
def softplus(b: Emitter, x: Value, beta: Scalar = 1, threshold: Scalar = 20) -> Value:
    scaled = b.mul(x, beta)
    return b.where(b.gt(scaled, threshold), x, b.div(b.log1p(b.exp(scaled)), beta))


@composite("nan_to_num")
def nan_to_num(b: Emitter, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    result, most = x, torch.finfo(x.dtype).max
    cases = (b.ne(x, x), nan, 0), (b.eq(x, math.inf), posinf, most), (b.eq(x, -math.inf), neginf, -most)
    for found, given, usual in cases:
        result = b.where(found, usual if given is None else given, result)
    return result


@composite("glu")
def glu(b: Emitter, x: Value, dim: int = -1) -> Value:
    half = sizes.floordiv(x.shape[axis_of(dim, x.rank)], 2)
    value, gate = RULES["split_with_sizes"](b, x, [half, half], dim)
    return b.mul(value, b.sigmoid(gate))


COMPOSITES |= {
    "selu": lambda b, x: elu(b, x, *SELU),
    "relu6": lambda b, x: RULES["hardtanh"](b, x, 0, 6),
    "mish": in_float(lambda b, x: b.mul(x, b.tanh(b.log1p(b.exp(x))))),
    "log_sigmoid": in_float(lambda b, x: b.sub(b.minimum(x, 0), b.log1p(b.exp(b.neg(b.abs(x)))))),
    "threshold": lambda b, x, limit, value: b.where(b.le(x, limit), b.full((), value, x.dtype, x.device), x),
    "hardshrink": lambda b, x, limit: b.where(b.le(b.abs(x), limit), 0, x),
    "isfinite": lambda b, x: b.not_(b.or_(RULES["isnan"](b, x), RULES["isinf"](b, x))),
    "type_as": lambda b, x, other: b.cast(x, other.dtype),
}

# Movement


@composite("unflatten")
def unflatten(b: BuiltEmitter, x: Value, dim: int, parts: Sequence[Size]) -> Value:
    axis = axis_of(dim, x.rank)
    line = b.full([x.shape[axis]], 0, x.dtype)  # Its own size must divide, even if the tensor is empty.
    return b.reshape(x, (*x.shape[:axis], *RULES["reshape"](b, line, parts).shape, *x.shape[axis + 1 :]))


@composite("movedim", "moveaxis")
def movedim(b: Emitter, x: Value, source: Any, destination: Any) -> Value:
    ends = ([each] if isinstance(each, int) else each for each in (destination, source))
    moved = {axis_of(to, x.rank): axis_of(start, x.rank) for to, start in zip(*ends)}
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return RULES["permute"](b, x, [moved[axis] if axis in moved else next(rest) for axis in range(x.rank)])


def _border(reflects: bool, b: Emitter, x: Value, pad: Sequence[Size]) -> Value:
    if not all(b.facts.at_most(0, width) for width in pad):
        raise Unfusible("a width may be negative")
    for axis, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2]):
        size = x.shape[axis]
        least = sizes.add(sizes.maximum(before, after), 1) if reflects else 1
        b.require_at_most(least, size, "this padding needs a size of at least {}, but it is {}")
        if reflects:
            ends = [b.slice(x, axis, *each, -1) for each in ((before, before), (sizes.sub(size, 2), after))]
        else:
            edges = (0, before), (sizes.sub(size, 1), after)
            ends = [b.broadcast(b.slice(x, axis, at, 1), replaced(x.shape, axis, width)) for at, width in edges]
        x = b.concat([ends[0], x, ends[1]], axis)
    return x


def _pool_1d(name: str, b: Emitter, x: Value, size: Any, stride: Any, padding: Any, *rest: Any) -> Value:
    """As a plane of one row."""
    settings = [1, *size], [1, *(stride or size)], [0, *padding]
    rest = ([1, *rest[0]], *rest[1:]) if name.startswith("max") else rest
    pooled = RULES[name](b, RULES["unsqueeze"](b, x, -2), *settings, *rest)
    return RULES["squeeze"](b, pooled[0] if isinstance(pooled, tuple) else pooled, -2)


for _n in (1, 2, 3):
    COMPOSITES[f"reflection_pad{_n}d"] = functools.partial(_border, True)
    COMPOSITES[f"replication_pad{_n}d"] = functools.partial(_border, False)
COMPOSITES |= {
    "max_pool1d": functools.partial(_pool_1d, "max_pool2d_with_indices"),
    "avg_pool1d": functools.partial(_pool_1d, "avg_pool2d"),
    "expand_as": lambda b, x, other: RULES["expand"](b, x, other.shape),
    "reshape_as": lambda b, x, other: RULES["reshape"](b, x, other.shape),
    "view_as": lambda b, x, other: RULES["reshape"](b, x, other.shape),
    "tile": lambda b, x, repeats: RULES["repeat"](b, x, [*[1] * (x.rank - len(repeats)), *repeats]),
}

# Losses, and what else reduces


@composite("prelu")
def prelu(b: Emitter, x: Value, weight: Value) -> Value:
    if x.rank < 2:
        raise Unfusible("it has no channels")
    slopes = RULES["expand"](b, b.reshape(weight, [weight.numel]), x.shape[1:2])
    return b.where(b.gt(x, 0), x, b.mul(x, along(b, slopes, 1, x.rank)))


def _loss(power: int, b: Emitter, x: Value, target: Value, reduction: int) -> Value:
    distance = b.sub(x, target)
    each = b.abs(distance) if power == 1 else b.mul(distance, distance)
    return RULES["mean" if reduction == 1 else "sum"](b, each) if reduction else each


@composite("cross_entropy_loss")
def cross_entropy(b: Emitter, x: Value, target: Value, *rest: Any) -> Value:
    *settings, smoothing = rest
    if target.dtype.is_floating_point or smoothing != 0:
        raise Unfusible("its targets are probabilities, or are smoothed")
    return COMPOSITES["nll_loss"](b, RULES["_log_softmax"](b, x, min(x.rank - 1, 1)), target, *settings)


COMPOSITES |= {
    "l1_loss": functools.partial(_loss, 1),
    "mse_loss": functools.partial(_loss, 2),
    "nll_loss": lambda b, *args: RULES["nll_loss_forward"](b, *args)[0],
}
