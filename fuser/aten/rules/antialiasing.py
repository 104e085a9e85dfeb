"""Interpolation with antialiasing: when an axis shrinks, the filter widens to cover all the elements that it drops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from fuser.aten.rules.interpolation import NO_PLANE, TAPS, Stretch, scale_of, stretches_of
from fuser.aten.rules.registry import Unfusible, along, last_resort, tabulated, taken
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

SLOPE = -0.5  # of the cubic filter. It is Pillow's, and not that of plain interpolation.


def _filter(b: Emitter, mode: str, distance: Value) -> Value:
    d = b.abs(distance)
    if mode == "linear":
        return b.maximum(b.sub(1, d), 0)
    near = b.add(b.mul(b.mul(b.sub(b.mul(d, SLOPE + 2), SLOPE + 3), d), d), 1)
    far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), SLOPE)
    return b.where(b.lt(d, 1), near, b.where(b.lt(d, 2), far, 0))


def _most_taps(b: Emitter, stretch: Stretch) -> Size:
    taps = TAPS[stretch.mode]
    size, length = (sizes.sub(each, int(stretch.align_corners)) for each in (stretch.size, stretch.length))
    if stretch.factor:
        return math.ceil(taps * max(1 / stretch.factor, 1)) + 1
    return sizes.add(b.facts.maximum(sizes.ceildiv(sizes.mul(taps, size), b.facts.maximum(length, 1)), taps), 1)


def _filtered(b: Emitter, x: Value, stretch: Stretch) -> Value:
    """The tables have a row for each place of the result, and a column for each element that it may read."""
    axis, scale = stretch.axis, scale_of(b, stretch, x.dtype)
    scale = b.where(b.gt(b.full((), stretch.length, torch.int64), int(stretch.align_corners)), scale, 0)
    width = b.maximum(scale, 1)
    support = b.mul(width, TAPS[stretch.mode] / 2)
    centres = b.mul(b.add(b.cast(along(b, b.iota(stretch.length), axis, x.rank + 1), x.dtype), 0.5), scale)
    first = b.maximum(b.cast(b.add(b.sub(centres, support), 0.5), torch.int64), 0)
    end = b.minimum(b.cast(b.add(b.add(centres, support), 0.5), torch.int64), stretch.size)
    places = b.add(first, b.iota(taps := _most_taps(b, stretch)))
    is_read, distances = b.lt(places, end), b.div(b.add(b.sub(b.cast(places, x.dtype), centres), 0.5), width)
    weights = b.where(is_read, _filter(b, stretch.mode, distances), 0)
    total = b.reduce("sum", weights, [weights.rank - 1], keepdim=True)
    weights = tabulated(b, b.where(b.eq(total, 0), weights, b.div(weights, total)))
    places = tabulated(b, b.minimum(places, sizes.sub(stretch.size, 1)))
    found = taken(b, x, {axis: places}, (*replaced(x.shape, axis, stretch.length), taps), NO_PLANE)
    return b.reduce("sum", b.where(is_read, b.mul(found, weights), 0), [x.rank])


def antialiased(mode: str, b: Emitter, x: Value, counts: Sequence[Size], *settings: float | None) -> Value:
    if not x.dtype.is_floating_point:
        raise Unfusible("it averages integers")
    y = b.widen(x)
    for stretch in stretches_of(b, mode, x.shape, counts, settings):
        y = y if stretch.copies == 1 else _filtered(b, y, stretch)
    return b.narrow(y, x.dtype)


last_resort("_upsample_bilinear2d_aa.default")(functools.partial(antialiased, "linear"))
last_resort("_upsample_bicubic2d_aa.default")(functools.partial(antialiased, "cubic"))
