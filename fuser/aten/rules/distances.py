"""Distances between rows, and their gradients. `torch.cdist` turns large Euclidean ones into another op."""

from __future__ import annotations

import math

import torch

from fuser.aten.rules.diagonals import triangle_places
from fuser.aten.rules.pointwise import isnan, power, sign
from fuser.aten.rules.reductions import vector_norm
from fuser.aten.rules.registry import Unfusible, lowers, prefer_the_library, tabulated
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic import sizes

# For these orders the library calls no `pow`, and on a CPU it is then up to ten times as fast as a kernel.
PLAIN_ORDERS = (0, 1, 2, math.inf)
MOST_COORDINATES = 4  # Between rows this short, `cdist` is the exception.


def _choose(b: Emitter, x: Value, p: float, is_always_faster: bool = False) -> None:
    """Raises `Unfusible` if the library is to do it."""
    if x.dtype not in (torch.float32, torch.float64) or sizes.is_symbolic(p) or not p >= 0:
        raise Unfusible("eager refuses its type or its order, or that is not a constant")
    if b.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very sums, which only the library gives")
    if b.for_c and p in PLAIN_ORDERS and not is_always_faster:
        prefer_the_library(b, "on a CPU the library is faster for distances of this order")


def _differences(b: Emitter, x: Value, y: Value) -> Value:
    """Of each row of `x` from each row of `y`."""
    b.require_equal(x.shape[-1], y.shape[-1], "cannot measure between rows of {} and of {}")
    return b.sub(b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])))


def _length(b: Emitter, differences: Value, p: float, ignores_nan: bool) -> Value:
    """These differ from a vector's norm in what a NaN does, and in giving 0 for rows of no elements."""
    last, is_nan = [differences.rank - 1], isnan(b, differences)
    if p == 0:
        return b.reduce("sum", b.where(is_nan, differences, b.cast(b.ne(differences, 0), differences.dtype)), last)
    if p == math.inf:
        magnitudes = b.where(is_nan, 0, b.abs(differences)) if ignores_nan else b.abs(differences)
        return b.maximum(b.reduce("max", magnitudes, last), 0)
    return vector_norm(b, differences, p, -1)


def _gradient(b: Emitter, grad: Value, differences: Value, p: float, distances: Value) -> Value:
    """For the rows that the differences are of. `grad` and `distances` have an element for each pair of rows."""
    grad, distances = (b.reshape(each, (*each.shape, 1)) for each in (grad, distances))
    if p == 0:
        terms = b.full(differences.shape, 0, grad.dtype, grad.device)
    elif p == 1:
        is_nan = b.and_(isnan(b, differences), grad.device.type == "cpu")  # Eager's sign of NaN is 0 only on a GPU.
        terms = b.mul(grad, b.where(is_nan, differences, sign(b, differences)))
    elif p == math.inf:
        is_longest = b.sub(1, b.minimum(b.ceil(b.abs(b.sub(b.abs(differences), distances))), 1))  # NaN if either is
        terms = b.mul(b.mul(grad, sign(b, differences)), is_longest)
    else:
        slopes = differences if p == 2 else b.mul(sign(b, differences), power(b, b.abs(differences), p - 1))
        terms = b.mul(slopes, tabulated(b, b.div(grad, power(b, distances, p - 1))))
        is_flat = b.or_(b.eq(distances, 0), b.eq(differences, 0)) if p < 1 else b.eq(distances, 0)
        terms = b.where(is_flat, 0, terms)
    return b.reduce("sum", terms, [terms.rank - 2])


@lowers("_cdist_forward")
def cdist(b: Emitter, x: Value, y: Value, p: float, compute_mode: int | None) -> Value:
    _choose(b, x, p, b.facts.at_most(x.shape[-1], MOST_COORDINATES) is True)
    return _length(b, _differences(b, x, y), p, ignores_nan=True)


@lowers("_cdist_backward")
def cdist_backward(b: Emitter, grad: Value, x: Value, y: Value, p: float, distances: Value) -> Value:
    _choose(b, x, p)
    if 0 in (differences := _differences(b, x, y)).shape:  # Eager does not broadcast this one to the batch.
        return b.full(x.shape, 0, x.dtype, x.device)
    return _gradient(b, grad, differences, p, distances)


@lowers("_pdist_forward")
def pdist(b: Emitter, x: Value, p: float = 2) -> Value:
    """The pairs are in the order of a matrix's elements above its diagonal."""
    _choose(b, x, p)
    rows, columns = x.shape
    count = sizes.floordiv(sizes.mul(rows, sizes.sub(rows, 1)), 2)
    places = (
        b.reshape(tabulated(b, each), (count, 1)) for each in triangle_places(b, rows, rows, 1, count, upper=True)
    )
    first, second = (b.gather(x, [place, 1], (count, columns), None) for place in places)
    return _length(b, b.sub(first, second), p, ignores_nan=x.device.type != "cpu")


@lowers("_pdist_backward")
def pdist_backward(b: Emitter, grad: Value, x: Value, p: float, distances: Value) -> Value:
    """As that of `cdist(x, x)`, in which each pair comes twice."""
    _choose(b, x, p)
    if not b.facts.less(1, rows := x.shape[0]):
        raise Unfusible("it may have no pair of rows")
    own, other = b.reshape(b.iota(rows), (rows, 1)), b.iota(rows)
    low, high, is_own = b.minimum(own, other), b.maximum(own, other), b.eq(own, other)
    before = b.shift_right(b.mul(low, b.sub(sizes.sub(sizes.mul(2, rows), 1), low)), 1)  # the pairs of earlier rows
    pair = b.where(is_own, 0, b.add(before, b.sub(b.sub(high, low), 1)))
    grad, distances = (
        tabulated(b, b.where(is_own, 0, b.gather(each, [pair], (rows, rows), None))) for each in (grad, distances)
    )
    return _gradient(b, grad, b.where(b.reshape(is_own, (rows, rows, 1)), 0, _differences(b, x, x)), p, distances)
