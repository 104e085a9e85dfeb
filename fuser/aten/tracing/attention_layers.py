"""The ops that stand for a whole `nn.TransformerEncoderLayer` or `nn.MultiheadAttention` in inference.

Left whole, they would hide every norm, sum and activation of the model. They are rewritten after functionalisation,
so nothing here may mutate a tensor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MASKS_KEYS = 1  # The `mask_type` of a [batch, key] mask. The others broadcast to the scores as they are.


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None,
    need_weights: bool = True, average_weights: bool = True, mask_type: int | None = None,
) -> Any:  # fmt: skip
    if not (query is key is value) or query.is_nested or 0 in query.shape:
        return NotImplemented
    batch, length, _ = query.shape
    q, k, v = _linear(query, in_weight, in_bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    if mask is not None:  # These ops hide a key wherever a mask is not zero, even a mask of floats.
        hidden = mask[:, None, None] if mask_type == _MASKS_KEYS else mask
        mask = torch.where(hidden.bool(), -math.inf, 0).to(q.dtype)
    if need_weights:
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed, weights = F.scaled_dot_product_attention(q, k, v, mask), query.new_empty(0)
        if mask is not None:  # These ops give NaN for a query whose keys are all hidden, and the library gives zeros.
            mixed = torch.where((mask != 0).all(-1, keepdim=True), math.nan, mixed)
    return _linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(
    x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float, scale1: Tensor, shift1: Tensor, scale2: Tensor, shift2: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    if x.is_nested or 0 in x.shape:
        return NotImplemented

    def attend(y: Tensor) -> Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = _linear(y, up_weight, up_bias)
        return _linear(F.gelu(y) if use_gelu else y.relu(), down_weight, down_bias)

    for block, scale, shift in (attend, scale1, shift1), (feed_forward, scale2, shift2):
        if norm_first:
            x = block(F.layer_norm(x, [width], scale, shift, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, [width], scale, shift, eps)
    return x


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` adds the bias in place for some layouts."""
    return torch.addmm(bias, x.flatten(0, 1), weight.t()).view(*x.shape[:2], -1)
