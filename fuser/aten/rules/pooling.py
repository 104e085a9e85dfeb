"""Pooling, as a reduction over sliding windows of a padded tensor.

A GPU reduces a whole window at once. A CPU does better to pool large windows in stages, one axis at a time and the last
axis last: the first stage reads whole rows with vectors, and leaves little for the stage that cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules.pointwise import isnan
from fuser.aten.rules.registry import MOST_WRITTEN_OUT, RULES, along, has_contiguous_rows, lowers, tabulated, taken
from fuser.aten.rules.shapes import select
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

Sizes = Sequence[Size]
Stages = list[list[int]]  # the axes that each stage pools
# Given a tensor, some axes and a value for padding: its windows along those axes, with a last dimension for each.
Windows = Callable[[Value, Sequence[int], Scalar], Value]

# Up to these, one stage is as fast on a CPU: the elements of a maximum's window, and an average's last stride.
SMALL_WINDOW, SHORT_STRIDE = 9, 4


class Sweep(NamedTuple):
    """The windows along one axis."""

    axis: int
    windows: Size  # how many there are
    size: Size  # of each
    stride: Size
    padding: Size
    dilation: Size


def sweeps_of(
    b: Emitter, x: Value, spatial: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Sweep]:
    """One for each of the last `spatial` axes. A setting with a single number applies to all of them."""
    settings = (list(setting) * (spatial // len(setting)) for setting in (size, stride or size, padding, dilation))
    sweeps = []
    for axis, length, step, pad, gap in zip(range(x.rank - spatial, x.rank), *settings):
        room = sizes.total([x.shape[axis], pad, pad, sizes.mul(gap, sizes.sub(1, length)), -1])
        last = sizes.floordiv(room, step)
        if ceil_mode:  # One more window, provided that it starts inside the input or the padding before it.
            last = sizes.minimum(sizes.ceildiv(room, step), sizes.floordiv(sizes.total([x.shape[axis], pad, -1]), step))
        b.require_at_most(1, sizes.add(last, 1), "pooling needs room for {} window, but there is room for {}")
        sweeps.append(Sweep(axis, sizes.add(last, 1), length, step, pad, gap))
    return sweeps


def sliding_windows(b: Emitter, sweeps: Sequence[Sweep], x: Value, axes: Sequence[int], fill: Scalar) -> Value:
    """A `Windows`, once it is given the sweeps."""
    for axis, count, size, stride, padding, dilation in (sweep for sweep in sweeps if sweep.axis in axes):
        end = sizes.total([sizes.mul(sizes.sub(count, 1), stride), sizes.mul(sizes.sub(size, 1), dilation), 1])
        after = b.facts.maximum(sizes.sub(end, sizes.add(x.shape[axis], padding)), 0)
        x = b.window(b.pad(x, axis, padding, after, fill), axis, count, size, stride, dilation)
    return x


def stages_of(b: Emitter, x: Value, counts: Sizes, is_large: bool = True) -> Stages:
    """For pooling the last axes of `x` to `counts`. Stages gain nothing where a window spans whole rows."""
    axes = list(range(x.rank - len(counts), x.rank))
    in_stages = b.for_c and is_large and counts[-1] != 1 and has_contiguous_rows(x)
    return [[axis] for axis in axes] if in_stages else [axes]


def summed(b: Emitter, x: Value, stages: Stages, windows_of: Windows) -> Value:
    for axes in stages:
        windows = windows_of(x, axes, 0)
        if len(stages) > 1 and isinstance(length := windows.shape[-1], int) and length <= MOST_WRITTEN_OUT:
            terms = (select(b, windows, -1, place) for place in range(length))
            x = functools.reduce(b.add, terms, b.full((), 0, x.dtype, x.device))
        else:
            x = b.reduce("sum", windows, range(x.rank, windows.rank))
    return x


def _greatest(b: Emitter, x: Value, stages: Stages, windows_of: Windows) -> tuple[Value, Value]:
    """Each window's maximum, and its place in the plane: the last NaN's, or else the first greatest element's."""
    plane = x.shape[stages[0][0] :]
    dtype = torch.int32 if b.facts.less(sizes.product(plane), 1 << 31) else torch.int64
    nowhere = dtypes.highest(dtype)
    places = b.broadcast(b.reshape(b.cast(b.iota(sizes.product(plane), x.device), dtype), plane), x.shape)
    for axes in stages:
        within = range(x.rank, x.rank + len(axes))
        windows, places = windows_of(x, axes, dtypes.lowest(x.dtype)), windows_of(places, axes, nowhere)
        best = b.reduce("max", windows, within, keepdim=True)
        # One minimum finds either place: a NaN's is inverted, so that it is negative and a later one is lower.
        ranks = b.where(isnan(b, windows), b.not_(places), b.where(b.eq(windows, best), places, nowhere))
        lowest = b.reduce("min", ranks, within)
        x, places = b.reshape(best, lowest.shape), b.maximum(lowest, b.not_(lowest))
    return x, b.cast(places, torch.int64)


def max_pool(
    spatial: int, b: Emitter, x: Value,
    size: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, dilation, ceil_mode)
    is_large = sizes.typical(sizes.product(sweep.size for sweep in sweeps)) > SMALL_WINDOW
    stages = stages_of(b, x, [sweep.windows for sweep in sweeps], is_large)
    return _greatest(b, x, stages, functools.partial(sliding_windows, b, sweeps))


def _covered(b: Emitter, x: Value, sweep: Sweep, with_padding: bool) -> Value:
    """How many places of each window count towards its average."""
    margin = sweep.padding if with_padding else 0
    start = b.sub(b.mul(b.iota(sweep.windows, x.device), sweep.stride), sweep.padding)
    end = b.minimum(b.add(start, sweep.size), sizes.add(x.shape[sweep.axis], margin))
    return along(b, b.sub(end, b.maximum(start, sizes.mul(margin, -1))), sweep.axis, x.rank)


def divisor(b: Emitter, x: Value, sweeps: Sequence[Sweep], ceil_mode: bool, with_padding: bool) -> Term:
    """What each window's sum is divided by."""
    if not ceil_mode and (with_padding or all(sweep.padding == 0 for sweep in sweeps)):
        return sizes.product(sweep.size for sweep in sweeps)
    return functools.reduce(b.mul, (_covered(b, x, sweep, with_padding) for sweep in sweeps))


def avg_pool(
    spatial: int, b: Emitter, x: Value, size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Size | None = None,
) -> Value:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, (1,), ceil_mode)
    stages = stages_of(b, x, [sweep.windows for sweep in sweeps], sizes.typical(sweeps[-1].stride) > SHORT_STRIDE)
    total = summed(b, b.widen(x), stages, functools.partial(sliding_windows, b, sweeps))
    divide = b.div if x.dtype.is_floating_point else b.quotient
    return b.narrow(divide(total, divisor_override or divisor(b, x, sweeps, ceil_mode, count_include_pad)), x.dtype)


def even_windows(x: Value, counts: Sizes) -> list[Size] | None:
    """The size of an adaptive pooling's windows, if `counts` divide the plane evenly so that it is a plain one."""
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


def _adaptive_elements(b: Emitter, counts: Sizes, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Windows of one length, in which a shorter one repeats its last element, and the mask of what is not a repeat."""
    rank, shape, inside = x.rank + len(axes), list(x.shape), []
    places: dict[int, Value] = {}
    for within, axis in enumerate(axes, x.rank):
        count = counts[axis - x.rank]
        size, parts = x.shape[axis], b.facts.maximum(count, 1)
        # A window starts at most (count - 1) / count past a whole place.
        longest = sizes.ceildiv(sizes.total([size, parts, -1]), parts)
        start, length = (along(b, bound, axis, rank) for bound in _adaptive_bounds(b, x, axis, count))
        offset = along(b, b.iota(longest, x.device), within, rank)
        places[axis], shape[axis] = tabulated(b, b.add(start, b.minimum(offset, b.sub(length, 1)))), count
        shape.append(longest)
        inside.append(b.lt(offset, length))
    failure = Failure("RuntimeError", "adaptive pooling needs a plane that is not empty")
    return taken(b, x, places, shape, failure), functools.reduce(b.and_, inside)


def adaptive_windows(b: Emitter, counts: Sizes, x: Value, axes: Sequence[int], fill: Scalar) -> Value:
    """A `Windows`, once it is given the counts of the last axes. Shorter windows are padded to match the longest."""
    windows, is_own = _adaptive_elements(b, counts, x, axes)
    return b.where(is_own, windows, b.full((), fill, x.dtype, x.device))


def adaptive_max_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> tuple[Value, Value]:
    if lengths := even_windows(x, counts):
        return max_pool(spatial, b, x, lengths)
    # A repeated element changes no maximum, so nothing needs masking.
    return _greatest(b, x, stages_of(b, x, counts), lambda y, axes, fill: _adaptive_elements(b, counts, y, axes)[0])


def adaptive_areas(b: Emitter, x: Value, counts: Sizes) -> Value:
    axes = enumerate(counts, x.rank - len(counts))
    return functools.reduce(b.mul, (along(b, _adaptive_bounds(b, x, axis, n)[1], axis, x.rank) for axis, n in axes))


def adaptive_avg_pool(spatial: int, b: Emitter, x: Value, counts: Sizes) -> Value:
    if lengths := even_windows(x, counts):
        return avg_pool(spatial, b, x, lengths)
    total = summed(b, b.widen(x), stages_of(b, x, counts), functools.partial(adaptive_windows, b, counts))
    return b.narrow(b.div(total, adaptive_areas(b, x, counts)), x.dtype)


@lowers("im2col")
def unfold_plane(b: Emitter, x: Value, size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    """`F.unfold`: a column for each window, holding its elements from every channel."""
    sweeps, first = sweeps_of(b, x, 2, size, stride, padding, dilation, False), x.rank - 2
    windows = sliding_windows(b, sweeps, x, [first, first + 1], 0)
    columns = b.permute(windows, [*range(first), first + 2, first + 3, first, first + 1])
    height, count = sizes.product(columns.shape[first - 1 : -2]), sizes.product(columns.shape[-2:])
    return b.reshape(columns, (*x.shape[: first - 1], height, count))


for _n in (2, 3):
    RULES[f"max_pool{_n}d_with_indices"] = functools.partial(max_pool, _n)
    RULES[f"avg_pool{_n}d"] = functools.partial(avg_pool, _n)
    RULES[f"adaptive_max_pool{_n}d"] = functools.partial(adaptive_max_pool, _n)
    RULES[f"_adaptive_avg_pool{_n}d"] = functools.partial(adaptive_avg_pool, _n)
