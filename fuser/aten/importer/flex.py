"""Import `flex_attention` and its backward as the same primitives as any other attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.score_functions import ScoreFunctions
from fuser.aten.importer.state import ImportState
from fuser.aten.rules import Unfusible
from fuser.aten.rules.attention import Attention
from fuser.aten.rules.attention_choice import AttentionCall, check_operands
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar

NAMES = ("flex_attention", "flex_attention_backward")
REASON = "no library runs flex_attention without storing its scores"
LOG_2 = math.log(2)  # The op's maxima and log-sum-exps are in base 2.
_ONE_BLOCK = 1 << 30  # the size of a block, where the user gives no block mask


def _listed(b: Emitter, counts: Value, indices: Value, blocks: sizes.Size) -> Value:
    """[..., query blocks, key blocks]: whether a key block is among the first `counts` of its row of `indices`."""
    used = b.where(b.lt(b.iota(indices.shape[-1]), b.reshape(counts, (*counts.shape, 1))), indices, -1)
    same = b.eq(b.reshape(used, (*counts.shape, 1, indices.shape[-1])), b.reshape(b.iota(blocks), (blocks, 1)))
    return b.reduce("max", same, [same.rank - 1])


class _Flex(Attention):
    def __init__(
        self, state: ImportState, tensors: Sequence[Traced], block_mask: Sequence[Any], scale: Scalar, captured: Any
    ) -> None:
        """`captured` are the further arguments of `mask_mod`."""
        if not all(state.buffers.can_fuse(each.example) for each in tensors):
            raise Unfusible("kernels do not handle its operands' type or device")
        state.work_on(tensors[0].example.device)
        b, (q, k, v) = state.b, (each.pure for each in tensors)
        check_operands(b, AttentionCall(q, k, v, None))
        b.origin = b.origin._replace(reason=REASON)
        super().__init__(b, q, k, v, scale, is_grouped=True)
        self.functions = ScoreFunctions(state, self.shape, [self.positions(axis) for axis in range(4)])
        (self.visible,) = self.functions.call(block_mask[-1], [], [], captured)
        if block_mask[-3:-1] != (_ONE_BLOCK, _ONE_BLOCK):
            self.visible = b.and_(self.in_a_listed_block(block_mask), self.visible)

    def in_a_listed_block(self, block_mask: Sequence[Any]) -> Value:
        """The block mask lists the blocks that are partly visible, and may list apart those that are wholly so."""
        b, heights, widths = self.b, *block_mask[-3:-1]
        blocks = sizes.floordiv(sizes.add(self.shape[3], sizes.sub(widths, 1)), widths)
        partly, *wholly = (
            _listed(b, counts.pure, indices.pure, blocks)
            for counts, indices in (block_mask[2:4], block_mask[4:6])
            if counts is not None
        )
        table = b.or_(partly, *wholly) if wholly else partly
        table = b.store(b.reshape(table, (1,) * (4 - table.rank) + table.shape))
        message = "a block mask of {} rows is too small for {} queries"
        self.functions.require_at_least(sizes.mul(table.shape[2], heights), self.shape[2], message)
        along: list[int | Value] = []
        for axis, size in enumerate(table.shape[:2]):  # A mask for fewer batches or heads is repeated.
            position = self.positions(axis)
            along.append(
                axis if size == self.shape[axis] else b.mul(position, 0) if size == 1 else b.fmod(position, size)
            )
        along += [b.quotient(self.positions(2), heights), b.quotient(self.positions(3), widths)]
        return b.gather(table, along, self.shape, None)

    def modified(self, score_mod: Any, captured: Any) -> Value:
        b, scores = self.b, self.scores()
        (changed,) = self.functions.call(score_mod, [scores], [], captured)
        return b.where(self.visible, b.broadcast(b.cast(changed, scores.dtype), self.shape), -math.inf)


class FlexAttention:
    def __init__(self, state: ImportState) -> None:
        self.state = state
        self.exact: dict[Value, Value] = {}  # for each log-sum-exp: the natural one, before it is rounded to float32

    def results_of(self, node: fx.Node, name: str, args: Sequence[Any]) -> Any:
        """Raises `Unfusible` if PyTorch is to run it."""
        return (self._forward if name == "flex_attention" else self._backward)(node, *args)

    def _forward(
        self, node: fx.Node, q: Traced, k: Traced, v: Traced, score_mod: Any, block_mask: Sequence[Any], scale: Scalar,
        options: Any, for_scores: Any = (), for_mask: Any = (),
    ) -> list[Any]:  # fmt: skip
        b, flex = self.state.b, _Flex(self.state, (q, k, v), block_mask, scale, for_mask)
        result, top, log_sum_exp = flex.forward(flex.modified(score_mod, for_scores))
        in_base_2 = (b.cast(b.div(each, LOG_2), node.meta["val"][1].dtype) for each in (log_sum_exp, top))
        made = self.state.results(node, [result, *in_base_2])
        self.exact[made[1].pure] = log_sum_exp
        return made

    def _backward(
        self, node: fx.Node, q: Traced, k: Traced, v: Traced, result: Traced, in_base_2: Traced,
        given: Traced | None, of_log: Traced | None, score_mod: Any, joint: Any, block_mask: Sequence[Any],
        scale: Scalar, options: Any, for_scores: Any = (), for_mask: Any = (),
    ) -> list[Any]:  # fmt: skip
        """`joint` takes a score and the gradient of its modified value, and returns a gradient for each argument."""
        b, flex = self.state.b, _Flex(self.state, (q, k, v), block_mask, scale, for_mask)
        grad = given.pure if given else b.full(result.pure.shape, 0, result.pure.dtype)
        log_sum_exp = self.exact.get(in_base_2.pure) or b.mul(in_base_2.pure, LOG_2)
        weights = flex.weights(
            flex.modified(score_mod, for_scores), b.where(b.eq(log_sum_exp, -math.inf), 0, log_sum_exp)
        )
        shared = flex.shared_gradient(grad, result.pure)
        shared = b.sub(shared, b.div(of_log.pure, LOG_2)) if of_log else shared
        of_modified = flex.gradient_of_scores(grad, weights, shared)
        of_scores, *others = flex.functions.call(joint, [flex.scores()], [of_modified], for_scores)
        of_scores = b.where(flex.visible, b.cast(of_scores, weights.dtype), 0)
        made = self.state.results(node, flex.gradients(grad, weights, of_scores))
        examples = node.meta["val"][3]
        return [*made, self.state.results(node, [*map(self._as_type, others[4:], examples)], examples)]

    def _as_type(self, gradient: Value | None, example: torch.Tensor | None) -> Value | None:
        if example is None:
            return None
        b, like = self.state.b, self.state.buffers.like(example)
        return b.narrow(gradient, like.dtype) if gradient else b.full(like.shape, 0, like.dtype)
