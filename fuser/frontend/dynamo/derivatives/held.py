"""What a call with gradients keeps of its inputs, in case a higher derivative is asked for.

It keeps no memory alive. A weight or a leaf lives anyway. Of an activation it keeps the place in autograd's graph, and
a weak reference if backward cannot recompute its values.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.aten.importer.sources import is_weight
from fuser.torch_private import running


class HeldInputs(NamedTuple):
    lasting: list[Any]  # numbers, weights and 0-d tensors
    ends: list[torch.Tensor]  # for each other input that needs a gradient, a tensor that passes one on to it
    references: list[weakref.ref[torch.Tensor]]
    versions: list[int]


class Holder:
    """For one graph. Its lists have positions of inputs, in the order of the lists in `HeldInputs`."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], unsaved: Collection[int]) -> None:
        pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs))
        passing = [i for i, (node, given) in pairs if torch.is_tensor(given) and _may_be_freed(node, given)]
        self.lasting = sorted(set(range(len(inputs))).difference(passing))
        self.differentiable = [i for i, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
        self.ends = [i for i in passing if inputs[i].requires_grad]
        self.versioned = [i for i in unsaved if not inputs[i].is_inference()]
        self.referenced = [i for i in self.versioned if i in passing]

    def hold(self, inputs: Sequence[Any]) -> HeldInputs:
        return HeldInputs(
            [inputs[i] for i in self.lasting],
            [running.gradient_end(inputs[i]) for i in self.ends],
            [weakref.ref(inputs[i]) for i in self.referenced],
            [running.version_of(inputs[i]) for i in self.versioned],
        )

    def numbers(self, held: HeldInputs) -> dict[int, Any]:
        return {i: each for i, each in zip(self.lasting, held.lasting) if not torch.is_tensor(each)}

    def gradient_ends(self, held: HeldInputs) -> dict[int, torch.Tensor]:
        lasting = {i: each for i, each in zip(self.lasting, held.lasting) if getattr(each, "requires_grad", False)}
        return lasting | dict(zip(self.ends, held.ends))

    def value(self, held: HeldInputs, position: int) -> torch.Tensor | None:
        """An input that was not saved. None if it has been freed or changed."""
        if position not in self.versioned:
            return None
        if position in self.referenced:
            tensor = held.references[self.referenced.index(position)]()
        else:
            tensor = held.lasting[self.lasting.index(position)]
        version = held.versions[self.versioned.index(position)]
        return tensor if tensor is not None and running.version_of(tensor) == version else None


def _may_be_freed(placeholder: fx.Node, given: torch.Tensor) -> bool:
    """Dynamo makes a 0-d tensor of a changing float at each call, so that must be held."""
    return not is_weight(placeholder, given) and (given.dim() > 0 or given.requires_grad)
