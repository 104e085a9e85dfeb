"""Write C: a kernel's ops, the loops around them, and the function around those.

The code is scalar and free of branches, in `omp simd` loops that the compiler vectorises for whatever processor and
mix of types it meets.
"""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.elementwise import ELEMENTWISE, pick
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Assert, Load, Partial, Ref, Scatter, Store
from fuser.kernel.tiling import runs_along
from fuser.kernel.traffic import Footprints
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import Step
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Indirect, Quotient
from fuser.symbolic.sizes import Size
from fuser.targets.c.schedule import Schedule
from fuser.targets.printer import NAME, Printer, failures_of, unique_name

C_TYPES = {each.signature: each.c_memory for each in SPELLINGS.values()}


@functools.cache
def header(name: str) -> str:
    """Guarded, as a kernel's own names are prefixed, so that sources can be joined into one library."""
    guard = f"FZ_{name.upper().replace('.', '_')}"
    text = resources.files(__package__).joinpath("include", name).read_text()
    return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n"


class CWriter(Printer):
    index_type = "i64"

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.kernel)
        self.schedule = schedule
        self.headers = ["math.h", "index.h", "threads.h"]
        self.tasks: Size = 1
        self.in_order = False  # whether the lanes now being printed depend on each other
        self.elements = sizes.product(axis.extent for axis in self.kernel.axes)

    def step(self, comment: str, label: str, footprints: Footprints) -> Step:
        counts = f"{self.size(self.tasks)}, {self.size(self.elements)}"
        parameters, arguments = self.signature()
        star = "*restrict " if self.kernel.reduced else "*"  # A pointwise result may be written over an operand.
        declared = [f"{C_TYPES[p.type.lstrip('*')]} {star * (p.type[0] == '*')}{p.name}" for p in parameters]
        names = [each.name for each in parameters]
        lines = [
            f"typedef struct {{ {' '.join(each + ';' for each in declared)} }} {NAME}_arguments;\n",
            f"static inline int {NAME}_run({', '.join(['int64_t begin', 'int64_t end', *declared])}) {{",
            "    int status = 0;",
            *self.lines,
            "    return status;\n}\n",
            f"static int {NAME}_tasks(const void *shared, int64_t begin, int64_t end) {{",
            f"    const {NAME}_arguments *a = shared;",
            f"    return {NAME}_run({', '.join(['begin', 'end', *(f'a->{name}' for name in names)])});\n}}\n",
            f"int {NAME}({', '.join(['int threads', *declared])}) {{",
            f"    const {NAME}_arguments a = {{{', '.join(names)}}};",
            f"    return fz_parallel(threads, {counts}, {NAME}_tasks, &a);\n}}\n",
        ]
        name = unique_name(self.kernel, label, lines)
        source = "\n".join(
            [*map(header, dict.fromkeys(self.headers)), textwrap.indent(comment, "// "), *lines]
        ).replace(NAME, name)
        return Step(
            Code(name, "cpu", source, parameters), (), arguments, failures_of(self.kernel), self.bytes_moved(footprints)
        )

    # Loops

    @contextmanager
    def odometer(self, name: str, begin: str, end: str, counts: Mapping[Any, Size]) -> Iterator[None]:
        """Walk a run of the points of several counters, dividing only to find the first. Each is an axis or a name."""
        wheels = {key: count for key, count in counts.items() if count != 1}
        with self.scope("{", "}"):
            rest = begin
            for key, count in reversed([*counts.items()]):
                divisor = self.size(sizes.maximum(count, 1)) if key in wheels and begin != "0" else None
                self.line(f"int64_t {key} = {f'{rest} % {divisor}' if divisor else 0};")
                rest = f"{rest} / {divisor}" if divisor else rest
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
    def simd(self, count: str, first: str = "0") -> Iterator[None]:
        if not self.in_order:
            self.line("#pragma omp simd" + (" reduction(|:status)" if failures_of(self.kernel) else ""))
        with self.scope(f"for (int64_t lane = {first}; lane < {count}; lane++) {{", "}"):
            yield

    @contextmanager
    def each_of_block(self, axis: Axis, vectorised: bool = True) -> Iterator[None]:
        counter = "lane" if vectorised else f"{axis}_step"
        plain = f"for (int64_t {counter} = 0; {counter} < {axis}_length; {counter}++) {{"
        with self.simd(f"{axis}_length") if vectorised else self.scope(plain, "}"):
            self.names[axis] = f"({axis}_start + {counter})"
            yield

    # Ops

    def effects(self, refs: Sequence[Ref]) -> None:
        self.emit(refs)
        for op in (self.kernel.body[ref] for ref in refs):
            value = self.names[op.args[0]]
            if isinstance(op, Store):
                place = self.place(op)
                if isinstance(op, Scatter | Partial) and op.kind:
                    self.address_of(op.buffer)
                    value = self.compute(REDUCTIONS[op.kind].combine, [place, value], op.dtype)
                self.line("".join(f"if ({self.names[mask]}) " for mask in op.args[1:2]) + f"{place} = {value};")
            elif isinstance(op, Assert):
                self.line(f"status |= {value} ? 0 : {1 << failures_of(self.kernel).index(op.failure)};")

    def address_of(self, buffer: Buffer, writes: bool = False) -> str:
        return self.pointer(buffer, ("address", buffer.name), writes)

    def place(self, op: Store) -> str:
        return f"{self.address_of(op.buffer, writes=True)}[{self.index(op.index)}]"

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
            if self.kernel.axes[-1] not in self.kernel.varies[op.args[0]] and not mask.isdigit():
                mask = f"(int32_t)lane < {mask} << 30"  # GCC vectorises only a mask that seems to vary.
            return f"{mask} ? {pointer}[{offset}]{truth} : 0"
        # GCC 12 miscompiles conditional loads that interleave. So read element 0, or a stand-in for an empty tensor.
        stand_in = f"(const {SPELLINGS[op.dtype].c_memory} *)&fz_nothing"
        return f"({pointer} ? {pointer} : {stand_in})[({offset}) & -(int64_t){mask}]{truth}"

    def indirect(self, atom: Indirect) -> str:
        return self.names[atom.value]

    def quotient(self, atom: Quotient) -> str:
        if isinstance(atom.divisor, int):
            return f"(int64_t)((uint64_t)({self.index(atom.numerator)}) / {atom.divisor})"
        return f"fz_divide({self.index(atom.numerator)}, {self.reciprocal(atom.divisor)})"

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

    def bitcast(self, value: str, target: torch.dtype) -> str:
        return f"fzm_float({value})" if target == torch.float32 else f"(int32_t)fzm_bits({value})"

    def compute(self, name: str, args: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        self.headers += ELEMENTWISE[name].c_headers
        suffix = "f" if dtype == torch.float32 else ""
        return pick(ELEMENTWISE[name].c, dtype).format(*args, f=suffix, t=dtypes.short_name(dtype))
