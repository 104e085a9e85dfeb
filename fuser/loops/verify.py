"""Check that a nest is well formed. The tests run this on every nest that a schedule builds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.loops import expressions as e
from fuser.loops import ir
from fuser.loops.text import first_line, text_of
from fuser.runtime.errors import CompilerError


def verify_nest(nest: ir.Nest) -> None:
    """Raises a `CompilerError` that shows the first statement with a fault."""
    _NestVerifier(nest).block(nest.body, _Surroundings(set(), set(), frozenset()))


@dataclass
class _Surroundings:
    visible: set[e.Local]
    variables: set[e.Local]
    scratch: frozenset[Buffer]
    single_lane: e.Tile = e.SCALAR  # the axes whose lanes an enclosing loop takes one at a time
    is_in_serial_code: bool = False


class _NestVerifier:
    def __init__(self, nest: ir.Nest) -> None:
        self.nest = nest
        self.names: set[str] = set()

    def block(self, statements: Sequence[ir.Stmt], outer: _Surroundings) -> None:
        here = replace(outer, visible=set(outer.visible), variables=set(outer.variables))
        for statement in statements:
            if fault := next(self.faults(statement, here), None):
                raise CompilerError(f"in `{first_line(statement)}`, {fault}\n{text_of(self.nest)}")
            if isinstance(statement, ir.Let | ir.Declare | ir.Fold):
                here.visible.add(statement.local)
            if isinstance(statement, ir.Combine | ir.Order):
                here.visible.update(statement.locals)
            if isinstance(statement, ir.Combine):
                self.block(statement.body, _Surroundings(set(statement.parameters), set(), frozenset()))
            if isinstance(statement, ir.Declare):
                here.variables.add(statement.local)
            for block in ir.blocks_of(statement):
                self.block(block, _inside(statement, here))

    def faults(self, statement: ir.Stmt, here: _Surroundings) -> Iterator[str]:
        for operand in ir.operands_of(statement):
            yield from self.expression_faults(operand, here)
        for local in _defined_by(statement):
            if local.name in self.names:
                yield f"{local.name} is defined twice"
            self.names.add(local.name)
        match statement:
            case ir.Let(local, value) | ir.Declare(local, value) | ir.Assign(local, value) if value is not None:
                if isinstance(statement, ir.Assign) and local not in here.variables:
                    yield f"{local.name} is not a variable in scope"
                if value.dtype != local.dtype:
                    yield "the value's type is not the name's"
                if not value.tile - here.single_lane <= local.tile:
                    yield f"the value has lanes that {local.name} lacks"
            case ir.Fold(local, kind, value, over):
                if kind not in REDUCTIONS or local.dtype != value.dtype or local.tile != value.tile - over:
                    yield "the result is not that reduction of the value"
                if over & here.single_lane:
                    yield "it reduces over lanes of which only one is at hand"
                yield from self.tile_faults(value.tile | over)
            case ir.Combine(locals, values, over, _, _, results):
                if not [x.dtype for x in locals] == [x.dtype for x in values] == [x.dtype for x in results]:
                    yield "its terms, its function's results and its own differ in type"
                if any(each.tile != over.union(*(value.tile for value in values)) for each in locals):
                    yield "a result lacks some of its terms' lanes"
            case ir.Write(buffer, offset, value, mask):
                yield from _access_faults(buffer, offset, mask, (*self.nest.writes, *here.scratch))
                if value.dtype != buffer.dtype:
                    yield f"the value's type is not that of {buffer.name}"
                yield from self.tile_faults(statement.tile)
            case ir.Ensure(condition, failure) if condition.dtype != torch.bool or failure not in self.nest.failures:
                yield "it needs a truth value, and a failure that the nest lists"
            case ir.Stage(target, _, source) if target not in here.scratch or source not in (
                *self.nest.reads,
                *here.scratch,
            ):
                yield "it must copy one of the nest's operands to scratch memory"
            case ir.When(condition) if condition.dtype != torch.bool or condition.tile - here.single_lane:
                yield "the condition is not a single truth value"
            case ir.For(kind, _, start, end, step):
                if any(bound.dtype is not e.INDEX or bound.tile - here.single_lane for bound in (start, end, step)):
                    yield "a bound is not a single index"
                if kind is ir.LoopKind.PARALLEL and here.is_in_serial_code:
                    yield "a parallel loop lies inside a branch or a serial loop"
                if kind in (ir.LoopKind.VECTOR, ir.LoopKind.PARALLEL) and any(
                    not statement.counter.tile & v.tile for v in statement.carried
                ):
                    yield "its iterations are not independent: they assign the same variable"

    def expression_faults(self, value: e.Expr, here: _Surroundings) -> Iterator[str]:
        for operand in value.operands:
            yield from self.expression_faults(operand, here)
        yield from self.tile_faults(value.tile)
        types = [operand.dtype for operand in value.operands]
        match value:
            case e.Local(name) if value not in here.visible:
                yield f"{name} is not in scope"
            case e.IndexOp(symbol) if types not in ([e.INDEX] * 2, [torch.bool] * 2):
                yield f"`{symbol}` needs two indices or two masks"
            case e.Divide() if types != [e.INDEX]:
                yield "only an index can be divided"
            case e.Primitive(name):
                is_select = name == "select"
                if len(types) != ELEMENTWISE[name].arity or len(set(types[is_select:])) != 1:
                    yield f"{name} has the wrong number of operands, or their types differ"
                if is_select and types[0] != torch.bool:
                    yield "select needs a truth value first"
            case e.Address(buffer, offset):
                yield from _access_faults(buffer, offset, None, (*self.nest.reads, *self.nest.writes, *here.scratch))
            case e.Read(buffer, offset, mask):
                yield from _access_faults(buffer, offset, mask, (*self.nest.reads, *here.scratch))
            case e.HalfOfTile(whole, axis, half):
                if axis not in whole.tile or (axis.width, axis.position) != (2 * half.width, half.position):
                    yield f"{half.name} is not half of one of the value's axes"
            case e.Expanded(whole, tile):
                if {(axis.position, axis.width) for axis in tile} != {(a.position, a.width) for a in whole.tile}:
                    yield "an expanded tile must keep its dimensions"
            case e.BitField(byte, _, shift, mask, dtype):
                if byte.dtype not in (torch.uint8, torch.int8) or mask >= min(value.bias_in(dtype), 256 >> shift):
                    yield "a bit field must lie in a byte, and fit the fraction of its type"
            case e.Dot():
                yield from self.dot_faults(value)

    def dot_faults(self, dot: e.Dot) -> Iterator[str]:
        for matrix in (dot.left, dot.right):
            yield from self.tile_faults(matrix.rows | matrix.columns)
            if matrix.rows & matrix.columns or not matrix.value.tile <= matrix.rows | matrix.columns:
                yield "each axis of a product's operand must be among either its rows or its columns"
        (rows, depth), result = dot.left.shape, (dot.rows, dot.columns)
        if (rows, dot.right.shape) != (dot.rows.width, (depth, dot.columns.width)):
            yield "the widths of a product's operands and result do not agree"
        if [(axis.position, axis.rank or self.nest.rank) for axis in result] != [(0, 2), (1, 2)]:
            yield "a product's result must have two dimensions, its rows and then its columns"
        if dot.left.value.dtype != dot.right.value.dtype:
            yield "a product's operands differ in type"
        if dot.addend is not None and (dot.addend.dtype != dot.dtype or not dot.addend.tile <= dot.tile):
            yield "a product's addend must have its type, and no other axes"

    def tile_faults(self, tile: e.Tile) -> Iterator[str]:
        positions, ranks = {axis.position for axis in tile}, {axis.rank or self.nest.rank for axis in tile}
        if len(ranks) > 1:
            yield "a tile's axes disagree on how many dimensions it has"
        elif len(positions) < len(tile) or any(position >= min(ranks) for position in positions):
            yield "a tile's axes do not each have a dimension of their own"


def _access_faults(buffer: Buffer, offset: e.Expr, mask: e.Expr | None, allowed: Sequence[Buffer]) -> Iterator[str]:
    if buffer not in allowed:
        yield f"{buffer.name} is neither listed by the nest nor scratch memory in scope"
    if offset.dtype is not e.INDEX or (mask is not None and mask.dtype != torch.bool):
        yield "an access needs an index, and a mask of truth values"


def _defined_by(statement: ir.Stmt) -> list[e.Local]:
    if isinstance(statement, ir.For):
        counters = [statement.counter, *(digit for digit, _ in statement.digits), *(statement.run or ())]
        return [counter for counter in counters if isinstance(counter, e.Local)]
    if isinstance(statement, ir.Combine | ir.Order):
        return list(statement.locals)
    return [statement.local] if isinstance(statement, ir.Let | ir.Declare | ir.Fold) else []


def _inside(statement: ir.Stmt, here: _Surroundings) -> _Surroundings:
    match statement:
        case ir.Scratch(buffer):
            return replace(here, scratch=here.scratch | {buffer})
        case ir.For(kind, counter):
            return replace(
                here,
                visible=here.visible.union(_defined_by(statement)),
                single_lane=here.single_lane | counter.tile,
                is_in_serial_code=here.is_in_serial_code or kind is not ir.LoopKind.PARALLEL,
            )
    return replace(here, is_in_serial_code=True)
