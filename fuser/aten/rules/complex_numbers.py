"""Ops on complex numbers, as ops on their real and imaginary parts.

Eager promotes a real operand to a complex one, and then uses the textbook formulas, so `inf * (1 + 0j)` has a NaN in
it. These rules do the same. Its transcendental functions follow C's Annex G at zeros, infinities and NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.aten.rules import products, reductions, shapes
from fuser.aten.rules.pointwise import isinf, isnan
from fuser.aten.rules.registry import RULES, Rule, Unfusible, rule_for
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.symbolic import sizes

PART_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}
COMPLEX_RULES: dict[str, Rule] = {}  # as `RULES`, for the ops that take or give a complex number


@dataclass(frozen=True)
class Complex:
    """A complex tensor. `joined` is both parts along a last axis, if that is where they were taken from."""

    real: Value
    imag: Value
    joined: Value | None = None

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))


class ComplexEmitter:
    """Complex arithmetic for one op. `dtype` is that of the parts that it computes in."""

    def __init__(self, b: Emitter, dtype: torch.dtype) -> None:
        self.b, self.dtype = b, dtype

    def pair(self, x: Any) -> Complex:
        """A tensor or a number of any type, promoted."""
        b, dtype = self.b, self.dtype
        if isinstance(x, Complex):
            return x if x.real.dtype == dtype else x.map(lambda part: b.cast(part, dtype))
        if isinstance(x, Value):
            return Complex(b.cast(x, dtype), b.full(x.shape, 0, dtype, x.device))
        real, imag = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
        return Complex(b.full((), real, dtype), b.full((), imag, dtype))

    def where(self, condition: Value, x: Complex, y: Complex) -> Complex:
        return Complex(self.b.where(condition, x.real, y.real), self.b.where(condition, x.imag, y.imag))


def split(b: Emitter, joined: Value) -> Complex:
    return Complex(shapes.select(b, joined, -1, 0), shapes.select(b, joined, -1, 1), joined)


def join(b: Emitter, z: Complex) -> Value:
    return z.joined or shapes.stack(b, [z.real, z.imag], -1)


def complex_rule_for(name: str, overload: str) -> Rule | None:
    if rule := COMPLEX_RULES.get(f"{name}.{overload}") or COMPLEX_RULES.get(name):
        return rule
    is_linear = name in _LINEAR or f"{name}.{overload}" in _LINEAR
    return functools.partial(_part_by_part, real) if is_linear and (real := rule_for(name, overload)) else None


def _lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        COMPLEX_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _elementwise(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule whose positional operands are all promoted. The function itself stays one of pairs."""

    def register(rule: Rule) -> Rule:
        _lowers(*names)(lambda c, *args, **kwargs: rule(c, *map(c.pair, args), **kwargs))
        return rule

    return register


# Ops that move or add elements, and so treat the two parts alike

_LINEAR = """
    view.default _unsafe_view reshape permute transpose t unsqueeze squeeze expand slice select split.Tensor
    split_with_sizes unbind unfold diagonal alias detach clone lift_fresh_copy flip roll repeat tril triu diag_embed
    slice_scatter select_scatter diagonal_scatter slice_backward select_backward diagonal_backward unfold_backward
    narrow_copy index.Tensor index_select gather take embedding index_put index_copy scatter.src scatter_add sum mean
    cumsum neg reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
""".split()  # noqa: SIM905


def _part_by_part(rule: Rule, c: ComplexEmitter, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(args[0], Complex) or kwargs.pop("dtype", None) not in (None, *PART_TYPES):
        raise Unfusible("it converts between real and complex numbers on the way")
    if any(isinstance(each, Value) and each.dtype.is_floating_point for each in leaves(args)):
        raise Unfusible("it mixes real and complex tensors")

    def of(part: str) -> Any:
        operands = map_leaves(lambda each: getattr(c.pair(each), part) if isinstance(each, Complex) else each, args)
        return rule(c.b, *operands, **kwargs)

    real, imag = of("real"), of("imag")
    return Complex(real, imag) if isinstance(real, Value) else list(map(Complex, real, imag))


@_lowers("cat")
def cat(c: ComplexEmitter, tensors: Sequence[Any], dim: int = 0, rule: Rule = shapes.cat) -> Complex:
    pairs = list(map(c.pair, tensors))
    return Complex(rule(c.b, [z.real for z in pairs], dim), rule(c.b, [z.imag for z in pairs], dim))


COMPLEX_RULES["stack"] = functools.partial(cat, rule=shapes.stack)


@_lowers("constant_pad_nd")
def constant_pad(c: ComplexEmitter, z: Complex, pad: Sequence[Any], value: Any = 0) -> Complex:
    real, imag = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    return Complex(shapes.constant_pad(c.b, z.real, pad, real), shapes.constant_pad(c.b, z.imag, pad, imag))


@_lowers("where.self")
def where(c: ComplexEmitter, condition: Value, x: Any, y: Any) -> Complex:
    return c.where(condition, c.pair(x), c.pair(y))


@_lowers("masked_fill")
def masked_fill(c: ComplexEmitter, z: Complex, mask: Value, value: Any) -> Complex:
    return c.where(mask, c.pair(value), z)


# Making and converting. The importer broadcasts a result to its shape.


@_lowers("_to_copy", "convert_element_type")
def convert(c: ComplexEmitter, x: Any, dtype: torch.dtype | None = None, **_: Any) -> Complex | Value:
    """A real type takes the real part, and a truth tells whether either part is not 0."""
    if isinstance(x, Complex | Value) and (x.real if isinstance(x, Complex) else x).device != c.b.device:
        raise Unfusible("it copies between devices")
    if dtype is None or dtype.is_complex:
        return c.pair(x)
    if not isinstance(x, Complex):
        raise Unfusible("it fills a real tensor with a complex number")
    return ne(c, x, c.pair(0)) if dtype == torch.bool else c.b.cast(x.real, dtype)


@_lowers("full", "full_like", "new_full", "scalar_tensor", "fill")
def full(c: ComplexEmitter, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Complex | Value:
    """The last argument is the value."""
    if dtype is None or dtype.is_complex or isinstance(args[-1], complex):
        return convert(c, args[-1], dtype)
    return c.b.full((), args[-1], dtype)


_lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")(lambda c, *_, **named: full(c, 0, **named))
_lowers("ones", "ones_like", "new_ones")(lambda c, *_, **named: full(c, 1, **named))


@_lowers("copy")
def copy(c: ComplexEmitter, target: Complex | Value, source: Any, non_blocking: bool = False) -> Complex | Value:
    converted = convert(c, source, None if isinstance(target, Complex) else target.dtype)
    if isinstance(target, Value):
        return RULES["copy"](c.b, target, converted)
    assert isinstance(converted, Complex)
    return converted.map(functools.partial(RULES["copy"], c.b, target.real))


_lowers("view_as_complex")(lambda c, x: split(c.b, x))
_lowers("view_as_real")(lambda c, z: join(c.b, z))
_lowers("complex")(lambda c, real, imag: Complex(real, imag))
_lowers("polar")(lambda c, size, angle: Complex(c.b.mul(size, c.b.cos(angle)), c.b.mul(size, c.b.sin(angle))))


# Arithmetic


@_elementwise("_conj", "_conj_physical", "conj_physical")
def conjugate(c: ComplexEmitter, z: Complex) -> Complex:
    return Complex(z.real, c.b.neg(z.imag))


@_elementwise("mul")
def mul(c: ComplexEmitter, x: Complex, y: Complex) -> Complex:
    b = c.b
    return Complex(
        b.sub(b.mul(x.real, y.real), b.mul(x.imag, y.imag)), b.add(b.mul(x.real, y.imag), b.mul(x.imag, y.real))
    )


@_elementwise("add")
def add(c: ComplexEmitter, x: Complex, y: Complex, alpha: Any = 1) -> Complex:
    y = mul(c, c.pair(alpha), y)
    return Complex(c.b.add(x.real, y.real), c.b.add(x.imag, y.imag))


@_elementwise("sub")
def sub(c: ComplexEmitter, x: Complex, y: Complex, alpha: Any = 1) -> Complex:
    return add(c, x, y, c.pair(alpha).map(c.b.neg))


@_elementwise("rsub")
def rsub(c: ComplexEmitter, x: Complex, y: Complex, alpha: Any = 1) -> Complex:
    return sub(c, y, x, alpha)


@_elementwise("div.Tensor", "div.Scalar", "true_divide")
def div(c: ComplexEmitter, x: Complex, y: Complex) -> Complex:
    """Smith's method, which squares no part of the divisor, and so does not overflow."""
    b = c.b
    is_wide = b.ge(b.abs(y.real), b.abs(y.imag))
    large, small = b.where(is_wide, y.real, y.imag), b.where(is_wide, y.imag, y.real)
    ratio = b.div(small, large)
    scale = b.div(1, b.add(large, b.mul(small, ratio)))
    scaled = x.map(lambda part: b.mul(part, ratio))
    wide = Complex(b.add(x.real, scaled.imag), b.sub(x.imag, scaled.real))
    tall = Complex(b.add(scaled.real, x.imag), b.sub(scaled.imag, x.real))
    quotient = c.where(is_wide, wide, tall).map(lambda part: b.mul(part, scale))
    return c.where(_is_zero(c, y), x.map(lambda part: b.mul(part, math.inf)), quotient)


@_elementwise("reciprocal")
def reciprocal(c: ComplexEmitter, z: Complex) -> Complex:
    return div(c, c.pair(1), z)


@_lowers("pow.Tensor_Scalar")
def power(c: ComplexEmitter, x: Any, exponent: Any) -> Complex:
    """The exponents for which eager has a formula of its own."""
    z = c.pair(x)
    formulas: dict[float, Callable[[], Complex]] = {
        0: lambda: c.pair(1),
        1: lambda: z,
        2: lambda: mul(c, z, z),
        3: lambda: mul(c, mul(c, z, z), z),
        -1: lambda: reciprocal(c, z),
        -2: lambda: reciprocal(c, mul(c, z, z)),
        0.5: lambda: sqrt(c, z),
        -0.5: lambda: rsqrt(c, z),
    }
    if sizes.is_symbolic(exponent):
        raise Unfusible("eager's formula depends on its exponent, which is not a constant")
    return formulas[exponent]() if exponent in formulas else general_power(c, z, c.pair(exponent))


@_elementwise("eq")
def eq(c: ComplexEmitter, x: Complex, y: Complex) -> Value:
    return c.b.and_(c.b.eq(x.real, y.real), c.b.eq(x.imag, y.imag))


@_elementwise("ne")
def ne(c: ComplexEmitter, x: Complex, y: Complex) -> Value:
    return c.b.not_(eq(c, x, y))


def _is_zero(c: ComplexEmitter, z: Complex) -> Value:
    return eq(c, z, c.pair(0))


_elementwise("isnan")(lambda c, z: c.b.or_(isnan(c.b, z.real), isnan(c.b, z.imag)))


# Functions


@_elementwise("abs")
def absolute(c: ComplexEmitter, z: Complex) -> Value:
    return c.b.hypot(z.real, z.imag)


@_elementwise("angle")
def angle(c: ComplexEmitter, z: Complex) -> Value:
    return c.b.atan2(z.imag, z.real)


@_elementwise("sgn")
def sgn(c: ComplexEmitter, z: Complex) -> Complex:
    return c.where(_is_zero(c, z), c.pair(0), z.map(lambda part: c.b.div(part, absolute(c, z))))


@_elementwise("exp")
def exp(c: ComplexEmitter, z: Complex) -> Complex:
    """A large factor is applied in two halves, since it may overflow where its product with a cosine does not."""
    b, limit = c.b, math.floor(math.log(torch.finfo(c.dtype).max))
    is_large, has_no_angle = b.gt(z.real, limit), _has_no_angle(c, z)
    factor = b.exp(b.where(is_large, b.mul(z.real, 0.5), z.real))
    real, imag = (b.mul(b.mul(each, factor), b.where(is_large, factor, 1)) for each in (b.cos(z.imag), b.sin(z.imag)))
    real = b.where(b.and_(has_no_angle, isinf(b, z.real)), factor, real)
    imag = b.where(b.and_(has_no_angle, b.eq(z.real, -math.inf)), b.copysign(0.0, z.imag), imag)
    return Complex(real, b.where(b.eq(z.imag, 0), z.imag, imag))


def _rescaled(c: ComplexEmitter, z: Complex) -> tuple[Complex, Value]:
    """`z` times an even power of 2, so that its size neither overflows nor is subnormal, and that power."""
    b, info = c.b, torch.finfo(c.dtype)
    largest, one = b.maximum(b.abs(z.real), b.abs(z.imag)), b.full((), 1, c.dtype)
    scale = b.where(b.gt(largest, info.max / 4), 0.25, b.where(b.lt(largest, info.tiny * 4), 2.0**64, one))
    return z.map(lambda part: b.mul(part, scale)), scale


@_elementwise("log")
def log(c: ComplexEmitter, z: Complex) -> Complex:
    """Near the unit circle, the size's logarithm comes from its square's distance to 1."""
    b, (scaled, scale) = c.b, _rescaled(c, z)
    parts, size = z.map(b.abs), absolute(c, scaled)
    large, small = b.maximum(parts.real, parts.imag), b.minimum(parts.real, parts.imag)
    near = b.mul(b.log1p(b.fma(small, small, b.mul(b.sub(large, 1), b.add(large, 1)))), 0.5)
    is_near = b.and_(b.gt(size, 0.75), b.lt(size, 1.5))
    return Complex(b.where(is_near, near, b.sub(b.log(size), b.log(scale))), angle(c, z))


@_elementwise("sqrt")
def sqrt(c: ComplexEmitter, z: Complex) -> Complex:
    """The larger part is found first, so that nothing cancels."""
    b, (scaled, scale) = c.b, _rescaled(c, z)
    large = b.div(b.sqrt(b.mul(b.add(b.abs(scaled.real), absolute(c, scaled)), 0.5)), b.sqrt(scale))
    small = b.where(_is_zero(c, z), 0, b.div(b.abs(z.imag), b.mul(large, 2)))
    large, small = (b.where(isinf(b, z.imag), math.inf, each) for each in (large, small))
    is_left = b.lt(z.real, 0)
    return Complex(b.where(is_left, small, large), b.copysign(b.where(is_left, large, small), z.imag))


@_elementwise("rsqrt")
def rsqrt(c: ComplexEmitter, z: Complex) -> Complex:
    return reciprocal(c, sqrt(c, z))


@_elementwise("pow.Tensor_Tensor")
def general_power(c: ComplexEmitter, base: Complex, exponent: Complex) -> Complex:
    return exp(c, _mul_keeping_infinities(c, exponent, log(c, base)))


@_lowers("pow.Scalar")
def power_of_a_number(c: ComplexEmitter, base: Any, exponent: Any) -> Complex:
    if sizes.is_symbolic(base):
        raise Unfusible("eager's formula depends on its base, which is not a constant")
    return c.pair(1) if base == 1 else general_power(c, c.pair(base), c.pair(exponent))


def _mul_keeping_infinities(c: ComplexEmitter, x: Complex, y: Complex) -> Complex:
    """C's own product. If a factor is infinite and both parts come out NaN, it multiplies the directions instead."""
    b, plain = c.b, mul(c, x, y)

    def is_infinite(z: Complex) -> Value:
        return b.or_(isinf(b, z.real), isinf(b, z.imag))

    def direction(z: Complex) -> Complex:
        unit = z.map(lambda part: b.copysign(b.cast(isinf(b, part), c.dtype), part))
        return c.where(is_infinite(z), unit, z.map(lambda part: b.where(isnan(b, part), 0, part)))

    is_lost = b.and_(b.and_(isnan(b, plain.real), isnan(b, plain.imag)), b.or_(is_infinite(x), is_infinite(y)))
    return c.where(is_lost, mul(c, direction(x), direction(y)).map(lambda part: b.mul(part, math.inf)), plain)


def _times_hyperbolic(c: ComplexEmitter, x: Value, of_sinh: Value, of_cosh: Value) -> tuple[Value, Value]:
    """Two factors' products with sinh x and cosh x. As in `exp`, a large one of those is applied in two halves."""
    b = c.b
    is_large = b.gt(b.abs(x), math.floor(math.log(torch.finfo(c.dtype).max)))
    root = b.exp(b.mul(b.abs(x), 0.5))
    half, rest = b.mul(root, 0.5), b.where(is_large, root, 1)
    odd, even = b.where(is_large, b.copysign(half, x), b.sinh(x)), b.where(is_large, half, b.cosh(x))
    return b.mul(b.mul(of_sinh, odd), rest), b.mul(b.mul(of_cosh, even), rest)


def _has_no_angle(c: ComplexEmitter, z: Complex) -> Value:
    return c.b.not_(c.b.lt(c.b.abs(z.imag), math.inf))


@_elementwise("sinh")
def sinh(c: ComplexEmitter, z: Complex) -> Complex:
    b = c.b
    real, imag = _times_hyperbolic(c, z.real, b.cos(z.imag), b.sin(z.imag))
    real = b.where(b.and_(_has_no_angle(c, z), isinf(b, z.real)), math.inf, real)
    real = b.where(b.and_(_has_no_angle(c, z), b.eq(z.real, 0)), z.real, real)
    return Complex(real, b.where(b.eq(z.imag, 0), z.imag, imag))


@_elementwise("cosh")
def cosh(c: ComplexEmitter, z: Complex) -> Complex:
    b = c.b
    imag, real = _times_hyperbolic(c, z.real, b.sin(z.imag), b.cos(z.imag))
    imag = b.where(b.and_(_has_no_angle(c, z), b.eq(z.real, 0)), 0, imag)
    real = b.where(b.and_(_has_no_angle(c, z), isinf(b, z.real)), math.inf, real)
    return Complex(real, b.where(b.eq(z.imag, 0), b.mul(z.imag, b.copysign(1.0, z.real)), imag))


@_elementwise("tanh")
def tanh(c: ComplexEmitter, z: Complex) -> Complex:
    """(sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), with cosh^2 x divided out so that nothing overflows."""
    b = c.b
    along, inverse, cosine = b.tanh(z.real), b.div(1, b.cosh(z.real)), b.cos(z.imag)
    across = b.mul(cosine, inverse)
    scale = b.fma(along, along, b.mul(across, across))
    found = Complex(b.div(along, scale), b.div(b.mul(b.mul(b.sin(z.imag), inverse), across), scale))
    real = b.where(b.or_(isinf(b, z.real), b.eq(z.real, 0)), along, found.real)
    imag = b.where(b.and_(isinf(b, z.real), _has_no_angle(c, z)), b.copysign(0.0, z.imag), found.imag)
    return Complex(real, b.where(b.eq(z.imag, 0), z.imag, imag))


def _times_i(c: ComplexEmitter, z: Complex) -> Complex:
    return Complex(c.b.neg(z.imag), z.real)


def _swapped(z: Complex) -> Complex:
    """i times the conjugate. An odd function with real coefficients turns hyperbolic between two of these."""
    return Complex(z.imag, z.real)


_elementwise("sin")(lambda c, z: _swapped(sinh(c, _swapped(z))))
_elementwise("tan")(lambda c, z: _swapped(tanh(c, _swapped(z))))
_elementwise("cos")(lambda c, z: cosh(c, _times_i(c, z)))


@_elementwise("sigmoid")
def sigmoid(c: ComplexEmitter, z: Complex) -> Complex:
    falling = exp(c, z.map(c.b.neg))
    return reciprocal(c, Complex(c.b.add(falling.real, 1), falling.imag))


@_elementwise("sigmoid_backward")
def sigmoid_backward(c: ComplexEmitter, grad: Complex, y: Complex) -> Complex:
    return mul(c, grad, conjugate(c, mul(c, Complex(c.b.sub(1, y.real), c.b.neg(y.imag)), y)))


@_elementwise("tanh_backward")
def tanh_backward(c: ComplexEmitter, grad: Complex, y: Complex) -> Complex:
    square = mul(c, y, y)
    return mul(c, grad, Complex(c.b.sub(1, square.real), square.imag))


@_lowers("linalg_vector_norm")
def vector_norm(c: ComplexEmitter, z: Any, *args: Any, dtype: torch.dtype | None = None) -> Value:
    return reductions.vector_norm(c.b, absolute(c, c.pair(z)), *args)


# Products


@_elementwise("mm.default", "bmm.default")
def mm(c: ComplexEmitter, left: Complex, right: Complex) -> Complex:
    """One real product. The left operand and the result are as they lie in memory, with the parts interleaved.

    Each element of the right operand becomes the 2 x 2 matrix that multiplies by it.
    """
    b, (*batch, rows, depth), columns = c.b, left.real.shape, right.real.shape[-1]
    blocks = shapes.stack(b, [join(b, right), join(b, Complex(b.neg(right.imag), right.real))], -3)
    wide = b.reshape(join(b, left), (*batch, rows, sizes.mul(depth, 2)))
    tall = b.reshape(blocks, (*right.real.shape[:-2], sizes.mul(right.real.shape[-2], 2), sizes.mul(columns, 2)))
    return split(b, b.reshape(products.mm(b, wide, tall), (*batch, rows, columns, 2)))


@_elementwise("addmm.default", "baddbmm.default")
def addmm(
    c: ComplexEmitter, addend: Complex, left: Complex, right: Complex, *, beta: Any = 1, alpha: Any = 1
) -> Complex:
    if beta != 1 or alpha != 1:
        raise Unfusible("it scales a product of complex numbers")
    product = mm(c, left, right)
    return Complex(c.b.add(product.real, addend.real), c.b.add(product.imag, addend.imag))


@_elementwise("mv", "dot")
def mv(c: ComplexEmitter, left: Complex, right: Complex) -> Complex:
    c.b.require_equal(left.real.shape[-1], right.real.shape[0], "cannot multiply rows of {} by a vector of {}")
    return mul(c, left, right).map(lambda part: c.b.reduce("sum", part, [part.rank - 1]))


@_elementwise("vdot")
def vdot(c: ComplexEmitter, left: Complex, right: Complex) -> Complex:
    return mv(c, conjugate(c, left), right)
