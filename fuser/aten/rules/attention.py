"""Attention and its gradients as plain products and a softmax, from which `fuser.passes.attention` makes kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fuser.aten.rules import random
from fuser.aten.rules.attention_choice import AttentionCall, likely_library, reason_to_generate
from fuser.aten.rules.registry import Unfusible, lowers
from fuser.graph.emitter import Emitter, on_host, replaced
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.products import allows_tf32
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Shape, Size

Change = Callable[[Value], Value]


def unchanged(x: Value) -> Value:
    return x


class Attended(NamedTuple):
    """`top` and `log_sum_exp` have a number for each query, which is `-inf` if all keys are hidden from it."""

    result: Value
    top: Value
    log_sum_exp: Value


class Attention:
    """The products of queries [..., L, E], keys [..., S, E] and values [..., S, V]. Results have at least 32 bits.

    Leading dimensions broadcast. If `is_grouped`, keys and values may have fewer heads than the queries. The query
    heads that share them are then multiplied as more rows of one matrix, so the keys' gradient needs no further sum.
    """

    def __init__(self, b: Emitter, q: Value, k: Value, v: Value, scale: Scalar | None, is_grouped: bool) -> None:
        b.require_equal(q.shape[-1], k.shape[-1], "queries of {} features cannot meet keys of {}")
        b.require_equal(k.shape[-2], v.shape[-2], "there are {} keys, but {} values")
        self.b, self.given, self.dtype = b, (q, k, v), q.dtype
        self.scale = on_host("**", False, on_host("float", False, q.shape[-1]), -0.5) if scale is None else scale
        leading = (replaced(x.shape, x.rank - 3, 1) if is_grouped else x.shape for x in (k, v))
        batch = b.common_shape(q.shape[:-2], *(shape[:-2] for shape in leading))
        self.shape = *batch, q.shape[-2], k.shape[-2]  # of the scores
        self.batch, self.rows = batch, q.shape[-2]  # of the products
        if min(k.rank, v.rank) > 2 and (heads := k.shape[-3]) == v.shape[-3]:
            group = sizes.floordiv(batch[-1], heads)
            if sizes.mul(heads, group) == batch[-1]:
                self.batch, self.rows = (*batch[:-1], heads), sizes.mul(group, self.rows)
        self.q = self._folded(b.broadcast(q, (*batch, *q.shape[-2:])))
        self.k, self.v = (self._repeated(x, is_grouped) for x in (k, v))

    def _folded(self, x: Value) -> Value:
        return self.b.reshape(x, (*self.batch, self.rows, x.shape[-1]))

    def _unfolded(self, x: Value) -> Value:
        return self.b.reshape(x, (*self.shape[:-1], x.shape[-1]))

    def _repeated(self, x: Value, is_grouped: bool) -> Value:
        b, matrix = self.b, x.shape[-2:]
        if is_grouped and x.shape[-3] != self.batch[-1]:
            *outer, heads = x.shape[:-2]
            group = sizes.floordiv(self.batch[-1], heads)
            copies = b.broadcast(b.reshape(x, (*outer, heads, 1, *matrix)), (*outer, heads, group, *matrix))
            x = b.reshape(copies, (*outer, self.batch[-1], *matrix))
        return b.broadcast(x, (*self.batch, *matrix))

    def _summed_to(self, x: Value, like: Value) -> Value:
        """The gradient of `_repeated`, for an operand with the dimensions [batch, heads, S, width]."""
        b, (batch, heads, *matrix) = self.b, like.shape
        if heads != x.shape[1]:
            x = b.reduce("sum", b.reshape(x, (x.shape[0], heads, sizes.floordiv(x.shape[1], heads), *matrix)), [2])
        return b.reduce("sum", x, [0], keepdim=True) if b.is_one(batch) and not b.is_one(x.shape[0]) else x

    def _product(self, left: Value, right: Value) -> Value:
        left, right = (self.b.narrow(x, self.dtype) for x in (left, right))
        if left.shape[-1] == 1:  # There is nothing to sum.
            return self.b.mul(self.b.widen(left), self.b.widen(right))
        return self.b.contract(left, right, dtypes.wide(self.dtype), allows_tf32(self.dtype))

    def _turned(self, x: Value) -> Value:
        return self.b.permute(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))

    def positions(self, axis: int) -> Value:
        """Along one dimension of the scores, shaped to broadcast to them."""
        axis %= len(self.shape)
        line = self.b.iota(self.shape[axis], self.q.device)
        return self.b.reshape(line, replaced((1,) * len(self.shape), axis, self.shape[axis]))

    def scores(self) -> Value:
        return self.b.mul(self._unfolded(self._product(self.q, self._turned(self.k))), self.scale)

    def forward(self, scores: Value, drop: Change = unchanged) -> Attended:
        """The result is zeros for a query from which all keys are hidden."""
        b, along = self.b, [scores.rank - 1]
        top = b.reduce("max", scores, along, keepdim=True)
        weights, is_empty = b.exp_nonpositive(b.sub(scores, top)), b.eq(top, -math.inf)
        total = b.reduce("sum", weights, along, keepdim=True)
        mixed = b.mul(self._unfolded(self._product(self._folded(drop(weights)), self.v)), b.div(1, total))
        log_sum_exp = b.where(is_empty, -math.inf, b.add(top, b.log(total)))
        statistics = (b.reshape(each, self.shape[:-1]) for each in (top, log_sum_exp))
        return Attended(b.narrow(b.where(is_empty, 0, mixed), self.dtype), *statistics)

    def of_queries(self, x: Value) -> Value:
        """A number for each query, shaped to broadcast to the scores."""
        return self.b.reshape(x, (*self.shape[:-1], 1))

    def weights(self, scores: Value, log_sum_exp: Value) -> Value:
        """Forward's weights once more. `log_sum_exp` must not be `-inf`."""
        return self.b.exp(self.b.sub(scores, self.of_queries(log_sum_exp)))

    def shared_gradient(self, grad: Value, result: Value) -> Value:
        """For each query, the sum of its weights times their gradients. It needs no scores, given forward's result."""
        b = self.b
        return b.reduce("sum", b.mul(b.widen(grad), b.widen(result)), [grad.rank - 1])

    def gradient_of_scores(self, grad: Value, weights: Value, shared: Value, drop: Change = unchanged) -> Value:
        of_weights = drop(self._unfolded(self._product(self._folded(grad), self._turned(self.v))))
        return self.b.mul(weights, self.b.sub(of_weights, self.of_queries(shared)))

    def gradients(self, grad: Value, weights: Value, of_scores: Value) -> list[Value]:
        """Of the queries, keys and values. `weights` are those that multiplied the values."""
        b, (_, k, v), of_scores = self.b, self.given, self._folded(of_scores)
        of_q = b.mul(self._unfolded(self._product(of_scores, self.k)), self.scale)
        of_k = self._summed_to(b.mul(self._product(self._turned(of_scores), self.q), self.scale), k)
        of_v = self._summed_to(self._product(self._turned(self._folded(weights)), self._folded(grad)), v)
        return [b.narrow(each, self.dtype) for each in (of_q, of_k, of_v)]


def dropping(b: Emitter, shape: Shape, p: Scalar) -> Change:
    """Dropout, with the same draws at each use."""
    if p == 0:
        return unchanged
    _, keep = random.dropout(b, b.full(shape, 1, torch.float32), p, True)
    return lambda x: b.mul(b.mul(x, keep), 0 if p == 1 else 1 / (1 - p))


class MaskedAttention(Attention):
    """What `scaled_dot_product_attention` computes. With a `diagonal`, query i sees the keys up to i + diagonal."""

    def __init__(
        self, b: Emitter, call: AttentionCall, scale: Scalar | None, diagonal: Size | None, is_grouped: bool
    ) -> None:
        super().__init__(b, call.q, call.k, call.v, scale, is_grouped)
        given = call.mask.shape if call.mask else ()
        pairs = zip(reversed(given), reversed(self.shape))
        if len(given) > len(self.shape) or any(b.likely(ours) == 1 < b.likely(its) for its, ours in pairs):
            raise Unfusible("its mask is larger than its scores")
        self.mask, self.diagonal = call.mask, diagonal

    def causal(self, x: Value, fill: float) -> Value:
        if self.diagonal is None:
            return x
        return self.b.where(self.b.gt(self.positions(-1), self.b.add(self.positions(-2), self.diagonal)), fill, x)

    def scores(self) -> Value:
        """Even a mask of truth values is added, as in eager, so it does not hide a NaN."""
        b, scores, mask = self.b, super().scores(), self.mask
        if mask is not None:
            mask = b.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            scores = b.add(scores, b.expand(b.cast(mask, scores.dtype), self.shape))
        return self.causal(scores, -math.inf)

    def backward(self, grad: Value, result: Value, log_sum_exp: Value, drop: Change) -> Sequence[Value]:
        """The gradients of the queries, the keys, the values and the scores."""
        weights = self.causal(self.weights(self.scores(), log_sum_exp), 0)
        of_scores = self.causal(self.gradient_of_scores(grad, weights, self.shared_gradient(grad, result), drop), 0)
        return *self.gradients(grad, drop(weights), of_scores), of_scores


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    b: Emitter, q: Value, k: Value, v: Value, attn_mask: Value | None = None, dropout_p: Scalar = 0.0,
    is_causal: bool = False, *, scale: Scalar | None = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    """The op as exported and built graphs have it. `torch.compile` traces it to one library's op instead."""
    call = AttentionCall(q, k, v, attn_mask)
    b.origin = b.origin._replace(reason=reason_to_generate(b, call, likely_library(b, call)))
    for heads in (x.shape[-3] for x in (k, v) if enable_gqa):
        b.require_at_most(1, heads, "there must be at least {} head of keys and values, but there are {}")
        b.require_equal(sizes.mod(q.shape[-3], heads), 0, "query heads left over from whole groups: {}, and not {}")
    attention = MaskedAttention(b, call, scale, 0 if is_causal else None, enable_gqa)
    return attention.forward(attention.scores(), dropping(b, attention.shape, dropout_p)).result
