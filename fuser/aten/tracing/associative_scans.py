"""`associative_scan` as a loop along its dimension, in which each step combines whole rows.

PyTorch's generic mode is a tree of slices, whose depth, and so whose trace, depends on the length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuser.torch_private import batching, fakes, frames, patches, running, scans

T = TypeVar("T")
LEAST_ROW = 2048  # elements. With fewer, a step's launches take longer than the tree's extra passes over the row.
LEAST_LENGTH = 16  # A shallower tree is quick to trace, and fuses with the ops around it.


def _is_better_as_a_loop(examples: Sequence[Tensor]) -> bool:
    """On a GPU, the tree's few wide launches beat a loop's many."""
    if batching.innermost_transform() or running.has_dual_level():
        return False
    if not all(each.is_cpu and each.is_floating_point() and each.dtype == examples[0].dtype for each in examples):
        return False
    length, *row = map(fakes.example_size, examples[0].shape)
    return length >= LEAST_LENGTH and math.prod(row) >= LEAST_ROW


def _loop(combine: Callable[..., Any], terms: list[Tensor], additional_inputs: Any = ()) -> list[Tensor]:
    """Dynamo traces this. `combine` takes the earlier terms and then the later, each a batch of rows."""

    def step(total: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        combined = scans.leaves_of(combine(*[each.unsqueeze(0) for each in (*total, *rows)]))
        return [_fresh(each.squeeze(0)) for each in combined], [_fresh(each.squeeze(0)) for each in combined]

    _, rest = scans.differentiable_scan(step, [_fresh(each[0]) for each in terms], [each[1:] for each in terms])
    return [torch.cat([each[:1], totals]) for each, totals in zip(terms, rest)]


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def with_loops(trace: Callable[[], T]) -> T:
    """`trace` traces a frame. It is called again for the tree if a combining function cannot be a loop's body."""
    looped = []

    def choose(examples: Sequence[Tensor]) -> Callable[..., Any] | None:
        looped.append(_is_better_as_a_loop(examples))
        return _loop if looped[-1] else None

    try:
        with patches.associative_scans_replaced(choose):
            return trace()
    except (frames.UncapturedHigherOrderOpError, frames.TorchRuntimeError):
        if not any(looped):
            raise
    return trace()
