"""Activations."""

from __future__ import annotations

import math

from fuser.aten.rules.registry import in_float, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic.sizes import Scalar

# 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which takes one exponential and does not cancel for negative u.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


def _tanh_gate(b: Emitter, x: Value) -> Value:
    return b.sigmoid(b.mul(x, b.fma(b.mul(x, x), GELU_CUBIC, GELU_LINEAR)))


def _normal_cdf(b: Emitter, x: Value) -> Value:
    return b.fma(b.erf(b.mul(x, math.sqrt(0.5))), 0.5, 0.5)


@lowers("relu")
def relu(b: Emitter, x: Value) -> Value:
    return b.maximum(x, 0)


@lowers("hardtanh")
def hardtanh(b: Emitter, x: Value, min_val: Scalar = -1, max_val: Scalar = 1) -> Value:
    return b.minimum(b.maximum(x, b.full((), min_val, x.dtype, x.device)), b.full((), max_val, x.dtype, x.device))


@lowers("gelu")
@in_float
def gelu(b: Emitter, x: Value, *, approximate: str = "none") -> Value:
    return b.mul(x, _tanh_gate(b, x) if approximate == "tanh" else _normal_cdf(b, x))


@lowers("gelu_backward")
@in_float
def gelu_backward(b: Emitter, grad: Value, x: Value, *, approximate: str = "none") -> Value:
    square = b.mul(x, x)
    if approximate == "tanh":
        gate = _tanh_gate(b, x)
        slope = b.mul(b.fma(b.neg(gate), gate, gate), b.fma(square, 3 * GELU_CUBIC, GELU_LINEAR))
    else:
        gate = _normal_cdf(b, x)
        slope = b.mul(b.exp_nonpositive(b.mul(square, -0.5)), 1 / math.sqrt(2 * math.pi))
    return b.mul(grad, b.fma(x, slope, gate))


@lowers("silu")
@in_float
def silu(b: Emitter, x: Value) -> Value:
    return b.mul(x, b.sigmoid(x))


@lowers("leaky_relu")
@in_float
def leaky_relu(b: Emitter, x: Value, negative_slope: Scalar = 0.01) -> Value:
    return b.where(b.gt(x, 0), x, b.mul(x, negative_slope))


@lowers("hardsigmoid")
@in_float
def hardsigmoid(b: Emitter, x: Value) -> Value:
    return b.div(b.minimum(b.maximum(b.add(x, 3), 0), 6), 6)


@lowers("hardswish")
@in_float
def hardswish(b: Emitter, x: Value) -> Value:
    return b.div(b.mul(x, b.minimum(b.maximum(b.add(x, 3), 0), 6)), 6)
