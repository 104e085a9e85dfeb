"""Put each statement on whole tiles into a loop over their lanes, since C has no tiles.

Neighbouring statements share a loop. A value that is needed after its loop becomes a variable: in C, an array.
Explicit vectors stay whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from fuser.loops import ir
from fuser.loops.expressions import SCALAR, Expr, Extent, Lane, Local, Tile
from fuser.targets.c.vectors import IN_REGISTER


def with_lane_loops(block: Sequence[ir.Stmt]) -> list[ir.Stmt]:
    result: list[ir.Stmt] = []
    done = 0
    for tile, statements in itertools.groupby(block, _tile_of):
        run = list(statements)
        done += len(run)
        if tile and tile != IN_REGISTER:
            result += _as_loop(run, tile, needed_later=set(_locals_in(block[done:])))
            continue
        for statement in run:
            if not (isinstance(statement, ir.For) and statement.counter.tile):
                for inner in ir.blocks_of(statement):
                    inner[:] = with_lane_loops(inner)
        result += run
    return result


def _tile_of(statement: ir.Stmt) -> Tile:
    match statement:
        case ir.Let() | ir.Declare() | ir.Assign():
            return statement.local.tile
        case ir.Write():
            return statement.tile
        case ir.Ensure():
            return statement.condition.tile
    return SCALAR


def _locals_in(block: Sequence[ir.Stmt]) -> Iterator[Local]:
    pending: list[Expr] = [operand for statement in ir.walk(block) for operand in ir.operands_of(statement)]
    while pending:
        if isinstance(value := pending.pop(), Local):
            yield value
        pending += value.operands


def _as_loop(run: Iterable[ir.Stmt], tile: Tile, needed_later: set[Local]) -> Iterator[ir.Stmt]:
    (axis,), body = tile, list[ir.Stmt]()
    for statement in run:
        if isinstance(statement, ir.Declare) or (isinstance(statement, ir.Let) and statement.local in needed_later):
            assert statement.value is not None
            yield ir.Declare(statement.local, None)
            statement = ir.Assign(statement.local, statement.value)
        body.append(statement)
    yield ir.For(ir.LoopKind.VECTOR, Lane(axis), Extent(0), axis.used or Extent(axis.width), Extent(1), (), body)
