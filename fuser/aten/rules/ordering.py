"""Sorting and searching, by reductions and gathers. NaN is the greatest value, and equal values keep their order."""

from __future__ import annotations

import math

import torch

from fuser.aten.rules.indexing import gather
from fuser.aten.rules.pointwise import isnan, rounded
from fuser.aten.rules.registry import Unfusible, axis_of, last_resort, lowers
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

MOST_PICKED = 16  # `topk` picks this many one after another, with two passes over the row for each.
MOST_RANKED = 2048  # Otherwise every element of a row is compared with every other, which is 4 million comparisons.


def _by_picking(b: Emitter, x: Value, count: int, descending: bool) -> Value:
    """The places of each row's first `count` elements."""
    last, kind, length = x.rank - 1, "max" if descending else "min", x.shape[-1]
    places, is_nan = b.positions(x, last), isnan(b, x)
    is_left, picked = b.full(x.shape, True, torch.bool, x.device), []
    for _ in range(count):
        numbers = b.where(b.and_(is_left, b.not_(is_nan)), x, REDUCTIONS[kind].identity(x.dtype))
        is_best = b.eq(x, b.reduce(kind, numbers, [last], keepdim=True))
        # The least of these wins. Adding a row's length puts the NaNs after the best numbers, or else before them.
        claims = b.add(places, b.where(b.not_(is_nan) if descending else is_nan, length, 0))
        claims = b.where(b.and_(is_left, b.or_(is_best, is_nan)), claims, dtypes.highest(torch.int64))
        winner = b.reduce("min", claims, [last], keepdim=True)
        picked.append(b.where(b.lt(winner, length), winner, b.sub(winner, length)))
        is_left = b.and_(is_left, b.ne(places, picked[-1]))
    return b.concat(picked, last)


def _by_ranking(b: Emitter, x: Value, count: Size, descending: bool) -> Value:
    """The same. An element's rank is the number of those that come before it."""
    *rows, length = x.shape
    own, other = b.reshape(x, (*rows, length, 1)), b.reshape(x, (*rows, 1, length))
    low, high = (own, other) if descending else (other, own)

    def less(one: Value, another: Value) -> Value:
        return b.or_(b.lt(one, another), b.and_(isnan(b, another), b.not_(isnan(b, one))))

    places = b.cast(b.iota(length, x.device), torch.int32)
    is_earlier = b.lt(places, b.reshape(places, (length, 1)))
    is_before = b.or_(less(low, high), b.and_(is_earlier, b.not_(less(high, low))))
    ranks = b.store(b.reduce("sum", b.cast(is_before, torch.int32), [x.rank]))
    wanted = b.reshape(b.cast(b.iota(count, x.device), torch.int32), (count, 1))
    found = b.where(b.eq(b.reshape(ranks, (*rows, 1, length)), wanted), places, 0)
    return b.cast(b.reduce("sum", found, [x.rank]), torch.int64)


@last_resort("topk")
def topk(
    b: Emitter, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    if not x.rank:
        return x, b.full((), 0, torch.int64, x.device)
    axis = axis_of(dim, x.rank)
    b.require_at_most(k, x.shape[axis], "cannot take {} of {} elements")
    picks = isinstance(k, int) and 0 < k <= MOST_PICKED
    if not (picks or b.facts.at_most(x.shape[axis], MOST_RANKED)):
        raise Unfusible(f"kernels put at most {MOST_RANKED} elements in order, or find the first {MOST_PICKED} of more")
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    rows = b.store(b.permute(x, order))  # Values that were computed twice might differ in their last bit.
    keys = b.cast(rows, dtypes.working(rows.dtype))
    places = _by_picking(b, keys, int(k), largest) if picks else _by_ranking(b, keys, k, largest)
    places = b.store(places)
    back = [order.index(each) for each in range(x.rank)]
    return b.permute(gather(b, rows, -1, places), back), b.permute(places, back)


@last_resort("sort.default", "sort.stable")
def sort(
    b: Emitter, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    return topk(b, x, x.shape[axis_of(dim, x.rank)] if x.rank else 1, dim, descending)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    b: Emitter, sequence: Value, x: Term, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Value | None = None,
) -> Value:  # fmt: skip
    """Eager's very bisection, so that the two agree on NaN and on a sequence that is not sorted."""
    length, dtype = sequence.shape[-1], b.common_type(sequence, x)
    most = b.facts.interval(length)[1]
    if most == math.inf or not b.facts.less(0, length):
        raise Unfusible("its sequence may be empty, or has no longest length")
    sequence = b.store(b.cast(gather(b, sequence, -1, sorter) if sorter else sequence, dtype))
    x = b.cast(x, dtype) if isinstance(x, Value) else b.full((), x, dtype, sequence.device)
    x = rounded(b, x) if dtype in dtypes.HALVES else x
    low, high = b.full(x.shape, 0, torch.int64, x.device), b.full(x.shape, length, torch.int64, x.device)
    for _ in range(int(most).bit_length()):
        middle = b.shift_right(b.add(low, high), 1)
        place = b.minimum(middle, sizes.sub(length, 1))
        there = b.gather(sequence, [*range(sequence.rank - 1), place], x.shape, None)
        is_past = b.gt(there, x) if right or side == "right" else b.ge(there, x)
        stays = b.or_(is_past, b.eq(low, high))
        low, high = b.where(stays, low, b.add(middle, 1)), b.where(stays, middle, high)
    return b.cast(low, torch.int32) if out_int32 else low


@lowers("bucketize")
def bucketize(b: Emitter, x: Term, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return searchsorted(b, boundaries, x, out_int32=out_int32, right=right)
