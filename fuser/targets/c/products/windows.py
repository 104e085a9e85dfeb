"""Read an operand where it lies, if each of its lines is some runs of adjacent elements, as a window of an image is.

A run may be padding instead. So no window is ever copied: a microkernel is only told where each run starts.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser.kernel.ir import Apply, Constant, KernelIR, Load, Ref
from fuser.loops.expressions import Expr, Extent, where
from fuser.symbolic.index import Axis, Index
from fuser.targets.c.products.spans import BlockScope

PADDING = -1  # the start of a run of zeros


def load_of(kernel: KernelIR, operand: Ref, along: Axis) -> Load | None:
    """If the operand is one load, padded with zeros, whose runs lie `along` that axis."""
    match _loads(kernel, operand, along):
        case [Load() as load] if not load.buffer.by_value and along not in kernel.along(load.index - Index.of(along)):
            return load if all(along not in kernel.varies[mask] for mask in load.args) else None
    return None


def _loads(kernel: KernelIR, ref: Ref, along: Axis) -> Sequence[object]:
    """What `ref` chooses among, other than zeros."""
    match op := kernel.body[ref]:
        case Apply(name="select", args=(condition, *choices)) if along not in kernel.varies[condition]:
            return [load for choice in choices for load in _loads(kernel, choice, along)]
        case Constant(spelled="0.0"):
            return []
    return [op]


def start_of_run(scope: BlockScope, operand: Ref, along: Axis) -> Expr:
    """`scope` gives a position to each of the operand's axes but `along`."""
    match op := scope.kernel.body[operand]:
        case Apply(args=(condition, *choices)):
            scope.evaluate([condition])
            return where(scope.known[condition], *(start_of_run(scope, choice, along) for choice in choices))
        case Load():
            scope.evaluate(op.uses)
            mask = scope.known[op.args[0]] if op.args else None
            return where(mask, scope.index(op.index - Index.of(along)), Extent(PADDING))
    return Extent(PADDING)
