"""What lies between a caller and the programs of a traced graph: autograd, autocast and version counters.

AOTAutograd does this with closures. Here it is plain data, so that a cached program can run without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser.runtime.errors import AutogradError
from fuser.runtime.program.records import Program
from fuser.runtime.python.autograd import inner_results
from fuser.runtime.python.autograd.gradients import Backward, Gradients, Higher, Runner, is_plain_backward, run_backward
from fuser.runtime.python.autograd.results import handed_over
from fuser.torch_private import running


@dataclass(frozen=True)
class Wrapping:
    written: tuple[int, ...]  # the inputs that forward changes
    versioned: tuple[int, ...]  # those of them that autograd must know to have changed
    dynamic: tuple[tuple[int, tuple[int, ...]], ...]  # results, each with its dimensions whose sizes are symbolic
    sole_views: tuple[int, ...] = ()  # see `hiding_views`
    gradients: Gradients | None = None


@dataclass(frozen=True)
class TracedPrograms:
    """All that is left of a traced graph once it has been compiled."""

    wrapping: Wrapping
    forward: Program
    backward: Program | None
    request: tuple[int, ...] = ()  # the `Request` that it answers


def wrapped(
    wrapping: Wrapping, forward: Runner, backward: Backward | None, higher: Higher | None
) -> Callable[..., Sequence[Any]]:
    versioned, dynamic = wrapping.versioned, [(position, set(dims)) for position, dims in wrapping.dynamic]
    forward = hiding_views(forward, wrapping.sole_views)
    run = (
        _with_gradients(plan, forward, backward, higher)
        if (plan := wrapping.gradients) and backward and higher
        else None
    )

    def call(*inputs: Any) -> Sequence[Any]:
        if versioned:  # Before forward, which may save them with their new versions.
            torch.autograd.graph.increment_version([inputs[position] for position in versioned])
        results = run(inputs) if run else running.as_traced(forward, list(inputs))
        for position, dims in dynamic:  # Dynamo then traces the code after a graph break with dynamic sizes too.
            running.dynamic_marker()(results[position], dims)
        return results

    return call


def hiding_views(run: Runner, positions: Sequence[int]) -> Runner:
    """Detach the results that are views of a buffer which the caller never sees. Autograd forbids writing to a view
    that a custom function returns, where eager's result is an ordinary tensor. Likewise those that the user detached.

    They keep their version counter, so that a write is noticed if the memory has been saved.
    """

    def hiding(args: list[Any]) -> list[Any]:
        outputs = run(args)
        for position in positions:
            outputs[position] = outputs[position].detach()
        return outputs

    return hiding if positions else run


def without_subclasses(run: Runner) -> Runner:
    def plainly(args: list[Any]) -> list[Any]:
        args[:] = map(running.without_subclass, args)
        return run(args)

    return plainly


def _saved_by(ctx: Any) -> list[Any]:
    return [*ctx.numbers, *ctx.saved_tensors]


def _with_gradients(
    plan: Gradients, run_forward: Runner, backward: Backward, higher: Higher
) -> Callable[..., Sequence[Any]]:
    numbers_from, hold = plan.results + plan.saved, higher.hold

    class Fuser(torch.autograd.Function):
        """It takes all the inputs, what `higher` holds of them, and then the inputs that get a gradient."""

        boxed_grads_call = True  # Where PyTorch knows this, backward can free a gradient after its last use.

        @staticmethod
        def forward(ctx: Any, inputs: Sequence[Any], held: Any, *differentiable: torch.Tensor) -> tuple[Any, ...]:
            outputs = running.as_traced(run_forward, list(inputs))
            results, ctx.numbers, ctx.held = outputs[: plan.results], outputs[numbers_from:], held
            running.save(ctx, outputs[plan.results : numbers_from])
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(results[position] for position in plan.constant))
            return tuple(results)

        @staticmethod
        @torch.compiler.disable
        def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
            boxed = given[0] if isinstance(given[0], list) else list(given)
            gradients = [boxed[position] for position in plan.of_results]
            boxed.clear()
            if all(each is None for each in gradients):
                inner_results.take_complete(ctx)
                return (None,) * (2 + len(plan.of_inputs))
            if torch.are_deterministic_algorithms_enabled() and not plan.is_deterministic:
                raise AutogradError("call torch.use_deterministic_algorithms before the compiled forward pass")
            saved = [*ctx.numbers, *running.take_saved(ctx)]
            if not is_plain_backward(gradients):
                inner_results.take_complete(ctx)
                present = {position: each for position, each in zip(plan.of_results, gradients) if each is not None}
                return None, None, *map(higher.backward(ctx, saved, present).get, plan.of_inputs)
            outputs = run_backward(backward, saved, gradients, inner_results.take_complete(ctx) if plan.levels else 0)
            return None, None, *(outputs[position] for position in plan.of_inputs)

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            with torch.enable_grad():  # as the traced code did
                return run(inputs)
        results = Fuser.apply(inputs, hold(inputs), *[inputs[position] for position in plan.of_inputs])
        return handed_over(plan, backward, _saved_by, results)

    return run
