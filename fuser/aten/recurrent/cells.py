"""One step of each kind of layer, forward and backward, as an elementwise function of [batch, width] pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
Pieces = Sequence[Tensor]
KINDS = "lstm", "gru", "rnn_tanh", "rnn_relu"


class Cell(NamedTuple):
    """The first `fed` pieces of the state are joined and multiplied by a matrix, which gives `sums` pieces.

    `function` takes those, the state, and a row of each sequence. It returns the new state, and then what else to keep.
    """

    function: Callable[[Pieces, Pieces, Pieces], Pieces]
    fed: int
    sums: int
    results: int


# Forward, the state is the hidden one, and for an LSTM also its memory. The rows are the gates' terms from the input.


def _lstm(sums: Pieces, state: Pieces, rows: Pieces) -> Pieces:
    enters, stays, update, leaves = map(torch.add, sums, rows)
    enters, stays, update, leaves = enters.sigmoid(), stays.sigmoid(), update.tanh(), leaves.sigmoid()
    memory = stays * state[1] + enters * update
    return leaves * memory.tanh(), memory, enters, stays, update, leaves


def _gru(sums: Pieces, state: Pieces, rows: Pieces) -> Pieces:
    """The last row is the bias of the third sum, which the reset gate scales too."""
    reset, stays, recalled = (rows[0] + sums[0]).sigmoid(), (rows[1] + sums[1]).sigmoid(), sums[2] + rows[3]
    update = (rows[2] + reset * recalled).tanh()
    return (state[0] - update) * stays + update, reset, stays, update, recalled


# Backward, the state is the gradients of forward's sums, and then what the last part of forward's state gets other than
# through those. The rows are the gradient of the step's output, all that the step returned, and the state before it.


def _lstm_backward(sums: Pieces, state: Pieces, rows: Pieces) -> Pieces:
    given, _, memory, enters, stays, update, leaves, _, earlier = rows
    of_hidden, shown = given + sums[0], memory.tanh()
    of_memory = state[4] + aten.tanh_backward(of_hidden * leaves, shown)
    return (
        aten.sigmoid_backward(of_memory * update, enters),
        aten.sigmoid_backward(of_memory * earlier, stays),
        aten.tanh_backward(of_memory * enters, update),
        aten.sigmoid_backward(of_hidden * shown, leaves),
        of_memory * stays,
    )


def _gru_backward(sums: Pieces, state: Pieces, rows: Pieces) -> Pieces:
    """It also keeps the gradient of the third term from the input, which differs from that of the third sum."""
    given, _, reset, stays, update, recalled, earlier = rows
    of_hidden = given + sums[0] + state[3]
    of_update = aten.tanh_backward(of_hidden - of_hidden * stays, update)
    of_reset = aten.sigmoid_backward(of_update * recalled, reset)
    of_stays = aten.sigmoid_backward(of_hidden * (earlier - update), stays)
    return of_reset, of_stays, of_update * reset, of_hidden * stays, of_update


def _plain(activation: Callable[..., Tensor]) -> Cell:
    return Cell(lambda sums, state, rows: [activation(sums[0] + rows[0])], 1, 1, 1)


def _plain_backward(derivative: Callable[..., Tensor], *more: float) -> Cell:
    return Cell(lambda sums, state, rows: [derivative(rows[0] + sums[0], rows[1], *more)], 1, 1, 1)


CELLS = {
    "lstm": Cell(_lstm, fed=1, sums=4, results=6),
    "lstm backward": Cell(_lstm_backward, fed=4, sums=1, results=5),
    "gru": Cell(_gru, fed=1, sums=3, results=5),
    "gru backward": Cell(_gru_backward, fed=3, sums=1, results=5),
    "rnn_tanh": _plain(torch.tanh),
    "rnn_tanh backward": _plain_backward(aten.tanh_backward),
    "rnn_relu": _plain(torch.relu),
    "rnn_relu backward": _plain_backward(aten.threshold_backward, 0),
}


def _keeping_nothing(cell: Cell, states: int) -> Cell:
    return cell._replace(function=lambda *given: cell.function(*given)[:states], results=states)


CELLS |= {f"{kind} inference": _keeping_nothing(CELLS[kind], 1 + (kind == "lstm")) for kind in KINDS}
