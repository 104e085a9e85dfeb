"""The gradients of the common activations. GELU's is beside GELU, whose gate it shares."""

from __future__ import annotations

from fuser.aten.rules.pointwise import rounded
from fuser.aten.rules.registry import Unfusible, in_float, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic.sizes import Scalar


def _as_stored(b: Emitter, x: Value) -> Value:
    """`x` rounded as eager saved it. These gradients jump at a threshold, and rounding can move `x` across it."""
    return b.widen(rounded(b, x))


@lowers("threshold_backward")
def threshold_backward(b: Emitter, grad: Value, x: Value, threshold: Scalar) -> Value:
    grad = b.cast(grad, b.common_type(grad, x))
    return b.where(b.le(x if threshold == 0 else _as_stored(b, x), threshold), 0, grad)


@lowers("hardtanh_backward")
def hardtanh_backward(b: Emitter, grad: Value, x: Value, min_val: Scalar, max_val: Scalar) -> Value:
    x = _as_stored(b, x)
    return b.where(b.or_(b.le(x, min_val), b.ge(x, max_val)), 0, grad)


@lowers("leaky_relu_backward")
def leaky_relu_backward(b: Emitter, grad: Value, x: Value, negative_slope: Scalar, is_result: bool) -> Value:
    if is_result and isinstance(negative_slope, int | float) and negative_slope < 0:
        raise Unfusible("eager refuses it")
    return b.where(b.gt(x, 0), grad, b.mul(grad, negative_slope))


@lowers("hardsigmoid_backward")
def hardsigmoid_backward(b: Emitter, grad: Value, x: Value) -> Value:
    return b.where(b.and_(b.gt(x, -3), b.lt(x, 3)), b.mul(grad, 1 / 6), 0)


@lowers("hardswish_backward")
def hardswish_backward(b: Emitter, grad: Value, x: Value) -> Value:
    between = b.narrow(b.mul(b.widen(grad), b.fma(b.widen(x), 1 / 3, 0.5)), grad.dtype)
    return b.where(b.le(x, -3), 0, b.where(b.lt(x, 3), between, grad))


@lowers("sigmoid_backward")
@in_float
def sigmoid_backward(b: Emitter, grad: Value, result: Value) -> Value:
    return b.mul(b.mul(grad, b.sub(1, result)), result)


@lowers("tanh_backward")
@in_float
def tanh_backward(b: Emitter, grad: Value, result: Value) -> Value:
    return b.mul(grad, b.fma(b.neg(result), result, 1))


@lowers("silu_backward")
@in_float
def silu_backward(b: Emitter, grad: Value, x: Value) -> Value:
    gate = b.sigmoid(x)
    return b.mul(b.mul(grad, gate), b.fma(x, b.sub(1, gate), 1))


@lowers("native_dropout_backward")
def dropout_backward(b: Emitter, grad: Value, mask: Value, scale: Scalar) -> Value:
    """A product, so that a dropped NaN stays NaN as in eager."""
    dtype = b.float_type(grad)
    wide = b.widen(b.cast(grad, dtype))
    return b.narrow(b.mul(b.mul(wide, b.cast(mask, wide.dtype)), scale), dtype)
