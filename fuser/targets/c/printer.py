"""Print a nest as C.

The code is scalar and free of branches, in `omp simd` loops. The C compiler vectorises those for whatever processor
and mix of types it meets. Every statement on a tile is already inside a loop over its lanes, except those on the
explicit vectors of `fuser.targets.c.vectors`.
"""

from __future__ import annotations

import functools
import itertools
import math
import textwrap
from importlib import resources

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.elementwise import ELEMENTWISE, pick
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.loops import expressions as e
from fuser.loops import ir
from fuser.loops.printer import FUNCTIONS, NestPrinter
from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula
from fuser.symbolic import sizes
from fuser.targets.c.microkernels import INLINE, headers_of, microkernels
from fuser.targets.c.scope import UNSEEN_ZERO
from fuser.targets.c.vectors import IN_REGISTER, VectorSpeller, lane_of
from fuser.targets.parameters import NAME, Parameters, unique_name

CACHE_LINE = 64
C_TYPES = {spelling.signature: spelling.c_memory for spelling in SPELLINGS.values()}
FUNCTION = """\
typedef struct {{ {fields} }} {name}_arguments;

static inline int {name}_run(fz_scratch *scratch, int64_t begin, int64_t end{declared}) {{
    int status = 0;
{body}
    return status;
}}

static int {name}_tasks(fz_scratch *scratch, const void *shared, int64_t begin, int64_t end) {{
    const {name}_arguments *a = shared;
    return {name}_run(scratch, begin, end{unpacked});
}}

int {name}(fz_threads threads{declared}) {{
    const {name}_arguments a = {{{names}}};
    return fz_parallel(threads, {tasks}, {work}, {name}_tasks, &a);
}}
"""


def print_c(nest: ir.Nest, kernel_name: str, comment: str) -> tuple[Code, tuple[Formula, ...]]:
    """The function, and the formulas that supply its arguments."""
    printer = _CPrinter(nest)
    printer.block(nest.body)
    tasks, work = (printer.parameters.size(size) for size in (nest.grid[0], nest.work))
    parameters, arguments = printer.parameters.signature()
    star = "*" if nest.may_alias else "*restrict "
    declared = [f"{C_TYPES[p.type.lstrip('*')]} {star if p.type[0] == '*' else ''}{p.name}" for p in parameters]
    function = FUNCTION.format(
        name=NAME,
        fields=" ".join(f"{each};" for each in declared),
        declared="".join(f", {each}" for each in declared),
        unpacked="".join(f", a->{parameter.name}" for parameter in parameters),
        names=", ".join(parameter.name for parameter in parameters),
        body="\n".join([*printer.preamble, *printer.lines]),
        tasks=tasks,
        work=work,
    )
    name = unique_name(f"{kernel_name}_{nest.label}", function)
    parts = [*map(header, printer.headers), textwrap.indent(comment, "// "), function.replace(NAME, name)]
    return Code(name, "cpu", "\n".join(parts), parameters, links=tuple(printer.links)), arguments


@functools.cache
def header(name: str) -> str:
    """It has an include guard, since several kernels' sources are joined into one library."""
    guard = f"FZ_{name.upper().replace('.', '_')}"
    text = resources.files(__package__).joinpath("include", name).read_text()
    return f"#ifndef {guard}\n#define {guard}\n{text}#endif\n"


def _concrete(dtype: e.ValueType) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.int64


def _type(value: e.Expr) -> str:
    return SPELLINGS[_concrete(value.dtype)].c


class _CPrinter(NestPrinter):
    def __init__(self, nest: ir.Nest) -> None:
        super().__init__(depth=1)
        self.nest, self.parameters = nest, Parameters(nest.index_bits)
        self.headers = dict.fromkeys(["math.h", "index.h", "threads.h"])
        self.links: dict[str, None] = {}
        self.preamble: list[str] = []
        self.arrays: set[e.Local] = set()
        self.in_vector_loop = False
        self.scratch: set[Buffer] = set()
        self.vectors = VectorSpeller(self.expression)

    def pointer(self, buffer: Buffer) -> str:
        return buffer.name if buffer in self.scratch else self.parameters.pointer(buffer, ("address", buffer.name))

    def statement(self, statement: ir.Stmt) -> None:
        text = self.expression
        match statement:
            case ir.Let() | ir.Declare() | ir.Assign() if statement.local.tile == IN_REGISTER:
                self.line(self.vectors.statement(statement))
            case ir.Write() if statement.tile == IN_REGISTER:
                self.line(self.vectors.write(statement))
            case ir.Fold(local, "sum", value, over) if over == IN_REGISTER:
                self.line(f"const float {local.name} = fz_sum_floats({self.vectors.vector(value)});")
            case ir.Let(local, value):
                self.line(f"const {_type(local)} {local.name} = {text(value)};")
            case ir.Declare(local, None):
                self.arrays.update([local] if local.tile else [])
                self.line(f"{_type(local)} {local.name}{''.join(f'[{axis.width}]' for axis in local.tile)};")
            case ir.Declare(local, initial) if initial is not None:
                self.line(f"{_type(local)} {local.name} = {text(initial)};")
            case ir.Assign(local, value):
                self.line(f"{text(local)} = {text(value)};")
            case ir.Fold():
                self.fold(statement)
            case ir.Write(buffer, offset, value, mask, _, kind):
                place, written = f"{self.pointer(buffer)}[{text(offset)}]", self.operand(value)
                if kind:
                    written = self.primitive(REDUCTIONS[kind].combine, [place, written], buffer.dtype, carried=True)
                self.line(f"{'' if mask is None else f'if ({text(mask)}) '}{place} = {written};")
            case ir.Ensure(condition, failure):
                holds, bit = self.operand(condition), 1 << self.nest.failures.index(failure)
                holds = f"fz_all({self.vectors.vector(condition)})" if condition.tile == IN_REGISTER else holds
                # Only a vector loop has to do without branches. Elsewhere one that is never taken costs less.
                branchless, branch = (
                    f"status |= {holds} ? 0 : {bit};",
                    f"if (__builtin_expect(!{holds}, 0)) status |= {bit};",
                )
                self.line(branchless if self.in_vector_loop else branch)
            case ir.Prefetch(buffer, offset):
                self.line(f"__builtin_prefetch({self.pointer(buffer)} + {self.operand(offset)});")
            case ir.Stage(target, pitch, source, offset, stride, rows, columns):
                self.headers["transpose.h"] = None
                block = f"&{self.pointer(source)}[{text(offset)}], {text(stride)}, {text(rows)}, {text(columns)}"
                tile = text(e.Address(target, statement.start))
                self.line(f"fz_transpose_{8 * target.dtype.itemsize}({tile}, {pitch}, {block});")
            case ir.Microkernel(name, dtype, arguments):
                self.headers |= dict.fromkeys(headers_of(name))
                self.links |= {} if name in INLINE else {microkernels(dtype, name): None}
                self.line(f"fz_{name}_{dtypes.short_name(dtype)}({', '.join(map(text, arguments))});")
            case ir.Scratch():
                self.with_scratch(statement)
            case ir.For(run=(taken, most)):
                self.loop_in_runs(statement, taken, most)
            case ir.For():
                self.loop(statement)
            case ir.When(condition, then, otherwise):
                with self.indented(f"if ({text(condition)}) {{", "" if otherwise else "}"):
                    self.block(then)
                if otherwise:
                    with self.indented("} else {", "}"):
                        self.block(otherwise)
            case _:
                raise NotImplementedError(f"C has no {type(statement).__name__}")

    def with_scratch(self, scratch: ir.Scratch) -> None:
        """Nested blocks on the heap are one allocation, which is then kept for the next call."""
        if scratch.on_stack:
            name, element = scratch.buffer.name, SPELLINGS[scratch.buffer.dtype].c_memory
            self.scratch.add(scratch.buffer)
            self.line(f"{element} {name}[{self.parameters.size(scratch.length)}] __attribute__((aligned(64)));")
            self.block(scratch.body)
            return
        nested, heap = [scratch], f"{scratch.buffer.name}_heap"
        while len(body := nested[-1].body) == 1 and isinstance(body[0], ir.Scratch) and not body[0].on_stack:
            nested.append(body[0])
        lines = (sizes.ceildiv(sizes.mul(each.length, each.buffer.dtype.itemsize), CACHE_LINE) for each in nested)
        starts = [self.parameters.size(each) for each in itertools.accumulate(lines, sizes.add, initial=0)]
        self.line(f"char *{heap} = fz_borrow(scratch, ({starts[-1]} + 1) * {CACHE_LINE});")
        with self.indented(f"if ({heap}) {{", "} else status = -1;"):
            for each, start in zip(nested, starts):
                self.scratch.add(each.buffer)
                element = SPELLINGS[each.buffer.dtype].c_memory
                self.line(f"{element} *restrict {each.buffer.name} = fz_cache_line({heap}, {start});")
            self.block(body)
            self.line(f"fz_give_back(scratch, {heap});")

    def loop_in_runs(self, loop: ir.For, taken: e.Local, most: int) -> None:
        counter = rest = self.expression(loop.counter)
        last, count = loop.digits[-1]
        with self.indented(
            f"for (int64_t {counter} = begin, {taken.name}; {counter} < end; {counter} += {taken.name}) {{", "}"
        ):
            for digit, divisor in ((digit, self.parameters.size(size)) for digit, size in reversed(loop.digits)):
                self.line(f"const int64_t {digit.name} = {rest} % {divisor};")
                rest = f"{rest} / {divisor}"
            left = f"fz_min(end - {counter}, {self.parameters.size(count)} - {last.name})"
            self.line(f"{taken.name} = fz_even_part({left}, {most});")
            self.block(loop.body)

    def loop(self, loop: ir.For) -> None:
        """Digits advance as an odometer's do, so that only the first point takes divisions."""
        counter, step = self.expression(loop.counter), self.expression(loop.step)
        is_parallel = loop.kind is ir.LoopKind.PARALLEL
        start, end = ("begin", "end") if is_parallel else (self.operand(loop.start), self.operand(loop.end))
        rest = start
        for digit, count in reversed(loop.digits):
            divisor = "" if start == "0" else self.parameters.size(sizes.maximum(count, 1))
            self.line(f"int64_t {digit.name} = {f'{rest} % {divisor}' if divisor else 0};")
            rest = f"{rest} / {divisor}"
        if loop.kind is ir.LoopKind.VECTOR:
            self.line("#pragma omp simd" + (" reduction(|:status)" if self.nest.failures else ""))
        if loop.kind is ir.LoopKind.UNROLLED:
            self.line("#pragma GCC unroll 8")
        advance = f"{counter}++" if step == "1" else f"{counter} += {step}"
        with self.indented(f"for (int64_t {counter} = {start}; {counter} < {end}; {advance}) {{", "}"):
            was_in_vector_loop = self.in_vector_loop
            self.in_vector_loop |= loop.kind is ir.LoopKind.VECTOR
            self.block(loop.body)
            self.in_vector_loop = was_in_vector_loop
            carry = ""
            for digit, count in loop.digits:
                name = digit.name
                carry = (
                    f"if (++{name} == {self.parameters.size(count)}) {{ {name} = 0; {carry} }}"
                    if carry
                    else f"{name}++;"
                )
            if carry:
                self.line(carry)

    def fold(self, fold: ir.Fold) -> None:
        """As a tree: each round combines the upper half of the lanes into the lower."""
        (axis,), tree, dtype = fold.over, f"{fold.local.name}_tree", _concrete(fold.local.dtype)
        combine = REDUCTIONS[fold.kind].combine
        self.line(f"{_type(fold.local)} {tree}[{axis.width}];")
        self.for_lanes(axis.width, f"{tree}[lane] = {self.expression(fold.value)};")
        for half in (axis.width >> level for level in range(1, axis.width.bit_length())):
            combined = self.primitive(combine, [f"{tree}[lane]", f"{tree}[lane + {half}]"], dtype, carried=True)
            self.for_lanes(half, f"{tree}[lane] = {combined};")
        self.line(f"const {_type(fold.local)} {fold.local.name} = {tree}[0];")

    def for_lanes(self, count: int, statement: str) -> None:
        self.line("#pragma omp simd")
        self.line(f"for (int64_t lane = 0; lane < {count}; lane++) {statement}")

    def expression(self, value: e.Expr) -> str:
        match value:
            case e.Local() if value.tile == IN_REGISTER:
                return lane_of(value)
            case e.MachineConstant(name) if value is UNSEEN_ZERO:
                self.preamble = [f"    const int64_t {name} = fz_unseen_zero();"]
                return name
            case e.MachineConstant(name):
                self.headers["vectors.h"] = None  # Every loop over explicit vectors steps by one of these.
                return name
            case e.Spread(scalar):
                return self.expression(scalar)
            case e.Lookup(table, code):
                return f"{self.operand(table)}[{self.operand(code)} & 15]"
            case e.Local(name):
                return f"{name}[lane]" if value in self.arrays else name
            case e.Extent(size):
                return self.parameters.size(size)
            case e.Lane():
                return "lane"
            case e.IndexOp(symbol, left, right) if symbol in FUNCTIONS:
                return f"fz_{symbol}({self.expression(left)}, {self.expression(right)})"
            case e.IndexOp():
                return self.infix(value)
            case e.Primitive(name, operands):
                dtype = _concrete(operands[-1].dtype)
                return self.primitive(name, list(map(self.operand, operands)), dtype, value.carried)
            case e.Read():
                return self.read(value)
            case e.Address(buffer, offset):
                return self.pointer(buffer) + ("" if e.number_of(offset) == 0 else f" + {self.operand(offset)}")
            case e.Convert():
                return self.convert(self.operand(value.value), value)
            case e.Literal(number, dtype):
                return _literal(number, dtype)
            case e.HostValue():
                return self.parameters.host_value(value)
            case e.Divide(numerator, int(divisor)):
                return f"(int64_t)((uint64_t){self.operand(numerator)} / {divisor})"
            case e.Divide(numerator, divisor):
                return f"fz_divide({self.expression(numerator)}, {self.parameters.reciprocal(divisor)})"
        raise NotImplementedError(f"C has no {type(value).__name__}")

    def primitive(self, name: str, operands: list[str], dtype: torch.dtype, carried: bool = False) -> str:
        row = ELEMENTWISE[name]
        self.headers |= dict.fromkeys(row.c_headers)
        template = pick(row.c_carried if carried and row.c_carried else row.c, dtype)
        return template.format(*operands, f="f" if dtype == torch.float32 else "", t=dtypes.short_name(dtype))

    def read(self, read: e.Read) -> str:
        pointer, truth = self.pointer(read.buffer), " != 0" if read.dtype == torch.bool else ""
        if read.mask is None:
            return f"{pointer}[{self.expression(read.offset)}]{truth}"
        mask = self.operand(read.mask)
        if read.clamped:  # An empty tensor has no element 0, and its pointer is null.
            stand_in = f"(const {SPELLINGS[read.buffer.dtype].c_memory} *)&fz_nothing"
            return f"({pointer} ? {pointer} : {stand_in})[{self.operand(read.offset)} & -(int64_t){mask}]{truth}"
        other = "0" if read.other is None else self.operand(read.other)
        return f"{mask} ? {pointer}[{self.expression(read.offset)}]{truth} : {other}"

    def convert(self, text: str, convert: e.Convert) -> str:
        source, target = _concrete(convert.value.dtype), _concrete(convert.dtype)
        if source == target or (convert.keeps_bits and target.itemsize == 1):
            return text
        if convert.keeps_bits:
            return f"fzm_float({text})" if target == torch.float32 else f"(int32_t)fzm_bits({text})"
        if source in dtypes.HALVES:
            return f"fz_from_{dtypes.short_name(source)}({text})"
        if target in dtypes.HALVES:
            return f"fz_to_{dtypes.short_name(target)}({text})"
        return f"{text} != 0" if target == torch.bool else f"({SPELLINGS[target].c}){text}"


def _literal(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return "INT64_MIN" if number == -(1 << 63) else str(int(number))
    suffix = "" if dtype == torch.float64 else "f"
    if math.isfinite(number):
        text = f"{float(number)!r}{suffix}"
    else:
        text = (
            f'__builtin_nan{suffix}("")'
            if math.isnan(number)
            else f"{'-' if number < 0 else ''}__builtin_inf{suffix}()"
        )
    return f"fz_to_{dtypes.short_name(dtype)}({text})" if dtype in dtypes.HALVES else text
