"""Attention that is written out, or whose heads of keys and values are repeated, as one fused call.

Each is rewritten only where PyTorch then has a fused kernel for it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuser.frontend.dynamo.nodes import are_ordinary, example_of
from fuser.frontend.dynamo.regions import Region
from fuser.frontend.dynamo.rewrites.matching import (
    Chain,
    arguments,
    elements,
    has_separate_rows,
    may_multiply,
    name_of,
    same_sizes,
)
from fuser.torch_private import state
from fuser.torch_private.fakes import has_fused_attention


def written_out(node: fx.Node) -> Region | None:
    """softmax(q @ k.mT * scale + mask) @ v

    A `masked_fill` is left alone. It hides whatever a score holds, NaN too, while the library can only add to it.
    """
    if name_of(node) != "matmul" or len(node.args) != 2 or node.kwargs:
        return None
    chain, value = Chain(node, node.args[0]), node.args[1]
    while found := chain.take("to", "dropout"):
        given = arguments(found, input=None, p=0.5, training=True)
        if name_of(found) == "dropout" and given["p"] != 0 and given["training"] is not False:
            return None
    if not (softmax := chain.take("softmax")):
        return None
    chain.skip("to")
    masking, scaling = chain.take("add"), chain.take("mul", "div")
    if not (scores := chain.take("matmul")) or len(scores.args) != 2 or not chain.is_undisturbed():
        return None
    mask, scale = masking and _mask_of(masking), _scale_of(scaling) if scaling else 1.0
    q, k, v, result = map(example_of, (*scores.args, value, node))
    steps = list(map(example_of, chain.nodes))
    # An added mask may hold the least float. CUDA's kernels overflow on that. And in a row that it hides, the fused
    # backward takes each weight for 1, since the logarithm of their sum rounds away.
    is_risky = masking and (result.is_cuda or result.requires_grad)
    fits = (
        not is_risky
        and are_ordinary(q, k, v, *steps)
        and arguments(softmax, input=None, dim=None)["dim"] in (-1, result.dim() - 1)
        and bool(masking) == bool(mask)
        and scale is not None
        and steps[0].dtype == result.dtype
        and may_multiply(scores, q, k)
        and may_multiply(node, steps[-2], v)
        and all(each.dtype in (result.dtype, torch.float32) and each.device == result.device for each in steps)
        and (result.dtype != torch.float64 or all(each.dtype == result.dtype for each in steps))
        and q.dim() in (3, 4)
        and all(each.dim() == q.dim() and same_sizes(each.shape[:-2], q.shape[:-2]) for each in (k, v, result))
        and same_sizes(steps[-2].shape, steps[0].shape)
        and same_sizes((v.shape[-1], q.stride(-1), k.stride(-2), v.stride(-1)), (q.shape[-1], 1, 1, 1))
        and elements((*steps[0].shape, q.shape[-1])) > 0
        and not state.chooses_attention(node.graph)
        and has_fused_attention(result, result, bool(mask))
        and has_separate_rows(q)
        and all(has_separate_rows(each, may_repeat=True) for each in (k.mT, v))
    )
    return Region(chain.nodes, [node], _attend, (*scores.args, value, mask, scale, result.dtype)) if fits else None


def _mask_of(node: fx.Node) -> Any:
    """The second operand of this `add`, if the library can take it as a mask."""
    scores, mask = (example_of(each) for each in (*node.args, None)[:2])
    if node.kwargs or len(node.args) != 2 or not are_ordinary(mask) or mask.requires_grad:
        return None
    return node.args[1] if (mask.dtype, mask.device) == (scores.dtype, scores.device) else None


def _scale_of(node: fx.Node) -> float | None:
    factor: Any = node.args[1] if len(node.args) == 2 and not node.kwargs else None
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        return None
    return float(factor if name_of(node) == "mul" else 1 / factor)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dtype: torch.dtype) -> list[Tensor]:
    """Where no score of a row is finite, a softmax gives NaN and the library gives zeros.

    Such a row is wholly hidden, or else it comes out as zeros and its scores have no bound. With no mask, a bound on
    the first score is enough.
    """
    query, key, value = (each.to(dtype)[(None,) * (4 - q.dim())] for each in (q, k.mT, v))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, k.shape[-1])
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    wide = torch.promote_types(dtype, torch.float32)
    largest = (key[:, :, :1] if mask is None else key).detach().abs().amax((2, 3), keepdim=True)
    bound = query.detach().abs().sum(-1, keepdim=True, dtype=wide) * largest * max(scale, 1.0)
    is_broken = ~bound.isfinite() & (result == 0).all(-1, keepdim=True)
    if mask is not None:
        is_broken = is_broken | ~(mask.amax(-1, keepdim=True) > -math.inf)
    result = result * torch.where(is_broken, math.nan, 1.0).to(dtype)
    return [(result if q.dim() == 4 else result.squeeze(0)).contiguous()]


def with_repeated_heads(node: fx.Node) -> Region | None:
    """Attention whose keys and values repeat each head. A single query is left to the importer's `decoding`."""
    if name_of(node) != "scaled_dot_product_attention":
        return None
    given = arguments(node, query=None, key=None, value=None, attn_mask=None, dropout_p=0.0, is_causal=False)
    query, key, value = (given.pop(each) for each in ("query", "key", "value"))
    keys, values, q = Chain(node, key), Chain(node, value), example_of(query)
    if not are_ordinary(*map(example_of, (query, key, value))) or state.chooses_attention(node.graph):
        return None
    if q.dim() != 4 or elements(q.shape[2:3]) == 1 or given.pop("enable_gqa", False):
        return None
    if (group := _group_size(keys)) is None or group != _group_size(values):
        return None
    keys.nodes = sorted({*keys.nodes, *values.nodes})
    mask, how = example_of(given["attn_mask"]), {name: given[name] for name in ("dropout_p", "is_causal")}
    fits = (
        same_sizes(q.shape[:2], example_of(key).shape[:2])
        and not getattr(mask, "requires_grad", False)
        and not any(isinstance(each, fx.Node) for each in how.values())
        and keys.is_undisturbed()
        and has_fused_attention(q, example_of(keys.head).squeeze(2), mask is not None, **how, enable_gqa=True)
        and all(_is_dense_by_rows(example_of(each.head)) for each in (keys, values))
    )
    return Region(keys.nodes, [node], _attend_in_groups, (query, keys.head, values.head, given)) if fits else None


def _is_dense_by_rows(x: Tensor) -> bool:
    return same_sizes(x.stride()[-1:], [1]) and has_separate_rows(x, may_repeat=True)


def _group_size(chain: Chain) -> int | None:
    """How many times each head is repeated, if the chain is an `expand` and then a view that merges the copies."""
    if not (merged := chain.take("view")) or not (repeated := chain.take("expand")) or example_of(repeated).dim() != 5:
        return None
    batch, heads, group, *rest = example_of(repeated).shape
    if type(group) is not int or not same_sizes(example_of(chain.head).shape, (batch, heads, 1, *rest)):
        return None
    return group if same_sizes(example_of(merged).shape, (batch, heads * group, *rest)) else None


def _attend_in_groups(query: Tensor, key: Tensor, value: Tensor, how: dict[str, Any]) -> list[Tensor]:
    return [F.scaled_dot_product_attention(query, key.squeeze(2), value.squeeze(2), **how, enable_gqa=True)]
