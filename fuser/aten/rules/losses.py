"""Losses that must check their targets or inputs, and their gradients. Other losses use PyTorch's decompositions."""

from __future__ import annotations

import torch

from fuser.aten.rules.pointwise import rounded
from fuser.aten.rules.registry import in_float, lowers
from fuser.graph.emitter import Emitter, Term, replaced
from fuser.graph.ir import Value
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Failure
from fuser.symbolic.sizes import Scalar, Size

NONE, MEAN, SUM = range(3)
LEAST_LOGARITHM = -100  # as in eager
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


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    b: Emitter, grad: Value, x: Value, target: Value, weight: Value | None,
    reduction: int, ignore_index: Size, total_weight: Value,
) -> Value:  # fmt: skip
    """Compare each class with the target. Unlike a scatter, that fuses with the softmax's gradient."""
    axis = min(x.rank - 1, 1)
    per_sample = replaced(x.shape, axis, 1)
    target = b.cast(b.reshape(target, per_sample), torch.int64)
    counted = b.ne(target, ignore_index)
    grad = b.widen(b.reshape(grad, per_sample if reduction == NONE else ()))
    grad = b.neg(b.div(grad, b.widen(total_weight)) if reduction == MEAN else grad)
    if weight:
        weights = b.gather(b.reshape(weight, [weight.numel]), [b.where(counted, target, 0)], per_sample, BAD_TARGET)
        grad = b.mul(b.widen(weights), grad)
    narrowest = torch.int32 if b.facts.less(x.shape[axis], 1 << 31) else torch.int64
    chosen = b.eq(*(b.cast(each, narrowest) for each in (b.positions(x, axis), b.where(counted, target, -1))))
    return b.narrow(b.where(chosen, grad, 0), x.dtype)


def _probability(b: Emitter, x: Value, name: str) -> Value:
    failure = Failure("RuntimeError", f"all elements of {name} should be between 0 and 1")
    return b.widen(b.checked(rounded(b, x), b.and_(b.ge(x, 0), b.le(x, 1)), failure))


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    b: Emitter, x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    p, q = _probability(b, x, "input"), _probability(b, b.reshape(target, x.shape), "target")
    miss, hit = (b.maximum(each, LEAST_LOGARITHM) for each in (b.log1p(b.neg(p)), b.log(p)))
    loss = b.sub(b.mul(b.sub(q, 1), miss), b.mul(q, hit))
    loss = b.mul(loss, b.widen(weight)) if weight else loss
    total = loss if reduction == NONE else b.reduce("sum", loss, range(x.rank))
    return b.narrow(b.div(total, x.numel) if reduction == MEAN else total, x.dtype)


def _margins(b: Emitter, x: Value, target: Value, margin: Scalar, weight: Value | None) -> tuple[Value, Value, Term]:
    """Each wrong class's `max(0, margin - target's score + its score)`, the target's mask, and the target's weight."""
    scores = b.reshape(b.widen(x), (1, 1, *x.shape)[-2:])
    b.require_equal(target.numel, scores.shape[0], "there are {} targets for {} samples")
    target, failure = b.reshape(target, [scores.shape[0], 1]), Failure("RuntimeError", "target out of range")
    shortfall = b.add(b.sub(margin, b.gather(scores, [0, target], target.shape, failure)), scores)
    is_target = b.eq(b.positions(scores, 1), target)
    share = b.widen(b.gather(b.reshape(weight, [weight.numel]), [target], target.shape, failure)) if weight else 1
    return b.where(b.and_(b.gt(shortfall, 0), b.not_(is_target)), shortfall, 0), is_target, share


@lowers("multi_margin_loss")
def multi_margin_loss(
    b: Emitter, x: Value, target: Value, p: int = 1, margin: Scalar = 1, weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:  # fmt: skip
    shortfall, _, share = _margins(b, x, target, margin, weight)
    terms = b.mul(shortfall if p == 1 else b.mul(shortfall, shortfall), share)
    total = b.reduce("sum", b.where(b.gt(shortfall, 0), terms, 0), [1] if reduction == NONE else [0, 1])
    loss = b.narrow(b.div(total, terms.numel if reduction == MEAN else terms.shape[1]), x.dtype)
    return loss if target.rank else b.reshape(loss, ())


@lowers("multi_margin_loss_backward")
def multi_margin_loss_backward(
    b: Emitter, grad: Value, x: Value, target: Value, p: int, margin: Scalar, weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:  # fmt: skip
    shortfall, is_target, share = _margins(b, x, target, margin, weight)
    slope = b.where(
        b.gt(shortfall, 0), b.mul(b.full((), 1, shortfall.dtype) if p == 1 else b.mul(shortfall, 2), share), 0
    )
    slope = b.where(is_target, b.neg(b.reduce("sum", slope, [1], True)), slope)
    grad = b.div(b.reshape(b.widen(grad), [grad.numel, 1]), slope.numel if reduction == MEAN else slope.shape[1])
    return b.narrow(b.reshape(b.mul(slope, grad), x.shape), x.dtype)


@lowers("mse_loss_backward")
@in_float
def mse_loss_backward(b: Emitter, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    scale = b.div(2, b.full((), x.numel if reduction == MEAN else 1, x.dtype, x.device))
    return b.mul(b.mul(scale, b.sub(x, target)), grad)
