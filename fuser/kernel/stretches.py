"""Cut an axis into the stretches within which its masks do not change. Padding by 2 on each side gives three."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from fuser.kernel.body import Body
from fuser.kernel.ir import Below, KernelIR, Op, Ref
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index
from fuser.symbolic.sizes import Size


def _cut(op: Op, axis: Axis) -> tuple[Size, bool] | None:
    """If `op` is a mask that depends on `axis` alone: the position at which it changes, and its value before that."""
    match op:
        case Below(index=Index(terms=((atom, int(step)),), constant=0)) if atom == axis:
            if step > 0:
                return sizes.ceildiv(op.limit, step), True
            return sizes.add(sizes.floordiv(sizes.mul(op.limit, -1), -step), 1), False
    return None


def cuts_along(kernel: KernelIR, axis: Axis) -> list[Size]:
    """In order. There are none if that order cannot be proved."""
    found = {cut[0] for op in kernel.body if (cut := _cut(op, axis))}
    cuts = sorted(found, key=lambda cut: (sizes.typical(cut), sizes.show(cut)))
    return cuts if all(kernel.facts.at_most(*pair) for pair in itertools.pairwise(cuts)) else []


def stretches_of(kernel: KernelIR, axis: Axis, cuts: Sequence[Size]) -> list[KernelIR]:
    """A kernel for each stretch, which is right only within it."""

    def within(stretch: int) -> KernelIR:
        body, moved = Body(kernel.facts), dict[Ref, Ref]()
        for ref, op in enumerate(kernel.body):
            if cut := _cut(op, axis):
                position, before = cut
                moved[ref] = body.constant(before == (stretch <= cuts.index(position)), torch.bool)
            else:
                moved[ref] = body.copy(op, moved)
        return body.finish(kernel)

    return [within(stretch) for stretch in range(len(cuts) + 1)]
