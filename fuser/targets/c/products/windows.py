"""Read an operand where it lies, if each of its lines is some runs of adjacent elements, as a window of an image is.

A run may be padding instead. So no window is ever copied: a microkernel is only told where each run starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Apply, Constant, KernelIR, Load, Op, Ref
from fuser.loops.expressions import Expr, Extent, TileAxis, converted, where
from fuser.loops.ir import LoopKind
from fuser.symbolic.index import Axis, flatten
from fuser.targets.c.products.spans import BlockScope, Span, each_position, each_run

PADDING = -1  # the start of a run of zeros


def load_of(kernel: KernelIR, operand: Ref, along: Sequence[Axis]) -> Load | None:
    """If the operand is one load, padded with zeros, whose runs lie `along` those axes."""
    match _loads(kernel, operand, along):
        case [Load() as load] if not load.buffer.by_value:
            changes = kernel.along(load.index - flatten(along)).union(*(kernel.varies[mask] for mask in load.args))
            return load if changes.isdisjoint(along) else None
    return None


def _loads(kernel: KernelIR, ref: Ref, along: Sequence[Axis]) -> list[Op]:
    """What `ref` chooses among, other than zeros."""
    match op := kernel.body[ref]:
        case Apply(name="select", args=(condition, *choices)) if kernel.varies[condition].isdisjoint(along):
            return [load for choice in choices for load in _loads(kernel, choice, along)]
        case Constant(spelled="0.0"):
            return []
    return [op]


def start_of_run(scope: BlockScope, operand: Ref, along: Sequence[Axis]) -> Expr:
    """`scope` gives a position to each of the operand's other axes."""
    match op := scope.kernel.body[operand]:
        case Apply(args=(condition, *choices)):
            scope.evaluate([condition])
            return where(scope.known[condition], *(start_of_run(scope, choice, along) for choice in choices))
        case Load():
            scope.evaluate(op.uses)
            start = scope.build.let("start", scope.index(op.index - flatten(along)))
            return where(scope.known[op.args[0]] if op.args else None, start, Extent(PADDING))
    return Extent(PADDING)


def note_starts(task: BlockScope, operand: Ref, along: Sequence[Axis], runs: Span, rows: Span, table: Buffer) -> None:
    """`table[run * rows.most + row]`, each counted within its span."""
    rows = rows._replace(axes=rows.axes or (Axis(-1, 1),))
    kernel, build, innermost = task.kernel, task.build, rows.axes[-1]
    scope = task.for_kernel(replace(kernel, axes=(*(axis for axis in kernel.axes if axis != innermost), innermost)))
    is_plain = sum(isinstance(kernel.body[ref], Load) for ref in kernel.needed_for([operand])) == 1
    with each_run(scope, rows) as (stretch, first, length), each_position(stretch, runs) as (run, number):
        kind = LoopKind.VECTOR if is_plain else LoopKind.SERIAL
        with build.each_lane(TileAxis(str(innermost), rows.most), 0, length, kind) as lane:
            line = run.inner()
            line.bind(innermost, first + lane)
            place = number * rows.most + line.index(flatten(rows.axes)) - rows.start
            build.write(table, place, converted(start_of_run(line, operand, along), torch.int64))
