"""Trace a stack of recurrent layers as one recurrence for each layer and direction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.aten.recurrent.cells import CELLS, KINDS, Pieces
from fuser.aten.recurrent.loops import fits_one_kernel, history_of
from fuser.torch_private import batching, fakes, operators, patches, running, scans

aten = torch.ops.aten


def _after(history: Tensor, reverse: bool) -> Tensor:
    """What each step returned. With `reverse` the other way round, it is what each step started from."""
    return history.narrow(0, 0 if reverse else 1, history.shape[0] - 1)


def _pieces(x: Tensor, count: int) -> Pieces:
    return x.unflatten(-1, (count, x.shape[-1] // count)).unbind(-2)


def _history(kind: str, reverse: bool, given: Tensor, weight: Tensor, bias: Tensor | None, *first: Tensor) -> Tensor:
    rows = _pieces(given, CELLS[kind].sums)
    return history_of(kind, weight.t(), first, rows if bias is None else [*rows, bias.expand_as(rows[0])], reverse)


def _results(kind: str, reverse: bool, history: Tensor, states: int) -> tuple[Tensor, ...]:
    """The hidden state after each step, and then the last state."""
    pieces = _pieces(history, CELLS[kind].results)
    found = _after(pieces[0], reverse), *(each[0 if reverse else -1] for each in pieces[:states])
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in found)


class _Recurrence(torch.autograd.Function):
    """One direction of one layer. `given` is the gates' terms from the input, and `bias` a GRU's for its third sum."""

    @staticmethod
    def forward(ctx: Any, kind: str, reverse: bool, given: Tensor, weight: Tensor, bias: Any, *first: Tensor) -> Any:
        history = _history(kind, reverse, given, weight, bias, *first)
        ctx.kind, ctx.reverse = kind, reverse
        ctx.save_for_backward(weight, history)
        return _results(kind, reverse, history, len(first))

    @staticmethod
    def backward(ctx: Any, of_hidden: Tensor, *of_last: Tensor) -> tuple[Tensor | None, ...]:
        (weight, history), kind, reverse, step = ctx.saved_tensors, ctx.kind, ctx.reverse, CELLS[ctx.kind]
        after, before = (_pieces(_after(history, way), step.results) for way in (reverse, not reverse))
        steps = torch.arange(of_hidden.shape[0], device=of_hidden.device).view(-1, 1, 1)
        of_hidden = torch.where(steps == (0 if reverse else of_hidden.shape[0] - 1), of_hidden + of_last[0], of_hidden)
        first = [*[torch.zeros_like(of_last[0])] * (step.sums + (kind == "gru")), *of_last[1:]]
        found = history_of(f"{kind} backward", weight, first, [of_hidden, *after, *before[: len(of_last)]], not reverse)

        gates, end = weight.shape[0], found[-1 if reverse else 0]
        of_first = [end[:, :gates] @ weight, *_pieces(end, CELLS[f"{kind} backward"].results)[step.sums :]]
        of_sums = of_given = _after(found, not reverse)[..., :gates]
        of_weight, of_bias = of_sums.flatten(0, 1).t() @ before[0].flatten(0, 1), None
        if kind == "gru":
            reset, stays, recalled, _, update = _pieces(_after(found, not reverse), 5)
            of_given, of_first = torch.cat([reset, stays, update], 2), [of_first[0] + of_first[1]]
            of_bias = recalled.sum((0, 1))
        return None, None, of_given, of_weight, of_bias, *of_first


def _direction(kind: str, reverse: bool, x: Tensor, first: Pieces, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    of_input, of_hidden, *biases = weights
    ours, theirs = biases or [x.new_zeros(of_hidden.shape[0])] * 2
    own = theirs[-of_hidden.shape[1] :] if kind == "gru" else None
    theirs = theirs if own is None else torch.cat([theirs[: -own.shape[0]], torch.zeros_like(own)])
    operands: Any = F.linear(x, of_input, ours + theirs if biases else None), of_hidden, own, *first
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands):
        return _Recurrence.apply(kind, reverse, *operands)
    return _results(name := f"{kind} inference", reverse, _history(name, reverse, *operands), len(first))


def _layers(
    kind: str, x: Tensor, first: Tensor | Pieces, weights: Sequence[Tensor], has_biases: bool, count: int,
    dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """After `kind`, the arguments of `torch.lstm` and its kin."""
    x, states = x.transpose(0, 1) if batch_first else x, [first] if isinstance(first, Tensor) else first
    directions, each, last = 1 + bidirectional, 4 if has_biases else 2, []
    for layer in range(count):
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            own = weights[place * each : (place + 1) * each]
            hidden, *state = _direction(kind, bool(place % directions), x, [s[place] for s in states], own)
            outputs.append(hidden)
            last.append(state)
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout) if train and dropout and layer < count - 1 else x
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last))


def _has_a_loop(x: Tensor, first: Any, weights: Sequence[Tensor], has_biases: bool, count: int, *others: Any) -> bool:
    """Projections and autocast have none, and nor has a call that eager refuses."""
    states, (_, _, bidirectional, batch_first) = [first] if isinstance(first, Tensor) else first, others
    return bool(
        all((each.device, each.dtype) == (x.device, x.dtype) for each in (x, *states, *weights))
        and x.dtype in (torch.float32, torch.float64)
        and x.device.type in ("cpu", "cuda")
        and len(weights) == count * (1 + bidirectional) * (4 if has_biases else 2)
        and not torch.is_autocast_enabled(x.device.type)
        and x.dim() == 3
        and scans.has_elements(x)
        and _sizes_agree(x.shape[0 if batch_first else 1], states, weights, 4 if has_biases else 2)
    )


def _sizes_agree(batch: int, states: Pieces, weights: Sequence[Tensor], each: int) -> bool:
    """`each` weights make a layer's direction. The kernel trusts these sizes, which tracing does not check."""
    gates, width = weights[1].shape
    return (
        all(state.shape == (len(weights) // each, batch, width) for state in states)
        and all(weight.shape[0] == gates for weight in weights)
        and all(weight.shape[1:] == (width,) for weight in weights[1::each])
    )


def _is_library_faster(kind: str, x: Tensor, of_hidden: Tensor) -> bool:
    """cuDNN, and oneDNN for an LSTM, run a whole layer in one call. Eager runs any other op by op.

    On a Zen 5, our kernel was 1.3 times as fast as oneDNN's at a width of 128, and 0.8 times at 256.
    """
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    is_onednns = kind == "lstm" and x.dtype == torch.float32 and has_onednn
    return not x.is_cpu or (is_onednns and not fits_one_kernel(of_hidden, share=0.5))


def _steps(kind: str, op: Any, may_break: bool, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    is_plain = op is getattr(aten, kind).input and not (batching.innermost_transform() or running.has_dual_level())
    if not (is_plain and _has_a_loop(x, *args)) or (may_break and _is_library_faster(kind, x, args[1][1])):
        raise fakes.UnsupportedOperatorException(op)
    return _layers(kind, x, *args)


def traced_as_loops(may_break: bool) -> AbstractContextManager[None]:
    """While a frame is traced and compiled. A call with no loop breaks the graph, and so stays with the library."""
    ops = ((kind, op) for kind in KINDS for op in (getattr(aten, kind).input, getattr(aten, kind).data))
    return patches.recurrent_layers_traced({op: functools.partial(_steps, kind, op, may_break) for kind, op in ops})


def as_one_kernel(op: Any, *args: Any) -> tuple[Tensor, ...] | None:
    """For an export: the results of `aten.lstm.input` or its kin, or None if that is to stay a library's call."""
    return _layers(operators.names_of(op)[0], *args) if _has_a_loop(*args) and fits_one_kernel(args[2][1]) else None
