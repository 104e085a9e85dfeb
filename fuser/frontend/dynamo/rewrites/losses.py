"""A last linear layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist whole.

The loss is one number, so the gradients are known but for a factor as soon as a chunk's logits are. Forward computes
them then, and backward only scales them: no product is done twice.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuser.frontend.dynamo.regions import Region, example_of
from fuser.frontend.dynamo.rewrites.matching import (
    Chain,
    are_ordinary,
    arguments,
    elements,
    may_multiply,
    name_of,
    same_sizes,
)

LEAST_LOGITS = 1 << 25
# Each chunk adds to the weight's gradient, so it should have about as many logits as that has elements.
LEAST_ROWS, MOST_CHUNKS = 512, 8
_PLAIN = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


def linear_cross_entropy(node: fx.Node) -> Region | None:
    if name_of(node) != "cross_entropy":
        return None
    given = arguments(
        node, input=None, target=None, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean",
        label_smoothing=0.0,
    )  # fmt: skip
    logits, target, chain = example_of(given["input"]), example_of(given["target"]), Chain(node, given["input"])
    chain.skip("to", "view")
    rows = chain.take("getitem")  # such as all positions but the last
    chain.skip("to")
    if not (linear := chain.take("linear")):
        return None
    layer, made = arguments(linear, input=None, weight=None, bias=None), example_of(linear)
    x, weight, *bias = (example_of(each) for each in layer.values() if each is not None)
    index, steps = rows.args[1] if rows else ..., list(map(example_of, chain.nodes[:-1]))
    if not are_ordinary(x, weight, *bias, target, *steps):
        return None
    chunks = min(elements(logits.shape[:1]) // max(elements(weight.shape[1:]), LEAST_ROWS), MOST_CHUNKS)
    fits = (
        all(given[name] == value for name, value in _PLAIN.items())
        and given["reduction"] in ("mean", "sum")
        and (logits.dim(), weight.dim(), target.dtype) == (2, 2, torch.int64)
        and same_sizes(target.shape, logits.shape[:1])
        and all(same_sizes(each.shape, weight.shape[:1]) for each in bias)
        and may_multiply(linear, x, weight, *bias)
        and made.dtype in (torch.float32, torch.bfloat16)  # Float16 would lose what a GradScaler is there to keep.
        and all(
            same_sizes(each.shape[-1:], weight.shape[:1])
            and each.dtype in (made.dtype, torch.float32)
            and each.device == made.device
            for each in steps
        )
        and chunks > 1
        and elements(logits.shape) >= LEAST_LOGITS
        and _picks_whole_rows(index)
        and chain.is_undisturbed()
    )
    operands = layer["input"], layer["weight"], layer["bias"], given["target"]
    how = index, made.dtype, example_of(node).dtype, given["ignore_index"], given["reduction"], chunks
    return Region(chain.nodes, [node], _in_chunks, (*operands, *how)) if fits else None


def _picks_whole_rows(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is ... or isinstance(each, slice) for each in parts) and parts[-1:] in ((...,), (slice(None),))


def _in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, index: Any,
    dtype: torch.dtype, result: torch.dtype, ignored: int, reduction: str, chunks: int,
) -> list[Tensor]:  # fmt: skip
    with torch.autocast(x.device.type, enabled=False):
        cast = (None if each is None else each.to(dtype) for each in (x.reshape(-1, x.shape[-1]), weight, bias))
        # A row that is not picked still goes through the products, where its NaN would reach the weight's gradient.
        targets = target.new_full((*x.shape[:-1], 1), ignored)
        targets[index] = target.reshape(targets[index].shape)
        is_picked = torch.zeros_like(targets, dtype=torch.bool)
        is_picked[index] = True
        total = _SummedLoss.apply(
            *cast, targets.flatten(), is_picked.flatten(), ignored, chunks, torch.is_grad_enabled()
        )
        if reduction == "mean":  # With no row counted it is NaN, and its gradients are zeros.
            count = (target != ignored).sum()
            total = total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).float()
        return [total.to(result)]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, target: Tensor, is_picked: Tensor,
        ignored: int, chunks: int, trains: bool,
    ) -> Tensor:  # fmt: skip
        of_x, of_weight, of_bias = (trains and each for each in ctx.needs_input_grad[:3])
        losses, x_parts, bias_parts, weight_part = [], [], [], None
        step = x.shape[0] // chunks
        for chunk in range(chunks):
            length = step if chunk < chunks - 1 else x.shape[0] - chunk * step
            rows, wanted, picked = (each.narrow(0, chunk * step, length) for each in (x, target, is_picked))
            logs = F.linear(rows, weight, bias).float().log_softmax(-1)
            losses.append(F.nll_loss(logs, wanted, ignore_index=ignored, reduction="sum"))
            hot = torch.arange(weight.shape[0], device=x.device) == wanted[:, None]
            slope = (logs.exp() - hot.float()) * (wanted != ignored)[:, None]
            slope = torch.where(picked[:, None], slope, 0.0).to(x.dtype)
            x_parts += [slope @ weight] if of_x else []
            bias_parts += [slope.sum(0, dtype=torch.float32)] if of_bias else []
            if of_weight:
                weight_part = slope.T @ rows if weight_part is None else torch.addmm(weight_part, slope.T, rows)
        bias_part = torch.stack(bias_parts).sum(0) if of_bias else None
        ctx.found = torch.cat(x_parts) if of_x else None, weight_part, bias_part
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return *(None if each is None else each * gradient for each in ctx.found), None, None, None, None, None
