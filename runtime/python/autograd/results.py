"""Make the several results of one autograd node behave as eager's do, which each have a node of their own.

A compiled training step may call `backward()` or `register_hook`, and Dynamo then traces every Python function that
PyTorch calls back. So each such function, here and in the modules beside this one, has `torch.compiler.disable`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.runtime.python.autograd import independent_results, inner_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients
from fuser.torch_private import running


def separated(
    plan: Gradients, backward: Backward, saved_by: inner_results.SavedBy, made: Sequence[Any]
) -> Sequence[Any]:
    """`made` are the results of the graph's node."""
    if (node := made[plan.of_results[0]].grad_fn) is None:
        return made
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
