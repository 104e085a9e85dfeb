"""The scratch memory of a task, and pointwise steps that read and write it.

Each step is a small kernel, cut out of the attention kernel, in which some values are read from scratch memory and
others are written to it. `write_rectangle` then walks that kernel over a tile.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Derivation, KernelIR, Load, Ref, Store
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, Literal
from fuser.loops.ir import LoopKind, Nest, Scratch, Stage
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, extent_of, flatten
from fuser.symbolic.sizes import Size
from fuser.targets.c.attention.schedule import WalkSchedule
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.products.spans import BlockScope, Span, write_rectangle


class ScratchSlot(NamedTuple):
    """Holds a value for a rectangle: for row r and position or column c, at `r * row_step + c * step + shift`."""

    buffer: Buffer
    dtype: torch.dtype  # of the value. Truth values are held as int32, so that their lanes are as wide as a float's.
    row_step: Size
    step: int
    shift: int = 0
    columns: tuple[Axis, ...] | None = None  # the axes that c counts, if they may be fewer than the rectangle's


class Rectangle(NamedTuple):
    rows: Span
    across: Span  # positions, or columns


class TileBuilder(NestBuilder):
    """Scratch memory may be asked for anywhere in the nest. All of it is allocated once, around the tasks."""

    def __init__(self, schedule: WalkSchedule) -> None:
        super().__init__({})
        self.schedule = schedule
        self._allocations: list[Scratch] = []
        self._zeros: list[tuple[Buffer, Size]] = []

    @contextmanager
    def scratch(self, name: str, dtype: torch.dtype, length: Size, on_stack: bool) -> Iterator[Buffer]:
        yield self.memory(name, dtype, length)

    def memory(self, name: str, dtype: torch.dtype, length: Size) -> Buffer:
        buffer = Buffer(self.fresh(name), dtype)
        self._scratch.add(buffer)
        self._allocations.append(Scratch(buffer, length, on_stack=False))
        return buffer

    def zeros(self, name: str, dtype: torch.dtype, length: Size) -> Buffer:
        """A thread clears it once, before its first task."""
        self._zeros.append((buffer := self.memory(name, dtype, length), length))
        return buffer

    def finish(self, label: str, **traits: Any) -> Nest:
        tasks, self._block = self._block, []
        for buffer, length in self._zeros:
            self.fill(buffer, Extent(length), 0)
        self._block += tasks
        for allocation in reversed(self._allocations):
            allocation.body, self._block = self._block, [allocation]
        return super().finish(label, **traits)

    def fill(self, buffer: Buffer, length: Expr, value: float) -> None:
        with self.loop("place", 0, length, kind=LoopKind.VECTOR) as place:
            self.write(buffer, place, Literal(value, buffer.dtype))

    def _slot(self, name: str, dtype: torch.dtype, length: int, steps: tuple[int, int], shift: int = 0) -> ScratchSlot:
        """It starts as zeros, since lanes past the last row are computed too, and subnormal garbage would be slow."""
        allocate = self.zeros if self.schedule.rows_in_lanes else self.memory
        return ScratchSlot(allocate(name, torch.int32 if dtype == torch.bool else dtype, length), dtype, *steps, shift)

    def tile(self, name: str, dtype: torch.dtype, rows_in_lanes: bool | None = None) -> ScratchSlot:
        """For a value of each row and position. It is in the schedule's own layout, unless another is asked for."""
        height, length = self.schedule.height, self.schedule.length
        rows_in_lanes = self.schedule.rows_in_lanes if rows_in_lanes is None else rows_in_lanes
        return self._slot(name, dtype, height * length, (1, height) if rows_in_lanes else (length, 1))

    def for_rows(self, name: str, dtype: torch.dtype) -> ScratchSlot:
        return self._slot(name, dtype, self.schedule.height, (1, 0))

    def for_diagonals(self, name: str, dtype: torch.dtype) -> ScratchSlot:
        """For a value that depends only on the row minus the position."""
        height, length = self.schedule.height, self.schedule.length
        return self._slot(name, dtype, height + length, (1, -1), length - 1)

    def transpose(self, target: ScratchSlot, source: ScratchSlot, offset: Expr, rows: Expr, across: Expr) -> None:
        """One of the two has its rows in the lanes. Whole vectors are copied, so it must have room for those."""
        to_lanes = target.row_step == 1
        pitch, stride = (target.step, source.row_step) if to_lanes else (target.row_step, source.step)
        lines, length = (across, rows) if to_lanes else (rows, across)
        with self.loop("turned", 0, lines, VECTOR) as done:
            block = offset + done, Extent(stride), Extent(VECTOR), length
            self.stage(Stage(target.buffer, int(pitch), source.buffer, *block, start=done * pitch))


def in_whole_vectors(count: Expr) -> Expr:
    return (count + (VECTOR - 1)) & -VECTOR


def as_lanes(build: NestBuilder, tile: Rectangle) -> Rectangle:
    """With its rows as one axis of whole vectors, for a step that finds all values of a row in slots."""
    rows, lanes = tile.rows, Axis(-2, sizes.add(extent_of(tile.rows.axes), VECTOR))
    return tile._replace(rows=Span((lanes,), rows.start, build.let("lanes", in_whole_vectors(rows.length)), rows.most))


@dataclass
class TileStep:
    """Compute some values of a kernel, and do some of its effects, at each point of a rectangle."""

    kernel: KernelIR
    given: Mapping[Ref, ScratchSlot]
    written: Mapping[ScratchSlot, Ref] = field(default_factory=dict)
    effects: Sequence[Ref] = ()
    combined: Mapping[ScratchSlot, tuple[str, Ref]] = field(default_factory=dict)  # by a primitive, with what is there

    def write(self, scope: BlockScope, tile: Rectangle, rows_in_lanes: bool, part: Rectangle | None = None) -> None:
        """The slots start at the corner of `tile`. If only a `part` is walked, it has the same axes."""
        if not (self.written or self.effects or self.combined):
            return
        kernel, (rows, across) = self._kernel(tile), part or tile
        touched = {op.buffer for op in kernel.accesses}
        origins: dict[Buffer, Expr] = {
            slot.buffer: tile.rows.start * slot.row_step + tile.across.start * slot.step
            for slot in (*self.given.values(), *self.written, *self.combined)
            if slot.buffer in touched
        }
        write_rectangle(scope, kernel, *((across, rows) if rows_in_lanes else (rows, across)), origins)

    def _kernel(self, tile: Rectangle) -> KernelIR:
        def place(slot: ScratchSlot) -> Index:
            across = tile.across.axes if slot.columns is None else slot.columns
            return flatten(tile.rows.axes) * slot.row_step + flatten(across) * slot.step + slot.shift

        def load(slot: ScratchSlot, body: Body) -> Ref:
            return body.cast(body.add(Load(dtype=slot.buffer.dtype, index=place(slot), buffer=slot.buffer)), slot.dtype)

        extraction = Extraction(self.kernel, {ref: functools.partial(load, slot) for ref, slot in self.given.items()})
        body, values = extraction.body, dict(zip(self.written, extraction.take(self.written.values())))
        for slot, (name, ref) in self.combined.items():
            values[slot] = body.compute(name, *extraction.take([ref]), load(slot, body))
        extraction.take(self.effects)
        for slot, value in values.items():
            held = body.cast(value, slot.buffer.dtype)
            body.add(Store(dtype=slot.buffer.dtype, args=(held,), index=place(slot), buffer=slot.buffer))
        return extraction.finish(Derivation.NONE, self.kernel.axes, (), ())
