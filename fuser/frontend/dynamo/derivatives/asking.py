"""What a graph's autograd node asks when its backward programs will not do. Until then it imports no compiler."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fuser.aten.importer.sources import users_name
from fuser.frontend.dynamo.derivatives.held import HeldInputs, Holder
from fuser.frontend.dynamo.derivatives.subject import Subject, refusal
from fuser.runtime.python.autograd.gradients import Gradients


class HigherDerivatives:
    """See `gradients.Higher`."""

    def __init__(self, subject: Subject, inputs: Sequence[Any], plan: Gradients) -> None:
        self.subject, self.outputs = subject, plan.of_results
        self.holder = Holder(subject.module, inputs, plan.unsaved)
        self.hold = self.holder.hold
        self.passes: Any = None

    def backward(self, node: Any, saved: Sequence[Any], given: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        from fuser.frontend.dynamo.derivatives import passes

        self.passes = self.passes or passes.passes_of(self.subject, self.outputs, self.holder.differentiable)
        held = node.held
        numbers, ends = self.holder.numbers(held), self.holder.gradient_ends(held)
        input_at = functools.partial(self._input_at, held)
        return passes.backward(self.passes, numbers, ends, saved, input_at, getattr(node, "returned", {}), given)

    def _input_at(self, held: HeldInputs, position: int) -> Tensor:
        if (tensor := self.holder.value(held, position)) is None:
            name = users_name(self.subject.module.graph.find_nodes(op="placeholder")[position]) or position
            reason = f"it needs the input {name}, which forward did not save, and which has been freed or changed"
            raise refusal(reason, "Keep that tensor as it is until then")
        return tensor


class NoHigherDerivatives:
    """For a graph whose autograd node has other inputs than Dynamo's graph, or that PyTorch has partitioned."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def hold(self, inputs: Sequence[Any]) -> None:
        return None

    def backward(self, node: Any, saved: Sequence[Any], given: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        raise refusal(self.reason)
