"""Write a `StripSchedule` as a nest. `fuser.targets.c.products.strips.schedule` has its outline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Load, Ref
from fuser.kernel.products import Product
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Address, Divide, Expr, Extent, least, where
from fuser.loops.ir import Microkernel, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.products.effects import lines_of_effects, turned_pitch, write_effects, write_turned_effects
from fuser.targets.c.products.operands import StagedOperand
from fuser.targets.c.products.schedule import VECTOR, work_of
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.strips.schedule import MOST_ROWS, ROWS_OF_A_TASK, StripSchedule
from fuser.targets.c.products.strips.weights import WeightBlock, block_in_memory, decoded_block
from fuser.targets.c.products.windows import load_of, note_starts

PART = 54  # rows. Their sums stay in L1 for the effects. With 18, skipping zeros was 7% slower on a Zen 3.

Depth = tuple[Axis, ...]


class Runs(NamedTuple):
    """A block of a left operand, as `fz_dot_strip` takes it."""

    data: Address
    starts: Buffer
    runs: Expr  # of a line
    length: Expr


class RunsInMemory:
    def __init__(
        self, build: NestBuilder, scratch: ExitStack, ref: Ref, load: Load, run: int, most: int, block: int
    ) -> None:
        self.ref, self.buffer, self.run = ref, load.buffer, run
        self.most_runs = ceildiv(block, run)
        self.starts = scratch.enter_context(build.scratch("starts", torch.int64, most * self.most_runs, False))

    def runs(self, task: BlockScope, rows: Span, depth: Span) -> Runs:
        build, (*outer, along), is_whole = task.build, depth.axes, depth.most >= self.run
        first = build.let("first_run", Divide(depth.start, self.run)) if outer else Extent(0)
        count = build.let("runs", Divide(depth.length, self.run)) if self.most_runs > 1 else Extent(1)
        note_starts(task, self.ref, [along], Span(tuple(outer), first, count, self.most_runs), rows, self.starts)
        data = build.address(self.buffer, Extent(0) if is_whole else depth.start - first * self.run)
        return Runs(data, self.starts, count, Extent(self.run) if is_whole else depth.length)


class StagedRuns(StagedOperand):
    """Each line is one run."""

    def runs(self, task: BlockScope, rows: Span, depth: Span) -> Runs:
        return Runs(self.block(task, rows, depth).data, self.starts, Extent(1), depth.length)


class StripWriter:
    def __init__(self, schedule: StripSchedule) -> None:
        self.schedule, self.products, self.kernel = schedule, schedule.products, schedule.kernel
        self.build, self.scratch = NestBuilder({}), ExitStack()
        self.pitch, (*earlier, self.last_depth) = schedule.width, self.products.by_depth
        has_blocks = schedule.block_of(self.last_depth) < extent_of(self.last_depth)
        # Otherwise one part's sums are used up before the next part's are made.
        self.keeps_sums = bool(earlier) or schedule.is_swapped or has_blocks

    def nest(self) -> Nest:
        schedule, products = self.schedule, self.products
        with self.scratch:
            length = (schedule.most_rows if self.keeps_sums else PART) * self.pitch
            sums = {ref: self._memory("sums", length) for ref in self.kernel.contracts}
            room = VECTOR * turned_pitch(schedule.most_rows)
            turned = {ref: self._memory("turned", room) for ref in sums if schedule.is_swapped}
            block = schedule.deepest * self.pitch
            self.decoded = {ref: self._memory("decoded", block) for ref in sums if schedule.coded}
            lefts = {depth: self._lefts(depth, alike) for depth, alike in products.by_depth.items()}
            with self._each_task() as (task, rows, columns):
                for depth, alike in products.by_depth.items():
                    self._multiply(task, rows, columns, alike, lefts[depth], sums)
                if turned:
                    write_turned_effects(task, rows, columns, sums, self.pitch, turned)
        nest = self.build.finish(schedule.label, work=work_of(products))
        nest.body = with_lane_loops(nest.body)
        return nest

    def _memory(self, name: str, length: int) -> Buffer:
        return self.scratch.enter_context(self.build.scratch(name, torch.float32, length, on_stack=False))

    def _lefts(self, depth: Depth, alike: Sequence[Product]) -> dict[Ref, RunsInMemory | StagedRuns]:
        """The distinct left operands. The first makes the checks."""
        found: dict[Ref, RunsInMemory | StagedRuns] = {}
        most, block, run = self.schedule.most_rows, self.schedule.block_of(depth), int(depth[-1].extent)
        keeps_to_runs = len(depth) == 1 or block % run == 0 or run % block == 0
        for ref in dict.fromkeys(product.pairs[0][0] for product in alike):
            checks = [] if found else self.products.checks(depth, of_left=True)
            if keeps_to_runs and not checks and (load := load_of(self.kernel, ref, depth[-1:])):
                found[ref] = RunsInMemory(self.build, self.scratch, ref, load, run, most, block)
            else:
                shape = self.products.rows, depth, most, block
                found[ref] = StagedRuns(self.build, self.scratch, self.kernel, ref, checks, *shape, may_cross=False)
        return found

    @contextmanager
    def _each_task(self) -> Iterator[tuple[BlockScope, Span, Span]]:
        schedule, products, build, width = self.schedule, self.products, self.build, self.schedule.width
        rows, columns = extent_of(products.rows), extent_of(products.columns)
        blocks = ceildiv(rows, MOST_ROWS)
        height = ceildiv(ceildiv(rows, ROWS_OF_A_TASK), sizes.maximum(blocks, 1))
        counts: dict[Axis | str, tuple[str, Size]] = {axis: (str(axis), axis.extent) for axis in products.batch}
        counts |= {"block": ("block", blocks), "strip": ("strip", ceildiv(columns, width)), "rows": ("band", height)}
        with build.each_run_of_points("task", counts, schedule.most_rows // ROWS_OF_A_TASK) as (digits, taken):
            task = BlockScope(self.kernel, build)
            for axis in products.batch:
                task.bind(axis, digits[axis])
            first_row = build.let("first_row", (digits["block"] * height + digits["rows"]) * ROWS_OF_A_TASK)
            first_column = build.let("first_column", digits["strip"] * width)
            row_count = build.let("rows", least(Extent(rows) - first_row, taken * ROWS_OF_A_TASK))
            column_count = Extent(width) if columns % width == 0 else least(Extent(columns) - first_column, width)
            with build.when(Extent(0) < row_count):
                yield (
                    task,
                    Span(products.rows, first_row, row_count, schedule.most_rows, ROWS_OF_A_TASK),
                    Span(products.columns, first_column, build.let("columns", column_count), width, width),
                )

    def _multiply(
        self, task: BlockScope, rows: Span, columns: Span, alike: Sequence[Product],
        lefts: Mapping[Ref, RunsInMemory | StagedRuns], sums: Mapping[Ref, Buffer],
    ) -> None:  # fmt: skip
        build, axes = self.build, alike[0].axes
        total, block = extent_of(axes), self.schedule.block_of(axes)
        for left in (each for each in lefts.values() if isinstance(each, StagedRuns)):
            left.prepare(task, rows, axes)
        # For each row, so many sixteenths of a term of the next block are prefetched.
        share = build.let("share", (rows.length + (block * VECTOR - 1)) // rows.length)
        with build.loop("first_term", 0, total, block) as first:
            depth = Span(axes, first, build.let("terms", least(Extent(total) - first, block)), block, block)
            blocks = {ref: left.runs(task, rows, depth) for ref, left in lefts.items()}
            weights = {product.ref: self._weights(task, product, columns, depth) for product in alike}
            with build.loop("skipped", 0, rows.length, PART) as skipped:
                part, kept = rows.part(build, skipped, PART), skipped if self.keeps_sums else Extent(0)
                finishes = axes == self.last_depth and not self.schedule.is_swapped
                is_last = Extent(total - block - 1) < first
                beside = lines_of_effects(task, part, columns) if finishes else []
                for product in alike:
                    (data, starts, runs, length), weight = blocks[product.pairs[0][0]], weights[product.ref]
                    target = build.address(sums[product.ref], kept * self.pitch, is_written=True), Extent(self.pitch)
                    lines = data, build.address(starts, skipped), Extent(rows.most), part.length, runs, length
                    block_ = weight.data, Extent(weight.width), columns.length
                    ahead = weight.ahead(build, skipped * share, part.length * share)
                    arguments = [*target, *lines, *block_, Extent(0) < first, *ahead]
                    for address, pitch in [*beside, (data, 0), (data, 0)][:2]:
                        arguments += address, where(is_last, Extent(pitch), Extent(0))
                    beside = beside[2:]
                    build.add(Microkernel("dot_strip", torch.float32, tuple(arguments)))
                if finishes:
                    with build.when(is_last):
                        write_effects(task, part, columns, sums, self.pitch, kept)

    def _weights(self, task: BlockScope, product: Product, columns: Span, depth: Span) -> WeightBlock:
        if coded := self.schedule.coded:
            return decoded_block(task, product, columns, depth, coded, self.decoded[product.ref])
        return block_in_memory(task, product, columns, depth)
