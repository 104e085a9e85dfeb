"""The loops over a task's block, for the effects that lie outside every sweep. In a pointwise kernel that is all.

The masks of a padding or a concatenation cut an axis into stretches. Each stretch gets its own copy of the loops, made
from a kernel in which those masks are constants and have been folded away.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Apply, KernelIR, Load, Ref, Scatter, Store
from fuser.kernel.stretches import cuts_along, stretches_of
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Expr, Extent, TileAxis, greatest, least
from fuser.loops.ir import LoopKind, Stage
from fuser.symbolic.index import Axis, Indirect
from fuser.targets.c.scope import LaneScope

MOST_STAGED = 4  # Their tiles live on a worker thread's stack, which can be small.
MOST_COPIED_OPS, OPS_PER_LOOP = 1500, 40  # The C compiler's time grows with the ops, and with the loops around them.
MOST_CUTS = 7
MOST_STREAMS = 8  # as many as L1 has ways. More, a power of two apart, evict each other.
WORTH_GATHERING = 8  # the cost of an op whose vector form makes up for a vector's slow gathering


class AxisBlock(NamedTuple):
    """The positions of one axis that a task, or a step of a sweep, takes."""

    start: Expr
    length: Expr
    lanes: TileAxis


def write_block(scope: LaneScope, blocks: Mapping[Axis, AxisBlock]) -> None:
    """There are at most two `blocks`. Vectors run along the last."""
    if not blocks:
        scope.perform(sweeps.closing_effects(scope.kernel))
    elif scope.kernel.reduced:
        _over_block(scope, blocks)
    else:
        _over_stretches(scope, blocks, MOST_COPIED_OPS)


def _over_stretches(scope: LaneScope, blocks: Mapping[Axis, AxisBlock], budget: int) -> None:
    """Cut one axis after another, the innermost first, for as long as the copies fit the budget."""
    kernel, build = scope.kernel, scope.build
    found = {axis: cuts for axis in kernel.axes if 0 < len(cuts := cuts_along(kernel, axis)) <= MOST_CUTS}
    for axis in sorted(found, key=lambda axis: (axis in blocks, len(found[axis])), reverse=True):
        kernels = stretches_of(kernel, axis, found[axis])
        costs = [len(stretch.body) + OPS_PER_LOOP for stretch in kernels]
        if sum(costs) <= budget:
            break
    else:
        _over_block(scope, blocks)
        return

    def write_stretch(number: int, blocks: Mapping[Axis, AxisBlock]) -> None:
        _over_stretches(scope.for_kernel(kernels[number]), blocks, budget * costs[number] // sum(costs))

    if axis in blocks:
        start, length, lanes = blocks[axis]
        ends = [build.let("cut", greatest(least(Extent(cut) - start, length), 0)) for cut in found[axis]]
        for number, (first, end) in enumerate(itertools.pairwise([Extent(0), *ends, length])):
            with build.when(first < end):
                part = AxisBlock(
                    build.let(f"{axis}_start", start + first), build.let(f"{axis}_length", end - first), lanes
                )
                write_stretch(number, {**blocks, axis: part})
        return
    with ExitStack() as past_the_cuts:
        for number, cut in enumerate(found[axis]):
            with build.when(scope.known[axis] < cut):
                write_stretch(number, blocks)
            past_the_cuts.enter_context(build.otherwise())
        write_stretch(len(found[axis]), blocks)


def _over_block(scope: LaneScope, blocks: Mapping[Axis, AxisBlock]) -> None:
    (*outer, inner), effects = blocks, sweeps.closing_effects(scope.kernel)
    scope.hoist(effects, out_of=blocks)
    if not outer:
        _along_row(scope, effects, inner, blocks[inner], {})
        return
    (across,) = outer
    with ExitStack() as scratch:
        staged = _stage_operands(scope, scratch, effects, blocks)
        with scope.build.loop(f"{across}_step", 0, blocks[across].length) as step:
            row, row_start = scope.inner(), step * blocks[inner].lanes.width
            row.bind(across, blocks[across].start + step)
            row.hoist(effects, out_of=[inner])
            _along_row(row, effects, inner, blocks[inner], {ref: (tile, row_start) for ref, tile in staged.items()})


def _along_row(
    scope: LaneScope, effects: Sequence[Ref], inner: Axis, block: AxisBlock, staged: Mapping[Ref, tuple[Buffer, Expr]]
) -> None:
    for part in [effects] if staged else _apart(scope, effects):
        kind = LoopKind.SERIAL if only_gathers(scope.kernel, scope.missing(part), inner) else LoopKind.VECTOR
        with scope.build.each_lane(block.lanes, 0, block.length, kind) as lane:
            element = scope.inner()
            element.bind(inner, block.start + lane)
            for ref, (tile, row_start) in staged.items():
                element.define(ref, scope.build.read(tile, row_start + lane))
            element.perform(part)


def _apart(scope: LaneScope, effects: Sequence[Ref]) -> list[Sequence[Ref]]:
    """Give effects that share no work loops of their own, if one loop would walk too many places at once."""
    kernel, parts, done = scope.kernel, list[list[Ref]](), set[Ref]()
    if len(kernel.accesses) <= MOST_STREAMS or kernel.overwritten:
        return [effects]
    streams = MOST_STREAMS
    for effect in effects:
        needed = scope.missing([effect])
        if not done.isdisjoint(needed):
            return [effects]
        own = sum(isinstance(kernel.body[ref], Load | Store) for ref in needed)
        if streams + own > MOST_STREAMS or not parts:
            parts.append([])
            streams = 0
        parts[-1].append(effect)
        streams += own
        done.update(needed)
    return list(parts)


def only_gathers(kernel: KernelIR, refs: Sequence[Ref], inner: Axis) -> bool:
    """A vector's gather or scatter instruction is slower than a scalar access for each lane, on many processors."""
    ops = [kernel.body[ref] for ref in refs]
    places = (
        atom for op in ops if isinstance(op, Load | Scatter) for atom in op.index.atoms if isinstance(atom, Indirect)
    )
    is_costly = any(isinstance(op, Apply) and ELEMENTWISE[op.name].cost >= WORTH_GATHERING for op in ops)
    return not is_costly and any(inner in kernel.varies[place.value] for place in places)


def _stage_operands(
    scope: LaneScope, scratch: ExitStack, effects: Sequence[Ref], blocks: Mapping[Axis, AxisBlock]
) -> dict[Ref, Buffer]:
    """Copy each operand that is contiguous across the block to a tile, which the loops then read in order."""
    ((across, rows), (inner, columns)), corner = blocks.items(), scope.inner()
    loads = [(ref, op) for ref in scope.missing(effects) if isinstance(op := scope.kernel.body[ref], Load)]
    crossing = [
        (ref, op)
        for ref, op in loads
        if not op.args and op.index.is_affine and runs_along(op, across) and inner in op.index.axes
    ]
    corner.bind(across, rows.start)
    corner.bind(inner, columns.start)
    staged, pitch = {}, columns.lanes.width
    for ref, op in crossing[:MOST_STAGED]:
        staged[ref] = scratch.enter_context(
            scope.build.scratch("tile", op.dtype, rows.lanes.width * pitch, on_stack=True)
        )
        offset, stride = corner.index(op.index), Extent(op.index.coefficient(inner))
        scope.build.stage(Stage(staged[ref], pitch, op.buffer, offset, stride, rows.length, columns.length))
    return staged
