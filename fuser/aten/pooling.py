"""Pooling, as a reduction over sliding windows of a padded tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.aten.pointwise import isnan
from fuser.aten.registry import RULES, Unfusible, along
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.ops import dtypes
from symbolic import sizes
from symbolic.sizes import Scalar, Size

Sizes = Sequence[Size]


class Sweep(NamedTuple):
    """The windows along one axis."""

    axis: int
    count: Size
    size: Size
    stride: Size
    padding: Size
    dilation: Size


def _sweeps(
    x: Value, spatial: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Sweep]:
    settings = (list(each) * (spatial // len(each)) for each in (size, stride or size, padding, dilation))
    sweeps = []
    for axis, length, step, pad, gap in zip(range(x.rank - spatial, x.rank), *settings):
        room = sizes.total([x.shape[axis], pad, pad, sizes.mul(gap, sizes.sub(1, length)), -1])
        last = sizes.floordiv(room, step)
        if ceil_mode:  # One more window, provided that it starts inside the input or the padding before it.
            last = sizes.minimum(sizes.ceildiv(room, step), sizes.floordiv(sizes.total([x.shape[axis], pad, -1]), step))
        sweeps.append(Sweep(axis, sizes.add(last, 1), length, step, pad, gap))
    return sweeps


def _windows(b: Emitter, x: Value, sweeps: Sequence[Sweep], fill: Scalar) -> Value:
    """With a last dimension added for each sweep."""
    for axis, count, size, stride, padding, dilation in sweeps:
        end = sizes.total([sizes.mul(sizes.sub(count, 1), stride), sizes.mul(sizes.sub(size, 1), dilation), 1])
        after = b.facts.maximum(sizes.sub(end, sizes.add(x.shape[axis], padding)), 0)
        x = b.window(b.pad(x, axis, padding, after, fill), axis, count, size, stride, dilation)
    return x


def _max_pool(b: Emitter, x: Value, sweeps: Sequence[Sweep]) -> tuple[Value, Value]:
    within = range(x.rank, x.rank + len(sweeps))
    windows = _windows(b, x, sweeps, dtypes.lowest(x.dtype))
    best = b.reduce("max", windows, within, keepdim=True)
    # The position is the last NaN's, or else the first of the greatest. Padding is at -1.
    plane = x.shape[-len(sweeps) :]
    places = _windows(b, b.broadcast(b.reshape(b.iota(sizes.product(plane), x.device), plane), x.shape), sweeps, -1)
    holds = b.and_(b.eq(windows, best), b.ge(places, 0))
    first = b.reduce("min", b.where(holds, places, dtypes.highest(torch.int64)), within)
    last_nan = b.reduce("max", b.where(isnan(b, windows), places, -1), within)
    return b.reshape(best, first.shape), b.where(b.ge(last_nan, 0), last_nan, first)


def max_pool(
    spatial: int, b: Emitter, x: Value,
    size: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    return _max_pool(b, x, _sweeps(x, spatial, size, stride, padding, dilation, ceil_mode))


def _covered(b: Emitter, x: Value, sweep: Sweep, with_padding: bool) -> Value:
    """How many places of each window count towards its average."""
    margin = sweep.padding if with_padding else 0
    start = b.sub(b.mul(b.iota(sweep.count, x.device), sweep.stride), sweep.padding)
    end = b.minimum(b.add(start, sweep.size), sizes.add(x.shape[sweep.axis], margin))
    return along(b, b.sub(end, b.maximum(start, sizes.mul(margin, -1))), sweep.axis, x.rank)


def avg_pool(
    spatial: int, b: Emitter, x: Value, size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Size | None = None,
) -> Value:  # fmt: skip
    if not x.dtype.is_floating_point:
        raise Unfusible("it averages integers")
    sweeps = _sweeps(x, spatial, size, stride, padding, (1,), ceil_mode)
    total = b.reduce("sum", _windows(b, b.widen(x), sweeps, 0), range(x.rank, x.rank + spatial))
    if divisor_override is not None or (not ceil_mode and (count_include_pad or all(pad == 0 for pad in padding))):
        return b.narrow(b.div(total, divisor_override or sizes.product(sweep.size for sweep in sweeps)), x.dtype)
    counts = functools.reduce(b.mul, (_covered(b, x, sweep, count_include_pad) for sweep in sweeps))
    return b.narrow(b.div(total, counts), x.dtype)


def _even_windows(x: Value, counts: Sizes) -> list[Size]:
    lengths = [sizes.exact_quotient(size, count) for size, count in zip(x.shape[-len(counts) :], counts)]
    if None in lengths:
        raise Unfusible("its windows are not known to be equal")
    return lengths


def adaptive_max_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> tuple[Value, Value]:
    return max_pool(spatial, b, x, _even_windows(x, counts))


def adaptive_avg_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> Value:
    return avg_pool(spatial, b, x, _even_windows(x, counts))


for _n in (2, 3):
    RULES[f"max_pool{_n}d_with_indices"] = functools.partial(max_pool, _n)
    RULES[f"avg_pool{_n}d"] = functools.partial(avg_pool, _n)
    RULES[f"adaptive_max_pool{_n}d"] = functools.partial(adaptive_max_pool, _n)
    RULES[f"_adaptive_avg_pool{_n}d"] = functools.partial(adaptive_avg_pool, _n)
