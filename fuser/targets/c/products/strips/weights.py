"""Hand a block of a weight's strip to `fz_dot_strip`: from where it lies, or else decoded."""

from __future__ import annotations

from typing import NamedTuple

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Load
from fuser.kernel.products import Product
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Address, Divide, Expr, Extent
from fuser.loops.ir import Microkernel
from fuser.passes.coded_strips import WIDTH
from fuser.symbolic.index import extent_of, flatten
from fuser.targets.c.products.coded import CodedProducts
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.products.spans import BlockScope, Span, at_position


class WeightBlock(NamedTuple):
    data: Address
    width: int
    following: Buffer  # It has what is needed next, which is prefetched meanwhile,
    start: Expr  # from this element on,
    sixteenth: int  # and has so many bytes for each sixteenth of a term.

    def ahead(self, build: NestBuilder, skipped: Expr, count: Expr) -> tuple[Address, Expr]:
        """Where to prefetch, and how many bytes. The arguments are in sixteenths of a term."""
        fetched = Divide(skipped * self.sixteenth, self.following.dtype.itemsize)
        return build.address(self.following, self.start + fetched), count * self.sixteenth


def block_in_memory(task: BlockScope, product: Product, columns: Span, depth: Span) -> WeightBlock:
    load, corner = task.kernel.body[product.pairs[0][1]], at_position(task, columns.axes, columns.start)
    assert isinstance(load, Load)
    corner.evaluate(load.uses)
    strip = task.kernel.contracts[product.ref].strip
    top = task.build.let("top", corner.index(load.index - flatten(product.axes) * strip) + depth.start * strip)
    data, sixteenth = task.build.address(load.buffer, top), strip // VECTOR * load.dtype.itemsize
    return WeightBlock(data, strip, load.buffer, top + depth.length * strip, sixteenth)


def decoded_block(
    task: BlockScope, product: Product, columns: Span, depth: Span, coded: CodedProducts, room: Buffer
) -> WeightBlock:
    """It is made of several coded strips. Each block prefetches its part of those that the next task takes."""
    build, strips = task.build, columns.most // WIDTH
    with build.loop("done", 0, columns.length, WIDTH) as done:
        weight, first = coded.strip(task, product, columns.start + done)
        target = build.address(room, done, is_written=True), Extent(columns.most)
        arguments = *target, *weight.arguments(build, first + depth.start, depth.length)
        build.add(Microkernel("decode", weight.codes.dtype, arguments))
    weight, first = coded.strip(task, product, columns.start)
    step, row = weight.terms_of_an_element, first + (depth.start + extent_of(product.axes)) * strips
    start, sixteenth = build.let("following", Divide(row * WIDTH, step)), strips * weight.codes.dtype.itemsize // step
    return WeightBlock(build.address(room, Extent(0)), columns.most, weight.codes, start, sixteenth)
