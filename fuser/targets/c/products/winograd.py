"""Do a product over 3 x 3 windows in tiles of 2 x 2 results, if it comes with weights transformed for that.

    parallel for each block of tiles, and each run of strips:
        note where each tile's 4 x 4 pixels start, and transform them
        for each strip:
            multiply by the transformed weights, and transform the products into sums
            sum again, from the plain weights, any that is not finite
            for each result of each tile: do the effects

include/winograd.c has the arithmetic. If fusion has cut up the image's axes, the product is done as any other is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.axes import follow
from fuser.kernel.ir import Contract, KernelIR, Load
from fuser.kernel.products import Products, as_products, outer_effects
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, converted, least, where
from fuser.loops.ir import LoopKind, Microkernel, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of, flatten
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.products.effects import write_effects
from fuser.targets.c.products.laid_out import by_stride
from fuser.targets.c.products.schedule import work_of
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.windows import PADDING, load_of, start_of_run

POINTS, PITCH, SKEW = 16, 64, 16  # See include/strips.h.
# Of a block. On a Zen 5, 25 tiles were 5% slower, even where the pixels of 50 did not fit in L2.
MOST_TILES, MOST_CHANNELS_OF_ALL_TILES = 50, 32 << 10


class Slide(NamedTuple):
    """One of the image's two dimensions. The left operand depends only on the sum of these axes."""

    result: Axis
    tap: Axis


@dataclass(frozen=True)
class WinogradSchedule:
    products: Products  # It has one, whose left operand is the windows.
    slides: tuple[Slide, ...]
    channel: Axis
    columns: tuple[Axis, ...]

    @property
    def label(self) -> str:
        return "winograd"

    @property
    def kernel(self) -> KernelIR:
        return self.products.kernel

    @property
    def product(self) -> Contract:
        return self.kernel.contracts[self.products.products[0].ref]


def choose_winograd(products: Products) -> WinogradSchedule | None:
    kernel, (product, *others) = products.kernel, products.kernel.contracts.values()
    if others or not product.transformed or len(outer_effects(kernel)) < len(kernel.effects):
        return None
    windows, weight = product.args[0], kernel.body[product.args[1]]
    loads = [(axis, load) for axis in product.axes if (load := load_of(kernel, windows, [axis]))]
    if len(loads) != 1 or not isinstance(weight, Load) or weight.args:
        return None
    ((channel, image),) = loads
    taps = by_stride(product.axes - {channel}, image.index)
    if len(taps) == 1 and taps[0].extent == 3 and channel.extent % 3 == 0:  # With no padding, two axes have merged.
        route = Route(kernel.facts, kernel.axes)
        route.split(channel, channel.extent // 3)
        return choose_winograd(as_products(follow(kernel, route)))
    way = products if products.products[0].pairs[0][0] == windows else products.transposed()
    columns, slides = by_stride(way.columns, weight.index), [_slide(way, tap) for tap in taps]
    if way.batch or not columns or [tap.extent for tap in taps] != [3, 3] or None in slides:
        return None
    within_a_column = weight.index - flatten(columns) * weight.index.coefficient(columns[-1])
    is_plain = within_a_column.is_affine and within_a_column.axes <= product.axes
    return WinogradSchedule(way, tuple(filter(None, slides)), channel, columns) if is_plain else None


def _slide(products: Products, tap: Axis) -> Slide | None:
    kernel = products.kernel
    indices = [kernel.body[ref].index for ref in kernel.needed_for([products.products[0].pairs[0][0]])]
    if not all(index.is_affine for index in indices):
        return None
    alike = (axis for axis in products.rows if all(each.coefficient(axis) == each.coefficient(tap) for each in indices))
    return next((Slide(axis, tap) for axis in alike), None)


class WinogradWriter:
    def __init__(self, schedule: WinogradSchedule) -> None:
        self.schedule, self.kernel, self.build = schedule, schedule.kernel, NestBuilder({})
        self.channels, self.width = int(schedule.channel.extent), schedule.product.strip
        halved = {each.result: ceildiv(each.result.extent, 2) for each in schedule.slides}
        self.tiles = {axis: (str(axis), halved.get(axis, axis.extent)) for axis in schedule.products.rows}
        self.most_tiles = max(min(MOST_CHANNELS_OF_ALL_TILES // self.channels, MOST_TILES), 6)

    def nest(self) -> Nest:
        schedule, build, most, channels = self.schedule, self.build, self.most_tiles, self.channels
        windows, weight = schedule.product.args[0], self.kernel.body[schedule.product.args[1]]
        image, transformed = load_of(self.kernel, windows, [schedule.channel]), schedule.product.transformed
        assert image and transformed and isinstance(weight, Load)
        with ExitStack() as scratch:
            starts = scratch.enter_context(build.scratch("starts", torch.int64, most * POINTS, on_stack=False))
            lengths = {"pixels": POINTS * channels + SKEW, "products": POINTS * PITCH + SKEW, "sums": 4 * PITCH}
            pixels, products, sums = (
                build.address(scratch.enter_context(build.scratch(name, torch.float32, most * each, False)), Extent(0))
                for name, each in lengths.items()
            )
            with self._each_task() as (tiles, strips):
                with self._each_tile(tiles) as (corner, number), self._each_offset(4) as (offsets, point):
                    start = self._start_of_pixel(corner, offsets)
                    build.write(starts, number * POINTS + point, converted(start, torch.int64))
                count = build.let("tiles", tiles[1] - tiles[0]), Extent(channels)
                given = build.address(image.buffer, Extent(0)), build.address(starts, Extent(0)), *count
                self._call("winograd_pixels", pixels, *given)
                with self._each_strip(strips) as columns:
                    strip = build.address(transformed, columns.start * (POINTS * channels)), Extent(self.width)
                    self._call("winograd_sums", sums, products, pixels, *count, *strip, columns.length)
                    axes = columns.axes[-1], *(each.tap for each in schedule.slides), schedule.channel
                    steps = [Extent(weight.index.coefficient(axis)) for axis in axes]
                    plain = build.address(weight.buffer, columns.start * steps[0] + weight.index.constant)
                    self._call("winograd_mend", sums, *given, plain, columns.length, *steps)
                    self._finish(tiles, columns, sums.buffer)
        return build.finish(schedule.label, work=work_of(schedule.products))

    def _call(self, name: str, *arguments: Expr) -> None:
        self.build.add(Microkernel(name, torch.float32, arguments))

    @contextmanager
    def _each_task(self) -> Iterator[tuple[tuple[Expr, Expr], tuple[Expr, Expr]]]:
        """Gives the bounds of its tiles' numbers, and of its strips'. The tasks are an even number."""
        build, tiles = self.build, sizes.product(count for _, count in self.tiles.values())
        strips = ceildiv(extent_of(self.schedule.columns), self.width)
        blocks = sizes.mul(ceildiv(tiles, self.most_tiles * (1 + strips % 2)), 1 + strips % 2)
        counts: dict[str, tuple[str, Size]] = {"block": ("block", blocks), "strip": ("first_strip", strips)}
        with build.each_run_of_points("task", counts, strips) as (digits, taken):
            height = ceildiv(tiles, sizes.maximum(blocks, 1))
            first = build.let("first_tile", digits["block"] * height)
            end = build.let("end_of_tiles", least(first + height, tiles))
            with build.when(first < end):
                yield (first, end), (digits["strip"], digits["strip"] + taken)

    @contextmanager
    def _each_strip(self, bounds: tuple[Expr, Expr]) -> Iterator[Span]:
        axes, width = self.schedule.columns, self.width
        with self.build.loop("strip", *bounds) as strip:
            first, total = self.build.let("first_column", strip * width), extent_of(axes)
            count = Extent(width) if total % width == 0 else least(Extent(total) - first, width)
            yield Span(axes, first, self.build.let("columns", count), width, width)

    @contextmanager
    def _each_tile(self, bounds: tuple[Expr, Expr]) -> Iterator[tuple[BlockScope, Expr]]:
        """Gives a scope that is at the tile's first result, and the tile's number within the task."""
        corner, halved = BlockScope(self.kernel, self.build), {each.result for each in self.schedule.slides}
        with self.build.each_point("tile", self.tiles, span=bounds) as (tile, digits):
            for axis, digit in digits.items():
                corner.bind(axis, digit * 2 if axis in halved else digit)
            yield corner, tile - bounds[0]

    @contextmanager
    def _each_offset(self, side: int, kind: LoopKind = LoopKind.UNROLLED) -> Iterator[tuple[list[Expr], Expr]]:
        """Within a square. It gives the offset along each dimension, and the point's number."""
        with self.build.loop("down", 0, side, kind=kind) as down, self.build.loop("right", 0, side, kind=kind) as right:
            yield [down, right], down * side + right

    def _start_of_pixel(self, corner: BlockScope, offsets: list[Expr]) -> Expr:
        """The last of a side's four is only in the window of the second result, which may not exist."""
        scope, build = corner.inner(), self.build
        for (result, tap), offset in zip(self.schedule.slides, offsets):
            scope.bind(tap, build.let(str(tap), least(offset, 2)))
            scope.bind(result, build.let(str(result), corner.known[result] + offset - scope.known[tap]))
        start = start_of_run(scope, self.schedule.product.args[0], [self.schedule.channel])
        return where(self._exists(scope), start, Extent(PADDING))

    def _exists(self, scope: BlockScope) -> Expr:
        first, second = (scope.known[each.result] < each.result.extent for each in self.schedule.slides)
        return first & second

    def _finish(self, tiles: tuple[Expr, Expr], columns: Span, sums: Buffer) -> None:
        with self._each_tile(tiles) as (corner, number), self._each_offset(2, LoopKind.SERIAL) as (offsets, point):
            scope = corner.inner()
            for (result, _), offset in zip(self.schedule.slides, offsets):
                scope.bind(result, self.build.let(str(result), corner.known[result] + offset))
            with self.build.when(self._exists(scope)):
                one_row, buffers = Span((), Extent(0), Extent(1), 1), dict.fromkeys(self.kernel.contracts, sums)
                write_effects(scope, one_row, columns, buffers, PITCH, number * 4 + point)
