"""Print a scheduled kernel as C.

A reduction keeps an array of accumulators, so its order of operations is ours and not the compiler's.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Apply, Load, Partial, Reduce, Ref, Scan, Scatter
from fuser.kernel.sweeps import RowSweep
from fuser.kernel.tiling import runs_along
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.pointwise import PointwisePrinter
from fuser.targets.c.schedule import Schedule

LANES = 32  # accumulators along a row: four AVX2 vectors, enough to hide an addition's latency
BYTES_AHEAD = 2048  # of a row's reads. On a Xeon, 1 to 4 KB were alike, and up to 40% faster than none.
ROWS_PER_FLUSH = 128  # of a column's float32 sum into its float64 total
WORTH_KEEPING = 8  # A value that costs this much is kept for the next pass over a row, and not computed again.


class CPrinter(PointwisePrinter):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.parallel = list(schedule.counts(reduced=False))
        self.steps = sizes.product(schedule.counts(reduced=True).values())
        # In a column kernel, a value for a whole row is an array over the task's block of columns.
        self.column = self.kernel.axes[-1] if self.kernel.reduced and not schedule.by_rows else None
        self.kept: dict[Ref, str] = {}
        self.shares = ceildiv(self.steps, schedule.share) if schedule.share else 1

    # The two kinds of function

    def whole(self) -> None:
        with self.scratch(), self.each_task(), self.each_row_of_strip():
            for each in sweeps.sweeps_of(self.kernel):
                self.run_pass(each, "0", self.size(self.steps))
                self.finish_reductions(each.reductions)
            self.pointwise(sweeps.closing_effects(self.kernel))

    def stage(self, finished: Sequence[RowSweep], running: RowSweep | None) -> None:
        with self.each_task({"share": self.shares} if running else {}):
            self.combine_partials([ref for each in finished for ref in each.reductions])
            if running:
                share = self.size(self.schedule.share)
                self.run_pass(running, f"share * {share}", f"fz_min((share + 1) * {share}, {self.size(self.steps)})")
                with self.each_column():
                    for ref in running.reductions:
                        self.line(f"{self.partial(ref, writes=True)} = {self.total(ref)};")
            else:
                self.elements = sizes.product([self.shares, *(axis.extent for axis in self.parallel)])
            if not running or not (running.reductions or sweeps.closes_apart(self.kernel)):
                with self.scope("if (share == 0) {", "}") if running else nullcontext():
                    self.pointwise(sweeps.closing_effects(self.kernel))

    # Loops

    @contextmanager
    def each_task(self, more: Mapping[str, Size] | None = None) -> Iterator[None]:
        counts: dict[Any, Size] = {**(more or {}), **self.schedule.counts(reduced=False)}
        self.tasks = sizes.product(counts.values())
        with self.odometer("task", "begin", "end", counts):
            yield

    @contextmanager
    def each_row_of_strip(self) -> Iterator[None]:
        """A task's partial results lie together, and stay in the cache while it adds its rows to them."""
        partials = [op for op in self.kernel.body if isinstance(op, Partial)]
        kept = [axis for axis in self.kernel.axes if partials and axis in partials[0].index.axes & self.kernel.reduced]
        for op in partials:
            start = self.index(op.index - flatten(kept))
            with self.simd(self.size(sizes.product(axis.extent for axis in kept))):
                self.line(f"{self.address_of(op.buffer, writes=True)}[{start} + lane] = {self.identity(op)};")
        if not (walked := self.schedule.walked):
            yield
            return
        rows, strips = sizes.product(axis.extent for axis in walked), self.kernel.axes[0]
        length = self.size(ceildiv(rows, strips.extent))
        begin, end = f"({strips} * {length})", f"fz_min(({strips} + 1) * {length}, {self.size(rows)})"
        with self.odometer("row", begin, end, {axis: axis.extent for axis in walked}):
            yield

    @contextmanager
    def each_column(self) -> Iterator[None]:
        with self.each_of_block(self.column) if self.column else nullcontext():
            yield

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """A row's worth of memory for each costly value that two passes need."""
        kernel, length = self.kernel, sizes.product(axis.extent for axis in self.kernel.reduced)
        if self.schedule.by_rows:
            for ref in sorted(sweeps.carried(kernel)):
                ops = (kernel.body[each] for each in kernel.needed_for([ref], lambda r: not sweeps.in_loop(kernel, r)))
                if any(isinstance(op, Apply) and ELEMENTWISE[op.name].cost >= WORTH_KEEPING for op in ops):
                    self.kept[ref] = f"kept{ref}"
        for ref, name in self.kept.items():
            self.line(
                f"{self.c_type(ref)} *restrict {name} = __builtin_malloc(({self.size(length)} + 1) * sizeof *{name});"
            )
        if self.kept:
            self.line(f"if (!({' && '.join(self.kept.values())})) status = -1, end = begin;")
        names = list(self.kept.values())
        yield
        for name in names:
            self.line(f"__builtin_free({name});")

    # Reductions

    def reduction(self, ref: Ref) -> Reduce | Partial:
        op = self.kernel.body[ref]
        assert isinstance(op, Reduce | Partial)
        return op

    def total_type(self, ref: Ref) -> torch.dtype:
        op = self.reduction(ref)
        return torch.float64 if op.kind == "sum" and op.dtype == torch.float32 else op.dtype

    def total(self, ref: Ref) -> str:
        if isinstance(op := self.kernel.body[ref], Partial):
            return self.place(op)
        return f"total{ref}[lane]" if self.column else f"total{ref}"

    def identity(self, op: Reduce | Partial | Scan) -> str:
        return self.literal(REDUCTIONS[op.kind].identity(op.dtype), op.dtype)

    def combine(self, ref: Ref, into: str, value: str) -> None:
        op = self.reduction(ref)
        # As float64 spells it: an accumulator waits less for that select than for the mask of `fz_maximum_f32`.
        spelling = torch.float64 if op.dtype == torch.float32 else op.dtype
        self.line(f"{into} = {self.compute(REDUCTIONS[op.kind].combine, [into, value], spelling)};")

    def start_totals(self, reductions: Sequence[Ref]) -> None:
        array = f"[{self.schedule.blocks[self.column]}]" if self.column else ""
        for ref in reductions:
            self.line(f"{SPELLINGS[self.total_type(ref)].c} total{ref}{array};")
            with self.each_column():
                self.line(f"{self.total(ref)} = {self.identity(self.reduction(ref))};")

    def start_accumulators(self, reductions: Sequence[Ref], length: int) -> None:
        for ref in reductions:
            self.line(f"{self.c_type(ref)} acc{ref}[{length}];")
            with self.simd(str(length)):
                self.line(f"acc{ref}[lane] = {self.identity(self.reduction(ref))};")

    def start_scans(self, scans: Sequence[Scan]) -> None:
        """Eager keeps a running float32 sum or product in float64."""
        for op in scans:
            name, along = f"carry{len(self.lines)}", self.column in self.kernel.varies[self.kernel.body.index(op)]
            wide = op.dtype == torch.float32 and op.kind in ("sum", "prod")
            array = f"[{self.schedule.blocks[self.column]}]" if self.column and along else ""
            self.line(f"{SPELLINGS[torch.float64 if wide else op.dtype].c} {name}{array};")
            self.names[op] = f"{name}[lane]" if along else name
            with self.each_column():
                self.line(f"{self.names[op]} = {self.identity(op)};")

    def scan(self, op: Scan) -> str:
        carry = self.names[op]
        return f"({carry} = {self.compute(REDUCTIONS[op.kind].combine, [self.names[op.args[0]], carry], op.dtype)})"

    def per_row(self, refs: Sequence[Ref]) -> None:
        """Print values that are the same along a row."""
        kernel, needed = self.kernel, self.kernel.needed_for(refs, self.names.__contains__)
        self.emit(ref for ref in needed if self.column not in kernel.varies[ref])
        if self.column and (arrays := [ref for ref in needed if ref not in self.names and ref not in kernel.effects]):
            for ref in arrays:
                self.line(f"{self.c_type(ref)} row{ref}[{self.schedule.blocks[self.column]}];")
            with self.each_column():
                self.emit(arrays)
                for ref in arrays:
                    self.line(f"row{ref}[lane] = {self.names[ref]};")
            self.names.update({ref: f"row{ref}[lane]" for ref in arrays})

    def run_pass(self, each: RowSweep, begin: str, end: str) -> None:
        self.per_row(self.invariants(each))
        self.start_totals(each.reductions)
        inner, ops = self.kernel.axes[-1], self.kernel.body
        # A partial result that is the same along the innermost axis is found as a row's total is.
        summed = [ref for ref in each.effects if isinstance(ops[ref], Partial) and inner not in ops[ref].index.axes]
        each = RowSweep((*each.reductions, *summed), tuple(ref for ref in each.effects if ref not in summed))
        if self.column:
            self.start_accumulators(each.reductions, self.schedule.blocks[inner])
        body = self.kernel.needed_for(each.roots, self.names.__contains__)
        self.start_scans(scans := self.scans_in(each))
        self.in_order = not self.column and bool(scans or any(isinstance(op, Scatter) for op in self.kernel.body))
        with self.odometer("step", begin, end, self.schedule.counts(reduced=True)):
            self.emit(ref for ref in body if ref not in each.reductions and inner not in self.kernel.varies[ref])
            if self.column:
                self.column_step(each, end)
            elif each.reductions:
                self.row_step(each, inner)
            else:
                with self.each_of_block(inner):
                    self.element(each)
        self.in_order = False
        for ref in self.kept.keys() & set(body):
            self.names[ref] = f"{self.kept[ref]}[place]"

    def element(self, each: RowSweep) -> None:
        if self.kept:
            place = flatten([axis for axis in self.kernel.axes if axis in self.kernel.reduced])
            self.line(f"const int64_t place = {self.index(place)};")
        new = [ref for ref in self.kept if ref not in self.names or not self.names[ref].startswith("kept")]
        self.emit([*(arg for ref in each.reductions for arg in self.kernel.body[ref].args), *each.effects])
        for ref in new:
            if ref in self.names:
                self.line(f"{self.kept[ref]}[place] = {self.names[ref]};")
        for ref in each.reductions:
            self.combine(ref, f"acc{ref}[lane]", self.names[self.kernel.body[ref].args[0]])
        self.effects(each.effects)

    def row_step(self, each: RowSweep, inner: Axis) -> None:
        self.start_accumulators(each.reductions, LANES)
        self.line("int64_t done = 0;")
        with self.scope(f"for (; done + {LANES} <= {inner}_length; done += {LANES}) {{", "}"):
            self.prefetch(each, inner)
            with self.simd(str(LANES)):
                self.names[inner] = f"({inner}_start + done + lane)"
                self.element(each)
        if sizes.exact_quotient(inner.extent, LANES) is None:
            with self.simd(f"{inner}_length - done"):
                self.names[inner] = f"({inner}_start + done + lane)"
                self.element(each)
        for ref in each.reductions:
            for half in (LANES >> level for level in range(1, LANES.bit_length())):
                with self.simd(str(half)):
                    self.combine(ref, f"acc{ref}[lane]", f"acc{ref}[lane + {half}]")
            self.combine(ref, self.total(ref), f"acc{ref}[0]")

    def prefetch(self, each: RowSweep, inner: Axis) -> None:
        """What a row's first pass streams in. A processor's own prefetching stops at the end of each page."""
        kernel, first = self.kernel, sweeps.sweeps_of(self.kernel)[0]
        rows = set(self.schedule.walked or self.parallel)
        self.names[inner] = f"({inner}_start + done)"
        for ref in sweeps.loop_body(kernel, first) if each.reductions[0] in first.reductions else ():
            op = kernel.body[ref]
            if isinstance(op, Load) and op.index.is_affine and runs_along(op, inner) and op.index.axes >= rows:
                for ahead in range(BYTES_AHEAD, BYTES_AHEAD + LANES * op.dtype.itemsize, 64):
                    place = f"{self.index(op.index)} + {ahead // op.dtype.itemsize}"
                    self.line(f"__builtin_prefetch({self.address_of(op.buffer)} + ({place}));")

    def column_step(self, each: RowSweep, end: str) -> None:
        with self.each_column():
            self.element(each)
        if each.reductions:
            with (
                self.scope(f"if ((step + 1) % {ROWS_PER_FLUSH} == 0 || step + 1 == {end}) {{", "}"),
                self.each_column(),
            ):
                for ref in each.reductions:
                    self.combine(ref, self.total(ref), f"acc{ref}[lane]")
                    self.line(f"acc{ref}[lane] = {self.identity(self.reduction(ref))};")

    def finish_reductions(self, reductions: Sequence[Ref]) -> None:
        for ref in reductions:
            if self.column and self.column in self.kernel.varies[ref]:
                self.line(f"{self.c_type(ref)} row{ref}[{self.schedule.blocks[self.column]}];")
                with self.each_column():
                    self.line(f"row{ref}[lane] = {self.total(ref)};")
                self.names[ref] = f"row{ref}[lane]"
            else:
                self.define(ref, f"total{ref}[0]" if self.column else f"total{ref}")

    def partial(self, ref: Ref, writes: bool = False) -> str:
        buffer = Buffer(f"partial{ref}", self.total_type(ref))
        return f"{self.address_of(buffer, writes)}[{self.place_of_partial(buffer, 'share', self.parallel)}]"

    def combine_partials(self, reductions: Sequence[Ref]) -> None:
        if reductions:
            self.start_totals(reductions)
            loop = f"for (int64_t share = 0; share < {self.size(self.shares)}; share++) {{"
            with self.scope(loop, "}"), self.each_column():
                for ref in reductions:
                    self.combine(ref, self.total(ref), self.partial(ref))
            self.finish_reductions(reductions)
