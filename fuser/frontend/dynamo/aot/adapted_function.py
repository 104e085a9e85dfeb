"""Make AOTAutograd's own `autograd.Function`, which runs the graphs that are not cached, behave as fuser's does.

It would make zeros for an unused result's gradient, and may drop a second derivative. Each graph has a class of its
own, so that class is changed to ask for backward as `runtime/python/autograd/wrapping.py` does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.python.autograd import inner_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients, Higher, Runner, is_plain_backward, run_backward
from fuser.runtime.python.autograd.results import handed_over
from fuser.torch_private import autograd_function, running

Apply = Callable[..., Sequence[Any]]
_UNUSED_PARTS = "unused_parts"  # an attribute of the autograd node: see `taking_every_gradient`


def adapted(apply: Apply, plan: Gradients | None, backward: Backward | None, higher: Higher) -> Apply:
    """Changes the class whose `apply` this is, and returns what to call in its place."""
    if autograd_function.has_compiled_autograd():  # It traces the class as PyTorch made it.
        return apply
    autograd_function.wrap_methods(apply, _forward, functools.partial(_backward, higher))
    if not (plan and plan.of_results and backward):
        return apply

    def call(*inputs: Any) -> Sequence[Any]:
        results = apply(*inputs)
        if node := results[plan.of_results[0]].grad_fn:
            node.held = higher.hold(inputs)
        return handed_over(plan, backward, autograd_function.saved_by, results)

    return call


def _forward(original: Callable[..., Any], ctx: Any, *inputs: Any) -> Any:
    ctx.set_materialize_grads(False)
    return original(ctx, *inputs)


@torch.compiler.disable
def _backward(higher: Higher, original: Callable[..., Any], ctx: Any, *given: Any) -> Any:
    is_one_list = isinstance(given[0], list)  # as newer versions of PyTorch pass the gradients
    gradients = given[0] if is_one_list else list(given)
    if all(gradient is None for gradient in gradients):
        return (None,) * len(ctx.needs_input_grad)
    if not is_plain_backward(gradients):
        inner_results.take_complete(ctx)
        present = {position: each for position, each in enumerate(gradients) if each is not None}
        found = higher.backward(ctx, autograd_function.saved_by(ctx), present)
        return tuple(map(found.get, range(len(ctx.needs_input_grad))))
    gradients[:] = map(running.without_subclass, gradients)
    of_inputs = original(ctx, gradients) if is_one_list else original(ctx, *gradients)
    if not (unused := vars(ctx).pop(_UNUSED_PARTS, None)):
        return of_inputs

    def is_unused(gradient: Any) -> bool:
        return all(id(part) in unused for _, part in running.plain_parts("", gradient))

    return tuple(None if is_unused(gradient) else gradient for gradient in of_inputs)


def taking_every_gradient(backward: Backward, saved: int, widths: Sequence[int], parts: Mapping[int, int]) -> Runner:
    """What the class calls as its backward graph.

    It passes `saved` values from forward, then each result's gradient, then any effects' tokens. A gradient is one None
    if the result is unused, and otherwise as many tensors as its entry in `widths`: a subclass has several.

    The class builds a subclass's gradient from several outputs, which therefore cannot be None. `parts` has those
    outputs' positions, each with a bit for each gradient that it is computed from. The parts that no given gradient
    leads to are noted on the autograd node, and `_backward` drops what is built of them.
    """

    def run(args: list[Any]) -> list[Any]:
        gradients: list[Any] = []
        for width in widths:
            gradients += [args.pop(saved)] * width if args[saved] is None else [args.pop(saved) for _ in range(width)]
        node = running.backward_node()
        given = sum(1 << bit for bit, gradient in enumerate(gradients) if gradient is not None)
        outputs = run_backward(backward, args, gradients, inner_results.take_complete(node))
        if unused := [outputs[position] for position, sources in parts.items() if sources and not sources & given]:
            vars(node)[_UNUSED_PARTS] = {id(part): part for part in unused}
        return outputs

    return run
