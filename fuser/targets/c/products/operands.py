"""Hand a block of a product's operand to a microkernel: from where it lies if that will do, and otherwise staged."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Derivation, KernelIR, Load, Ref, Store
from fuser.kernel.ranges import with_ranges_used
from fuser.kernel.tiling import runs_along
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Address, Expr, Extent, converted
from fuser.symbolic.index import Axis, Index, flatten
from fuser.symbolic.sizes import Size
from fuser.targets.c.products.decoding import stage_rectangle
from fuser.targets.c.products.depths import largest_source
from fuser.targets.c.products.spans import BlockScope, Span, each_position


class Lines(NamedTuple):
    """As the microkernels take an operand: element k of line i is `data[starts[i] + k * step]`."""

    data: Address
    starts: Address
    step: Expr
    length: Expr


def step_in_memory(kernel: KernelIR, ref: Ref, depth: Sequence[Axis]) -> Size | None:
    """How far apart an operand's neighbouring terms lie, if it is a plain load and they are evenly spaced."""
    op = kernel.body[ref]
    if not isinstance(op, Load) or op.args:
        return None
    step = op.index.coefficient(depth[-1])
    return step if kernel.along(op.index - flatten(depth) * step).isdisjoint(depth) else None


class OperandInMemory:
    def __init__(
        self, build: NestBuilder, scratch: ExitStack, kernel: KernelIR, ref: Ref, step: Size, most: int
    ) -> None:
        self.kernel, self.ref, self.step = kernel, ref, step
        self.starts = scratch.enter_context(build.scratch("starts", torch.int64, most, on_stack=False))

    def prepare(self, task: BlockScope, lines: Span, depth: Sequence[Axis]) -> None:
        """Once for a task: note where each line starts."""
        load = self.kernel.body[self.ref]
        with each_position(task, lines) as (line, number):
            line.evaluate(load.uses)
            start = line.index(load.index - flatten(depth) * self.step)
            task.build.write(self.starts, number, converted(start, torch.int64))

    def block(self, task: BlockScope, lines: Span, depth: Span) -> Lines:
        load, build = self.kernel.body[self.ref], task.build
        assert isinstance(load, Load)
        data = build.address(load.buffer, depth.start * self.step)
        return Lines(data, build.address(self.starts, Extent(0)), Extent(self.step), lines.length)


class StagedOperand:
    """It is computed, and written to scratch memory, along whichever way its largest source is contiguous."""

    def __init__(
        self, build: NestBuilder, scratch: ExitStack, kernel: KernelIR, ref: Ref, checks: Sequence[Ref],
        lines: tuple[Axis, ...], depth: tuple[Axis, ...], most_lines: int, most_depth: int, may_cross: bool = True,
    ) -> None:  # fmt: skip
        extraction, dtype = Extraction(kernel), kernel.body[ref].dtype
        value, *_ = extraction.take([ref, *checks])
        source = largest_source(kernel, ref)
        self.across = may_cross and source is not None and any(runs_along(source, axis) for axis in lines[-1:])
        self.line_pitch, self.step = (1, most_lines) if self.across else (most_depth, 1)
        self.buffer = scratch.enter_context(build.scratch("staged", dtype, most_lines * most_depth, on_stack=False))
        self.starts = scratch.enter_context(build.scratch("starts", torch.int64, most_lines, on_stack=False))
        self.most_lines = most_lines
        place: Index = flatten(lines) * self.line_pitch + flatten(depth) * self.step
        extraction.body.add(Store(dtype=dtype, args=(value,), index=place, buffer=self.buffer))
        self.kernel = with_ranges_used(extraction.finish(Derivation.NONE, kernel.axes, (), ()))

    def prepare(self, task: BlockScope, lines: Span, depth: Sequence[Axis]) -> None:
        with task.build.loop("line", 0, self.most_lines) as number:
            task.build.write(self.starts, number, converted(number * self.line_pitch, torch.int64))

    def block(self, task: BlockScope, lines: Span, depth: Span) -> Lines:
        build = task.build
        origin: dict[Buffer, Expr] = {
            self.buffer: build.let("origin", lines.start * self.line_pitch + depth.start * self.step)
        }
        stage_rectangle(task, self.kernel, *((depth, lines) if self.across else (lines, depth)), origin)
        data, starts = (build.address(buffer, Extent(0)) for buffer in (self.buffer, self.starts))
        return Lines(data, starts, Extent(self.step), lines.length)
