"""Keep interpolation and its gradient whole while tracing.

PyTorch's tracer opens it into indexing before autograd sees it, and the gradient is then a scatter for each
neighbour that an output reads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fuser.aten.rules.interpolation import MODES
from fuser.torch_private import operators, patches


def _with_sizes(op: Any, x: Tensor, counts: Sequence[int] | None, *settings: Any) -> Tensor:
    """The overload that `F.interpolate` calls takes sizes or factors. PyTorch's own would make the sizes static."""
    *align_corners, factors = settings
    if counts is None:
        counts = [torch.sym_int(size * (int(f) if f == int(f) else f)) for size, f in zip(x.shape[2:], factors)]
    return op(x, counts, *align_corners, *(factors or ()))


def _result(x: Tensor, counts: Sequence[int], *settings: Any, **named: Any) -> Tensor:
    for size in (*x.shape[1:], *counts):
        operators.check(size > 0, "Input and output sizes should be greater than 0")
    layout = operators.suggest_memory_format(x)
    return torch.empty((*x.shape[:2], *counts), dtype=x.dtype, device=x.device, memory_format=layout)


def _gradient(grad: Tensor, counts: Sequence[int], shape: Sequence[int], *settings: Any, **named: Any) -> Tensor:
    return _result(grad, shape[2:])


@contextmanager
def kept_whole() -> Iterator[None]:
    steps, allocators = {}, dict[Any, Any]()
    for name in MODES:
        forward, backward = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward")
        steps[forward.vec] = functools.partial(_with_sizes, forward.default)
        allocators |= {forward.default: _result, backward.default: _gradient}
    with patches.traced_as(steps), patches.traced_whole(allocators):
        yield
