"""LSTM, GRU and RNN layers as loops around a cell, which are traced once for every length.

Only the product with the hidden state is in the loop. The inputs' products, and those for the weights' gradients, are
done for all steps at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser.torch_private import batching, fakes, patches, running, scans

aten = torch.ops.aten
State = Sequence[Tensor]  # the hidden state, and for an LSTM also the cell's


class Cell(NamedTuple):
    """Its functions take the gates' terms from the input and from the hidden state, and the state before the step."""

    forward: Callable[..., State]
    # It also takes the new state's gradients. It returns those of the two terms, or one for both, and what each part of
    # the old state gets other than through the gates.
    backward: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor | None]]]


def _lstm_gates(given: Tensor, fed_back: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    enters, stays, update, leaves = (a + b for a, b in zip(given.chunk(4, 1), fed_back.chunk(4, 1)))
    enters, stays, update, leaves = enters.sigmoid(), stays.sigmoid(), update.tanh(), leaves.sigmoid()
    return enters, stays, update, leaves, stays * memory + enters * update


def _lstm(given: Tensor, fed_back: Tensor, state: State) -> State:
    *_, leaves, memory = _lstm_gates(given, fed_back, state[1])
    return leaves * memory.tanh(), memory


def _lstm_backward(given: Tensor, fed_back: Tensor, state: State, gradients: State) -> Any:
    enters, stays, update, leaves, memory = _lstm_gates(given, fed_back, state[1])
    shown = memory.tanh()
    of_memory = gradients[1] + aten.tanh_backward(gradients[0] * leaves, shown)
    of_gates = [
        aten.sigmoid_backward(of_memory * update, enters),
        aten.sigmoid_backward(of_memory * state[1], stays),
        aten.tanh_backward(of_memory * enters, update),
        aten.sigmoid_backward(gradients[0] * shown, leaves),
    ]
    return [torch.cat(of_gates, 1)], [None, of_memory * stays]


def _gru_gates(given: Tensor, fed_back: Tensor) -> tuple[Tensor, ...]:
    ours, theirs = given.chunk(3, 1), fed_back.chunk(3, 1)
    reset, stays = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    return reset, stays, (ours[2] + reset * theirs[2]).tanh(), theirs[2]


def _gru(given: Tensor, fed_back: Tensor, state: State) -> State:
    _, stays, update, _ = _gru_gates(given, fed_back)
    return [(state[0] - update) * stays + update]


def _gru_backward(given: Tensor, fed_back: Tensor, state: State, gradients: State) -> Any:
    reset, stays, update, recalled = _gru_gates(given, fed_back)
    kept = gradients[0] * stays
    of_update = aten.tanh_backward(gradients[0] - kept, update)
    of_reset = aten.sigmoid_backward(of_update * recalled, reset)
    of_stays = aten.sigmoid_backward(gradients[0] * (state[0] - update), stays)
    return [torch.cat([of_reset, of_stays, last], 1) for last in (of_update, of_update * reset)], [kept]


def _plain_cell(activation: Callable[..., Tensor], derivative: Callable[..., Tensor]) -> Cell:
    return Cell(
        lambda given, fed_back, state: [activation(given + fed_back)],
        lambda given, fed_back, state, gradients: ([derivative(gradients[0], activation(given + fed_back))], [None]),
    )


CELLS = {
    "lstm": Cell(_lstm, _lstm_backward),
    "gru": Cell(_gru, _gru_backward),
    "rnn_tanh": _plain_cell(torch.tanh, aten.tanh_backward),
    "rnn_relu": _plain_cell(torch.relu, lambda gradient, result: aten.threshold_backward(gradient, result, 0)),
}


class _Recurrence(torch.autograd.Function):
    """One direction of one layer. It returns the hidden state after each step, and then the last state."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, given: Tensor, weight: Tensor, bias: Tensor, *first: Tensor) -> Any:
        def step(state: State, rows: State, fixed: State) -> tuple[State, State]:
            fed_back = torch.addmm(fixed[1], state[0], fixed[0])
            new = cell.forward(rows[0], fed_back, state)
            return new, [new[0], *([fed_back, *state] if has_gradients else [])]

        has_gradients = any(ctx.needs_input_grad)
        last, (hidden, *history) = scans.scan(step, first, [given], [weight.t().contiguous(), bias])
        ctx.cell = cell
        ctx.save_for_backward(weight, given, *history)
        return hidden, *last

    @staticmethod
    def backward(ctx: Any, of_hidden: Tensor, *of_last: Tensor) -> tuple[Tensor | None, ...]:
        def step(later: State, rows: State, fixed: State) -> tuple[State, State]:
            of_terms, direct = ctx.cell.backward(*rows[1:3], rows[3:], [later[0] + rows[0], *later[1:]])
            through = of_terms[-1] @ fixed[0]
            return [through if direct[0] is None else through + direct[0], *direct[1:]], of_terms

        weight, given, fed_back, *states = ctx.saved_tensors
        backwards = [each.flip(0) for each in (of_hidden, given, fed_back, *states)]
        of_first, of_terms = scans.scan(step, of_last, backwards, [weight])
        of_terms = [each.flip(0) for each in of_terms]
        of_weight = of_terms[-1].flatten(0, 1).t() @ states[0].flatten(0, 1)
        return None, of_terms[0], of_weight, of_terms[-1].sum((0, 1)), *of_first


def _layers(
    name: str, x: Tensor, first: Tensor | State, weights: Sequence[Tensor], has_biases: bool, count: int,
    dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """After `name`, the arguments of `torch.lstm` and its kin."""
    x, states = x.transpose(0, 1) if batch_first else x, [first] if isinstance(first, Tensor) else first
    directions, each, last = 1 + bidirectional, 4 if has_biases else 2, []
    for layer in range(count):
        outputs = []
        for is_reversed in range(directions):
            place = layer * directions + is_reversed
            of_input, of_hidden, *biases = weights[place * each : (place + 1) * each]
            given, bias = F.linear(x, of_input, *biases[:1]), biases[1] if biases else x.new_zeros(len(of_hidden))
            turned = functools.partial(torch.flip, dims=[0]) if is_reversed else lambda steps: steps
            hidden, *state = _Recurrence.apply(CELLS[name], turned(given), of_hidden, bias, *(s[place] for s in states))
            outputs.append(turned(hidden))
            last.append(state)
        x = torch.cat(outputs, 2)
        x = F.dropout(x, dropout) if train and dropout and layer < count - 1 else x
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last))


def _has_a_loop(x: Tensor, first: Any, weights: Sequence[Tensor], has_biases: bool, count: int, *others: Any) -> bool:
    """Projections, autocast and transforms have none, and nor has a call that eager refuses."""
    states, (_, _, bidirectional, _) = [first] if isinstance(first, Tensor) else first, others
    return bool(
        all((each.device, each.dtype) == (x.device, x.dtype) for each in (x, *states, *weights))
        and x.dtype in (torch.float32, torch.float64)
        and x.device.type in ("cpu", "cuda")
        and len(weights) == count * (1 + bidirectional) * (4 if has_biases else 2)
        and not (torch.is_autocast_enabled(x.device.type) or batching.innermost_transform() or running.has_dual_level())
        and x.dim() == 3
        and scans.has_elements(x)
    )


def _is_library_faster(name: str, x: Tensor) -> bool:
    """cuDNN, and oneDNN for an LSTM, run a whole layer in one call. Eager runs any other op by op."""
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return not x.is_cpu or (name == "lstm" and x.dtype == torch.float32 and has_onednn)


def _steps(name: str, op: Any, may_break: bool, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    is_packed = op is getattr(aten, name).data
    if is_packed or not _has_a_loop(x, *args) or (may_break and _is_library_faster(name, x)):
        raise fakes.UnsupportedOperatorException(op)
    return _layers(name, x, *args)


def traced_as_loops(may_break: bool) -> AbstractContextManager[None]:
    """While a frame is traced and compiled. A call with no loop breaks the graph, and so stays with the library."""
    ops = ((name, op) for name in CELLS for op in (getattr(aten, name).input, getattr(aten, name).data))
    return patches.recurrent_layers_traced({op: functools.partial(_steps, name, op, may_break) for name, op in ops})
