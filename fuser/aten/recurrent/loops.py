"""Run a step over a sequence: inside one kernel if its matrix is small, and otherwise as a loop in the executor.

Either way the result is a history, [length + 1, batch, results * width]. Its first row, or in reverse its last, has the
first state and then zeros. Each other row has what a step returned.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fuser.aten.recurrent.cells import CELLS, Cell, Pieces
from fuser.torch_private import fakes, scans

# Each worker of the kernel takes some of the batch, and so reads all of the matrix at each step. It must fit in L2.
MOST_BYTES = 1 << 20

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("recur(str step, Tensor matrix, Tensor[] first, Tensor[] rows, bool reverse) -> Tensor")
RECUR = torch.ops.fuser.recur.default


def fits_one_kernel(matrix: Tensor, share: float = 1) -> bool:
    sides = list(map(fakes.example_size, matrix.shape))
    return min(sides) > 1 and math.prod(sides) * matrix.element_size() <= share * MOST_BYTES


def history_of(name: str, matrix: Tensor, first: Pieces, rows: Pieces, reverse: bool) -> Tensor:
    if fits_one_kernel(matrix):
        return RECUR(name, matrix, list(first), list(rows), reverse)

    def body(state: Pieces, row: Pieces, fixed: Pieces) -> tuple[Pieces, Pieces]:
        results = _stepped(CELLS[name], fixed[0], state, row)
        return results[: len(first)], [torch.cat(list(results), 1)]

    _, (made,) = scans.scan(body, first, [each.flip(0) if reverse else each for each in rows], [matrix.contiguous()])
    history = torch.cat([_first_row(CELLS[name], first).unsqueeze(0), made])
    return history.flip(0) if reverse else history


def _stepped(step: Cell, matrix: Tensor, state: Pieces, row: Pieces) -> Pieces:
    return step.function((torch.cat(list(state[: step.fed]), 1) @ matrix).chunk(step.sums, 1), state, row)


def _first_row(step: Cell, first: Pieces) -> Tensor:
    return torch.cat([*first, *[torch.zeros_like(first[0])] * (step.results - len(first))], 1)


@torch.library.impl(_library, "recur", "CompositeExplicitAutograd")
def _one_by_one(name: str, matrix: Tensor, first: Pieces, rows: Sequence[Tensor], reverse: bool) -> Tensor:
    step, state, way = CELLS[name], first, -1 if reverse else 1
    history = [_first_row(step, first)]
    for row in list(zip(*rows))[::way]:
        results = _stepped(step, matrix, state, row)
        state = results[: len(first)]
        history.append(torch.cat(list(results), 1))
    return torch.stack(history[::way])


@torch.library.register_fake(RECUR, lib=_library)
def _shape(name: str, matrix: Tensor, first: Pieces, rows: Pieces, reverse: bool) -> Tensor:
    length, batch, width = rows[0].shape
    return rows[0].new_empty(length + 1, batch, CELLS[name].results * width)
