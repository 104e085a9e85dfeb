"""What lies between a caller and the programs of a traced graph: autograd, autocast and version counters.

AOTAutograd does this with closures. Here it is plain data, so that a cached program can run without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from runtime import torch_private
from runtime.errors import AutogradError
from runtime.program import Program

Runner = Callable[[list[Any]], list[Any]]  # It empties its argument.


@dataclass(frozen=True)
class Gradients:
    """Forward returns its results, the tensors that it saves, and some numbers.

    Backward takes those numbers, those tensors and some results' gradients, and returns something for each input.
    """

    results: int
    saved: int
    of_inputs: tuple[int, ...]  # those for which it returns a gradient
    of_results: tuple[int, ...]  # those whose gradients it takes
    constant: tuple[int, ...]  # the tensors among the results that need no gradient
    sources: tuple[int, ...]  # for each of `of_inputs`, a bit for each of `of_results` that its gradient comes from
    is_deterministic: bool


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


def wrapped(wrapping: Wrapping, forward: Runner, backward: Runner | None) -> Callable[..., Sequence[Any]]:
    versioned, dynamic = wrapping.versioned, [(position, set(dims)) for position, dims in wrapping.dynamic]
    forward = hiding_views(forward, wrapping.sole_views)
    run = _with_gradients(wrapping.gradients, forward, backward) if wrapping.gradients and backward else None

    def call(*inputs: Any) -> Sequence[Any]:
        if versioned:  # First, since forward may go on to save them.
            torch.autograd.graph.increment_version([inputs[position] for position in versioned])
        results = run(inputs) if run else torch_private.as_traced(forward, list(inputs))
        for position, dims in dynamic:  # The graph after a break then has them dynamic too.
            torch_private.dynamic_marker()(results[position], dims)
        return results

    return call


def hiding_views(run: Runner, positions: Sequence[int]) -> Runner:
    """These results are views of memory that the caller cannot otherwise see. Autograd would forbid writing to them.

    They keep their version counter, so that a write is noticed if the memory has been saved.
    """

    def hiding(args: list[Any]) -> list[Any]:
        outputs = run(args)
        for position in positions:
            outputs[position] = outputs[position].detach()
        return outputs

    return hiding if positions else run


def refuse_double_backward() -> NoReturn:
    raise AutogradError("fuser does not support double backward (create_graph=True) of compiled code")


class _LastDerivative(torch.autograd.Function):
    """Without it, autograd would take the gradients for constants, and say nothing."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Any], *inputs: torch.Tensor) -> tuple[Any, ...]:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> NoReturn:
        refuse_double_backward()


def _with_gradients(plan: Gradients, run_forward: Runner, run_backward: Runner) -> Callable[..., Sequence[Any]]:
    numbers_from, has_several = plan.results + plan.saved, len(plan.of_results) > 1

    class Fuser(torch.autograd.Function):
        """Its first argument is all the inputs, and the others are those that get a gradient."""

        boxed_grads_call = True  # Where PyTorch knows this, backward can free a gradient after its last use.

        @staticmethod
        def forward(ctx: Any, inputs: Sequence[Any], *differentiable: torch.Tensor) -> tuple[Any, ...]:
            outputs = torch_private.as_traced(run_forward, list(inputs))
            results, ctx.numbers = outputs[: plan.results], outputs[numbers_from:]
            torch_private.save(ctx, outputs[plan.results : numbers_from])
            if has_several:
                ctx.set_materialize_grads(False)
                ctx.forms = [(r.shape, r.dtype, r.device) for r in map(results.__getitem__, plan.of_results)]
            ctx.mark_non_differentiable(*(results[position] for position in plan.constant))
            return tuple(results)

        @staticmethod
        @torch.compiler.disable
        def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
            if torch.are_deterministic_algorithms_enabled() and not plan.is_deterministic:
                raise AutogradError("call torch.use_deterministic_algorithms before the compiled forward pass")
            gradients = given[0] if isinstance(given[0], list) else list(given)
            args, used = [*ctx.numbers, *torch_private.take_saved(ctx)], 0
            for bit, position in enumerate(plan.of_results):
                if gradients[position] is None:
                    shape, dtype, device = ctx.forms[bit]
                    args.append(torch.zeros(shape, dtype=dtype, device=device))
                else:
                    args.append(torch_private.as_plain_gradient(gradients[position]))
                    used |= 1 << bit
            gradients.clear()
            outputs = torch_private.as_traced(run_backward, args)
            # As in eager, what only unused results depend on gets no gradient, and so an optimizer leaves it alone.
            pairs = zip(plan.of_inputs, plan.sources)
            found = [outputs[position] if sources & used or not sources else None for position, sources in pairs]
            return None, *(
                _LastDerivative.apply(found, torch.empty(0, requires_grad=True)) if torch.is_grad_enabled() else found
            )

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        differentiable = [inputs[position] for position in plan.of_inputs]
        if torch.is_grad_enabled():
            return Fuser.apply(inputs, *differentiable)
        with torch.enable_grad():  # as the traced code did
            return Fuser.apply(inputs, *differentiable)

    return run
