"""`grid_sample`: reading an image or a volume between its elements, at points that a tensor holds."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from fuser.aten.rules.interpolation import cubic_weights
from fuser.aten.rules.pointwise import isnan
from fuser.aten.rules.registry import Unfusible, last_resort, tabulated
from fuser.aten.rules.shapes import select
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

LINEAR, NEAREST, CUBIC = range(3)  # as the op numbers them
ZEROS, BORDER, REFLECTION = range(3)
NO_PLANE = Failure("RuntimeError", "grid_sampler(): expected input to have non-empty spatial dimensions")


class Tap(NamedTuple):
    """One of the elements, along one axis, that a point's value is mixed from."""

    place: Value
    is_inside: Value
    weight: Value | int


def _padded(b: Emitter, at: Value, size: Size, padding: int, align_corners: bool) -> Value:
    """Where the input is read for a position that may lie outside it."""
    if padding == ZEROS:
        return at
    if padding == REFLECTION:
        edge, period = 0 if align_corners else -0.5, sizes.mul(2, sizes.sub(size, int(align_corners)))
        distance = b.abs(b.sub(at, edge))
        rest = b.sub(distance, b.mul(b.floor(b.div(distance, period)), period))
        at = b.add(b.minimum(rest, b.sub(period, rest)), edge)
    return b.minimum(b.where(b.or_(isnan(b, at), b.lt(at, 0)), 0, at), sizes.sub(size, 1))


def _taps(b: Emitter, points: Value, size: Size, mode: int, padding: int, align_corners: bool) -> list[Tap]:
    """`points` run from -1 to 1 across the input."""

    def tap(at: Value, weight: Value | int) -> Tap:
        is_inside = b.and_(b.ge(at, 0), b.lt(at, size))
        return Tap(tabulated(b, b.cast(b.where(is_inside, at, 0), torch.int64)), is_inside, weight)

    at = b.mul(b.add(points, 1), b.div(b.full((), sizes.sub(size, int(align_corners)), points.dtype), 2))
    at = at if align_corners else b.sub(at, 0.5)
    if mode == CUBIC:
        whole = b.floor(at)
        places = (_padded(b, b.add(whole, step), size, padding, align_corners) for step in (-1, 0, 1, 2))
        return list(map(tap, places, cubic_weights(b, b.sub(at, whole))))
    at = _padded(b, at, size, padding, align_corners)
    if mode == NEAREST:
        return [tap(b.rint(at), 1)]
    fraction = b.sub(at, whole := b.floor(at))
    return [tap(whole, b.sub(1, fraction)), tap(b.add(whole, 1), fraction)]


@last_resort("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(b: Emitter, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    """The grid's last axis has a point's coordinates, starting with that along the input's last axis."""
    if x.dtype != grid.dtype or not x.dtype.is_floating_point or (mode == CUBIC and x.rank != 4):
        raise Unfusible("eager refuses its types or its mode")
    b.require_equal(x.shape[0], grid.shape[0], "a batch of {} cannot be sampled by {} grids")
    points = b.widen(b.reshape(grid, (grid.shape[0], 1, *grid.shape[1:])))
    by_axis = [
        _taps(b, select(b, points, -1, x.rank - 1 - axis), x.shape[axis], mode, padding, align_corners)
        for axis in range(2, x.rank)
    ]
    shape, terms = (*x.shape[:2], *grid.shape[1:-1]), []
    failure = None if all(b.facts.less(0, size) for size in x.shape[2:]) else NO_PLANE
    for corner in itertools.product(*by_axis):
        found = b.widen(b.gather(x, [0, 1, *(tap.place for tap in corner)], shape, failure))
        is_inside = functools.reduce(b.and_, (tap.is_inside for tap in corner))
        terms.append(functools.reduce(b.mul, (tap.weight for tap in corner), b.where(is_inside, found, 0)))
    return b.narrow(functools.reduce(b.add, terms), x.dtype)
