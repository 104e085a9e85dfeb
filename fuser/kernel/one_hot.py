"""A sum over a row in which at most one element is not zero, as in the gradient of a cross-entropy, needs no sweep."""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser.kernel import sweeps
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Constant, KernelIR, Position, Reduce, Ref
from fuser.symbolic.index import Axis, Index


def _counts(kernel: KernelIR, ref: Ref, axis: Axis) -> bool:
    """Whether the value is the position along `axis`, in a type that holds every position."""
    op = kernel.body[ref]
    if isinstance(op, Cast) and op.dtype == torch.int32 and kernel.facts.less(axis.extent, 1 << 31):
        op = kernel.body[op.args[0]]
    return isinstance(op, Position) and op.index == Index.of(axis)


def _total(kernel: KernelIR, ref: Ref, axis: Axis, body: Body, moved: dict[Ref, Ref]) -> Ref | None:
    """Of `where(position == wanted, value, 0)`, through any casts, if `wanted` and `value` are the row's own."""
    match op := kernel.body[ref]:
        case Cast(args=(inner,)) if (total := _total(kernel, inner, axis, body, moved)) is not None:
            return body.cast(total, op.dtype)
        case Apply(name="select", args=(condition, value, zero)):
            test, otherwise = kernel.body[condition], kernel.body[zero]
            if not (
                isinstance(test, Apply)
                and test.name == "eq"
                and isinstance(otherwise, Constant)
                and otherwise.value == 0
            ):
                return None
            for position, wanted in (test.args, test.args[::-1]):
                if _counts(kernel, position, axis) and axis not in kernel.varies[wanted] | kernel.varies[value]:
                    place = body.cast(moved[wanted], torch.int64)
                    low, high = (body.constant(each, torch.int64) for each in (0, axis.extent))
                    inside = body.compute("and", body.compute("ge", place, low), body.compute("lt", place, high))
                    return body.select(inside, moved[value], moved[zero])
    return None


def fold_one_hot_sums(kernel: KernelIR) -> KernelIR:
    if len(kernel.reduced) != 1 or kernel.crossed or not any(isinstance(op, Position) for op in kernel.body):
        return kernel
    (axis,), body, moved = kernel.reduced, Body(kernel.facts), dict[Ref, Ref]()
    for ref, op in enumerate(kernel.body):
        total = _total(kernel, op.args[0], axis, body, moved) if isinstance(op, Reduce) and op.kind == "sum" else None
        # Added to zero, as a sum would, a negative zero loses its sign.
        moved[ref] = body.copy(op, moved) if total is None else body.compute("add", total, body.constant(0, op.dtype))
    folded = body.finish(kernel)
    if sweeps.sweeps_of(folded):
        return folded
    return replace(folded, axes=tuple(each for each in kernel.axes if each != axis), reduced=frozenset())
