"""Trace Dynamo's graph together with a backward pass, as eager runs it under `create_graph=True`.

The result is one graph of ATen ops. A `mark` op stands wherever a tensor enters or leaves the backward pass. Only
forward is decomposed, since a decomposition's derivative need not be the op's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx

from fuser.aten.tracing.table import decomposition_table
from fuser.frontend.dynamo.derivatives.custom_functions import EagerInterpreter, NoConstantsMode
from fuser.frontend.dynamo.derivatives.subject import Interface, refusal
from fuser.frontend.dynamo.to_aten import trace_to_aten
from fuser.torch_private import fakes, patches, retracing, running, state

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("mark(Tensor x, str role, int number) -> Tensor")
MARK = torch.ops.fuser.mark.default
# The roles of marks. Their numbers are positions: among the outputs, the recalled tensors (twice), and the inputs.
OF_OUTPUT, RECALLED, OF_RECALLED, OF_INPUT = "output's gradient", "recalled", "recalled's gradient", "input's gradient"


@torch.library.register_fake(MARK, lib=_library)
def _marked(x: torch.Tensor, role: str, number: int) -> torch.Tensor:
    return torch.empty_like(x) if role == RECALLED else x.new_empty(x.shape)


class Question(NamedTuple):
    """One backward pass. Each field has positions."""

    outputs: tuple[int, ...]  # those whose gradients are given
    recalled: tuple[int, ...]  # likewise
    inputs: tuple[int, ...]  # those whose gradients are wanted


class TracedPass(NamedTuple):
    module: fx.GraphModule
    differentiable: frozenset[int]  # the recalled tensors that need a gradient
    outputs: Mapping[int, int]  # for each recalled tensor that is an output itself, its position among those


class _Traced(Exception):
    """Stops AOTAutograd, since nothing is to be compiled."""


def trace_pass(module: fx.GraphModule, examples: Sequence[Any], interface: Interface, question: Question) -> TracedPass:
    if retracing.forbids_saving_hooks(module):
        raise refusal("it calls torch.func.grad, vjp, jacrev or hessian", "Take every derivative with torch.func")
    steps, graph = _BothPasses(module, interface, question), fx.Graph()
    graph.output(graph.call_function(steps.run, tuple(graph.placeholder(f"input{i}") for i in range(len(examples)))))
    table = {op: functools.partial(steps.in_forward, each) for op, each in decomposition_table().items()}

    def stop(aten: fx.GraphModule, *_: Any) -> NoReturn:
        raise _Traced(aten)

    try:
        with state.restored_on_failure(module), patches.effects_without_tokens():
            trace_to_aten(fakes.lazy_module(graph), examples, stop, stop, stop, table)
    except _Traced as traced:
        return TracedPass(traced.args[0], steps.differentiable, steps.outputs)
    except fakes.GuardOnDataDependentSymNode as error:
        raise refusal("the formula of one of its ops branches on data") from error
    raise AssertionError("AOTAutograd has traced nothing")


class _BothPasses:
    """What AOTAutograd traces. It calls `run` twice."""

    def __init__(self, module: fx.GraphModule, interface: Interface, question: Question) -> None:
        self.module, self.interface, self.question = module, interface, question
        self.is_in_backward, self.differentiable = False, frozenset[int]()
        self.outputs: dict[int, int] = {}

    def in_forward(self, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if self.is_in_backward else decomposition(*args, **kwargs)

    def run(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        saved, self.is_in_backward = _SavedByEager(), False
        with torch.enable_grad():
            copies = [each.clone() if i in self.interface.updated else each for i, each in enumerate(inputs)]
        with state.modes_restored(self.module), retracing.saving_through(saved.pack, saved.unpack):
            outputs = self.interface.outputs(copies, EagerInterpreter(self.module).run(*copies))
        self.is_in_backward = True
        self.differentiable = frozenset(i for i, each in enumerate(saved.tensors) if each.requires_grad)
        positions = {id(each): position for position, each in enumerate(outputs)}
        self.outputs = {i: positions[id(x)] for i, x in enumerate(saved.tensors) if id(x) in positions and x.grad_fn}

        # All are marked and returned, so that forward keeps the same nodes whatever the question is.
        of_outputs, of_recalled = _marks(dict(enumerate(outputs)), OF_OUTPUT), saved.gradients()
        roots = [*(outputs[i] for i in self.question.outputs), *(saved.tensors[i] for i in self.question.recalled)]
        given = [*(of_outputs[i] for i in self.question.outputs), *(of_recalled[i] for i in self.question.recalled)]
        wanted = [inputs[i] for i in self.question.inputs]
        with running.autocast_off(), NoConstantsMode(MARK):
            found = torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True)
        saved.tensors.clear()  # A saved result and its node hold each other.
        of_inputs = _marks(dict(zip(self.question.inputs, found)), OF_INPUT)
        return *of_outputs.values(), *of_recalled.values(), *of_inputs.values()


def _marks(values: Mapping[int, Any], role: str) -> dict[int, torch.Tensor]:
    with torch.no_grad():
        return {number: MARK(each, role, number) for number, each in values.items() if torch.is_tensor(each)}


class _SavedByEager:
    """Numbers the tensors that autograd saves. One that several ops save gets one number."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: dict[tuple[int, int], int] = {}
        self.marks: dict[int, torch.Tensor] = {}

    def pack(self, tensor: torch.Tensor) -> int:
        number = self.numbers.setdefault((id(tensor), running.version_of(tensor)), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        return number

    def gradients(self) -> dict[int, torch.Tensor]:
        """Call this once forward has run."""
        self.marks = _marks(dict(enumerate(self.tensors)), RECALLED)
        return _marks(dict(enumerate(self.tensors)), OF_RECALLED)

    def unpack(self, number: int) -> torch.Tensor:
        return self.marks[number]
