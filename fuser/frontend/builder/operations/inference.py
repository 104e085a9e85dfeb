"""The sizes of unfused ops' results, and the conditions that those ops put on their operands' sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.aten.rules.registry import axis_of
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.graph.emitter import replaced
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape, Size
from fuser.torch_private import operators

Sizes = Sequence[Size]


def _product(b: BuiltEmitter, x: Value, y: Value) -> list[Shape]:
    b.require_equal(x.shape[-1], y.shape[-min(y.rank, 2)], "cannot multiply rows of {} by columns of {}")
    return [(*b.common_shape(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *(y.shape[-1:] if y.rank > 1 else ()))]


def _batched_product(b: BuiltEmitter, x: Value, y: Value) -> list[Shape]:
    b.require_equal(x.shape[0], y.shape[0], "cannot multiply {} matrices by {}")
    return _product(b, x, y)


def _linear(b: BuiltEmitter, x: Value, weight: Value, bias: Value | None = None) -> list[Shape]:
    b.require_equal(x.shape[-1], weight.shape[-1], "the input has {} features, but the weight takes {}")
    return [(*x.shape[:-1], *weight.shape[:-1])]


def _attention(
    b: BuiltEmitter, q: Value, k: Value, v: Value, *_: Any, enable_gqa: bool = False, **__: Any
) -> list[Shape]:
    b.require_equal(q.shape[-1], k.shape[-1], "queries of {} features cannot meet keys of {}")
    b.require_equal(k.shape[-2], v.shape[-2], "there are {} keys, but {} values")
    batch = q.shape[:-2] if enable_gqa else b.common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return [(*batch, q.shape[-2], v.shape[-1])]


def _top(b: BuiltEmitter, x: Value, k: Any, dim: int = -1, *_: Any) -> list[Shape]:
    b.require_at_most(k, x.shape[axis_of(dim, x.rank)] if x.rank else 1, "cannot take the top {} of {}")
    return [replaced(x.shape, axis_of(dim, x.rank), k) if x.rank else ()] * 2


def _convolution(
    b: BuiltEmitter, x: Value, weight: Value, bias: Value | None, stride: Sizes, padding: Sizes | str, dilation: Sizes,
    transposed: bool, extra: Sizes, groups: Size,
) -> list[Shape]:  # fmt: skip
    spatial = weight.rank - 2
    grouped = sizes.mul(weight.shape[1], groups)
    taken, made = (weight.shape[0], grouped) if transposed else (grouped, weight.shape[0])
    b.require_equal(x.shape[-spatial - 1], taken, "the input has {} channels, but the weight takes {}")
    if bias:
        b.require_equal(bias.numel, made, "the bias has {} elements, but there are {} channels")
    result = [*x.shape[: -spatial - 1], made]
    if padding == "same":
        return [(*result, *x.shape[-spatial:])]
    lists = (stride, [0] if isinstance(padding, str) else padding, dilation, extra)
    for size, width, step, pad, gap, more in zip(
        x.shape[-spatial:], weight.shape[2:], *(list(each) * spatial for each in lists)
    ):
        overhang = sizes.sub(sizes.mul(sizes.sub(width, 1), gap), sizes.mul(pad, 2))
        if transposed:
            last = sizes.total([sizes.mul(sizes.sub(size, 1), step), overhang, more])
        else:
            last = sizes.floordiv(sizes.sub(sizes.sub(size, 1), overhang), step)
        result.append(sizes.add(last, 1))
        b.require_at_most(1, result[-1], "the input is too small for {} window; it would give {}")
    return [tuple(result)]


def _forward_convolution(b: BuiltEmitter, *args: Any) -> list[Shape]:
    x, weight, bias, stride, padding, dilation, groups = args
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


def _transposed_convolution(b: BuiltEmitter, *args: Any) -> list[Shape]:
    x, weight, bias, stride, padding, extra, groups, dilation = args
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _elementwise(b: BuiltEmitter, *args: Any, **kwargs: Any) -> list[Shape]:
    return [b.common_shape(*(each.shape for each in (*args, *kwargs.values()) if isinstance(each, Value)))] * 2


_LIKE_THE_FIRST = """cumsum cumprod cummax cummin logcumsumexp sort argsort scatter scatter_add scatter_reduce index_add
    index_copy index_fill index_put masked_scatter bucketize rand_like randn_like dropout native_dropout"""
_RULES: dict[str, Callable[..., Sequence[Shape]]] = {
    **dict.fromkeys(("mm", "mv", "dot", "matmul", "linalg_matmul", "_int_mm"), _product),
    "bmm": _batched_product,
    **dict.fromkeys(("addmm", "addmv", "_addmm_activation"), lambda b, bias, x, y, **_: _product(b, x, y)),
    "baddbmm": lambda b, bias, x, y, **_: _batched_product(b, x, y),
    "linear": _linear,
    "convolution": _convolution,
    **{f"conv{n}d": _forward_convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _transposed_convolution for n in (1, 2, 3)},
    "scaled_dot_product_attention": _attention,
    "topk": _top,
    "nonzero": lambda b, x: [(b.new_symbol(), x.rank)],
    **dict.fromkeys(_LIKE_THE_FIRST.split(), lambda b, x, *_, **__: [x.shape] * 2),
}


def infer_shapes(b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Shape] | None:
    """The shapes of the op's results, perhaps followed by spare ones. None if only running it can tell."""
    rule = _RULES.get(operators.names_of(op)[0], _elementwise if torch.Tag.pointwise in op.tags else None)
    return rule(b, *args, **kwargs) if rule and op.namespace == "aten" else None
