"""Print a scheduled kernel as Triton."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Load, Op, Partial, Ref, Scan, Store
from fuser.kernel.sweeps import RowSweep
from fuser.loops.buckets import Questions
from fuser.passes.prices import LAUNCH_BYTES
from fuser.runtime.program.records import Step
from fuser.symbolic import sizes
from fuser.targets.triton.chain import chain, pays
from fuser.targets.triton.reductions import accumulator_for
from fuser.targets.triton.schedule import Dimension
from fuser.targets.triton.writer import TritonWriter


class TritonPrinter(TritonWriter):
    def whole(self) -> None:
        self.open_program()
        if not self.schedule.looped and self.kernel.reduced:
            self.open_dimension(self.r, "")
        with self.each_tile_of_strip():
            for number, each in enumerate(sweeps.sweeps_of(self.kernel)):
                if self.schedule.looped:  # A pass starts where the last one ended, which is what L2 still holds.
                    self.finish_reductions(self.loop(each, backwards=number % 2 == 1 and not self.kernel.scans))
                else:
                    self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
                    self.finish_reductions({ref: [self.padded(self.kernel.body[ref])] for ref in each.reductions})
                    self.effects(each.effects)
            self.effects(sweeps.closing_effects(self.kernel))

    def stage(self, finished: Sequence[RowSweep], running: RowSweep | None) -> None:
        self.open_program()
        self.line(f"share = {self.widened('tl.program_id(1)')}")
        self.combine_partials([ref for each in finished for ref in each.reductions])
        if running:
            self.grid[1], share = self.shares, self.size(self.schedule.share)
            end = f"tl.minimum((share + 1) * {share}, {self.size(self.r.axis.extent)})"
            for ref, state in self.loop(
                running, f"share * {share}", end, sweeps.worth_reading_back(self.kernel, finished, running)
            ).items():
                parts = accumulator_for(self, self.kernel.body[ref]).fold(state)
                for pointer, part in zip(self.partials(ref, len(parts), "share", writes=True), parts):
                    self.line(f"tl.store({pointer}, {part}{self.mask_argument(self.parallel_axes)})")
        if (not running or not (running.reductions or sweeps.closes_apart(self.kernel))) and (
            closing := sweeps.closing_effects(self.kernel)
        ):
            with self.scope("if share == 0:") if running else nullcontext():
                self.effects(closing)

    def closed(self, running: Step, closing: Step) -> list[Step]:
        partials = sum(buffer.dtype.itemsize for buffer in self.workspaces if not buffer.workspace)
        combined = partials * self.schedule.most_shares * math.prod(d.block for d in self.parallel)
        return [running, closing] if combined > LAUNCH_BYTES else [chain(running, closing, self.schedule.most_rows)]

    def joined(self, first: Step, second: Step, ask: Questions) -> list[Step]:
        return [chain(first, second)] if not second.counters and ask.holds(pays(first, second)) else [first, second]

    @contextmanager
    def walking(
        self, dimension: Dimension, start: str = "0", end: str = "", step: str = "", backwards: bool = False
    ) -> Iterator[None]:
        extent, block = dimension.axis.extent, dimension.block
        end, step = end or self.size(extent), step or str(block)
        if backwards:
            start, end, step = (
                self.size(sizes.mul(sizes.sub(sizes.ceildiv(extent, block), 1), block)),
                "-1",
                f"-{block}",
            )
        with self.scope(f"for {dimension.name}_start in range({start}, {end}, {step}):"):
            self.open_dimension(dimension, f"{dimension.name}_start")
            yield
        self.masks.pop(dimension.axis, None)

    def each_kind_of_tile(self) -> Iterator[None]:
        """The tiles at a ragged row's ends need a mask for each element, and so cannot move whole vectors."""
        if not (ragged := self.schedule.ragged):
            yield
            return
        first, length = (
            self.temporary(
                "first", f"tl.full((), 0, tl.int32) + r_start * {ragged.lanes} + {self.index(ragged.start)}"
            ),
            self.size(ragged.length),
        )
        with self.scope(f"if ({first} >= 0) & ({first} + {self.r.block * ragged.lanes} <= {length}):"):
            self.masks.pop(self.r.axis, None)
            yield
        with self.scope("else:"):
            place = self.temporary("place", f"{first} + (r - r_start) * {ragged.lanes} + lane")
            self.masks[self.r.axis] = self.temporary("inside", f"({place} >= 0) & ({place} < {length})")
            yield

    # Partial results of reductions across rows

    @contextmanager
    def each_tile_of_strip(self) -> Iterator[None]:
        """Programs take the tiles in turn, so those that run together touch neighbouring memory."""
        if not (walked := next((d for d in self.parallel if d.walked), None)):
            yield
            return
        strip = self.parallel[0].axis
        start = f"{self.names[strip]} * {walked.block}" if strip in self.names else "0"
        with (
            self.accumulating(self.kernel.effects),
            self.walking(walked, start, step=self.size(sizes.mul(strip.extent, walked.block))),
        ):
            yield

    def summed(self, op: Partial) -> list[Dimension]:
        return [d for d in self.schedule.dimensions if d.axis not in op.index.axes]

    @contextmanager
    def accumulating(self, effects: Sequence[Ref]) -> Iterator[None]:
        partials = [op for ref in effects if isinstance(op := self.kernel.body[ref], Partial)]
        self.names.update({op: accumulator_for(self, op).start()[0] for op in partials})
        yield
        for op in partials:
            value, kept = self.names[op], op.index.axes
            for position, dimension in reversed(list(enumerate(self.tile))):
                if dimension in self.summed(op):
                    value = self.reduce(op.kind, value, op.dtype, position, keep=True)
            pointer = f"{self.address(op, kept)} + tl.zeros({self.shape(kept)}, tl.int32)"
            self.line(f"tl.store({pointer}, {value}{self.mask_argument(kept)})")

    def effects(self, refs: Sequence[Ref]) -> None:
        partials = {ref: op for ref in refs if isinstance(op := self.kernel.body[ref], Partial)}
        self.emit(refs)
        for op in partials.values():
            accumulator_for(self, op).step([self.names[op]], self.padded(op), None)
        super().effects([ref for ref in refs if ref not in partials])

    # Reductions

    def reduce(self, kind: str, value: str, dtype: torch.dtype, position: int, keep: bool = False) -> str:
        keep_dims = ", keep_dims=True" * keep
        if kind == "sum":
            return f"tl.sum({value}, {position}{keep_dims})"
        return f"tl.reduce({value}, {position}, {self.combiner(kind, dtype)}{keep_dims})"

    def combiner(self, kind: str, dtype: torch.dtype) -> str:
        """Triton's own maximum and minimum drop NaN."""
        name, result = f"{kind}_{dtypes.short_name(dtype)}", self.compute(REDUCTIONS[kind].combine, ["a", "b"], dtype)
        self.helpers[f"@triton.jit\ndef {name}(a, b):\n    return {result}\n"] = None
        return name

    def scan(self, op: Scan) -> str:
        """In a loop, each tile goes on from the total of those before."""
        terms = result = self.temporary("terms", self.padded(op))
        if reduced := [position for position, d in enumerate(self.tile) if d.reduced]:
            blocks = [d.block for d in self.tile]
            blocks[reduced[0] : reduced[-1] + 1] = [math.prod(blocks[each] for each in reduced)]
            line = (
                f"tl.associative_scan(tl.reshape({terms}, {blocks}), {reduced[0]}, {self.combiner(op.kind, op.dtype)})"
            )
            result = self.temporary("scan", f"tl.reshape({line}, {self.shape()})")
        if self.schedule.looped:
            carry, combine = self.names[op], REDUCTIONS[op.kind].combine
            result = self.temporary("scan", self.compute(combine, [carry, result], op.dtype))
            self.line(f"{carry} = {self.compute(combine, [carry, self.fold(op.kind, terms, op.dtype)], op.dtype)}")
        return result

    def start_scan(self, op: Scan) -> None:
        zeros = f"tl.zeros({self.shape(self.parallel_axes)}, {SPELLINGS[op.dtype].triton}) + "
        start = self.names[op.args[1]] if op.args[1:] else accumulator_for(self, op).padding
        self.names[op] = self.temporary("carry", zeros * any(not d.reduced for d in self.tile) + start)

    def fold(self, kind: str, value: str, dtype: torch.dtype) -> str:
        """Reduce a whole tile over its reduced dimensions, the innermost first since a thread holds those."""
        for position, dimension in reversed(list(enumerate(self.tile))):
            value = self.reduce(kind, value, dtype, position) if dimension.reduced else value
        return self.spread(value, [d for d in self.tile if not d.reduced])

    def padded(self, op: Op) -> str:
        """The operand of a reduction or a scan as a whole tile, with no trace of the lanes past the end."""
        value, axes = self.names[op.args[0]], self.kernel.varies[op.args[0]]
        if any(d.axis not in axes for d in self.tile):
            value = f"tl.broadcast_to({value}, {self.shape()})"
        mask = self.mask([d.axis for d in (self.summed(op) if isinstance(op, Partial) else self.reduced)])
        return f"tl.where({mask}, {value}, {accumulator_for(self, op).padding})" if mask else value

    def loop(
        self, each: RowSweep, start: str = "0", end: str = "", stored: Sequence[Store] = (), backwards: bool = False
    ) -> dict[Ref, list[str]]:
        """Returns each reduction's accumulators. It reads the `stored` values back, and does not compute them."""
        self.emit(self.invariants(each))
        for scan in self.scans_in(each):
            self.start_scan(scan)
        states = {ref: accumulator_for(self, self.kernel.body[ref]).start() for ref in each.reductions}
        with ExitStack() as loops:
            for outer in self.reduced[:-1]:
                loops.enter_context(self.walking(outer))
                needed = self.kernel.needed_for(each.roots, self.names.__contains__)
                inner = self.kernel.reduced - {outer.axis}
                self.emit(r for r in needed if r not in each.roots and self.kernel.varies[r].isdisjoint(inner))
            loops.enter_context(self.accumulating(each.effects))
            loops.enter_context(self.walking(self.r, start, end, backwards=backwards))
            for _ in self.each_kind_of_tile():
                for store in stored:
                    self.define(
                        store.args[0], self.load(Load(dtype=store.dtype, index=store.index, buffer=store.buffer))
                    )
                self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
                for ref, state in states.items():
                    op = self.kernel.body[ref]
                    accumulator_for(self, op).step(state, self.padded(op), self.mask([d.axis for d in self.reduced]))
                self.effects(each.effects)
        return states

    def finish_reductions(self, states: dict[Ref, list[str]]) -> None:
        for ref, state in states.items():
            accumulator = accumulator_for(self, self.kernel.body[ref])
            parts = accumulator.finish(accumulator.fold(state))
            self.names[ref] = parts[0]
            self.names.update({(ref, position): part for position, part in enumerate(parts)})

    def partials(self, ref: Ref, count: int, share: str, writes: bool = False) -> list[str]:
        buffers = [Buffer(f"partial{ref}{position}", self.kernel.body[ref].dtype) for position in range(count)]
        places = (self.place_of_partial(each, share, self.parallel_axes) for each in buffers)
        return [
            f"{self.pointer(each, each.name, writes, aligned=True)} + ({place})" for each, place in zip(buffers, places)
        ]

    def combine_partials(self, reductions: Sequence[Ref]) -> None:
        if not reductions:
            return
        self.line(f"shares = {self.spread(f'tl.arange(0, {self.schedule.most_shares})', [self.r])}")
        self.line(f"shares_mask = shares < {self.size(self.shares)}")
        states = {}
        for ref in reductions:
            empty = accumulator_for(self, self.kernel.body[ref]).empty
            is_prefix = getattr(self.kernel.body[ref], "before", False)
            mask = self.mask(self.parallel_axes, "(shares < share)" if is_prefix else "shares_mask")
            pointers = self.partials(ref, len(empty), "shares")
            states[ref] = [
                self.temporary("part", f"tl.load({p}, {mask}, {other})") for p, other in zip(pointers, empty)
            ]
        self.finish_reductions(states)
