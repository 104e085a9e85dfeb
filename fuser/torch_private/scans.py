"""PyTorch's `scan` and `associative_scan`, for code that is being traced and that has gradients of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op, wrap_combine_fn_flat
from torch._higher_order_ops.associative_scan import generic_associative_scan as tree
from torch._higher_order_ops.scan import scan as differentiable_scan
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils._pytree import tree_leaves as leaves_of

__all__ = ["associative_scan", "differentiable_scan", "leaves_of", "tree"]

Tensors = Sequence[Tensor]


def scan(
    step: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]], first: Tensors, rows: Tensors, fixed: Tensors
) -> tuple[Tensors, Tensors]:
    """`step` takes the state, a row of each of `rows`, and `fixed`. It returns the next state, and rows to stack."""
    count, end = len(first), len(first) + len(rows)

    def body(*args: Tensor) -> list[Tensor]:
        state, made = step(args[:count], args[count:end], args[end:])
        return [each.clone(memory_format=torch.contiguous_format) for each in (*state, *made)]  # None may be a view.

    with below_autograd(), _unseen_by_a_checkpoint():
        states = [each.detach().clone(memory_format=torch.contiguous_format) for each in first]
        found = scan_op(body, states, [each.detach() for each in rows], tuple(each.detach() for each in fixed))
    return found[:count], found[count:]


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def scan_as_an_op(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """Dynamo traces this in the place of `associative_scan`, to the op that only that one's pointwise mode becomes."""

    def unaliased(earlier: Any, later: Any) -> Any:
        return tree_map(torch.clone, combine_fn(earlier, later))

    terms, spec = tree_flatten(xs)
    dim = dim % terms[0].dim()
    terms = [each.movedim(dim, 0).flip(0) if reverse else each.movedim(dim, 0) for each in terms]
    combine = functools.partial(wrap_combine_fn_flat, combine_fn=unaliased, spec=spec, num_leaves=len(terms))
    results = [each.contiguous() for each in leaves_of(associative_scan_op(combine, terms, additional_inputs=()))]
    return tree_unflatten([(each.flip(0) if reverse else each).movedim(0, dim) for each in results], spec)


def of_single_rows(batched: functools.partial[Any]) -> Callable[..., Any]:
    """From the combining function that `tree` is given, the same without its `vmap`."""
    users = inspect.getclosurevars(batched.keywords["combine_fn"]).nonlocals["func"]
    return lambda *both: leaves_of(batched(*both, combine_fn=users))


def _unseen_by_a_checkpoint() -> AbstractContextManager[Any]:
    """Its modes know no loop. The loop is still traced again for backward, with the rest of the checkpoint's block."""
    is_inside = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_inside else nullcontext()


def has_elements(x: Tensor) -> bool:
    """False if that depends on data."""
    return guard_or_false(x.numel() > 0)
