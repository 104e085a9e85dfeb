"""Print a nest as Triton.

A scalar is printed as one. Any other value has all the dimensions of the nest's tiles, with size 1 in those that it
does not vary along, so that Triton's broadcasting lines values up.
"""

from __future__ import annotations

import math
import textwrap
from typing import NamedTuple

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
from fuser.targets.parameters import NAME, Parameters, unique_name
from fuser.targets.triton import bit_fields, sorting

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
ATOMICS = {"sum": "add", "max": "max", "min": "min"}
# These are held as bytes, and have their own types only on their way to `tl.dot` or to a conversion.
FLOAT8: dict[e.ValueType, str] = {torch.float8_e4m3fn: "tl.float8e4nv", torch.float8_e5m2: "tl.float8e5"}
# A pair of bfloat16s whose low half is zero is a float32. Converting a single one is a slower instruction.
ROUND_TO_BFLOAT16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
DIVIDE = """@triton.jit
def divide{bits}(n, multiplier, shift):
    n = n.to(tl.uint{bits})
    return ((tl.umulhi(n, multiplier.to(tl.uint{bits})) + n) >> shift.to(tl.uint{bits})).to(tl.int{bits})
"""
# A device assert ends the process's use of the GPU. So where there is a place for it, a failure only leaves a mark.
# `tl.store` would want a layout of its own for that, and get it through shared memory.
REPORT = """@triton.jit
def reported(holds, place):
    mark: tl.constexpr = "{ .reg .pred p; setp.ne.u64 p, $1, 0; mov.u32 $0, 1; @p st.global.u32 [$1], $0; }"
    tl.inline_asm_elementwise(mark, "=r,l", [tl.where(holds, 0, place)], tl.int32, is_pure=False, pack=1)
    return holds | (place != 0)
"""


class Dialect(NamedTuple):
    target: str  # "interpreter", or a GPU such as "sm_90"
    reports: bool = False  # A failure is reported in memory, if the host gives it a place: see `Failure.report`.


def print_triton(
    nest: ir.Nest, kernel_name: str, comment: str, dialect: Dialect, warps: int
) -> tuple[Code, tuple[Formula, ...]]:
    """The function, and the formulas that supply its arguments."""
    printer = _TritonPrinter(nest, dialect)
    printer.block(nest.body)
    parameters, arguments = printer.parameters.signature()
    head = f"@triton.jit\ndef {NAME}({', '.join(parameter.name for parameter in parameters)}):"
    source = "\n\n".join([IMPORTS, *printer.helpers, "\n".join([head, *(printer.lines or ["    pass"]), ""])])
    name = unique_name(f"{kernel_name}_{nest.label}", source, parameters, warps)
    source = f"{textwrap.indent(comment, '# ')}\n{source.replace(NAME, name)}"
    return Code(name, dialect.target, source, parameters, warps, asserts=bool(nest.failures)), arguments


class _TritonPrinter(NestPrinter):
    def __init__(self, nest: ir.Nest, dialect: Dialect) -> None:
        super().__init__(depth=1)
        self.has_ptx, self.reports = dialect.target != "interpreter", dialect.reports
        self.nest, self.dialect, self.parameters = nest, dialect, Parameters(nest.index_bits)
        self.index_type = torch.int64 if nest.index_bits == 64 else torch.int32
        self.helpers: dict[str, None] = {}
        self.grid_axes = 0

    def concrete(self, dtype: e.ValueType) -> torch.dtype:
        return dtype if isinstance(dtype, torch.dtype) else self.index_type

    def type(self, dtype: e.ValueType) -> str:
        return SPELLINGS[self.concrete(dtype)].triton

    def as_index(self, int32: str) -> str:
        return int32 if self.index_type == torch.int32 else f"{int32}.to(tl.int64)"

    def shape(self, tile: e.Tile) -> list[int]:
        widths = {axis.position: axis.width for axis in tile}
        rank = max((axis.rank for axis in tile), default=0) or self.nest.rank
        return [widths.get(position, 1) for position in range(rank)]

    def tensor(self, value: e.Expr) -> str:
        """Something that has methods, which a bare number does not."""
        number = e.number_of(value)
        is_bare = number is not None and abs(number) < 1 << 31
        return f"tl.full((), {number}, {self.type(e.INDEX)})" if is_bare else self.operand(value)

    def spread(self, value: e.Expr, tile: e.Tile) -> str:
        """With all the lanes of `tile`."""
        return (
            self.expression(value)
            if value.tile == tile
            else f"tl.broadcast_to({self.tensor(value)}, {self.shape(tile)})"
        )

    def statement(self, statement: ir.Stmt) -> None:
        match statement:
            case ir.Let(local, value):
                self.line(f"{local.name} = {self.expression(value)}")
            case ir.Declare(local, value) | ir.Assign(local, value) if value is not None:
                self.line(f"{local.name} = {self.spread(value, local.tile)}")
            case ir.Fold():
                self.line(f"{statement.local.name} = {self.fold(statement)}")
            case ir.Combine():
                self.combine(statement)
            case ir.Order(locals, value, mask, over, descending):
                name, functions = sorting.function_for(self.concrete(value.dtype), descending)
                self.helpers |= dict.fromkeys(functions)
                exists = "True" if mask is None else self.expression(mask)
                given = f"{self.spread(value, locals[0].tile)}, {exists}, {over.width.bit_length() - 1}"
                self.line(f"{', '.join(each.name for each in locals)} = {name}({given})")
            case ir.Write(buffer, offset, value, mask, tile, kind):
                written = (
                    f"{self.operand(value)}.to(tl.uint8)" if buffer.dtype == torch.bool else self.expression(value)
                )
                arguments = f"{self.address(buffer, offset, tile)}, {written}{self.optional(mask)}"
                self.line(
                    f'tl.atomic_{ATOMICS[kind]}({arguments}, sem="relaxed")' if kind else f"tl.store({arguments})"
                )
            case ir.Ensure(condition, failure) if self.reports:
                self.helpers[REPORT] = None
                place = self.parameters.host_value(e.HostValue(failure.report, torch.int64))
                self.line(f"tl.device_assert(reported({self.tensor(condition)}, {place}), {failure.message!r})")
            case ir.Ensure(condition, failure):
                self.line(f"tl.device_assert({self.expression(condition)}, {failure.message!r})")
            case ir.Barrier():
                self.line("tl.debug_barrier()")
            case ir.For(ir.LoopKind.PARALLEL, e.Local(name)):
                self.line(f"{name} = {self.as_index(f'tl.program_id({self.grid_axes})')}")
                self.grid_axes += 1
                self.loop_body(statement, name)
            case ir.For(ir.LoopKind.SERIAL, e.Local(name), start, end, step):
                bounds, stages = ", ".join(map(self.expression, (start, end, step))), statement.stages
                counted = f"tl.range({bounds}, num_stages={stages})" if stages > 1 else f"range({bounds})"
                with self.indented(f"for {name}_ in {counted}:"):
                    self.line(f"{name} = tl.cast({name}_, {self.type(e.INDEX)})")  # A loop's own counter is no tensor.
                    self.loop_body(statement, name)
            case ir.When(condition, then, otherwise):
                with self.indented(f"if {self.expression(condition)}:"):
                    self.block(then)
                if otherwise:
                    with self.indented("else:"):
                        self.block(otherwise)
            case _:
                raise NotImplementedError(f"Triton has no {type(statement).__name__} of this kind")

    def loop_body(self, loop: ir.For, counter: str) -> None:
        rest = counter
        for digit, count in reversed(loop.digits[1:]):
            self.line(f"{digit.name} = {rest} % {self.parameters.size(count)}")
            rest = f"{rest} // {self.parameters.size(count)}"
        for digit, _ in loop.digits[:1]:
            self.line(f"{digit.name} = {rest}")
        self.block(loop.body)

    def optional(self, argument: e.Expr | None) -> str:
        return "" if argument is None else f", {self.expression(argument)}"

    def address(self, buffer: Buffer, offset: e.Expr, tile: e.Tile) -> str:
        pointer = self.parameters.pointer(buffer, buffer.name, buffer in self.nest.aligned)
        pointer = pointer if e.number_of(offset) == 0 else f"{pointer} + {self.operand(offset)}"
        return pointer if offset.tile == tile else f"tl.broadcast_to({pointer}, {self.shape(tile)})"

    def fold(self, fold: ir.Fold) -> str:
        """The last dimension goes first, since a thread holds that one. A scalar result has no dimension left."""
        text, is_scalar = self.spread(fold.value, fold.value.tile | fold.over), not fold.local.tile
        if is_scalar and len(fold.over) > 1 and fold.local.dtype is e.INDEX:
            # Indices may be combined in any order. So each thread reduces all that it holds, and threads meet once.
            return f"tl.reduce({text}, None, {self.combiner(fold.kind, fold.local.dtype)})"
        positions = range(self.nest.rank) if is_scalar else sorted(axis.position for axis in fold.over)
        keep = "" if is_scalar else ", keep_dims=True"
        for position in reversed(positions):
            if fold.kind == "sum":
                text = f"tl.sum({text}, {position}{keep})"
            else:
                text = f"tl.reduce({text}, {position}, {self.combiner(fold.kind, fold.local.dtype)}{keep})"
        return text

    def combiner(self, kind: str, dtype: e.ValueType) -> str:
        """Triton's own maximum and minimum drop NaN."""
        name = f"{kind}_{dtypes.short_name(self.concrete(dtype))}"
        result = self.primitive(REDUCTIONS[kind].combine, ["a", "b"], self.concrete(dtype))
        self.helpers[f"@triton.jit\ndef {name}(a, b):\n    return {result}\n"] = None
        return name

    def expression(self, value: e.Expr) -> str:
        match value:
            case e.Local(name):
                return name
            case e.Extent(size):
                return self.parameters.size(size)
            case e.IndexOp(symbol, left, right) if symbol in FUNCTIONS:
                return f"tl.{symbol}imum({self.expression(left)}, {self.expression(right)})"
            case e.IndexOp():
                return self.infix(value)
            case e.Primitive(name, operands, rough):
                return self.primitive(name, list(map(self.operand, operands)), self.concrete(operands[-1].dtype), rough)
            case e.Read():
                return self.read(value) + (" != 0" if value.dtype == torch.bool else "")
            case e.Convert(e.Convert(source, torch.bfloat16, False), torch.float32) if self.has_ptx:
                return _ptx(ROUND_TO_BFLOAT16, self.operand(source))
            case e.Convert(source, dtype, keeps_bits):
                if self.concrete(source.dtype) == self.concrete(dtype) or (
                    keeps_bits and self.concrete(dtype).itemsize == 1
                ):
                    return self.tensor(source)
                if dtype == torch.bool:
                    return f"{self.tensor(source)} != 0"
                if source.dtype in FLOAT8:
                    return f"{self.tensor(source)}.to({FLOAT8[source.dtype]}, bitcast=True).to({self.type(dtype)})"
                return f"{self.tensor(source)}.to({self.type(dtype)}{', bitcast=True' if keeps_bits else ''})"
            case e.Literal(number, dtype):
                return _literal(number, dtype)
            case e.HostValue():
                return self.parameters.host_value(value)
            case e.Lane(axis):
                rank = axis.rank or self.nest.rank
                subscripts = ", ".join(":" if each == axis.position else "None" for each in range(rank))
                return self.as_index(f"tl.arange(0, {axis.width})") + (f"[{subscripts}]" if rank > 1 else "")
            case e.Divide():
                return self.divide(value)
            case e.HalfOfTile():
                return self.half(value)
            case e.Expanded(whole, tile):
                own, rank = len(self.shape(whole.tile)), len(self.shape(tile))
                return f"{self.operand(whole)}[{', '.join([':'] * own + ['None'] * (rank - own))}]"
            case e.BitField():
                fills_a_word = math.prod(axis.width for axis in value.tile) >= 4
                name, function = bit_fields.function_for(value, in_assembly=self.has_ptx and fills_a_word)
                self.helpers[function] = None
                return f"{name}({self.tensor(value.byte)})"
            case e.Dot():
                return self.dot(value)
        assert isinstance(value, e.Prefix)
        return self.prefix(value)

    def read(self, read: e.Read) -> str:
        """A tile with no last dimension is loaded without it. Otherwise Triton repeats each load for a whole vector."""
        pointer, shape = self.address(read.buffer, read.offset, read.tile), self.shape(read.tile)
        if not read.tile or shape[-1] > 1:
            return f"tl.load({pointer}{self.optional(read.mask)}{self.optional(read.other)})"
        shorter, others = shape[:-1], read.operands[1:]
        arguments = [f"tl.reshape({pointer}, {shorter})"]
        arguments += [
            f"tl.reshape({self.spread(each, read.tile)}, {shorter})" if each.tile else self.expression(each)
            for each in others
        ]
        return f"tl.expand_dims(tl.load({', '.join(arguments)}), {len(shorter)})"

    def primitive(self, name: str, operands: list[str], dtype: torch.dtype, rough: bool = False) -> str:
        row = ELEMENTWISE[name]
        if row.triton_helper:
            self.helpers[row.triton_helper] = None
        if rough and dtype == torch.float32 and row.rough_ptx and self.has_ptx:
            return _ptx(f"{row.rough_ptx} $0, $1;", operands[0])
        cheaper = row.rough_triton if rough and dtype == torch.float32 else None
        return (cheaper or pick(row.triton, dtype)).format(*operands)

    def divide(self, divide: e.Divide) -> str:
        """Unsigned, a division needs no correction for a sign."""
        numerator, bits = self.tensor(divide.numerator), self.nest.index_bits
        if isinstance(divide.divisor, int) and divide.divisor < 1 << 31:
            return f"({numerator}.to(tl.uint{bits}) // {divide.divisor}).to(tl.int{bits})"
        self.helpers[DIVIDE.format(bits=bits)] = None
        return f"divide{bits}({numerator}, {self.parameters.reciprocal(divide.divisor)})"

    def half(self, half: e.HalfOfTile) -> str:
        """Triton splits only a last dimension of size 2."""
        shape, at = self.shape(half.tile), half.axis.position
        order = [*range(at), *range(at + 1, len(shape) + 1), at]
        both = f"tl.reshape({self.expression(half.value)}, {[*shape[:at], 2, *shape[at:]]})"
        return f"tl.split(tl.permute({both}, {order}))[{int(half.is_second)}]"

    def dot(self, dot: e.Dot) -> str:
        arguments, dtype = [self.matrix(dot.left), self.matrix(dot.right)], dot.left.value.dtype
        if dot.addend is not None:
            arguments.append(self.spread(dot.addend, dot.tile))
        if dtype in (torch.float32, torch.float64):
            arguments.append(f'input_precision="{"tf32" if dot.tf32 else "ieee"}"')
        if dtype in FLOAT8:  # An H100 sums these in about 14 bits, so each tile's sum is added to the rest in float32.
            arguments.append(f"max_num_imprecise_acc={dot.left.shape[1]}")
        return f"tl.dot({', '.join(arguments)}, out_dtype={self.type(dot.dtype)})"

    def matrix(self, matrix: e.Matrix) -> str:
        tile, dtype = matrix.rows | matrix.columns, self.concrete(matrix.value.dtype)
        text = self.operand(matrix.value) if matrix.value.tile == tile else self.spread(matrix.value, tile)
        is_transposed = min(tile, key=lambda axis: axis.position) in matrix.columns
        if len(self.shape(tile)) > 2:
            text = f"tl.reshape({text}, {list(matrix.shape[::-1] if is_transposed else matrix.shape)})"
        if dtype in FLOAT8:
            text = f"{text}.to({FLOAT8[dtype]}, bitcast=True)"
        return f"tl.trans({text})" if is_transposed else text

    def joined(self, value: e.Expr, tile: e.Tile, over: e.Tile) -> tuple[str, int]:
        """Triton scans one dimension, so the axes are joined into one. Its position comes second."""
        first, last = (extreme(axis.position for axis in over) for extreme in (min, max))
        shape = self.shape(tile)
        joined = [*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]]
        return f"tl.reshape({self.spread(value, tile)}, {joined})", first

    def prefix(self, prefix: e.Prefix) -> str:
        (terms, position), shape = self.joined(prefix.value, prefix.tile, prefix.over), self.shape(prefix.tile)
        scanned = f"tl.associative_scan({terms}, {position}, {self.combiner(prefix.kind, prefix.dtype)})"
        return f"tl.reshape({scanned}, {shape})"

    def combine(self, combine: ir.Combine) -> None:
        inner, tile = _TritonPrinter(self.nest, self.dialect), combine.locals[0].tile
        inner.block(combine.body)
        inner.line(f"return {', '.join(map(inner.tensor, combine.results))}")
        head = f"def {NAME}({', '.join(each.name for each in combine.parameters)}):"
        name = unique_name("combine", function := "\n".join(["@triton.jit", head, *inner.lines, ""]))
        self.helpers |= {**inner.helpers, function.replace(NAME, name): None}
        terms, positions = zip(*(self.joined(value, tile, combine.over) for value in combine.values))
        given = terms[0] if len(terms) == 1 else f"({', '.join(terms)})"
        names = [each.name for each in combine.locals]
        self.line(f"{', '.join(names)} = tl.associative_scan({given}, {positions[0]}, {name})")
        for each in names:
            self.line(f"{each} = tl.reshape({each}, {self.shape(tile)})")


def _ptx(instruction: str, operand: str) -> str:
    """From float32 to float32."""
    return f'tl.inline_asm_elementwise("{instruction}", "=f,f", [{operand}], tl.float32, True, 1)'


def _literal(number: float, dtype: torch.dtype) -> str:
    spelled = SPELLINGS[dtype].triton
    if number == 0 and math.copysign(1, number) < 0:  # Triton reads -0.0 as 0.0.
        return f"tl.full((), -{1 << 31}, tl.int32).to(tl.float32, bitcast=True).to({spelled})"
    text = repr(int(number) if dtype == torch.bool else number) if math.isfinite(number) else f'float("{number}")'
    return (
        f"tl.full((), {text}, tl.float32).to({spelled})"
        if dtype in dtypes.HALVES
        else f"tl.full((), {text}, {spelled})"
    )
