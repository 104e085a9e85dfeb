"""Do products that have no columns, but a batch whose points are adjacent, as a depthwise convolution's channels are.

    parallel for each run of rows:
        note where each term of each row starts
        for each few vectors of the batch, and each few rows:
            sum the products, with a lane for each point of the batch
            do the effects, on those sums

So the weights in use stay in L1, and so do the pixels that neighbouring windows share.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from fuser.kernel.ir import KernelIR, Load
from fuser.kernel.products import Product, Products, outer_effects
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Extent, least
from fuser.loops.ir import Microkernel, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.products.effects import write_effects
from fuser.targets.c.products.laid_out import by_stride
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.windows import load_of, note_starts

WIDEST, PART = 64, 12  # the channels and the rows whose sums are held at once
MOST_STARTS, MOST_ROWS = 4096, 192
MOST_TERMS = 1024  # They are summed in one run.


@dataclass(frozen=True)
class DepthwiseSchedule:
    products: Products  # Its batch is the channels, and its right operands the weights.

    @property
    def label(self) -> str:
        return "depthwise"

    @property
    def kernel(self) -> KernelIR:
        return self.products.kernel


def choose_depthwise(products: Products) -> DepthwiseSchedule | None:
    way, kernel = products.transposed() if products.columns else products, products.kernel
    channels, weights = extent_of(way.batch), [kernel.body[each.pairs[0][1]].index for each in way.products]
    if way.columns or not isinstance(channels, int) or channels < VECTOR or outer_effects(kernel) != kernel.effects:
        return None
    ordered = (each._replace(axes=by_stride(each.axes, index)) for each, index in zip(way.products, weights))
    way = replace(way, batch=by_stride(way.batch, weights[0]), products=tuple(ordered))
    return DepthwiseSchedule(way) if all(_step_of_weight(way, each) for each in way.products) else None


def _step_of_weight(products: Products, product: Product) -> Size | None:
    """From one term to the next. None unless both operands can be read where they lie."""
    kernel, ((windows, weight), *others), terms = products.kernel, product.pairs, extent_of(product.axes)
    load = kernel.body[weight]
    if others or not isinstance(terms, int) or terms > MOST_TERMS or not load_of(kernel, windows, products.batch):
        return None
    step = load.index.coefficient(product.axes[-1])
    is_regular = not (load.index - flatten(products.batch) - flatten(product.axes) * step).terms
    return step if isinstance(load, Load) and load.dtype == torch.float32 and not load.args and is_regular else None


def nest_of_depthwise(schedule: DepthwiseSchedule) -> Nest:
    products, kernel, build = schedule.products, schedule.kernel, NestBuilder({})
    rows, channels = extent_of(products.rows), extent_of(products.batch)
    terms, width = sum(extent_of(each.axes) for each in products.products), min(channels, WIDEST)
    most, pitch = max(min(MOST_STARTS // terms, MOST_ROWS) // PART, 1) * PART, WIDEST + VECTOR
    with ExitStack() as scratch:
        sums, starts = {}, {}
        for ref, _, axes in products.products:  # The microkernel may write a vector before the first sums.
            sums[ref] = scratch.enter_context(build.scratch("sums", torch.float32, (PART + 1) * pitch, False))
            starts[ref] = scratch.enter_context(build.scratch("starts", torch.int64, most * extent_of(axes), False))
        with build.each_run_of_points("task", {0: ("band", ceildiv(rows, PART))}, most // PART) as (digits, taken):
            task, first = BlockScope(kernel, build), build.let("first_row", digits[0] * PART)
            own = Span(products.rows, first, build.let("rows", least(Extent(rows) - first, taken * PART)), most, PART)
            for ref, ((windows, _),), axes in products.products:
                taps = Span(axes, Extent(0), Extent(extent_of(axes)), extent_of(axes))
                note_starts(task, windows, products.batch, taps, own, starts[ref])
            with build.loop("channel", 0, channels, width) as channel, build.loop("done", 0, own.length, PART) as done:
                count = Extent(width) if channels % width == 0 else least(Extent(channels) - channel, width)
                lanes = Span(products.batch, channel, build.let("channels", count), width, width)
                part = own.part(build, done, PART)
                for product in products.products:
                    ((windows, weight),), ref = product.pairs, product.ref
                    image, weights = load_of(kernel, windows, products.batch), kernel.body[weight]
                    assert image and isinstance(weights, Load)
                    target = build.address(sums[ref], Extent(pitch), is_written=True), Extent(pitch)
                    lines = build.address(image.buffer, channel), build.address(starts[ref], done), Extent(most)
                    factors = build.address(weights.buffer, channel + weights.index.constant)
                    counts, step = (part.length, Extent(extent_of(product.axes))), _step_of_weight(products, product)
                    arguments = *target, *lines, *counts, factors, Extent(step), lanes.length
                    build.add(Microkernel("dot_depthwise", torch.float32, arguments))
                write_effects(task, part, lanes, sums, pitch, skipped=1)
    return build.finish(schedule.label, work=sizes.mul(rows, channels * ceildiv(terms, 4)))
