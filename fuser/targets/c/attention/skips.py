"""Find which tiles a task can leave out, by the rules of `fuser.kernel.attention.skipping`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fuser.kernel.ir import Load, Ref
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import INDEX, Expr, Extent, Lane, Literal, TileAxis, converted, greatest, least, negated
from fuser.symbolic.index import extent_of, flatten
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, TileStep
from fuser.targets.c.attention.totals import Totals
from fuser.targets.c.products.spans import BlockScope, Span, each_position


class Bounds(NamedTuple):
    """Some row of the task sees each position from `first` to `end`. All see those of the inside."""

    first: Expr
    end: Expr
    inside_first: Expr
    inside_end: Expr

    def have_inside(self, positions: Span) -> Expr:
        return negated((positions.start < self.inside_first) | (self.inside_end < positions.start + positions.length))


def bounds_of(build: TileBuilder, task: BlockScope, rows: Span) -> Bounds:
    skipping, extent = build.schedule.skipping, build.schedule.along.extent

    def extremes(ref: Ref | None, default: Expr) -> tuple[Expr, Expr]:
        if ref is None:
            return default, default
        lowest, highest = build.variable("lowest", Extent(extent)), build.variable("highest", Extent(0))
        with each_position(task, rows) as (row, _):
            row.evaluate([ref])
            build.assign(lowest, least(lowest, converted(row.known[ref], INDEX)))
            build.assign(highest, greatest(highest, converted(row.known[ref], INDEX)))
        return lowest, highest

    (first, inside_first), (inside_end, end) = (
        extremes(skipping.first, Extent(0)),
        extremes(skipping.end, Extent(extent)),
    )
    return Bounds(first, end, inside_first, inside_end)


def needs_top(build: TileBuilder) -> bool:
    """Whether it is known only after the walk if skipping was right."""
    regular, walk = build.schedule.skipping.regular, build.schedule.walk
    return regular is not None and walk.top in walk.kernel.needed_for([regular], walk.kernel.contracts.__contains__)


def is_regular(build: TileBuilder, task: BlockScope, totals: Totals) -> Expr:
    walk, regular = totals.walk, build.schedule.skipping.regular
    assert regular is not None

    def holds_along(span: Span) -> Expr:
        holds = build.variable("regular", Literal(True, torch.bool))
        with each_position(task, span) as (point, number):
            if walk.top is not None and needs_top(build):
                point.define(walk.top, build.read(totals.slots[walk.top].buffer, number))
            point.evaluate([regular])
            build.assign(holds, holds & point.known[regular])
        return holds

    varies = walk.kernel.varies[regular]
    if varies.isdisjoint(walk.walked):
        return holds_along(totals.rows)
    # This reads the whole walk, however little of it a task visits. So a thread keeps its last answer.
    key = converted(task.index(flatten([axis for axis in build.schedule.batch if axis in varies])) + 1, torch.int64)
    last_key, answer = build.zeros("last_tested", torch.int64, 1), build.memory("was_regular", torch.bool, 1)
    with build.when(negated(build.read(last_key, Extent(0)).equals(key))):
        build.write(answer, Extent(0), holds_along(Span(walk.walked, Extent(0), Extent(extent_of(walk.walked)), 0)))
        build.write(last_key, Extent(0), key)
    return build.let("regular", build.read(answer, Extent(0)))


@contextmanager
def unless_hidden(build: TileBuilder, scope: BlockScope, tile: Rectangle, may_skip: Expr) -> Iterator[None]:
    """Two corners are tried first, since a tile that is not wholly hidden usually shows one of them."""
    hidden, (rows, positions) = build.schedule.skipping.hidden, tile
    if hidden is None:
        yield
        return
    skips = build.variable("skips", may_skip)
    for row, position in ((rows.length - 1, Extent(0)), (Extent(0), positions.length - 1)):
        with each_position(scope, rows.part(build, row, 1)) as (line, _):
            line.bind(build.schedule.along, positions.start + position)
            line.evaluate([hidden])
            build.assign(skips, skips & line.known[hidden])
    with build.when(skips):
        build.assign(skips, _is_all_hidden(build, scope, tile, hidden))
    with build.when(negated(skips)):
        yield


def _is_all_hidden(build: TileBuilder, scope: BlockScope, tile: Rectangle, hidden: Ref) -> Expr:
    kernel, (rows, positions) = build.schedule.kernel, tile
    loads = [op for ref in kernel.needed_for([hidden]) if isinstance(op := kernel.body[ref], Load)]
    along_rows = any(
        runs_along(op, axis) and positions.axes[0] in op.index.axes for op in loads for axis in rows.axes[-1:]
    )
    lanes = TileAxis("lane", 1 << ((rows if along_rows else positions).most - 1).bit_length())
    flags = ScratchSlot(
        build.memory("hidden", torch.int32, lanes.width), torch.bool, int(along_rows), int(not along_rows)
    )
    build.fill(flags.buffer, Extent(lanes.width), 1)
    part = (
        tile if kernel.varies[hidden].intersection(rows.axes) else Rectangle(rows.part(build, Extent(0), 1), positions)
    )
    TileStep(kernel, {}, combined={flags: ("and", hidden)}).write(scope, tile, along_rows, part)
    return build.fold("min", build.read(flags.buffer, Lane(lanes)), frozenset([lanes])).equals(1)
