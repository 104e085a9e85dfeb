"""The two kinds of product in a walk, as calls of the microkernels in include/dot.h.

With rows in the lanes, the operand that varies along the rows is the panel. With few rows, both operands are usually
read from where they lie.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fuser.kernel.attention.walk import OuterProduct
from fuser.kernel.ir import Ref
from fuser.kernel.products import Product
from fuser.loops.expressions import Expr, Extent, Literal, converted, least
from fuser.loops.ir import Microkernel
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder
from fuser.targets.c.attention.totals import Totals
from fuser.targets.c.products.operands import Lines, OperandInMemory, StagedOperand, step_in_memory
from fuser.targets.c.products.schedule import VECTOR, block_of
from fuser.targets.c.products.spans import BlockScope, Span

PANEL_SLACK = 1024  # See include/dot.h.
MOST_COLUMNS = 384  # of a value, that one call of a microkernel takes

Axes = tuple[Axis, ...]


def _operand(
    build: TileBuilder, ref: Ref, lines: Axes, depth: Axes, most_lines: int, most_depth: int
) -> OperandInMemory | StagedOperand:
    kernel = build.schedule.kernel
    if (step := step_in_memory(kernel, ref, depth)) is not None:
        return OperandInMemory(build, ExitStack(), kernel, ref, step, most_lines)
    return StagedOperand(build, ExitStack(), kernel, ref, [], lines, depth, most_lines, most_depth)


@contextmanager
def each_block(build: TileBuilder, axes: Axes, most: int) -> Iterator[tuple[Span, Expr]]:
    """Gives each block of the points of `axes`, and its number."""
    total = extent_of(axes)
    if isinstance(total, int) and 0 < total <= most:
        yield Span(axes, Extent(0), Extent(total), most, total), Extent(0)
        return
    with build.loop("block", 0, sizes.ceildiv(total, most)) as number:
        first = build.let("first", number * most)
        yield Span(axes, first, build.let("count", least(Extent(total) - first, most)), most, most), number


class InnerProduct:
    """Make one for each task, before its walk."""

    def __init__(self, build: TileBuilder, task: BlockScope, rows: Span, product: Product) -> None:
        schedule, ((own, walked),) = build.schedule, product.pairs
        self.build, self.depth, self.dtype = build, product.axes, schedule.kernel.body[own].dtype
        self.block = block_of(self.depth) if extent_of(self.depth) != 0 else VECTOR
        self.result = build.tile("scores", schedule.kernel.body[product.ref].dtype)
        self.own = _operand(build, own, rows.axes, self.depth, schedule.height, self.block)
        self.walked = _operand(build, walked, (schedule.along,), self.depth, schedule.length, self.block)
        self.own.prepare(task, rows, self.depth)
        if schedule.rows_in_lanes:
            self.panel_length = schedule.height * self.block + PANEL_SLACK
            blocks = sizes.ceildiv(extent_of(self.depth), self.block)
            self.panels = build.memory("panel", self.result.dtype, sizes.mul(blocks, self.panel_length))
            with each_block(build, self.depth, self.block) as (terms, number):
                panel = build.address(self.panels, number * self.panel_length)
                build.add(Microkernel("pack", self.dtype, (panel, *self.own.block(task, rows, terms), terms.length)))

    def multiply(self, scope: BlockScope, tile: Rectangle) -> None:
        build, schedule, (rows, positions) = self.build, self.build.schedule, tile
        if not schedule.kernel.facts.less(0, extent_of(self.depth)):
            with build.when(Extent(extent_of(self.depth)).equals(0)):
                build.fill(self.result.buffer, Extent(schedule.height * schedule.length), 0)
        self.walked.prepare(scope, positions, self.depth)
        with each_block(build, self.depth, self.block) as (terms, number):
            result, walked = build.address(self.result.buffer, Extent(0)), self.walked.block(scope, positions, terms)
            if schedule.rows_in_lanes:
                panel = build.address(self.panels, number * self.panel_length)
                name, operands = "dot", [Extent(self.result.step), *walked, panel, rows.length]
            else:
                name, operands = "dot_few", [Extent(self.result.row_step), *self.own.block(scope, rows, terms), *walked]
                if not schedule.streams_keys:
                    keys = build.memory("panel", self.result.dtype, schedule.length * self.block + PANEL_SLACK)
                    panel = build.address(keys, Extent(0))
                    build.add(Microkernel("pack", self.dtype, (panel, *walked, terms.length)))
                    name, operands[-len(walked) :] = "dot", [panel, positions.length]
            build.add(Microkernel(name, self.dtype, (result, *operands, terms.length, Extent(0) < number)))


def add_outer_product(
    build: TileBuilder, scope: BlockScope, tile: Rectangle, product: OuterProduct, weights: ScratchSlot, totals: Totals
) -> None:
    schedule, (rows, positions) = build.schedule, tile
    columns, sums = totals.columns[product.ref], totals.slots[product.ref]
    width = extent_of(columns)
    most = min(max(width, 1), MOST_COLUMNS) if isinstance(width, int) else MOST_COLUMNS
    value = _operand(build, product.value, columns, positions.axes, most, schedule.length)
    with each_block(build, columns, most) as (block, _):
        value.prepare(scope, block, positions.axes)
        result, values = build.address(sums.buffer, block.start * sums.step), value.block(scope, block, positions)
        if schedule.rows_in_lanes:
            panel = build.memory("panel", sums.dtype, schedule.height * schedule.length + PANEL_SLACK)
            plain = build.address(weights.buffer, Extent(0)), Extent(weights.step), build.address(panel, Extent(0))
            name, operands = "dot_plain", [Extent(sums.step), *values, *plain, rows.length]
        else:
            name, operands = "dot_few", [Extent(sums.row_step), *_lines_of(build, weights, rows), *values]
        build.add(Microkernel(name, weights.dtype, (result, *operands, positions.length, Literal(True, torch.bool))))


def _lines_of(build: TileBuilder, slot: ScratchSlot, rows: Span) -> Lines:
    starts = build.memory("starts", torch.int64, rows.most)
    with build.loop("row", 0, rows.most) as row:
        build.write(starts, row, converted(row * slot.row_step, torch.int64))
    return Lines(
        build.address(slot.buffer, Extent(0)), build.address(starts, Extent(0)), Extent(slot.step), rows.length
    )
