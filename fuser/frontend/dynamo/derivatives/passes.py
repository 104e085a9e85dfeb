"""Run a compiled graph's backward pass so that autograd can differentiate it.

The recalled tensors become the results of one autograd node, whose operands are the call's inputs. The backward pass is
then an ordinary function of those and of the gradients. When it is differentiated in turn, the recalled tensors get
gradients, and their node takes these to the inputs by another backward pass through the same graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fuser.frontend.dynamo.derivatives.derived import Derived
from fuser.frontend.dynamo.derivatives.formulas import BackwardPass
from fuser.frontend.dynamo.derivatives.recalling import Recaller, evaluated
from fuser.frontend.dynamo.derivatives.subject import Subject, refusal
from fuser.frontend.dynamo.derivatives.tracing import OF_OUTPUT, OF_RECALLED, RECALLED, Question, trace_pass
from fuser.frontend.dynamo.to_aten import corrected
from fuser.frontend.process import set_for_compiling
from fuser.runtime.python.autograd.gradients import plain_gradient
from fuser.runtime.python.autograd.results import Returned
from fuser.torch_private import batching, running
from fuser.torch_private.retracing import BySizes, Retracing

Numbers = Mapping[int, Any]  # a call's inputs that are not tensors, by position


def _traced(subject: Subject, question: Question, sizes: Retracing) -> BackwardPass:
    with set_for_compiling(), sizes.tracing(subject.ambience) as examples:
        return BackwardPass(
            trace_pass(corrected(subject.module, subject.options), examples, subject.interface, question)
        )


class _Answer:
    """The compiled formula for one question."""

    def __init__(self, subject: Subject, traced: BackwardPass) -> None:
        self.formula, self.inputs = traced.formula(), list(traced.found)
        self.run = Derived(self.formula.module, self.formula.dynamic, subject.backend)


class Passes:
    """A graph's backward passes, at the sizes for which it is traced to the same ops as for `sizes`."""

    def __init__(self, subject: Subject, everything: Question, sizes: Retracing) -> None:
        traced = _traced(subject, everything, sizes)
        self.subject, self.answers = subject, dict[Question, BySizes[_Answer]]()
        needed = traced.needed()
        self.differentiable, self.sources = traced.differentiable, traced.sources(list(needed))
        self.outputs = {number: position for number, position in traced.outputs.items() if needed.get(number)}
        for number, is_read in needed.items():
            if number < 0 and is_read and not self.sources[number].isdisjoint(everything.inputs):
                raise refusal("a backward function reads a tensor that it did not save with save_for_backward")
        with set_for_compiling():
            self.recall = Recaller(traced, needed, subject)

    def answer(self, question: Question, numbers: Numbers) -> tuple[_Answer, Retracing]:
        if question not in self.answers:
            subject = self.subject
            self.answers[question] = BySizes(
                subject.module, lambda at: _Answer(subject, _traced(subject, question, at))
            )
        return self.answers[question].find(numbers)


@dataclass(frozen=True)
class Invocation:
    """One call of the graph. It holds no memory."""

    passes: Passes
    numbers: Numbers
    ends: Mapping[int, Tensor]  # by the position of an input: see `running.gradient_end`
    answers: dict[int, dict[int, bool]] = field(default_factory=dict)  # those of `wanted`, for the latest pass

    def recalled(self, values: Mapping[int, Tensor], results: Mapping[int, Tensor | None]) -> dict[int, Tensor]:
        """`values`, as results of a node that leads to the inputs.

        One that the caller has among its `results` leads to that instead, as in eager, where a hook on it can look.
        """
        with batching.transforms_left():
            held = {
                number: _InPlaceOf.apply(values[number].detach(), x) for number, x in results.items() if x is not None
            }
            others = {number: each for number, each in values.items() if number not in held}
            made = FuserRecalled.apply(self, others, held, *self.ends.values()) if others else ()
        return dict(zip(others, made)) | held

    def wanted(self, among: Iterable[int]) -> list[int]:
        """The inputs whose gradients the running backward pass will use."""
        if (task := running.backward_task()) not in self.answers:
            self.answers.clear()
        known = self.answers.setdefault(task, {})
        positions = [position for position in among if position in self.ends]
        known |= {position: _is_wanted(self.ends[position]) for position in positions if position not in known}
        return [position for position in positions if known[position]]

    def backward(self, role: str, given: Mapping[int, Tensor], recalled: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """From the gradients of some outputs, or of some recalled tensors, those of the inputs."""
        if not (given and (wanted := tuple(self.wanted(sorted(self.ends))))):
            return {}
        question = Question(tuple(given), (), wanted) if role == OF_OUTPUT else Question((), tuple(given), wanted)
        with batching.transforms_left():
            answer, sizes = self.passes.answer(question, self.numbers)
        if not answer.inputs:
            return {}
        if any(kind == RECALLED and number not in recalled for kind, number in answer.formula.operands):
            raise refusal("it needs a tensor that was not saved, or that another result's backward pass has freed")
        operands = [
            recalled[i] if kind == RECALLED else plain_gradient(given[i]).resolve_conj().resolve_neg().contiguous()
            for kind, i in answer.formula.operands
        ]
        ints = evaluated(answer.formula.sizes, functools.partial(sizes.evaluate, self.numbers))
        with running.autocast_off():
            return dict(zip(answer.inputs, answer.run(*operands, *ints), strict=True))


def _is_wanted(end: Tensor) -> bool:
    """Autograd takes each recalled tensor to depend on every input. Knowing better saves the weights' gradients."""
    node, place = running.edge_behind(end)
    if not running.will_use(node):
        return False
    if not isinstance(call := getattr(node, "invocation", None), Invocation):
        return True
    return bool(call.wanted(call.passes.sources[node.numbers[place]]))


class _InPlaceOf(torch.autograd.Function):
    """A tensor with the first operand's values, whose gradient goes to the second."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, result: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return None, gradient


class FuserRecalled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Invocation, values: Mapping[int, Tensor], held: Mapping[int, Tensor], *ends: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.invocation, ctx.numbers, ctx.held = call, list(values), held
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for i, each in values.items() if i not in call.passes.differentiable))
        ctx.save_for_backward(*values.values())
        return tuple(values.values())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        call = ctx.invocation
        given = {i: each for i, each in zip(ctx.numbers, gradients) if each is not None}
        found = call.backward(OF_RECALLED, given, dict(zip(ctx.numbers, ctx.saved_tensors)) | ctx.held)
        return None, None, None, *map(found.get, call.ends)


def passes_of(subject: Subject, outputs: Collection[int], inputs: Collection[int]) -> BySizes[Passes]:
    everything = Question(tuple(outputs), (), tuple(sorted(inputs)))
    return BySizes(subject.module, functools.partial(Passes, subject, everything))


def backward(
    found: BySizes[Passes],
    numbers: Numbers,
    ends: Mapping[int, Tensor],
    saved: Sequence[Any],
    input_at: Callable[[int], Tensor],
    returned: Mapping[int, Returned],
    given: Mapping[int, Tensor],
) -> dict[int, Tensor]:
    """What the graph's own node does in place of its backward program."""
    with batching.transforms_left(), running.autocast_off():
        passes, sizes = found.find(numbers)
        values = passes.recall(saved, input_at, functools.partial(sizes.evaluate, numbers))
    call = Invocation(passes, numbers, ends)
    if values and torch.is_grad_enabled():
        held = {number: returned[at] for number, at in passes.outputs.items() if at in returned and number in values}
        values = call.recalled(values, {number: each.if_watchable() for number, each in held.items()})
    return call.backward(OF_OUTPUT, given, values)
