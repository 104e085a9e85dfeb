"""Sorting and searching."""

from __future__ import annotations

import math

import torch

from fuser.aten.rules.indexing import gather
from fuser.aten.rules.pointwise import rounded
from fuser.aten.rules.registry import LibraryIsFaster, Unfusible, axis_of, lowers
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

LONGEST_TILE = 4096  # elements of a row that a GPU's program sorts in its registers
PIECE = 2048  # A longer row is cut into pieces, and only the top of each goes on. Short ones sort faster, and are many.
LONG_SORT = 1 << 15  # elements. From here on eager's CPU may share one row among threads, and floats are seldom untied.
LONGEST_ROW = (1 << 31) - 1


def _ordered(b: Emitter, x: Value, dim: int, count: Size, kind: str, descending: bool) -> tuple[Value, Value]:
    if not x.rank:
        return x, b.full((), 0, torch.int64, x.device)
    axis = axis_of(dim, x.rank)
    length = x.shape[axis]
    b.require_at_most(count, length, "cannot take {} of {} elements")
    x = rounded(b, x) if x.dtype in dtypes.HALVES else x
    if b.for_c or b.holds_to(length, LONGEST_TILE):
        return b.sort(x, axis, count, kind, descending, LONGEST_TILE)
    if not (isinstance(count, int) and 0 < count <= PIECE // 2):
        raise Unfusible(f"a GPU's kernels sort at most {LONGEST_TILE} elements, or find the top {PIECE // 2} of more")
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    found, back = _top_by_pieces(b, b.permute(x, order), count, descending), list(map(order.index, range(x.rank)))
    return b.permute(found[0], back), b.permute(found[1], back)


def _top_by_pieces(b: Emitter, x: Value, count: int, descending: bool) -> tuple[Value, Value]:
    """Of each row. Pieces stay in order, and padding comes last, so of equal values the first still wins."""
    *rows, length = x.shape
    last, most = len(rows), LONGEST_TILE
    worst = dtypes.lowest(x.dtype) if descending else math.nan if x.dtype.is_floating_point else dtypes.highest(x.dtype)
    places: Value | None = None
    while most < LONGEST_ROW and not b.holds_to(length, most):  # Each round serves rows that are many times as long.
        most, pieces = most // count * PIECE, sizes.ceildiv(x.shape[-1], PIECE)
        padded = b.pad(x, last, 0, sizes.sub(sizes.mul(pieces, PIECE), x.shape[-1]), worst)
        x, within = b.sort(b.reshape(padded, (*rows, pieces, PIECE)), last + 1, count, "top", descending, PIECE)
        starts = b.reshape(b.mul(b.iota(pieces, x.device), PIECE), (pieces, 1))
        x, found = (b.reshape(each, (*rows, sizes.mul(pieces, count))) for each in (x, b.add(within, starts)))
        places = _through(b, places, found)
    b.check_at_most(length, most, "a row of {} elements is too long for topk, which takes {}")
    values, found = b.sort(x, last, count, "top", descending, LONGEST_TILE)
    return values, _through(b, places, found)


def _through(b: Emitter, places: Value | None, chosen: Value) -> Value:
    """`places[..., chosen]`. Padding may be chosen from a piece, though never in the end."""
    if places is None:
        return chosen
    inside = b.minimum(chosen, sizes.sub(places.shape[-1], 1))
    return b.gather(places, [*range(chosen.rank - 1), inside], chosen.shape, None)


@lowers("topk")
def topk(
    b: Emitter, x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    return _ordered(b, x, dim, k, "top" if sorted else "unordered top", largest)


@lowers("sort.default", "sort.stable")
def sort(
    b: Emitter, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    length = x.shape[axis_of(dim, x.rank)] if x.rank else 1
    if b.for_c and not (b.standalone or b.products == "generated"):
        may_be_by_radix = x.rank == 1 and not (stable or x.dtype.is_floating_point)  # Eager then orders ties otherwise.
        if b.likely(length) >= LONG_SORT or (may_be_by_radix and not b.holds_to(length, LONG_SORT - 1)):
            raise LibraryIsFaster("the library sorts a long row faster")
    return _ordered(b, x, dim, length, "stable" if stable else "unstable", descending)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    b: Emitter, sequence: Value, x: Term, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Value | None = None,
) -> Value:  # fmt: skip
    """Eager's very bisection, so that the two agree on NaN and on a sequence that is not sorted."""
    length, dtype = sequence.shape[-1], b.common_type(sequence, x)
    most = b.facts.interval(length)[1]
    if most == math.inf and b.holds_to(length, roomy := (16 << b.likely(length).bit_length()) - 1):
        most = roomy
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
