"""The losses that index by class. PyTorch's decompositions serve for the others."""

from __future__ import annotations

import torch

from fuser.aten.registry import lowers
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from runtime.errors import UsageError
from runtime.program import Failure
from symbolic.sizes import Size

NONE, MEAN, SUM = range(3)
BAD_TARGET = Failure("IndexError", "Target is out of bounds.")


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    b: Emitter, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size
) -> tuple[Value, Value]:
    """The loss, and the sum of the targets' weights."""
    axis = min(x.rank - 1, 1)
    if x.rank == 1:
        b.require_equal(target.numel, 1, "there are {} targets for {} sample")
        target = b.reshape(target, ())
    if target.rank != x.rank - 1:
        raise UsageError(f"the target has {target.rank} dimensions, but the scores have {x.rank}")
    for pair in zip(target.shape, x.shape[:axis] + x.shape[axis + 1 :]):
        b.require_equal(*pair, "the target has size {} where the scores have {}")
    target = b.cast(target, torch.int64)
    counted = b.ne(target, ignore_index)
    target = b.where(counted, target, 0)
    picked = b.widen(b.gather(x, [*range(axis), target, *range(axis, target.rank)], target.shape, BAD_TARGET))
    share = b.cast(counted, picked.dtype)
    if weight:
        share = b.where(
            counted, b.widen(b.gather(b.reshape(weight, [weight.numel]), [target], target.shape, BAD_TARGET)), 0
        )
        picked = b.mul(picked, share)
    loss = b.where(counted, b.neg(picked), 0)
    if reduction == NONE and x.rank > 1:
        return b.narrow(loss, x.dtype), b.full((), 0, x.dtype, x.device)
    loss, total = (b.reduce("sum", each, range(target.rank)) for each in (loss, share))
    return b.narrow(b.div(loss, total) if reduction == MEAN else loss, x.dtype), b.narrow(total, x.dtype)
