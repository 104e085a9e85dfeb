"""Call one of Dynamo's graphs under `vmap` or on dual tensors, where that can be done."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.tracing.writes import writes
from fuser.frontend.dynamo.derivatives.derived import Derived
from fuser.frontend.dynamo.nodes import example_of
from fuser.runtime.errors import AutogradError
from fuser.runtime.python.autograd.gradients import is_dual
from fuser.torch_private import batching, fakes, running


class CannotTransform(AutogradError):
    """If it is raised while a frame is traced, the frame is left to Dynamo, which runs it uncompiled."""


class TransformedGraph:
    def __init__(self, module: fx.GraphModule, backend: Callable[..., Any]) -> None:
        self.module, self.backend = module, backend
        self.plain: Callable[..., Any] | None = None  # the compiled graph, unless Dynamo has traced it under `vmap`

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self.check(inputs)
        return self.derived(*inputs)

    def check(self, inputs: Sequence[Any]) -> None:
        if batching.is_only_mapping() and self.has_custom_function:
            raise CannotTransform("fuser cannot vmap a compiled autograd.Function. Call vmap inside the compiled code")
        if running.has_dual_level() and any(map(is_dual, inputs)) and (reason := self.obstacle_to_tangents):
            raise CannotTransform(
                f"fuser does not support forward-mode derivatives (dual tensors) that enter code that {reason}. "
                "Call torch.func.jvp inside the function that you compile, or make this call uncompiled"
            )

    @functools.cached_property
    def derived(self) -> Derived:
        examples = map(example_of, self.module.graph.find_nodes(op="placeholder"))
        shapes = (each.shape if torch.is_tensor(each) else () for each in examples)
        dynamic = [[dim for dim, size in enumerate(shape) if not isinstance(size, int)] for shape in shapes]
        return Derived(fakes.with_code(self.module), dynamic, self.backend, self.plain)

    @functools.cached_property
    def _names(self) -> set[str]:
        graphs = (each.graph for each in self.module.modules() if isinstance(each, fx.GraphModule))
        return {getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes}

    @property
    def has_custom_function(self) -> bool:
        """Dynamo has dropped its rule for `vmap`."""
        return "autograd_function_apply" in self._names

    @functools.cached_property
    def obstacle_to_tangents(self) -> str | None:
        if any("dual" in name for name in self._names):  # Dynamo has traced it as if no input had a tangent.
            return "makes or unpacks dual tensors itself"
        inputs = map(example_of, self.module.graph.find_nodes(op="placeholder"))
        targets = (
            example_of(node.kwargs.get("out") or node.args[0]) for node in self.module.graph.nodes if writes(node)
        )
        return "writes to an argument" if _memories(inputs) & _memories(targets) else None


def _memories(values: Any) -> set[Any]:
    """Of the tensors that can have a tangent."""
    tensors = (batching.unbatched(each) for each in values if torch.is_tensor(each) and each.layout == torch.strided)
    return {each.untyped_storage() for each in tensors if each.is_floating_point() or each.is_complex()}
