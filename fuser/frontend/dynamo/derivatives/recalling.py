"""Compute the tensors that eager would have saved, from those that the compiled forward pass did.

Nearly all come from the part of the backward graph that recomputes forward's values, so a dropout mask is the one that
forward used. Any other is computed by forward's own ATen ops, from those and from inputs that are still there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.derivatives.derived import Derived
from fuser.frontend.dynamo.derivatives.formulas import BackwardPass, ancestors, cut, expression_of
from fuser.frontend.dynamo.derivatives.names import names_of
from fuser.frontend.dynamo.derivatives.subject import Subject, refusal
from fuser.graph.calls import draws
from fuser.pipeline import compiling
from fuser.runtime.python.autograd.independent_results import placeholders_in
from fuser.runtime.python.executor import Executor
from fuser.torch_private import fakes, running

Evaluate = Callable[[Any], int | None]  # a size in the present call, or None if it comes from data


class Recaller:
    """`needed` is as `BackwardPass.needed` gives it. A tensor whose values are not read may be zeros."""

    def __init__(self, traced: BackwardPass, needed: Mapping[int, bool], subject: Subject) -> None:
        recall, examples = subject.recall()
        names, known = names_of(traced.forward), set(recall.names)
        inputs = {node: position for position, node in enumerate(traced.forward) if node.op == "placeholder"}
        stops = {node: node for node in names if names[node] in known or node in inputs}
        self.nodes = {number: traced.recalled[number] for number in needed}
        self.blank = {i for i, node in self.nodes.items() if names[node] not in known and not needed[i]}

        wanted = list(dict.fromkeys(node for number, node in self.nodes.items() if number not in self.blank))
        steps = ancestors(wanted, stops)
        for node in steps:
            if node not in stops:
                _refuse_to_repeat(node)
        self.named = {node: names[node] for node in steps if node in stops and names[node] in known}
        self.inputs = {node: inputs[node] for node in steps if node in stops and node not in self.named}
        self.computed = [node for node in wanted if node not in stops]
        self.formula = cut(traced.module, self.computed, stops)
        self.compute = Derived(self.formula.module, self.formula.dynamic, subject.backend)
        self.order = list(dict.fromkeys(self.named.values()))
        self.steps, self.recall = [node for node in steps if node not in stops], recall
        with compiling(recall.answering(self.order), subject.options, examples, exact_inputs=False) as made:
            self.executor = Executor(made.program)

    def __call__(
        self, saved: Sequence[Any], input_at: Callable[[int], torch.Tensor], evaluate: Evaluate
    ) -> dict[int, torch.Tensor]:
        """A tensor is left out if it would come from one that an earlier backward pass has freed."""
        lost = self._computed_from(freed) if (freed := placeholders_in(saved)) else set()
        with torch.no_grad():
            for position in freed:
                saved[position].zero_()  # It may be read as indices.
            args = list(saved[: len(self.executor.program.inputs)])  # Effects' tokens may follow.
            by_name = dict(zip(self.order, running.as_traced(self.executor.consume, args)))
            values = {node: _shaped(by_name[name], node, evaluate) for node, name in self.named.items()}
            values |= {node: input_at(position) for node, position in self.inputs.items()}
            if self.computed:
                operands = [values[node].detach() for node in self.formula.operands]
                values |= zip(self.computed, self.compute(*operands, *evaluated(self.formula.sizes, evaluate)))
            return {
                number: _blank(node, evaluate) if number in self.blank else values[node].detach()
                for number, node in self.nodes.items()
                if node not in lost
            }

    def _computed_from(self, saved: Sequence[int]) -> set[fx.Node]:
        names = self.recall.computed_from(saved)
        found = {node for node, name in self.named.items() if name in names}
        for node in self.steps:
            found |= set() if found.isdisjoint(node.all_input_nodes) else {node}
        return found


def evaluated(sizes: Sequence[Any], evaluate: Evaluate) -> list[int]:
    found = list(map(evaluate, sizes))
    if None in found:
        raise refusal("it needs a size that came from data, and that none of its tensors has")
    return found  # type: ignore[return-value]


def _shaped(tensor: torch.Tensor, node: fx.Node, evaluate: Evaluate) -> torch.Tensor:
    """A name tells only the elements. Where sizes come from data, the tensor has to tell them."""
    shape = [evaluate(expression_of(size)) for size in node.meta["val"].shape]
    if len(shape) == tensor.dim() and all(size in (None, own) for size, own in zip(shape, tensor.shape)):
        return tensor
    if shape.count(None) > 1:
        raise refusal("a tensor that it needs has several sizes that came from data")
    return tensor.reshape([-1 if size is None else size for size in shape])


def _blank(node: fx.Node, evaluate: Evaluate) -> torch.Tensor:
    example = node.meta["val"]
    shape = evaluated([expression_of(size) for size in example.shape], evaluate)
    return torch.zeros(shape, dtype=example.dtype, device=example.device)


def _refuse_to_repeat(node: fx.Node) -> None:
    op = node.target
    if isinstance(op, fakes.OpOverload) and (
        op.namespace not in ("aten", "prims", "fuser") or "as_strided" in op.name() or draws(op, node.args, node.kwargs)
    ):
        raise refusal(f"it needs a result of {op}, which forward did not save and which cannot be computed again")
