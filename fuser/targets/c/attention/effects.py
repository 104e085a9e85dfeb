"""The checks, stores and scatters inside a walk. The loop over the scores leaves their operands in tiles.

The gradient of a table of relative biases is a scatter whose place depends only on the row minus the position. So each
diagonal of the tile is summed first, and only those sums are scattered.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fuser.kernel.body import Body
from fuser.kernel.ir import Assert, KernelIR, Ref, Scatter, Store
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Extent
from fuser.loops.ir import LoopKind
from fuser.symbolic.index import Index
from fuser.targets.c.attention.schedule import WalkSchedule, from_products
from fuser.targets.c.attention.staging import diagonals_of, is_diagonal
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, TileStep
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.products.spans import BlockScope


class InnerEffects:
    def __init__(self, build: TileBuilder) -> None:
        self.build, self.schedule = build, build.schedule
        self.kernel, effects = _with_plain_scatters(self.schedule)
        self.diagonal = [ref for ref in effects if self._is_diagonal(ref)]
        self.others = [ref for ref in effects if ref not in self.diagonal]
        ops, scores = self.kernel.body, from_products(self.schedule.walk)
        self.summed = {ops[ref].args[0]: None for ref in self.diagonal if isinstance(ops[ref], Scatter)}
        needed = self.kernel.needed_for(self.others, scores.__contains__)
        used = (used for ref in (*self.others, *needed) for used in ops[ref].uses if used in scores)
        self.operands = list(dict.fromkeys([*self.summed, *used]))  # the values that must be in tiles

    def _is_diagonal(self, ref: Ref) -> bool:
        op = self.kernel.body[ref]
        if isinstance(op, Scatter) and op.kind == "sum" and op.dtype.itemsize >= 4:
            return is_diagonal(self.schedule, self.kernel, op.uses[1:], op.index)
        return isinstance(op, Assert) and is_diagonal(self.schedule, self.kernel, op.uses)

    def write(self, scope: BlockScope, tile: Rectangle, operands: Mapping[Ref, ScratchSlot]) -> None:
        build, schedule = self.build, self.schedule
        sums = {ref: self._sum_diagonals(operands[ref], tile) for ref in self.summed}
        TileStep(self.kernel, sums, effects=self.diagonal).write(scope, tile, True, diagonals_of(tile))
        stores = [op for ref in self.others if isinstance(op := self.kernel.body[ref], Store)]
        in_lanes = schedule.rows_in_lanes and not any(runs_along(op, schedule.along) for op in stores)
        if schedule.rows_in_lanes and not in_lanes:
            turned = {ref: build.tile("turned", slot.dtype, rows_in_lanes=False) for ref, slot in operands.items()}
            for ref, slot in operands.items():
                build.transpose(turned[ref], slot, Extent(0), tile.rows.length, tile.across.length)
            operands = turned
        TileStep(self.kernel, operands, effects=self.others).write(scope, tile, in_lanes)

    def _sum_diagonals(self, terms: ScratchSlot, tile: Rectangle) -> ScratchSlot:
        """A load that overlaps only part of a recent store stalls. Positions a whole vector apart do not do that."""
        build, sums = self.build, self.build.for_diagonals("diagonal_sums", terms.dtype)
        build.fill(sums.buffer, Extent(self.schedule.height + self.schedule.length), 0)
        with (
            build.loop("phase", 0, VECTOR) as phase,
            build.loop("position", phase, tile.across.length, VECTOR) as position,
            build.loop("row", 0, tile.rows.length, kind=LoopKind.VECTOR) as row,
        ):
            term = build.read(terms.buffer, position * terms.step + row)
            build.write(sums.buffer, row - position + sums.shift, term, kind="sum")
        return sums


def _with_plain_scatters(schedule: WalkSchedule) -> tuple[KernelIR, list[Ref]]:
    """The kernel with more ops, and the effects to do.

    A scatter loses the argument that only tells its writes apart. Along an axis that it lacks, it is done just once.
    """
    walk, kernel, body, effects = schedule.walk, schedule.kernel, Body(schedule.kernel.facts), []
    for op in kernel.body:
        body.add(op)
    for ref in walk.inner_effects:
        if isinstance(op := kernel.body[ref], Scatter):
            value, mask, *_ = op.args
            for axis in (axis for axis in (*walk.batch, *walk.rows, *walk.walked) if axis not in kernel.varies[ref]):
                mask = body.compute("and", mask, body.below(Index.of(axis), 1))
            body.ops.append(replace(op, args=(value, mask, mask)))
        effects.append(len(body.ops) - 1 if isinstance(op, Scatter) else ref)
    return replace(kernel, body=tuple(body.ops)), effects
