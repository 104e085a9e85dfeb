"""What Dynamo traces for `associative_scan`, whose generic mode is a tree of slices that depends on the length.

With an elementwise combining function it becomes one op, which `aten/user_scans/` takes on. With any other, such as a
product of matrices, it may become a loop in which each step combines whole rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuser.aten.user_scans import generic_scans_as_one_op, scans_as_one_op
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


def _can_be_one_op(combine_fn: None, xs: Any, dim: Any, reverse: Any = False, combine_mode: Any = "pointwise") -> bool:
    """Not for arguments that eager refuses, nor with nothing to combine."""
    terms = scans.leaves_of(xs)
    if not (terms and all(map(torch.is_tensor, terms)) and type(dim) is int and type(reverse) is bool):
        return False
    if combine_mode != "generic" or not -terms[0].dim() <= dim < min(each.dim() for each in terms):
        return False
    lengths = {fakes.example_size(each.shape[dim % terms[0].dim()]) for each in terms}
    return len(lengths) == 1 and lengths.pop() > 1 and not batching.innermost_transform()


@contextmanager
def exported_for_every_length() -> Iterator[None]:
    """An export runs the model's Python, but has Dynamo trace the inside of each branch and loop."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        return scans.scan_as_an_op if _can_be_one_op(*args, **kwargs) else None

    with generic_scans_as_one_op(), patches.functions_replaced({scans.associative_scan: choose}):
        yield


def for_every_length(trace: Callable[[], T]) -> T:
    """`trace` traces a frame. If a combining function does not suit one way, it is called again for the next."""
    ways = [
        (scans.associative_scan, _can_be_one_op, scans.scan_as_an_op),
        (scans.tree, lambda combine, terms, **_: _is_better_as_a_loop(terms), _loop),
    ]
    taken: list[Any] = []

    def choose(way: Any, *args: Any, **kwargs: Any) -> Any:
        _, suits, replacement = way
        if suits(*args, **kwargs):
            taken.append(way)
            return replacement
        return None

    while True:
        taken.clear()
        try:
            with (
                patches.functions_replaced({way[0]: functools.partial(choose, way) for way in ways}),
                scans_as_one_op(),
            ):
                return trace()
        except (frames.UncapturedHigherOrderOpError, frames.TorchDynamoException) as error:
            if not taken or isinstance(error, frames.BackendCompilerFailed):
                raise
            ways.remove(taken[-1])
