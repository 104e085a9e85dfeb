"""Write a `StreamSchedule` as a nest. `fuser.targets.c.products.streams.schedule` has its outline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.extraction import Extraction
from fuser.kernel.ir import Assert, Derivation, KernelIR, Load, Ref, Store
from fuser.kernel.products import Product
from fuser.kernel.ranges import with_ranges_used
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, Literal, least
from fuser.loops.ir import Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, extent_of, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.products.decoding import stage_rectangle
from fuser.targets.c.products.effects import write_effects
from fuser.targets.c.products.spans import BlockScope, Span, write_rectangle
from fuser.targets.c.products.streams.along_columns import multiply_along_columns
from fuser.targets.c.products.streams.along_depth import multiply_along_depth, pair_rows, pairs_rows
from fuser.targets.c.products.streams.blocks import RowBuffer, StreamBlock, Weights, each_sum
from fuser.targets.c.products.streams.schedule import StreamSchedule
from fuser.targets.c.vectors import MOST_LANES


class StreamWriter:
    def __init__(self, schedule: StreamSchedule) -> None:
        self.schedule, self.products, self.kernel = schedule, schedule.products, schedule.kernel
        self.build = NestBuilder({each.buffer: each.length for each in schedule.partial_sums.values()})
        self.scratch = ExitStack()

    def nest(self) -> Nest:
        schedule, products, build = self.schedule, self.products, self.build
        with self.scratch:
            sums = {product.ref: self._memory("sums", schedule.widest) for product in products.products}
            recent = None if schedule.along_depth else self._memory("recent", schedule.widest)
            lefts = {depth: self._memory_for_lefts(depth, alike) for depth, alike in products.by_depth.items()}
            with self._each_task() as (task, columns), self._each_part(products.rows, schedule.most_rows) as rows:
                with each_sum(build, rows, columns) as place:
                    for each in sums.values():
                        each.write(build, Literal(0, torch.float32), *place)
                for depth, alike in products.by_depth.items():
                    with self._each_block(task, depth) as terms:
                        self._multiply(task, rows, columns, terms, alike, lefts[depth], sums, recent)
                self._finish(task, rows, columns, sums)
        terms_of_a_column = sizes.total(extent_of(product.axes) for product in products.products)
        # A weight's element takes about as long as a pointwise element.
        work = sizes.mul(extent_of((*products.batch, *products.columns)), terms_of_a_column)
        nest = build.finish(schedule.label, work=work)
        nest.body = with_lane_loops(nest.body)
        return nest

    def _memory(self, name: str, length: int) -> RowBuffer:
        """It has room for whole pairs of rows. Lines a power of two apart would fall into few of the cache's sets."""
        lines, pitch = self.schedule.most_rows + self.schedule.most_rows % 2, length + MOST_LANES
        scratch = self.build.scratch(name, torch.float32, lines * pitch, on_stack=False)
        return RowBuffer(self.scratch.enter_context(scratch), pitch)

    def _memory_for_lefts(self, depth: tuple[Axis, ...], alike: Sequence[Product]) -> dict[Ref, RowBuffer]:
        distinct = dict.fromkeys(left for product in alike for left, _ in product.pairs)
        return {left: self._memory("staged", self.schedule.block_of(depth)) for left in distinct}

    @contextmanager
    def _each_task(self) -> Iterator[tuple[BlockScope, Span]]:
        schedule, products, build = self.schedule, self.products, self.build
        columns, width = extent_of(products.columns), schedule.task_width
        placed = (schedule.share, *products.batch) if schedule.share else products.batch
        counts: dict[Axis | str, tuple[str, Size]] = {axis: (str(axis), axis.extent) for axis in placed}
        counts["columns"] = "strip", ceildiv(columns, width)
        with build.each_run_of_points("task", counts, schedule.widest // width) as (digits, strips):
            task = BlockScope(self.kernel, build)
            for axis in placed:
                task.bind(axis, digits[axis])
            first = build.let("first_column", digits["columns"] * width)
            count = build.let("columns", least(Extent(columns) - first, strips * width))
            yield task, Span(products.columns, first, count, schedule.widest, width)

    @contextmanager
    def _each_part(self, axes: tuple[Axis, ...], most: int) -> Iterator[Span]:
        total = extent_of(axes)
        if isinstance(total, int) and total <= most:
            yield self._part(axes, Extent(0), most)
            return
        with self.build.loop("first", 0, total, most) as first:
            yield self._part(axes, first, most)

    def _part(self, axes: tuple[Axis, ...], first: Expr, most: int) -> Span:
        total = extent_of(axes)
        length = Extent(most) if sizes.exact_quotient(total, most) is not None else least(Extent(total) - first, most)
        return Span(axes, first, self.build.let("length", length), most, most)

    def _each_block(self, task: BlockScope, depth: tuple[Axis, ...]) -> AbstractContextManager[Span]:
        """If the depth is shared out, a task has only one."""
        most, share = self.schedule.block_of(depth), self.schedule.share
        return nullcontext(self._part(depth, task.known[share] * most, most)) if share else self._each_part(depth, most)

    def _multiply(
        self, task: BlockScope, rows: Span, columns: Span, depth: Span, alike: Sequence[Product],
        lefts: Mapping[Ref, RowBuffer], sums: Mapping[Ref, RowBuffer], recent: RowBuffer | None,
    ) -> None:  # fmt: skip
        """The first product makes the checks of all the weights."""
        self._stage(task, rows, depth, lefts)
        checks = self.products.checks(depth.axes, of_left=False)
        if is_paired := self.schedule.along_depth and pairs_rows(task, rows, depth, alike):
            pair_rows(task, rows, depth, lefts.values())
        for product in alike:
            weights = self._weights(product, checks if product is alike[0] else [])
            staged = [lefts[left] for left, _ in product.pairs]
            block = StreamBlock(task, rows, columns, depth, weights, staged, sums[product.ref])
            if recent:
                multiply_along_columns(block, recent)
            else:
                multiply_along_depth(block, is_paired)

    def _stage(self, task: BlockScope, rows: Span, depth: Span, lefts: Mapping[Ref, RowBuffer]) -> None:
        (pitch,) = {each.pitch for each in lefts.values()}
        place, origin = flatten(rows.axes) * pitch + flatten(depth.axes), rows.start * pitch + depth.start
        targets = [(ref, each.buffer) for ref, each in lefts.items()]
        kernel = self._operand_kernel(targets, place, self.products.checks(depth.axes, of_left=True))
        stage_rectangle(task, kernel, rows, depth, {buffer: origin for _, buffer in targets})

    def _weights(self, product: Product, checks: Sequence[Ref]) -> Weights:
        """The kernel's stores only keep the values in it, and are never performed."""
        targets = [(right, Buffer(f"pair{n}", torch.float32)) for n, (_, right) in enumerate(product.pairs)]
        kernel = self._operand_kernel(targets, Index(), checks)
        values = [op.args[0] for op in kernel.body if isinstance(op, Store)]
        return Weights(kernel, values, [ref for ref in kernel.effects if isinstance(kernel.body[ref], Assert)])

    def _operand_kernel(self, targets: Sequence[tuple[Ref, Buffer]], place: Index, checks: Sequence[Ref]) -> KernelIR:
        """It makes the checks, and stores each operand as float32."""
        extraction = Extraction(self.kernel)
        extraction.take(checks)
        for ref, buffer in targets:
            value = extraction.body.cast(extraction.take([ref])[0], torch.float32)
            extraction.body.add(Store(dtype=torch.float32, args=(value,), index=place, buffer=buffer))
        return with_ranges_used(extraction.finish(Derivation.NONE, self.kernel.axes, (), ()))

    def _finish(self, task: BlockScope, rows: Span, columns: Span, sums: Mapping[Ref, RowBuffer]) -> None:
        """Do the effects, or pass the sums on to the kernel that does."""
        buffers, (pitch,) = {ref: each.buffer for ref, each in sums.items()}, {each.pitch for each in sums.values()}
        if not self.schedule.share:
            write_effects(task, rows, columns, buffers, pitch)
            return
        extraction, place = Extraction(self.kernel), flatten(rows.axes) * pitch + flatten(columns.axes)
        for ref, workspace in self.schedule.partial_sums.items():
            total = extraction.body.add(Load(dtype=torch.float32, index=place, buffer=buffers[ref]))
            workspace.store(extraction.body, total)
        kernel = extraction.finish(Derivation.NONE, self.kernel.axes, (), ())
        origins = dict.fromkeys(buffers.values(), rows.start * pitch + columns.start)
        write_rectangle(task, kernel, rows, columns, origins)
