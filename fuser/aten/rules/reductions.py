"""Sums, extrema and statistics over any axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fuser.aten.rules.pointwise import absolute, isinf, isnan, power
from fuser.aten.rules.registry import RULES, Unfusible, axes_of, count_of, lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar

Dims = int | Sequence[int] | None
MOST_MEMBERS = 64  # of `isin`'s set, since each element is compared with every member


def _accumulate(
    kind: str, b: Emitter, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    if dtype == torch.bool:
        return _truth({"sum": "max", "prod": "min"}[kind], b, b.cast(x, dtype), axes_of(x, dim), keepdim)
    return b.reduce(kind, b.cast(x, dtype), axes_of(x, dim), keepdim)


def extremum(kind: str, b: Emitter, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dim)
    b.require_at_most(1, count_of(x, axes), f"{kind} needs at least {{}} element, but has {{}}")
    return b.reduce(kind, x, axes, keepdim)


def extremum_and_position(kind: str, b: Emitter, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """The position is the first that holds the extremum or a NaN. It is found by a second, ordinary reduction."""
    axes, best = axes_of(x, dim), extremum(kind, b, x, dim, keepdim=True)
    if not axes:
        return x, b.full((), 0, torch.int64, x.device)
    holds = b.or_(b.eq(x, best), isnan(b, x))
    dtype = torch.int32 if b.facts.less(x.shape[axes[0]], 1 << 31) else torch.int64
    places = b.where(holds, b.cast(b.positions(x, axes[0]), dtype), dtypes.highest(dtype))
    first = b.cast(b.reduce("min", places, axes, keepdim), torch.int64)
    return b.reshape(best, first.shape), first


def _position(kind: str, b: Emitter, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is not None:
        return extremum_and_position(kind, b, x, dim, keepdim)[1]
    return b.reshape(_position(kind, b, b.reshape(x, [x.numel]), 0), [1] * x.rank if keepdim else [])


def _truth(kind: str, b: Emitter, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = [] if dim is not None and not isinstance(dim, int) and not dim else axes_of(x, dim)
    # Compare with 0 instead of casting: the maximum of no elements is the lowest int32, which would cast to True.
    found = b.gt(b.reduce(kind, b.cast(b.cast(x, torch.bool), torch.int32), axes, keepdim), 0)
    return b.cast(found, torch.uint8) if x.dtype == torch.uint8 else found


for _kind in ("sum", "prod"):
    RULES[_kind] = functools.partial(_accumulate, _kind)
for _kind, _logical in (("max", "any"), ("min", "all")):
    RULES[f"a{_kind}"] = RULES[f"{_kind}.default"] = functools.partial(extremum, _kind)
    RULES[f"{_kind}.dim"] = functools.partial(extremum_and_position, _kind)
    RULES[f"arg{_kind}"] = functools.partial(_position, _kind)
    RULES[_logical] = functools.partial(_truth, _kind)


@lowers("isin.Tensor_Tensor")
def isin(b: Emitter, x: Value, members: Value, *, assume_unique: bool = False, invert: bool = False) -> Value:
    if not (b.standalone or b.facts.at_most(members.numel, MOST_MEMBERS)):
        raise Unfusible("there may be so many members that a library's sort does it best")
    dtype, pairs = b.common_type(x, members), (b.reshape(x, (*x.shape, 1)), b.reshape(members, [members.numel]))
    found = _truth("max", b, b.eq(*(b.cast(each, dtype) for each in pairs)), -1)
    return b.not_(found) if invert else found


@lowers("aminmax")
def aminmax(b: Emitter, x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return extremum("min", b, x, dim, keepdim), extremum("max", b, x, dim, keepdim)


@lowers("mean")
def mean(b: Emitter, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    axes, dtype = axes_of(x, dim), dtype or b.float_type(x)
    return b.narrow(b.div(b.reduce("sum", b.widen(b.cast(x, dtype)), axes, keepdim), count_of(x, axes)), dtype)


class CentralMoments(NamedTuple):
    """Reduced dimensions are kept. An element's distance from the mean is `offsets - error`."""

    mean: Value
    squares: Value  # the sum of the squared distances
    offsets: Value  # of the elements from a first estimate of the mean
    error: Value  # of that estimate
    is_constant: Value


def moments(b: Emitter, x: Value, axes: Sequence[int]) -> CentralMoments:
    """By the corrected two-pass algorithm, whose second pass also measures the rounding error of the first.

    So constant data has exactly its own value as its mean, and no variance.
    """
    count, limits = count_of(x, axes), torch.finfo(x.dtype)
    estimate = b.div(b.reduce("sum", x, axes, True), count)
    offsets = b.sub(x, estimate)
    total, rough = (b.reduce("sum", each, axes, True) for each in (offsets, b.mul(offsets, offsets)))
    share = b.div(1, b.full((), count, x.dtype, x.device))
    error = b.where(isnan(b, total), 0, b.mul(total, share))  # The mean of a row with an infinity stays infinite.
    squares = b.sub(rough, b.minimum(b.mul(total, error), limits.max))
    is_constant = b.lt(squares, b.mul(rough, 8 * limits.eps))  # The offsets are all just the estimate's error.
    return CentralMoments(b.add(estimate, error), b.where(is_constant, 0, squares), offsets, error, is_constant)


def _spread(
    root: bool,
    with_mean: bool,
    b: Emitter,
    x: Value,
    dim: Dims = None,
    *,
    correction: Scalar | None = None,
    keepdim: bool = False,
) -> Value | tuple[Value, Value]:
    axes = axes_of(x, dim)
    centre, squares, *_ = moments(b, b.widen(x), axes)
    count, correction = count_of(x, axes), 1 if correction is None else correction
    if dtypes.of_scalar(correction) == torch.int64:
        variance = b.div(squares, b.facts.maximum(sizes.sub(count, correction), 0))
    else:
        variance = b.div(squares, b.maximum(b.sub(b.full((), count, squares.dtype, x.device), correction), 0))
    shape = centre.shape if keepdim else [size for axis, size in enumerate(x.shape) if axis not in axes]
    spread, centre = (
        b.narrow(b.reshape(each, shape), x.dtype) for each in (b.sqrt(variance) if root else variance, centre)
    )
    return (spread, centre) if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    RULES[f"{_name}.correction"] = functools.partial(_spread, _name.startswith("std"), _name.endswith("mean"))


@lowers("logsumexp")
def logsumexp(b: Emitter, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    axes, dtype = axes_of(x, dim), b.float_type(x)
    x = b.cast(x, dtypes.wide(dtype))
    greatest = b.reduce("max", x, axes, True)
    total = b.reduce("sum", b.exp_nonpositive(b.sub(x, greatest)), axes, keepdim)
    greatest = b.reshape(greatest, total.shape)
    return b.narrow(b.where(isinf(b, greatest), greatest, b.add(b.log(total), greatest)), dtype)


@lowers("linalg_vector_norm")
def vector_norm(
    b: Emitter, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    if sizes.is_symbolic(ord):
        raise Unfusible("its order is not a constant")
    axes, dtype = axes_of(x, dim), dtype or x.dtype
    x = b.widen(b.cast(x, dtype))
    if ord == 0:
        norm = b.reduce("sum", b.cast(b.ne(x, 0), x.dtype), axes, keepdim)
    elif ord in (math.inf, -math.inf) or count_of(x, axes) == 1:
        norm = extremum("max" if ord > 0 else "min", b, absolute(b, x), axes, keepdim)
    else:
        terms = power(b, x if ord == 2 else absolute(b, x), ord)
        norm = power(b, b.reduce("sum", terms, axes, keepdim), 1 / ord)
    return b.narrow(norm, dtype)


@lowers("norm")
def norm(b: Emitter, x: Value, p: float | None = None, *reduced: Any, dtype: torch.dtype | None = None) -> Value:
    return vector_norm(b, x, 2 if p is None else p, *reduced, dtype=dtype)
