"""Pooling, as a reduction over sliding windows of a padded tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules.pointwise import isnan
from fuser.aten.rules.registry import RULES, along
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

Sizes = Sequence[Size]


class Sweep(NamedTuple):
    """The windows along one axis."""

    axis: int
    windows: Size
    size: Size
    stride: Size
    padding: Size
    dilation: Size


def sweeps_of(
    b: Emitter, x: Value, spatial: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Sweep]:
    settings = (list(each) * (spatial // len(each)) for each in (size, stride or size, padding, dilation))
    sweeps = []
    for axis, length, step, pad, gap in zip(range(x.rank - spatial, x.rank), *settings):
        room = sizes.total([x.shape[axis], pad, pad, sizes.mul(gap, sizes.sub(1, length)), -1])
        last = sizes.floordiv(room, step)
        if ceil_mode:  # One more window, provided that it starts inside the input or the padding before it.
            last = sizes.minimum(sizes.ceildiv(room, step), sizes.floordiv(sizes.total([x.shape[axis], pad, -1]), step))
        b.require_at_most(1, sizes.add(last, 1), "pooling needs room for {} window, but there is room for {}")
        sweeps.append(Sweep(axis, sizes.add(last, 1), length, step, pad, gap))
    return sweeps


def _windows(b: Emitter, x: Value, sweeps: Sequence[Sweep], fill: Scalar) -> Value:
    """With a last dimension added for each sweep."""
    for axis, count, size, stride, padding, dilation in sweeps:
        end = sizes.total([sizes.mul(sizes.sub(count, 1), stride), sizes.mul(sizes.sub(size, 1), dilation), 1])
        after = b.facts.maximum(sizes.sub(end, sizes.add(x.shape[axis], padding)), 0)
        x = b.window(b.pad(x, axis, padding, after, fill), axis, count, size, stride, dilation)
    return x


def _greatest(b: Emitter, x: Value, spatial: int, windows_of: Callable[[Value, Scalar], Value]) -> tuple[Value, Value]:
    within = range(x.rank, x.rank + spatial)
    windows = windows_of(x, dtypes.lowest(x.dtype))
    best = b.reduce("max", windows, within, keepdim=True)
    # The position is the last NaN's, or else the first of the greatest. Padding is at -1.
    plane = x.shape[-spatial:]
    places = windows_of(b.broadcast(b.reshape(b.iota(sizes.product(plane), x.device), plane), x.shape), -1)
    holds = b.and_(b.eq(windows, best), b.ge(places, 0))
    first = b.reduce("min", b.where(holds, places, dtypes.highest(torch.int64)), within)
    last_nan = b.reduce("max", b.where(isnan(b, windows), places, -1), within)
    return b.reshape(best, first.shape), b.where(b.ge(last_nan, 0), last_nan, first)


def max_pool(
    spatial: int, b: Emitter, x: Value,
    size: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, dilation, ceil_mode)
    return _greatest(b, x, spatial, lambda each, fill: _windows(b, each, sweeps, fill))


def _covered(b: Emitter, x: Value, sweep: Sweep, with_padding: bool) -> Value:
    """How many places of each window count towards its average."""
    margin = sweep.padding if with_padding else 0
    start = b.sub(b.mul(b.iota(sweep.windows, x.device), sweep.stride), sweep.padding)
    end = b.minimum(b.add(start, sweep.size), sizes.add(x.shape[sweep.axis], margin))
    return along(b, b.sub(end, b.maximum(start, sizes.mul(margin, -1))), sweep.axis, x.rank)


def divisor(b: Emitter, x: Value, sweeps: Sequence[Sweep], ceil_mode: bool, with_padding: bool) -> Term:
    """Of each window's average."""
    if not ceil_mode and (with_padding or all(sweep.padding == 0 for sweep in sweeps)):
        return sizes.product(sweep.size for sweep in sweeps)
    return functools.reduce(b.mul, (_covered(b, x, sweep, with_padding) for sweep in sweeps))


def avg_pool(
    spatial: int, b: Emitter, x: Value, size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Size | None = None,
) -> Value:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, (1,), ceil_mode)
    total = b.reduce("sum", _windows(b, b.widen(x), sweeps, 0), range(x.rank, x.rank + spatial))
    divide = b.div if x.dtype.is_floating_point else b.quotient
    return b.narrow(divide(total, divisor_override or divisor(b, x, sweeps, ceil_mode, count_include_pad)), x.dtype)


def even_windows(x: Value, counts: Sizes) -> list[Size] | None:
    lengths = [
        sizes.exact_quotient(size, count) if count != 0 else None
        for size, count in zip(x.shape[-len(counts) :], counts)
    ]
    return None if None in lengths else lengths


def _adaptive_bounds(b: Emitter, x: Value, axis: int, count: Size) -> tuple[Value, Value]:
    """Where each of `count` windows starts, and its length."""
    size, parts = x.shape[axis], b.facts.maximum(count, 1)
    scaled = b.mul(b.iota(count, x.device), size)
    start = b.quotient(scaled, parts)
    return start, b.sub(b.quotient(b.add(scaled, sizes.total([size, parts, -1])), parts), start)


def adaptive_windows(b: Emitter, counts: Sizes, x: Value, fill: Scalar) -> Value:
    """As `_windows`. Each is filled out to the length of the longest."""
    spatial, first = len(counts), x.rank - len(counts)
    rank, places, inside, longest = x.rank + spatial, [], [], []
    for axis, count in enumerate(counts, first):
        size, parts = x.shape[axis], b.facts.maximum(count, 1)
        # A window starts at most (count - 1) / count past a whole place.
        longest.append(sizes.ceildiv(sizes.total([size, parts, -1]), parts))
        start, length = (along(b, each, axis, rank) for each in _adaptive_bounds(b, x, axis, count))
        offset = along(b, b.iota(longest[-1], x.device), axis + spatial, rank)
        places.append(b.minimum(b.add(start, offset), sizes.sub(size, 1)))
        inside.append(b.lt(offset, length))
    failure = Failure("RuntimeError", "adaptive pooling needs a plane that is not empty")
    windows = b.gather(x, [*range(first), *places], [*x.shape[:first], *counts, *longest], failure)
    return b.where(functools.reduce(b.and_, inside), windows, b.full((), fill, x.dtype, x.device))


def adaptive_max_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> tuple[Value, Value]:
    if lengths := even_windows(x, counts):
        return max_pool(spatial, b, x, lengths)
    return _greatest(b, x, spatial, functools.partial(adaptive_windows, b, counts))


def adaptive_areas(b: Emitter, x: Value, counts: Sizes) -> Value:
    axes = enumerate(counts, x.rank - len(counts))
    return functools.reduce(b.mul, (along(b, _adaptive_bounds(b, x, axis, n)[1], axis, x.rank) for axis, n in axes))


def adaptive_avg_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> Value:
    if lengths := even_windows(x, counts):
        return avg_pool(spatial, b, x, lengths)
    total = b.reduce("sum", adaptive_windows(b, counts, b.widen(x), 0), range(x.rank, x.rank + spatial))
    return b.narrow(b.div(total, adaptive_areas(b, x, counts)), x.dtype)


for _n in (2, 3):
    RULES[f"max_pool{_n}d_with_indices"] = functools.partial(max_pool, _n)
    RULES[f"avg_pool{_n}d"] = functools.partial(avg_pool, _n)
    RULES[f"adaptive_max_pool{_n}d"] = functools.partial(adaptive_max_pool, _n)
    RULES[f"_adaptive_avg_pool{_n}d"] = functools.partial(adaptive_avg_pool, _n)
