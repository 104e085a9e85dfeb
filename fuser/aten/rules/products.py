"""Matrix products. `linear`, `matmul` and `einsum` are traced to these."""

from __future__ import annotations

import cmath

import torch

from fuser.aten.rules.activations import gelu, relu
from fuser.aten.rules.pointwise import rounded
from fuser.aten.rules.product_choice import is_decoded, reason_to_generate
from fuser.aten.rules.registry import Unfusible, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.products import allows_tf32, with_addend
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar

MOST_TERMS, MOST_RESULTS = 4, 16  # A product with so short a sum, or with so small a matrix, would not fill a tile.


def product(
    b: Emitter, left: Value, right: Value, dtype: torch.dtype | None = None, rounds_late: bool = False
) -> Value:
    """[..., m, k] times [..., k, n]. Raises `Unfusible` if a library is to do it."""
    _require_factors(b, left, right)
    b.origin = b.origin._replace(reason=reason_to_generate(b, left, right))
    dtype = dtype or left.dtype
    if _is_better_as_a_sum(b, left, right):
        return b.narrow(_as_a_sum(b, left, right), dtype)
    return b.contract(left, right, dtype, allows_tf32(left.dtype), rounds_late)


def _require_factors(b: Emitter, left: Value, right: Value) -> None:
    for ours, theirs in zip(left.shape[:-2], right.shape):
        b.require_equal(ours, theirs, "cannot multiply {} matrices by {}")
    b.require_equal(left.shape[-1], right.shape[-2], "cannot multiply rows of {} by columns of {}")


def _is_better_as_a_sum(b: Emitter, left: Value, right: Value) -> bool:
    """On a GPU that includes one vector times one matrix, for which a reduction reads memory at full speed.

    A quantised matrix is the exception. Decoding it keeps the GPU busy, so tensor cores had better do the sum.
    """
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    is_short = isinstance(depth, int) and 0 < depth <= MOST_TERMS
    is_small = isinstance(results := sizes.mul(rows, columns), int) and results <= MOST_RESULTS
    if is_short or is_small:
        return True
    if b.for_c or left.rank > 2 or 1 not in (rows, columns):
        return False
    return not (left.dtype in dtypes.HALVES and is_decoded(right if rows == 1 else left))


def _as_a_sum(b: Emitter, left: Value, right: Value) -> Value:
    *batch, rows, depth = left.shape

    def wide(x: Value) -> Value:
        return b.cast(rounded(b, x) if x.dtype in dtypes.HALVES and not x.is_buffer else x, dtypes.working(x.dtype))

    right = b.relabel(right, (*batch, depth, right.shape[-1]))
    turned = b.permute(right, (*range(len(batch)), len(batch) + 1, len(batch)))
    terms = b.mul(
        b.reshape(wide(left), (*batch, rows, 1, depth)), b.reshape(wide(turned), (*batch, 1, right.shape[-1], depth))
    )
    return b.reduce("sum", terms, [terms.rank - 1])


def _multiplies_integers(b: Emitter, left: Value, right: Value) -> bool:
    """Whether a sum is to do so. On a GPU eager refuses to."""
    is_asked_for = b.standalone or (b.products == "generated" and left.device.type == right.device.type == "cpu")
    return is_asked_for and not left.dtype.is_floating_point and left.dtype == right.dtype != torch.bool


def _with_addend(b: Emitter, total: Value, addend: Value, beta: Scalar, alpha: Scalar) -> Value:
    """For a product of integers, eager truncates the factors."""
    if total.dtype.is_floating_point:
        return with_addend(b, total, addend, beta, alpha)
    total, addend = (b.mul(x, b.full((), factor, x.dtype)) for x, factor in ((total, alpha), (addend, beta)))
    return with_addend(b, total, addend)


def _check_scalars(left: Value, addend: Value, beta: Scalar, alpha: Scalar) -> None:
    """Libraries differ in what a factor of 0 does to a NaN, and in what an infinite one does to a sum of 0."""
    if left.dtype.is_floating_point and (alpha == 0 or sizes.is_symbolic(alpha) or sizes.is_symbolic(beta)):
        raise Unfusible("one of its factors may be 0")
    if not sizes.is_symbolic(alpha) and not cmath.isfinite(alpha):
        raise Unfusible("its alpha is not finite")
    if addend.dtype != left.dtype:
        raise Unfusible("its operands differ in type")


@lowers("mm", "bmm")
def mm(b: Emitter, left: Value, right: Value, out_dtype: torch.dtype | None = None, rounds_late: bool = False) -> Value:
    if _multiplies_integers(b, left, right):
        _require_factors(b, left, right)
        return b.narrow(_as_a_sum(b, left, right), left.dtype)
    if not left.dtype.is_floating_point:
        raise Unfusible("products of integers are generated only if the options ask for that, and on a CPU")
    if out_dtype is not None and left.device.type == "cpu":
        raise Unfusible("eager has `out_dtype` only on a GPU")
    return product(b, left, right, out_dtype, rounds_late)


@lowers("_int_mm")
def int_mm(b: Emitter, left: Value, right: Value) -> Value:
    if left.dtype != torch.int8:
        raise Unfusible("only signed bytes are multiplied in kernels")
    return product(b, left, right, torch.int32)


@lowers("_scaled_mm.default")
def scaled_mm(
    b: Emitter, left: Value, right: Value, left_scale: Value, right_scale: Value, bias: Value | None = None,
    scale_result: Value | None = None, out_dtype: torch.dtype | None = None, use_fast_accum: bool = False,
) -> Value:  # fmt: skip
    """A product of 8-bit floats, with one scale for each operand, or one for each row and each column."""
    (rows, _), columns, scales = left.shape, right.shape[-1], (left_scale, right_scale)
    is_scaled_whole = all(each.numel == 1 for each in scales)
    is_scaled_by_line = (tuple(left_scale.shape), tuple(right_scale.shape)) == ((rows, 1), (1, columns))
    if not (is_scaled_whole or is_scaled_by_line) or any(each.dtype != torch.float32 for each in scales):
        raise Unfusible("only float32 scales of whole operands, or of rows and columns, are generated")
    if scale_result is not None or out_dtype not in (torch.float32, *dtypes.HALVES):
        raise Unfusible("only the library scales and rounds a product's result to 8 bits")
    if {left.dtype, right.dtype} not in ({torch.float8_e4m3fn}, set(dtypes.QUARTERS)):
        raise Unfusible("libraries differ in whether they multiply operands of these types")
    if b.for_c or left.dtype != right.dtype:  # Bfloat16 holds each 8-bit float exactly.
        left, right = b.cast(left, torch.bfloat16), b.cast(right, torch.bfloat16)
    total = product(b, left, right, torch.float32)
    for scale in scales:
        total = b.mul(total, b.reshape(scale, (1, 1)) if is_scaled_whole else scale)
    if bias is not None:
        total = b.add(total, b.cast(b.reshape(bias, (1, columns)), torch.float32))
    return b.narrow(total, out_dtype)


@lowers("addmm.default", "baddbmm.default")
def addmm(b: Emitter, addend: Value, left: Value, right: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    _check_scalars(left, addend, beta, alpha)
    return _with_addend(b, mm(b, left, right, rounds_late=True), addend, beta, alpha)


@lowers("_addmm_activation")
def addmm_activation(
    b: Emitter, *operands: Value, beta: Scalar = 1, alpha: Scalar = 1, use_gelu: bool = False
) -> Value:
    """Eager's GELU is the approximate one on a GPU only."""
    total = addmm(b, *operands, beta=beta, alpha=alpha)
    return gelu(b, total, approximate="tanh" if total.device.type == "cuda" else "none") if use_gelu else relu(b, total)


@lowers("addbmm")
def addbmm(b: Emitter, addend: Value, left: Value, right: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    """The sum of a batch of products is one product, with the batch as part of its sum."""
    (count, rows, depth), (theirs, their_depth, columns) = left.shape, right.shape
    b.require_equal(count, theirs, "cannot multiply {} matrices by {}")
    b.require_equal(depth, their_depth, "cannot multiply rows of {} by columns of {}")
    wide = b.reshape(b.permute(left, (1, 0, 2)), (rows, sizes.mul(count, depth)))
    tall = b.reshape(b.relabel(right, (count, depth, columns)), (wide.shape[1], columns))
    return addmm(b, addend, wide, tall, beta=beta, alpha=alpha)


@lowers("mv")
def mv(b: Emitter, matrix: Value, vector: Value) -> Value:
    return b.reshape(mm(b, matrix, b.reshape(vector, (vector.shape[0], 1))), matrix.shape[:1])


@lowers("addmv")
def addmv(b: Emitter, addend: Value, matrix: Value, vector: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    _check_scalars(matrix, addend, beta, alpha)
    if addend.rank > 1:
        raise Unfusible("its addend is not a vector")
    total = mm(b, matrix, b.reshape(vector, (vector.shape[0], 1)), rounds_late=True)
    return b.reshape(_with_addend(b, total, b.reshape(addend, (*addend.shape, 1)), beta, alpha), matrix.shape[:1])


@lowers("dot", "vdot")
def dot(b: Emitter, left: Value, right: Value) -> Value:
    return b.reshape(mv(b, b.reshape(left, (1, left.shape[0])), right), ())
