"""A nest as text, for people. A type is followed by its tile's axes, as in `f32[r, lane]`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.graph.primitives.dtypes import short_name
from fuser.loops import expressions as e
from fuser.loops import ir
from fuser.loops.printer import FUNCTIONS, NestPrinter
from fuser.runtime.program import formula
from fuser.symbolic.sizes import show


def text_of(nest: ir.Nest) -> str:
    printer = _TextPrinter()
    with printer.indented(f"nest {nest.label}, with {nest.index_bits}-bit indices:"):
        printer.block(nest.body)
    return "\n".join(printer.lines)


def first_line(statement: ir.Stmt) -> str:
    printer = _TextPrinter()
    printer.statement(statement)
    return printer.lines[0]


def _axes(tile: e.Tile) -> str:
    return ", ".join(axis.name for axis in sorted(tile, key=lambda axis: axis.position))


def _type(value: e.Expr) -> str:
    name = short_name(value.dtype) if isinstance(value.dtype, torch.dtype) else "index"
    return f"{name}[{_axes(value.tile)}]" if value.tile else name


def _declared(locals: Sequence[e.Local]) -> str:
    return ", ".join(f"{each.name}: {_type(each)}" for each in locals)


class _TextPrinter(NestPrinter):
    def statement(self, statement: ir.Stmt) -> None:
        text = self.expression
        match statement:
            case ir.Let(local, value):
                self.line(f"{local.name}: {_type(local)} = {text(value)}")
            case ir.Declare(local, initial):
                self.line(f"var {local.name}: {_type(local)}" + ("" if initial is None else f" = {text(initial)}"))
            case ir.Assign(local, value):
                self.line(f"{local.name} <- {text(value)}")
            case ir.Fold(local, kind, value, over):
                self.line(f"{local.name}: {_type(local)} = {kind} of {text(value)} over {_axes(over)}")
            case ir.Combine(locals, values, over, parameters, body, results):
                terms, given = (", ".join(map(text, each)) for each in (values, parameters))
                with self.indented(f"{_declared(locals)} = running {terms} over {_axes(over)}, combining {given} by:"):
                    self.block(body)
                    self.line(", ".join(map(text, results)))
            case ir.Order(locals, value, mask, over, descending):
                way = "down" if descending else "up"
                self.line(f"{_declared(locals)} = {text(value)}{self._where(mask)} sorted {way} over {over.name}")
            case ir.Write(buffer, offset, value, mask, _, kind, atomic):
                how = " ".join(word for word in ("atomic" if atomic else "", kind, "<-") if word)
                self.line(f"{buffer.name}[{text(offset)}] {how} {text(value)}{self._where(mask)}")
            case ir.Ensure(condition, failure):
                self.line(f"ensure {text(condition)} or raise {failure.exception}")
            case ir.Barrier():
                self.line("barrier")
            case ir.Prefetch(buffer, offset):
                self.line(f"prefetch {buffer.name}[{text(offset)}]")
            case ir.Stage(target, _, source, offset, stride, rows, columns):
                shape = f"{text(rows)} rows, {text(columns)} columns {text(stride)} apart"
                start = "" if e.number_of(statement.start) == 0 else f"[{text(statement.start)}]"
                self.line(f"stage {source.name}[{text(offset)}] in {target.name}{start}: {shape}")
            case ir.Microkernel(name, dtype, arguments):
                self.line(f"{name}<{short_name(dtype)}>({', '.join(map(text, arguments))})")
            case ir.Scratch(buffer, length, _, body):
                with self.indented(f"with scratch {buffer.name}: {short_name(buffer.dtype)} x {show(length)}:"):
                    self.block(body)
            case ir.For():
                with self.indented(self._head(statement)):
                    self.block(statement.body)
            case ir.When(condition, then, otherwise):
                with self.indented(f"if {text(condition)}:"):
                    self.block(then)
                if otherwise:
                    with self.indented("else:"):
                        self.block(otherwise)

    def _head(self, loop: ir.For) -> str:
        counter = loop.counter.name if isinstance(loop.counter, e.Local) else f"lane of {loop.counter.axis.name}"
        head = f"{loop.kind.value} {counter} in {self.expression(loop.start)} .. {self.expression(loop.end)}"
        if e.number_of(loop.step) != 1:
            head += f" by {self.expression(loop.step)}"
        if loop.digits:
            head += " as (" + ", ".join(f"{digit.name} < {show(count)}" for digit, count in loop.digits) + ")"
        if loop.run:
            head += f", in runs of {loop.run[0].name} <= {loop.run[1]}"
        if loop.stages > 1:
            head += f", in {loop.stages} stages"
        if carried := loop.carried:
            head += ", carrying " + ", ".join(variable.name for variable in carried)
        return head + ":"

    def _where(self, mask: e.Expr | None) -> str:
        return "" if mask is None else f" where {self.expression(mask)}"

    def expression(self, value: e.Expr) -> str:
        operands = ", ".join(map(self.expression, value.operands)) if not isinstance(value, e.Read) else ""
        match value:
            case e.Local(name) | e.MachineConstant(name):
                return name
            case e.Literal(number):
                return repr(number)
            case e.Extent(size):
                return f"({show(size)})" if " " in show(size) else show(size)
            case e.HostValue(supplied):
                return f"host({formula.to_python(supplied)})"
            case e.Lane(axis):
                return f"lanes({axis.name}, {axis.width})"
            case e.IndexOp(symbol):
                return f"{symbol}({operands})" if symbol in FUNCTIONS else self.infix(value)
            case e.Divide(numerator, divisor):
                return f"{self.operand(numerator)} // {self.expression(e.Extent(divisor))}"
            case e.Primitive(name):
                return f"{name}({operands})"
            case e.Convert():
                return f"{'bits_as_' if value.keeps_bits else ''}{_type(value).partition('[')[0]}({operands})"
            case e.Address(buffer):
                return f"&{buffer.name}[{operands}]"
            case e.Lookup() | e.Spread():
                return f"{type(value).__name__.lower()}({operands})"
            case e.Prefix(kind, _, over):
                return f"running {kind} of {operands} over {_axes(over)}"
            case e.HalfOfTile(_, axis, half, is_second):
                return f"{'second' if is_second else 'first'} half of {operands} along {axis.name}, as {half.name}"
            case e.Expanded(_, tile):
                return f"{operands} over {_axes(tile)}"
            case e.BitField(_, flipped, shift, mask, dtype):
                return f"{short_name(dtype)}({value.bias_in(dtype)} + (({operands} ^ {flipped}) >> {shift} & {mask}))"
            case e.Dot(left, right, _, _, addend, tf32):
                a, b = (f"{self.operand(m.value)}[{_axes(m.rows)}; {_axes(m.columns)}]" for m in (left, right))
                product = f"dot({a}, {b}{', tf32' if tf32 else ''})"
                return product if addend is None else f"{self.operand(addend)} + {product}"
        assert isinstance(value, e.Read)
        other = "" if value.other is None else f" else {self.expression(value.other)}"
        return f"{value.buffer.name}[{self.expression(value.offset)}]{self._where(value.mask)}{other}"
