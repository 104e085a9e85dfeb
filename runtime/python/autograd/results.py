"""Make the several results of one autograd node behave as eager's do, which each have a node of their own."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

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

    def __setitem__(self, key: int, hook: Any) -> None:
        def when_used(gradient: Any) -> Any:
            return None if gradient is None else hook(gradient)

        super().__setitem__(key, hook if is_pytorchs(hook) else when_used)
