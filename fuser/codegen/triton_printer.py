"""Print a scheduled kernel as Triton."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from fuser.codegen.triton_reductions import accumulator_for
from fuser.codegen.triton_writer import TritonWriter
from fuser.kernel import passes
from fuser.kernel.ir import Buffer, Op, Ref, Scan
from fuser.kernel.passes import Pass
from fuser.ops import dtypes
from fuser.ops.dtypes import SPELLINGS
from fuser.ops.reductions import REDUCTIONS


class TritonPrinter(TritonWriter):
    def whole(self) -> None:
        self.open_program()
        if not self.schedule.looped and self.kernel.reduced:
            self.open_dimension(self.r, "")
        for each in passes.passes_of(self.kernel):
            if self.schedule.looped:
                self.finish_reductions(self.loop(each, "0", self.size(self.r.axis.extent)))
            else:
                self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
                self.finish_reductions({ref: [self.padded(self.kernel.body[ref])] for ref in each.reductions})
                self.effects(each.effects)
        self.effects(passes.closing_effects(self.kernel))

    def stage(self, finished: Sequence[Pass], running: Pass | None) -> None:
        self.open_program()
        self.line(f"share = {self.widened('tl.program_id(1)')}")
        self.combine_partials([ref for each in finished for ref in each.reductions])
        if running:
            self.grid[1], share = self.shares, self.size(self.schedule.share)
            end = f"tl.minimum((share + 1) * {share}, {self.size(self.r.axis.extent)})"
            for ref, state in self.loop(running, f"share * {share}", end).items():
                parts = accumulator_for(self, self.kernel.body[ref]).fold(state)
                for pointer, part in zip(self.partials(ref, len(parts), "share"), parts):
                    self.line(f"tl.store({pointer}, {part}{self.mask_argument(self.parallel_axes)})")
        if (not running or not running.reductions) and (closing := passes.closing_effects(self.kernel)):
            with self.scope("if share == 0:") if running else nullcontext():
                self.effects(closing)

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
        mask = self.masks.get(self.r.axis)
        return f"tl.where({mask}, {value}, {accumulator_for(self, op).padding})" if mask else value

    def loop(self, each: Pass, start: str, end: str) -> dict[Ref, list[str]]:
        """Returns each reduction's accumulators."""
        self.emit(self.invariants(each))
        for op in self.scans_in(each):
            self.start_scan(op)
        states = {ref: accumulator_for(self, self.kernel.body[ref]).start() for ref in each.reductions}
        with self.scope(f"for r_start in range({start}, {end}, {self.r.block}):"):
            self.open_dimension(self.r, "r_start")
            self.emit(arg for ref in each.reductions for arg in self.kernel.body[ref].args)
            for ref, state in states.items():
                accumulator_for(self, self.kernel.body[ref]).step(
                    state, self.padded(self.kernel.body[ref]), self.masks.get(self.r.axis)
                )
            self.effects(each.effects)
        self.masks.pop(self.r.axis, None)
        return states

    def finish_reductions(self, states: dict[Ref, list[str]]) -> None:
        for ref, state in states.items():
            accumulator = accumulator_for(self, self.kernel.body[ref])
            parts = accumulator.finish(accumulator.fold(state))
            self.names[ref] = parts[0]
            self.names.update({(ref, position): part for position, part in enumerate(parts)})

    def partials(self, ref: Ref, count: int, share: str) -> list[str]:
        buffers = [Buffer(f"partial{ref}{position}", self.kernel.body[ref].dtype) for position in range(count)]
        places = (self.place_of_partial(each, share, self.parallel_axes) for each in buffers)
        return [f"{self.pointer(each, each.name, aligned=True)} + ({place})" for each, place in zip(buffers, places)]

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
