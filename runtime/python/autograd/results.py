"""Make the several results of one autograd node behave as eager's do, which each have a node of their own.

A compiled training step may call `backward()` or `register_hook`, and Dynamo then traces every Python function that
PyTorch calls back. So each such function, here and in the modules beside this one, has `torch.compiler.disable`.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.runtime.errors import AutogradError
from fuser.runtime.python.autograd import independent_results, inner_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients
from fuser.torch_private import running


class Returned:
    """A result that eager's backward pass reads, and that a higher derivative must therefore lead back to."""

    def __init__(self, result: torch.Tensor) -> None:
        self.reference, self.version = weakref.ref(result), running.version_of(result)
        self.hooks = running.keep_hooks_in(result, collections.OrderedDict())

    def if_watchable(self) -> torch.Tensor | None:
        """None if nothing can look at its gradient any more. A hook outlives its tensor, and so still could."""
        if (result := self.reference()) is not None and result.grad_fn is not None:
            return result if running.version_of(result) == self.version else None
        if self.hooks:
            raise AutogradError(
                "fuser cannot show a higher derivative to a hook on a compiled result that has been freed or detached. "
                "Keep the result until the backward pass with create_graph=True"
            )
        return None


def handed_over(
    plan: Gradients, backward: Backward, saved_by: inner_results.SavedBy, made: Sequence[Any]
) -> Sequence[Any]:
    """What the caller gets for `made`, the results of the graph's node."""
    if not (plan.read or len(plan.of_results) > 1) or (node := made[plan.of_results[0]].grad_fn) is None:
        return made
    results = _separated(node, plan, backward, saved_by, made) if len(plan.of_results) > 1 else made
    node.returned = {position: Returned(results[position]) for position in plan.read}
    return results


def _separated(
    node: Any, plan: Gradients, backward: Backward, saved_by: inner_results.SavedBy, made: Sequence[Any]
) -> Sequence[Any]:
    results = list(made)
    if plan.shares:
        inner_results.share_saved_tensors(node)
        independent_results.add_keepers(plan, node, results)
    if plan.levels:
        inner_results.add_relays(plan, backward, saved_by, node, results)
    for position in plan.of_results:
        running.keep_hooks_in(results[position], _HooksOfAResult())
    return results


def is_pytorchs(hook: Callable[..., Any]) -> bool:
    """PyTorch's own hooks, as in FSDP and `register_multi_grad_hook`, wait for a result's turn in the backward pass."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.")


class _HooksOfAResult(collections.OrderedDict[int, Any]):
    """Autograd calls the hooks of all of a node's results, with None for an unused one, which eager skips."""

    @torch.compiler.disable
    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook if is_pytorchs(hook) else functools.partial(_when_used, hook))


@torch.compiler.disable
def _when_used(hook: Callable[..., Any], gradient: Any) -> Any:
    return None if gradient is None else hook(gradient)
