"""PyTorch's `scan`, for code that is being traced and that has gradients of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan as differentiable_scan
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves as leaves_of

__all__ = ["differentiable_scan", "has_elements", "leaves_of", "scan"]

Tensors = Sequence[Tensor]


def scan(
    step: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]], first: Tensors, rows: Tensors, fixed: Tensors
) -> tuple[Tensors, Tensors]:
    """`step` takes the state, a row of each of `rows`, and `fixed`. It returns the next state, and rows to stack."""
    count, end = len(first), len(first) + len(rows)

    def body(*args: Tensor) -> list[Tensor]:
        state, made = step(args[:count], args[count:end], args[end:])
        return [each.clone(memory_format=torch.contiguous_format) for each in (*state, *made)]  # None may be a view.

    with torch._C._AutoDispatchBelowAutograd(), _unseen_by_a_checkpoint():
        states = [each.detach().clone(memory_format=torch.contiguous_format) for each in first]
        found = scan_op(body, states, [each.detach() for each in rows], tuple(each.detach() for each in fixed))
    return found[:count], found[count:]


def _unseen_by_a_checkpoint() -> AbstractContextManager[Any]:
    """Its modes know no loop. The loop is still traced again for backward, with the rest of the checkpoint's block."""
    is_inside = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_inside else nullcontext()


def has_elements(x: Tensor) -> bool:
    """False if that depends on data."""
    return guard_or_false(x.numel() > 0)
