"""What a task has gathered so far for each of its rows: the top, the sums, and the outer products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel.attention.hiding import HIGHEST_FILL
from fuser.kernel.ir import Ref
from fuser.loops.expressions import Expr, Extent, Lane, Literal, Primitive, TileAxis, converted, where
from fuser.loops.ir import LoopKind, Microkernel
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import Size
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, in_whole_vectors
from fuser.targets.c.products.spans import Span


class Totals:
    def __init__(self, build: TileBuilder, rows: Span) -> None:
        self.build, self.schedule, self.walk, self.rows = build, build.schedule, build.schedule.walk, rows
        walk, height, ops = self.walk, self.schedule.height, self.walk.kernel.body
        self.lanes = build.let("lanes", in_whole_vectors(rows.length)) if self.schedule.rows_in_lanes else rows.length
        self.slots = {ref: build.for_rows("total", ops[ref].dtype) for ref in (walk.top, *walk.sums) if ref is not None}
        self.columns: dict[Ref, tuple[Axis, ...]] = dict.fromkeys(self.slots, ())
        for product in walk.outer:
            columns = tuple(axis for axis in product.columns if axis in walk.kernel.varies[product.ref])
            dtype, width = ops[product.ref].dtype, extent_of(columns)
            buffer = build.memory("sums", dtype, sizes.mul(width, height))
            row_step, step = (1, height) if self.schedule.rows_in_lanes else (width, 1)
            self.slots[product.ref] = ScratchSlot(buffer, dtype, row_step, step, columns=columns)
            self.columns[product.ref] = columns

    def _length(self, ref: Ref) -> Size:
        return sizes.mul(extent_of(self.columns[ref]), self.schedule.height)

    def clear(self) -> None:
        for ref, slot in self.slots.items():
            nothing = REDUCTIONS["max" if ref == self.walk.top else "sum"].identity(slot.dtype)
            self.build.fill(slot.buffer, Extent(self._length(ref)), nothing)

    @contextmanager
    def _each_row(self) -> Iterator[Expr]:
        with self.build.loop("row", 0, self.lanes, kind=LoopKind.VECTOR) as row:
            yield row

    @contextmanager
    def _each_element(self, ref: Ref) -> Iterator[tuple[Expr, Expr]]:
        """Gives its row, and its place in the slot."""
        build, slot, width = self.build, self.slots[ref], extent_of(self.columns[ref])
        if slot.row_step == 1:
            with build.loop("column", 0, width) as column, self._each_row() as row:
                yield row, row + column * slot.step
        else:
            with (
                build.loop("row", 0, self.lanes) as row,
                build.loop("column", 0, width, kind=LoopKind.VECTOR) as column,
            ):
                yield row, row * slot.row_step + column

    # Taking in a tile

    def maximum_of(self, scores: ScratchSlot, tile: Rectangle) -> Buffer:
        """For each row, the greater of its top and its scores."""
        assert self.walk.top is not None
        build, length, top = self.build, tile.across.length, self.slots[self.walk.top].buffer
        highest = build.memory("highest", top.dtype, self.schedule.height)
        with self._each_row() as row:
            build.write(highest, row, build.read(top, row))
        if not self.schedule.rows_in_lanes:
            self.fold_rows("max", scores, tile, highest)
        elif scores.dtype == torch.float32:
            places = (build.address(each, Extent(0)) for each in (highest, scores.buffer))
            build.add(Microkernel("highest", scores.dtype, (*places, Extent(scores.step), self.lanes, length)))
        else:
            with build.loop("position", 0, length) as position, self._each_row() as row:
                build.write(highest, row, build.read(scores.buffer, position * scores.step + row), kind="max")
        return highest

    def fold_rows(self, kind: str, terms: ScratchSlot, tile: Rectangle, into: Buffer) -> None:
        """For a tile whose positions are in the lanes."""
        build, lanes = self.build, TileAxis("position", 1 << (self.schedule.length - 1).bit_length())
        with build.loop("row", 0, tile.rows.length) as row:
            nothing = Literal(REDUCTIONS[kind].identity(into.dtype), into.dtype)
            term = build.read(
                terms.buffer, row * terms.row_step + Lane(lanes), Lane(lanes) < tile.across.length, nothing
            )
            build.write(into, row, build.fold(kind, term, frozenset([lanes])), kind=kind)

    def add(self, ref: Ref, terms: ScratchSlot) -> None:
        """A tile's own sums are found first, and so rounding errors grow slowly."""
        with self._each_row() as row:
            self.build.write(self.slots[ref].buffer, row, self.build.read(terms.buffer, row), kind="sum")

    def raise_top(self, highest: Buffer) -> None:
        assert self.walk.top is not None
        build, top = self.build, self.slots[self.walk.top].buffer
        rescaled = self._rescaling(lambda row: build.read(top, row), highest)
        for ref in sorted(self.walk.rescaled):
            with self._each_element(ref) as (row, place):
                buffer = self.slots[ref].buffer
                build.write(buffer, place, rescaled(row, build.read(buffer, place)))
        with self._each_row() as row:
            build.write(top, row, build.read(highest, row))

    def _rescaling(self, old_top: Callable[[Expr], Expr], new_top: Buffer) -> Callable[[Expr, Expr], Expr]:
        """A function that takes a row and one of its sums under the old top, and gives that sum under the new one.

        Scores that a finite fill hides have weights of 1 until a visible one comes. Huge values may have made their sum
        infinite by then, so it is dropped and not multiplied by 0. A scale of -1 stands for that.
        """
        build, dtype = self.build, new_top.dtype
        scales, floor = build.memory("scales", dtype, self.schedule.height), Literal(torch.finfo(dtype).min, dtype)
        with self._each_row() as row:
            tops = (build.let("top", each) for each in (old_top(row), build.read(new_top, row)))
            old, new = (build.let("shift", Primitive("maximum", (top, floor))) for top in tops)
            scale = build.let("scale", Primitive("exp_nonpositive", (build.let("rise", old - new),)))
            build.write(scales, row, where(scale.equals(0) & (old < HIGHEST_FILL / 2), Literal(-1, dtype), scale))

        def rescaled(row: Expr, total: Expr) -> Expr:
            scale = build.let("scale", converted(build.read(scales, row), total.dtype))
            return where(scale < 0, converted(Literal(0, dtype), total.dtype), build.let("rescaled", total * scale))

        return rescaled

    # Shares of a split walk. Each total has a workspace, with a copy of its slot for each share of each task.

    def _workspace(self, ref: Ref) -> Buffer:
        schedule, buffer = (
            self.schedule,
            Buffer(f"share{ref}", self.slots[ref].buffer.dtype, fresh=True, workspace=True),
        )
        copies = extent_of(schedule.batch), schedule.row_tiles, schedule.shares
        self.build.lengths[buffer] = sizes.product([*copies, self._length(ref)])
        return buffer

    def write_share(self, copy: Expr) -> None:
        for ref, slot in self.slots.items():
            with self._each_element(ref) as (_, place):
                self.build.write(
                    self._workspace(ref), copy * self._length(ref) + place, self.build.read(slot.buffer, place)
                )

    def merge_share(self, copy: Expr) -> None:
        build, top = self.build, self.walk.top

        def theirs(ref: Ref, place: Expr) -> Expr:
            return build.read(self._workspace(ref), copy * self._length(ref) + place)

        if top is not None:
            highest = build.memory("highest", self.slots[top].buffer.dtype, self.schedule.height)
            with self._each_row() as row:
                build.write(
                    highest, row, Primitive("maximum", (build.read(self.slots[top].buffer, row), theirs(top, row)))
                )
            self.raise_top(highest)
            rescaled = self._rescaling(lambda row: theirs(top, row), highest)
        for ref in (ref for ref in self.slots if ref != top):
            with self._each_element(ref) as (row, place):
                term = rescaled(row, theirs(ref, place)) if ref in self.walk.rescaled else theirs(ref, place)
                build.write(self.slots[ref].buffer, place, term, kind="sum")
