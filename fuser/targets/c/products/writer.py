"""Write a `PanelSchedule` as a nest. `fuser.targets.c.products.schedule` has its outline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Ref, Store
from fuser.kernel.products import Product
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, Literal, least
from fuser.loops.ir import Microkernel, Nest
from fuser.symbolic.index import Axis, extent_of, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.products.effects import turned_pitch, write_effects, write_turned_effects
from fuser.targets.c.products.operands import OperandInMemory, StagedOperand, step_in_memory
from fuser.targets.c.products.schedule import VECTOR, PanelSchedule, block_of, work_of
from fuser.targets.c.products.spans import BlockScope, Span

STAGED_ROWS = 48  # of a left operand at a time, so that they are still in the cache when they are multiplied
PANEL_SLACK = 1024  # See include/dot.h.

Depth = tuple[Axis, ...]
Operand = OperandInMemory | StagedOperand


class Sums(NamedTuple):
    """Where a task keeps a product's sums: in scratch memory, or in the kernel's result."""

    buffer: Buffer
    start: Expr
    pitch: Size


class PanelWriter:
    def __init__(self, schedule: PanelSchedule) -> None:
        self.schedule, self.products, self.kernel = schedule, schedule.products, schedule.kernel
        self.build, self.scratch = NestBuilder({}), ExitStack()
        # Rows that are a power of two apart would fall into few of the cache's sets.
        self.pitch = schedule.widest + (VECTOR if schedule.widest % 128 == 0 else 0)

    def nest(self) -> Nest:
        schedule, products = self.schedule, self.products
        with self.scratch:
            refs = [product.ref for product in products.products]
            store = schedule.plain_store
            tiles = {ref: self._memory("sums", ref, schedule.most_rows * self.pitch) for ref in refs if not store}
            room = VECTOR * turned_pitch(schedule.most_rows)
            turned = {ref: self._memory("turned", ref, room) for ref in refs if schedule.is_swapped}
            panels = {
                depth: self._memory("panel", alike[0].ref, schedule.widest * block_of(depth) + PANEL_SLACK)
                for depth, alike in products.by_depth.items()
            }
            operands = {depth: self._operands(depth, alike) for depth, alike in products.by_depth.items()}
            with self.each_task(products.batch) as (task, rows, columns):
                sums = {ref: Sums(tile, Extent(0), self.pitch) for ref, tile in tiles.items()}
                sums |= {refs[0]: self._sums_in_place(task, rows, columns, store)} if store else {}
                for depth, alike in products.by_depth.items():
                    self.multiply(task, rows, columns, depth, alike, *operands[depth], panels[depth], sums)
                if tiles and schedule.is_swapped:
                    write_turned_effects(task, rows, columns, tiles, self.pitch, turned)
                elif tiles:
                    write_effects(task, rows, columns, tiles, self.pitch)
        nest = self.build.finish(schedule.label, work=work_of(products))
        nest.body = with_lane_loops(nest.body)
        return nest

    def _memory(self, name: str, product: Ref, length: int) -> Buffer:
        return self.scratch.enter_context(self.build.scratch(name, self.kernel.body[product].dtype, length, False))

    def _sums_in_place(self, task: BlockScope, rows: Span, columns: Span, store: Store) -> Sums:
        pitch = store.index.coefficient(rows.axes[-1])
        start = task.index(store.index - flatten(rows.axes) * pitch - flatten(columns.axes))
        return Sums(store.buffer, self.build.let("corner", start + rows.start * pitch + columns.start), pitch)

    def _operands(self, depth: Depth, alike: Sequence[Product]) -> tuple[dict[Ref, Operand], dict[Ref, Operand]]:
        """The distinct left operands, and the right ones. The first of each side makes that side's checks."""
        kernel, products, found = self.kernel, self.products, list[dict[Ref, Operand]]()
        most_rows, widest = self.schedule.most_rows, self.schedule.widest
        sides = (products.rows, most_rows, STAGED_ROWS), (products.columns, widest, widest)
        for side, (lines, most, most_staged) in enumerate(sides):
            found.append({})
            for ref in dict.fromkeys(pair[side] for product in alike for pair in product.pairs):
                checks = [] if found[side] else products.checks(depth, of_left=side == 0)
                if not checks and (step := step_in_memory(kernel, ref, depth)) is not None:
                    found[side][ref] = OperandInMemory(self.build, self.scratch, kernel, ref, step, most)
                else:
                    shape = lines, depth, most_staged, block_of(depth)
                    found[side][ref] = StagedOperand(self.build, self.scratch, kernel, ref, checks, *shape)
        return found[0], found[1]

    @contextmanager
    def each_task(self, batch: tuple[Axis, ...]) -> Iterator[tuple[BlockScope, Span, Span]]:
        schedule, products, build = self.schedule, self.products, self.build
        rows, columns, width = extent_of(products.rows), extent_of(products.columns), schedule.width
        height = schedule.rows_of_a_task
        counts: dict[Axis | str, tuple[str, Size]] = {axis: (str(axis), axis.extent) for axis in batch}
        counts |= {"panel": ("panel_number", ceildiv(columns, width)), "rows": ("strip", ceildiv(rows, height))}
        with build.each_run_of_points("task", counts, schedule.most_rows // height) as (digits, strips):
            task = BlockScope(self.kernel, build)
            for axis in batch:
                task.bind(axis, digits[axis])
            first_row = build.let("first_row", digits["rows"] * height)
            first_column = build.let("first_column", digits["panel"] * width)
            row_count = build.let("rows", least(Extent(rows) - first_row, strips * height))
            column_count = build.let("columns", least(Extent(columns) - first_column, width))
            yield (
                task,
                Span(products.rows, first_row, row_count, schedule.most_rows, height),
                Span(products.columns, first_column, column_count, schedule.widest, width),
            )

    def terms(self, task: BlockScope, axes: Depth) -> tuple[Expr, Expr]:
        """Where a task's sums start and end."""
        return Extent(0), Extent(extent_of(axes))

    def multiply(
        self, task: BlockScope, rows: Span, columns: Span, axes: Depth, alike: Sequence[Product],
        lefts: Mapping[Ref, Operand], rights: Mapping[Ref, Operand], panel: Buffer, sums: Mapping[Ref, Sums],
    ) -> None:  # fmt: skip
        build, block, (start_term, end_term) = self.build, block_of(axes), self.terms(task, axes)
        for operands, lines in ((lefts, rows), (rights, columns)):
            for operand in operands.values():
                operand.prepare(task, lines, axes)
        if self.kernel.groups or not self.kernel.facts.less(0, extent_of(axes)):
            with (
                build.when(end_term.equals(start_term)),
                build.loop("row", 0, rows.length) as row,
                build.loop("column", 0, columns.length) as column,
            ):
                for buffer, start, pitch in (sums[product.ref] for product in alike):
                    build.write(buffer, start + row * pitch + column, Literal(0, buffer.dtype))
        with build.loop("first_term", start_term, end_term, block) as first:
            depth = Span(axes, first, build.let("terms", least(end_term - first, block)), block, block)
            packed, started = build.address(panel, Extent(0)), set[Ref]()
            for right, operand in rights.items():
                dtype = self.kernel.body[right].dtype
                build.add(Microkernel("pack", dtype, (packed, *operand.block(task, columns, depth), depth.length)))
                for ref, left in ((each.ref, pair[0]) for each in alike for pair in each.pairs if pair[1] == right):
                    adds = Literal(True, torch.bool) if ref in started else start_term < first
                    started.add(ref)
                    with self._each_part(lefts[left], rows) as (part, skipped):
                        buffer, start, pitch = sums[ref]
                        target = build.address(buffer, start + skipped * pitch, is_written=True), Extent(pitch)
                        operands_ = *lefts[left].block(task, part, depth), packed, columns.length
                        build.add(Microkernel("dot", dtype, (*target, *operands_, depth.length, adds)))

    @contextmanager
    def _each_part(self, left: Operand, rows: Span) -> Iterator[tuple[Span, Expr]]:
        """The rows that one call of a microkernel takes, and how many come before those."""
        if isinstance(left, OperandInMemory):
            yield rows, Extent(0)
            return
        with self.build.loop("skipped", 0, rows.length, STAGED_ROWS) as skipped:
            yield rows.part(self.build, skipped, STAGED_ROWS), skipped
