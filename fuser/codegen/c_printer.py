"""Print a scheduled kernel as C.

The code is scalar and free of branches, in `omp simd` loops that the compiler vectorises for whatever processor and
mix of types it meets. A reduction keeps an array of accumulators, so its order of operations is ours and not the
compiler's.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import resources

import torch

from fuser.codegen.c_schedule import Schedule
from fuser.codegen.printer import NAME, Printer, failures_of, unique_name
from fuser.formulas import to_formula
from fuser.kernel import passes
from fuser.kernel.ir import Buffer, Check, Compute, Load, Reduce, Ref, Store
from fuser.kernel.passes import Pass
from fuser.kernel.tiling import runs_along
from fuser.ops import dtypes
from fuser.ops.dtypes import SPELLINGS
from fuser.ops.elementwise import ELEMENTWISE, pick
from fuser.ops.reductions import REDUCTIONS
from runtime.code import Code
from runtime.program import Step, Tensor, Variant
from symbolic import sizes
from symbolic.index import Axis, Index, Indirect, Quotient, flatten
from symbolic.sizes import Size, ceildiv

PRELUDE = "\n".join(resources.files(__package__).joinpath(name).read_text() for name in ("c_math.h", "c_threads.h"))
C_TYPES = {each.signature: each.c_memory for each in SPELLINGS.values()}
LANES = 32  # accumulators along a row: four AVX2 vectors, enough to hide an addition's latency
ROWS_PER_FLUSH = 128  # of a column's float32 sum into its float64 total
WORTH_KEEPING = 8  # A value that costs this much is kept for the next pass over a row, and not computed again.


def c_variant(schedule: Schedule, comment: str) -> Variant:
    if schedule.share is None:
        printer = CPrinter(schedule)
        printer.whole()
        return Variant((printer.step(comment, schedule.label),))
    steps, workspaces = [], {}
    for number, (finished, running) in enumerate(passes.stages_of(schedule.kernel)):
        printer = CPrinter(schedule)
        printer.stage(finished, running)
        steps.append(printer.step(comment, f"{schedule.label}_stage{number}"))
        size = to_formula(sizes.mul(printer.shares, sizes.product(axis.extent for axis in printer.parallel)))
        workspaces |= {b: Tensor(b.name, b.dtype, (size,), (1,), torch.device("cpu")) for b in printer.workspaces}
    return Variant(tuple(steps), tuple(workspaces.values()))


class CPrinter(Printer):
    index_type = "i64"

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.kernel)
        self.schedule = schedule
        self.parallel = list(schedule.counts(reduced=False))
        self.steps = sizes.product(schedule.counts(reduced=True).values())
        # In a column kernel, a value for a whole row is an array over the task's block of columns.
        self.column = self.kernel.axes[-1] if self.kernel.reduced and not schedule.by_rows else None
        self.workspaces: list[Buffer] = []
        self.kept: dict[Ref, str] = {}
        self.tasks: Size = 1
        self.elements = sizes.product(axis.extent for axis in self.kernel.axes)

    def step(self, comment: str, label: str) -> Step:
        counts = f"{self.size(self.tasks)}, {self.size(self.elements)}"
        parameters, arguments = self.signature()
        declared = [f"{C_TYPES[p.type.lstrip('*')]} {'*restrict ' * (p.type[0] == '*')}{p.name}" for p in parameters]
        names = [each.name for each in parameters]
        lines = [
            f"typedef struct {{ {' '.join(each + ';' for each in declared)} }} arguments;\n",
            f"static inline int run({', '.join(['int64_t begin', 'int64_t end', *declared])}) {{",
            "    int status = 0;",
            *self.lines,
            "    return status;\n}\n",
            "static int run_tasks(const void *shared, int64_t begin, int64_t end) {",
            "    const arguments *a = shared;",
            f"    return run({', '.join(['begin', 'end', *(f'a->{name}' for name in names)])});\n}}\n",
            f"int {NAME}({', '.join(['int threads', *declared])}) {{",
            f"    return fz_parallel(threads, {counts}, run_tasks, &(arguments){{{', '.join(names)}}});\n}}\n",
        ]
        name = unique_name(self.kernel, label, lines)
        source = "\n".join([PRELUDE, textwrap.indent(comment, "// "), *lines]).replace(NAME, name)
        return Step(Code(name, "cpu", source, parameters), (), arguments, failures_of(self.kernel))

    # The two kinds of function

    def whole(self) -> None:
        with self.scratch(), self.each_task():
            for each in passes.passes_of(self.kernel):
                self.run_pass(each, "0", self.size(self.steps))
                self.finish_reductions(each.reductions)
            self.close()

    def stage(self, finished: Sequence[Pass], running: Pass | None) -> None:
        """One launch of a split kernel. Partial results are combined in a fixed order, by whoever needs them."""
        with self.each_task({"share": self.shares} if running else {}):
            self.combine_partials([ref for each in finished for ref in each.reductions])
            if running:
                share = self.size(self.schedule.share)
                self.run_pass(running, f"share * {share}", f"fz_min((share + 1) * {share}, {self.size(self.steps)})")
                with self.each_column():
                    for ref in running.reductions:
                        self.line(f"{self.partial(ref)} = {self.total(ref)};")
            else:
                self.elements = sizes.product([self.shares, *(axis.extent for axis in self.parallel)])
            if not running or not running.reductions:
                with self.scope("if (share == 0) {", "}") if running else nullcontext():
                    self.close()

    def close(self) -> None:
        """The effects outside every pass, which for a pointwise kernel are all of them."""
        effects = passes.closing_effects(self.kernel)
        blocked = [axis for axis in self.parallel if axis in self.schedule.blocks]
        needed = self.kernel.needed_for(effects, self.names.__contains__)
        with ExitStack() as loops:
            for position, axis in enumerate(blocked):
                self.emit(ref for ref in needed if self.kernel.varies[ref].isdisjoint(blocked[position:]))
                loops.enter_context(self.each_of_block(axis, vectorised=axis == blocked[-1]))
            self.effects(effects)

    # Loops

    @property
    def shares(self) -> Size:
        return ceildiv(self.steps, self.schedule.share)

    @contextmanager
    def odometer(self, name: str, begin: str, end: str, counts: Mapping[Axis | str, Size]) -> Iterator[None]:
        """Walk a run of the points of several counters, dividing only to find the first."""
        wheels = {str(key): count for key, count in counts.items() if count != 1}
        with self.scope("{", "}"):
            for key in counts:
                inside = (
                    sizes.product(list(wheels.values())[list(wheels).index(str(key)) + 1 :])
                    if str(key) in wheels
                    else 0
                )
                first = f"{begin} / {self.size(sizes.maximum(inside, 1))} % {self.size(sizes.maximum(counts[key], 1))}"
                self.line(f"int64_t {key} = {first if str(key) in wheels and begin != '0' else 0};")
            with self.scope(f"for (int64_t {name} = {begin}; {name} < {end}; {name}++) {{", "}"):
                for key in counts:
                    if isinstance(key, Axis) and (block := self.schedule.blocks.get(key)):
                        extent = self.size(key.extent)
                        length = extent if counts[key] == 1 else f"fz_min({block}, {extent} - {key}_start)"
                        length = str(block) if sizes.exact_quotient(key.extent, block) is not None else length
                        self.line(f"const int64_t {key}_start = {key} * {block}, {key}_length = {length};")
                    elif isinstance(key, Axis):
                        self.names[key] = str(key)
                yield
                carry = ""
                for key, count in wheels.items():
                    carry = f"if (++{key} == {self.size(count)}) {{ {key} = 0; {carry} }}" if carry else f"{key}++;"
                if carry:
                    self.line(carry)

    @contextmanager
    def each_task(self, more: Mapping[str, Size] | None = None) -> Iterator[None]:
        counts: dict[Axis | str, Size] = {**(more or {}), **self.schedule.counts(reduced=False)}  # type: ignore[dict-item]
        self.tasks = sizes.product(counts.values())
        with self.odometer("task", "begin", "end", counts):
            yield

    @contextmanager
    def simd(self, count: str) -> Iterator[None]:
        self.line("#pragma omp simd" + (" reduction(|:status)" if failures_of(self.kernel) else ""))
        with self.scope(f"for (int64_t lane = 0; lane < {count}; lane++) {{", "}"):
            yield

    @contextmanager
    def each_of_block(self, axis: Axis, vectorised: bool = True) -> Iterator[None]:
        counter = "lane" if vectorised else f"{axis}_step"
        plain = f"for (int64_t {counter} = 0; {counter} < {axis}_length; {counter}++) {{"
        with self.simd(f"{axis}_length") if vectorised else self.scope(plain, "}"):
            self.names[axis] = f"({axis}_start + {counter})"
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
            for ref in sorted(passes.carried(kernel)):
                ops = (kernel.body[each] for each in kernel.needed_for([ref], lambda r: not passes.in_loop(kernel, r)))
                if any(isinstance(op, Compute) and ELEMENTWISE[op.name].cost >= WORTH_KEEPING for op in ops):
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

    def reduction(self, ref: Ref) -> Reduce:
        op = self.kernel.body[ref]
        assert isinstance(op, Reduce)
        return op

    def total_type(self, ref: Ref) -> torch.dtype:
        op = self.reduction(ref)
        return torch.float64 if op.kind == "sum" and op.dtype == torch.float32 else op.dtype

    def total(self, ref: Ref) -> str:
        return f"total{ref}[lane]" if self.column else f"total{ref}"

    def identity(self, ref: Ref) -> str:
        op = self.reduction(ref)
        return self.literal(REDUCTIONS[op.kind].identity(op.dtype), op.dtype)

    def combine(self, ref: Ref, into: str, value: str) -> None:
        op = self.reduction(ref)
        self.line(f"{into} = {self.compute(REDUCTIONS[op.kind].combine, [into, value], op.dtype)};")

    def start_totals(self, reductions: Sequence[Ref]) -> None:
        array = f"[{self.schedule.blocks[self.column]}]" if self.column else ""
        for ref in reductions:
            self.line(f"{SPELLINGS[self.total_type(ref)].c} total{ref}{array};")
            with self.each_column():
                self.line(f"{self.total(ref)} = {self.identity(ref)};")

    def start_accumulators(self, reductions: Sequence[Ref], length: int) -> None:
        for ref in reductions:
            self.line(f"{self.c_type(ref)} acc{ref}[{length}];")
            with self.simd(str(length)):
                self.line(f"acc{ref}[lane] = {self.identity(ref)};")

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

    def run_pass(self, each: Pass, begin: str, end: str) -> None:
        self.per_row(self.invariants(each))
        self.start_totals(each.reductions)
        inner = self.kernel.axes[-1]
        if self.column:
            self.start_accumulators(each.reductions, self.schedule.blocks[inner])
        body = self.kernel.needed_for(each.roots, self.names.__contains__)
        with self.odometer("step", begin, end, self.schedule.counts(reduced=True)):  # type: ignore[arg-type]
            self.emit(ref for ref in body if ref not in each.reductions and inner not in self.kernel.varies[ref])
            if self.column:
                self.column_step(each, end)
            elif each.reductions:
                self.row_step(each, inner)
            else:
                with self.each_of_block(inner):
                    self.element(each)
        for ref in self.kept.keys() & set(body):
            self.names[ref] = f"{self.kept[ref]}[place]"

    def element(self, each: Pass) -> None:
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

    def row_step(self, each: Pass, inner: Axis) -> None:
        self.start_accumulators(each.reductions, LANES)
        self.line("int64_t done = 0;")
        with self.scope(f"for (; done + {LANES} <= {inner}_length; done += {LANES}) {{", "}"), self.simd(str(LANES)):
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

    def column_step(self, each: Pass, end: str) -> None:
        with self.each_column():
            self.element(each)
        if each.reductions:
            with (
                self.scope(f"if ((step + 1) % {ROWS_PER_FLUSH} == 0 || step + 1 == {end}) {{", "}"),
                self.each_column(),
            ):
                for ref in each.reductions:
                    self.combine(ref, self.total(ref), f"acc{ref}[lane]")
                    self.line(f"acc{ref}[lane] = {self.identity(ref)};")

    def finish_reductions(self, reductions: Sequence[Ref]) -> None:
        for ref in reductions:
            if self.column and self.column in self.kernel.varies[ref]:
                self.line(f"{self.c_type(ref)} row{ref}[{self.schedule.blocks[self.column]}];")
                with self.each_column():
                    self.line(f"row{ref}[lane] = {self.total(ref)};")
                self.names[ref] = f"row{ref}[lane]"
            else:
                self.define(ref, f"total{ref}[0]" if self.column else f"total{ref}")

    def partial(self, ref: Ref) -> str:
        buffer = Buffer(f"partial{ref}", self.total_type(ref))
        self.workspaces.append(buffer)
        row = self.size(sizes.product(axis.extent for axis in self.parallel))
        return f"{self.address_of(buffer)}[share * {row} + {self.index(flatten(self.parallel))}]"

    def combine_partials(self, reductions: Sequence[Ref]) -> None:
        if reductions:
            self.start_totals(reductions)
            loop = f"for (int64_t share = 0; share < {self.size(self.shares)}; share++) {{"
            with self.scope(loop, "}"), self.each_column():
                for ref in reductions:
                    self.combine(ref, self.total(ref), self.partial(ref))
            self.finish_reductions(reductions)

    # Ops

    def effects(self, refs: Sequence[Ref]) -> None:
        self.emit(refs)
        for op in (self.kernel.body[ref] for ref in refs):
            value = self.names[op.args[0]]
            if isinstance(op, Store):
                self.line(f"{self.address_of(op.buffer)}[{self.index(op.index)}] = {value};")
            elif isinstance(op, Check):
                self.line(f"status |= {value} ? 0 : {1 << failures_of(self.kernel).index(op.failure)};")

    def address_of(self, buffer: Buffer) -> str:
        return self.pointer(buffer, ("address", buffer.name))

    def c_type(self, ref: Ref) -> str:
        return SPELLINGS[self.kernel.body[ref].dtype].c

    def define(self, ref: Ref, expression: str) -> None:
        self.line(f"const {self.c_type(ref)} v{ref} = {expression};")
        self.names[ref] = f"v{ref}"

    def load(self, op: Load) -> str:
        pointer, offset = self.address_of(op.buffer), self.index(op.index)
        truth = " != 0" if op.dtype == torch.bool else ""
        if not op.args:
            return f"{pointer}[{offset}]{truth}"
        mask = self.names[op.args[0]]
        if any(runs_along(op, axis) for axis in self.kernel.axes[-1:]):
            return f"{mask} ? {pointer}[{offset}]{truth} : 0"
        # GCC 12 miscompiles conditional loads that interleave. So read element 0, or a stand-in for an empty tensor.
        stand_in = f"(const {SPELLINGS[op.dtype].c_memory} *)&fz_nothing"
        return f"({pointer} ? {pointer} : {stand_in})[({offset}) & -(int64_t){mask}]{truth}"

    def indirect(self, atom: Indirect) -> str:
        return self.names[atom.value]

    def quotient(self, atom: Quotient) -> str:
        return f"(int64_t)((uint64_t)({self.index(atom.numerator)}) / {self.size(sizes.maximum(atom.divisor, 1))})"

    def literal(self, value: float, dtype: torch.dtype) -> str:
        if not dtype.is_floating_point:
            return "INT64_MIN" if value == -(1 << 63) else str(int(value))
        number = '__builtin_nan("")' if math.isnan(value) else repr(float(value)).replace("inf", "__builtin_inf()")
        return self.cast(number, torch.float32, dtype) if dtype in dtypes.HALVES else number

    def position(self, index: Index) -> str:
        return self.index(index)

    def cast(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source in dtypes.HALVES or target in dtypes.HALVES:
            way, half = ("from", source) if source in dtypes.HALVES else ("to", target)
            return f"fz_{way}_{dtypes.short_name(half)}({value})"
        return f"{value} != 0" if target == torch.bool else f"({SPELLINGS[target].c}){value}"

    def compute(self, name: str, args: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        suffix = "f" if dtype == torch.float32 else ""
        return pick(ELEMENTWISE[name].c, dtype).format(*args, f=suffix, t=dtypes.short_name(dtype))
