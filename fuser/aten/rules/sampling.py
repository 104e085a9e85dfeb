"""`grid_sample`: reading an image or a volume between its elements, at points that a tensor holds.

A point's value is mixed from the corners of a cell around it. The corners and their weights are the same for every
channel, and are found along each axis separately.

A CPU reads through indices one element at a time. So there the input is first copied with its channels last, and one
index then serves a whole vector of them. That copy has a zero after the end of each axis, for corners outside to read.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules.interpolation import CUBIC_SLOPE, cubic_weights
from fuser.aten.rules.pointwise import isnan, rounded
from fuser.aten.rules.registry import Unfusible, computed_apart, lowers, prefer_the_library, tabulated
from fuser.aten.rules.scatters import written
from fuser.aten.rules.shapes import select, stack
from fuser.graph.emitter import Emitter, Term, replaced
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape, Size

LINEAR, NEAREST, CUBIC = range(3)  # as the op numbers them
ZEROS, BORDER, REFLECTION = range(3)
# Where a CPU's kernels draw level with the library, on an AMD EPYC with AVX-512. The library has vector code for
# images and none for volumes, so in the forward pass only images need this many channels.
LEAST_CHANNELS, LEAST_CHANNELS_BACKWARD = 3, 8
MOST_PLACES_FOR_A_POINT = 4  # Past that, copying the input costs more than it saves.


class Tap(NamedTuple):
    """One of the elements, along one axis, that a point's value is mixed from."""

    place: Value
    is_inside: Value
    weight: Value
    slope: Term  # the weight's derivative by the position


def _cubic_slopes(b: Emitter, t: Value) -> list[Value]:
    def near(d: Value) -> Value:
        return b.mul(b.sub(b.mul(d, 3 * (CUBIC_SLOPE + 2)), 2 * (CUBIC_SLOPE + 3)), d)

    def far(d: Value) -> Value:
        return b.add(b.mul(b.sub(b.mul(d, 3 * CUBIC_SLOPE), 10 * CUBIC_SLOPE), d), 8 * CUBIC_SLOPE)

    return [far(b.add(t, 1)), near(t), b.neg(near(b.sub(1, t))), b.neg(far(b.sub(2, t)))]


def _has_few_points(b: Emitter, x: Value, grid: Value) -> bool:
    return b.likely(sizes.product(x.shape[2:])) > MOST_PLACES_FOR_A_POINT * b.likely(sizes.product(grid.shape[1:-1]))


def _choose(b: Emitter, x: Value, grid: Value, mode: int) -> None:
    """Raises `Unfusible` if the library is to do it."""
    if x.dtype != grid.dtype or x.device != grid.device or not x.dtype.is_floating_point:
        raise Unfusible("eager refuses its types or its devices")
    if mode == CUBIC and x.rank != 4:
        raise Unfusible("only the library has cubic weights for volumes, if it has them")
    if b.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very weights, which only the library gives")
    if b.for_c and _has_few_points(b, x, grid):
        prefer_the_library(b, "on a CPU the library is faster at reading few points of a large input")
    if b.for_c and x.rank == 4 and (mode == NEAREST or b.likely(x.shape[1]) < LEAST_CHANNELS):
        prefer_the_library(b, "on a CPU the library is faster for an image with few channels, or for nearest points")


class GridSampler:
    """The grid's last axis has a point's coordinates, starting with that along the input's last axis.

    From `arranged` until `restored`, a tensor has its channels at `channel_axis`, and its other sizes at `axes`.
    """

    def __init__(
        self, b: Emitter, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, is_backward: bool = False
    ) -> None:
        b.require_equal(x.shape[0], grid.shape[0], "a batch of {} cannot be sampled by {} grids")
        for size in x.shape[2:]:
            b.require_at_most(1, size, "grid_sample needs at least {} element along each axis, but one has {}")
        self.b, self.x, self.mode, self.padding, self.align_corners = b, x, mode, padding, align_corners
        self.copies = b.for_c and not _has_few_points(b, x, grid)
        self.channel_axis = x.rank - 1 if self.copies else 1
        self.axes = [axis for axis in range(1, x.rank) if axis != self.channel_axis]
        # Eager's code for images on a CPU masks a corner that is outside, and its other code skips one.
        self.masks = x.rank == 4 and x.device.type == "cpu"
        self.skips_nan = is_backward and not self.masks and mode != CUBIC  # even where padding would give it a place
        grid = b.relabel(b.widen(rounded(b, grid)), (x.shape[0], *grid.shape[1:]))
        lines = (select(b, grid, -1, axis) for axis in reversed(range(x.rank - 2)))
        points = [self.arranged(b.reshape(line, (x.shape[0], 1, *line.shape[1:]))) for line in lines]
        self.shape = replaced(points[0].shape, self.channel_axis, x.shape[1])
        self.taps, self.rates = zip(*map(self._taps, points, x.shape[2:]))

    def arranged(self, x: Value) -> Value:
        return self.b.permute(x, [0, *range(2, x.rank), 1]) if self.copies else x

    def restored(self, x: Value) -> Value:
        return self.b.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if self.copies else x

    def _padded(self, at: Value, size: Size) -> tuple[Value, Term]:
        """Where the input is read for a position that may lie outside it, and the derivative of that."""
        b, last = self.b, sizes.sub(size, 1)
        direction: Term = 1
        if self.padding == ZEROS:
            return at, direction
        if self.padding == REFLECTION:
            edge, period = 0 if self.align_corners else -0.5, sizes.mul(2, last if self.align_corners else size)
            distance = b.abs(b.sub(at, edge))
            rest = b.sub(distance, b.mul(b.floor(b.div(distance, b.facts.maximum(period, 1))), period))
            back = b.sub(period, rest)
            direction = b.where(b.xor(b.lt(at, edge), b.gt(rest, back)), -1, 1)
            at = b.add(b.minimum(rest, back), edge)
        direction = b.where(b.and_(b.gt(at, 0), b.lt(at, last)), direction, 0)
        clamped = b.minimum(b.maximum(at, 0), last)
        for_nan = last if self.x.rank == 5 and at.device.type == "cpu" else 0  # as in eager
        return clamped if self.skips_nan else b.where(isnan(b, at), for_nan, clamped), direction

    def _tap(self, at: Value, size: Size, weight: Value, slope: Term) -> Tap:
        b, is_short = self.b, self.b.facts.less(size, 1 << 31)
        is_inside = b.and_(b.ge(at, 0), b.lt(at, size))
        place = b.cast(b.where(is_inside, at, 0), torch.int32 if is_short else torch.int64)
        # A GPU's additions would queue at a place that all those outside shared, so each goes to the nearer edge.
        outside = size if self.copies else b.cast(b.where(b.gt(at, 0), sizes.sub(size, 1), 0), place.dtype)
        if self.mode == LINEAR and not self.masks:
            weight = b.where(is_inside, weight, 0)
        return Tap(b.where(is_inside, place, outside), is_inside, weight, slope)

    def _taps(self, points: Value, size: Size) -> tuple[list[Tap], Value]:
        """`points` run from -1 to 1 across the input. With the taps comes the position's derivative by the point."""
        b = self.b
        scale = b.div(b.full((), sizes.sub(size, int(self.align_corners)), points.dtype, points.device), 2)
        at = b.mul(b.add(points, 1), scale)
        at = at if self.align_corners else b.sub(at, 0.5)
        if self.mode == CUBIC:
            fraction = b.sub(at, whole := b.floor(at))
            places = (self._padded(b.add(whole, step), size)[0] for step in (-1, 0, 1, 2))
            found = zip(places, cubic_weights(b, fraction), _cubic_slopes(b, fraction))
            return [self._tap(place, size, weight, slope) for place, weight, slope in found], scale
        at, direction = self._padded(at, size)
        if self.mode == NEAREST:
            return [self._tap(b.rint(at), size, b.full(at.shape, 1, at.dtype, at.device), 0)], scale
        fraction = b.sub(at, whole := b.floor(at))
        taps = [self._tap(whole, size, b.sub(1, fraction), -1), self._tap(b.add(whole, 1), size, fraction, 1)]
        return taps, b.mul(scale, direction)

    def _in_tables(self, tap: Tap) -> Tap:
        """Those that nothing reads are never computed."""
        place, is_inside, weight = (tabulated(self.b, each) for each in tap[:3])
        return Tap(
            place, is_inside, weight, tabulated(self.b, tap.slope) if isinstance(tap.slope, Value) else tap.slope
        )

    @functools.cached_property
    def _tables(self) -> list[list[Tap]]:
        return [[self._in_tables(tap) for tap in taps] for taps in self.taps]

    @functools.cached_property
    def _source(self) -> Value:
        source = self.arranged(self.x)
        if not self.copies:
            return source
        for axis in self.axes:
            source = self.b.pad(source, axis, 0, 1, 0)
        return self.b.store(source)

    def _read(self, source: Value, corner: Sequence[Tap], shape: Shape) -> Value:
        places = [tap.place for tap in corner]
        return self.b.gather(source, [0, *places, len(shape) - 1] if self.copies else [0, 1, *places], shape, None)

    def _if_inside(self, value: Value, corner: Sequence[Tap]) -> Value:
        b = self.b
        return value if self.copies else b.where(functools.reduce(b.and_, (tap.is_inside for tap in corner)), value, 0)

    def mixed(self, sloped: int | None = None, chosen: Sequence[Tap] = ()) -> Value:
        """The points' values, or their derivatives along the axis `sloped`. `chosen` has the first axes' taps."""
        b, axis = self.b, len(chosen)
        if axis == len(self.axes):
            return self._if_inside(b.widen(self._read(self._source, chosen, self.shape)), chosen)
        terms = (
            b.mul(self.mixed(sloped, (*chosen, tap)), tap.slope if axis == sloped else tap.weight)
            for tap in self._tables[axis]
        )
        return functools.reduce(b.add, terms)

    def spread(self, grad: Value) -> Value:
        """The input's gradient, by one scatter. After the points' axes, that has one for the taps of each axis."""
        b, count, end = self.b, len(self.axes), self.axes[-1] + 1

        def with_taps(shape: Shape, lengths: Sequence[int]) -> Shape:
            return (*shape[:end], *lengths, *shape[end:])

        def stacked(axis: int, values: Sequence[Value]) -> Value:
            lengths = [len(values) if each == axis else 1 for each in range(count)]
            return tabulated(b, b.reshape(stack(b, values, end), with_taps(values[0].shape, lengths)))

        corners = []
        for axis, taps in enumerate(self.taps):
            places, tests, weights, _ = zip(*taps)
            corners.append(Tap(stacked(axis, places), stacked(axis, tests), stacked(axis, weights), 0))
        weight = functools.reduce(b.mul, (tap.weight for tap in corners))
        shares = self._if_inside(b.mul(b.reshape(grad, with_taps(grad.shape, [1] * count)), weight), corners)
        place = functools.partial(self._read, corner=corners, shape=shares.shape)
        total = written(b, b.full(self._source.shape, 0, grad.dtype, grad.device), place, lambda shape: shares, "sum")
        for axis, size in zip(self.axes, self.x.shape[2:]):
            total = b.slice(total, axis, 0, size)
        return total


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(b: Emitter, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    _choose(b, x, grid, mode)
    sampler = GridSampler(b, x, grid, mode, padding, align_corners)
    mixed = sampler.mixed()
    return b.narrow(sampler.restored(computed_apart(b, mixed) if sampler.copies else mixed), x.dtype)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    b: Emitter, grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Value | None, Value]:
    """Eager makes the grid's gradient even if it is not wanted."""
    _choose(b, x, grid, mode)
    if b.for_c and (b.likely(x.shape[1]) < LEAST_CHANNELS_BACKWARD or (x.rank == 4 and not wanted[0])):
        prefer_the_library(b, "on a CPU the library is faster for few channels, or for an image that needs no gradient")
    sampler = GridSampler(b, x, grid, mode, padding, align_corners, is_backward=True)
    grad = b.relabel(sampler.arranged(b.widen(grad)), sampler.shape)
    grad = computed_apart(b, grad) if sampler.copies else grad
    of_x = b.narrow(sampler.restored(sampler.spread(grad)), x.dtype) if wanted[0] else None
    if mode == NEAREST:
        return of_x, b.full(grid.shape, 0, grid.dtype, grid.device)
    along = []
    for axis, rate in enumerate(sampler.rates):
        total = b.reduce("sum", b.mul(sampler.mixed(axis), grad), [sampler.channel_axis], keepdim=True)
        along.append(b.reshape(b.mul(total, rate), (x.shape[0], *grid.shape[1:-1])))
    return of_x, b.narrow(stack(b, along[::-1], -1), grid.dtype)
