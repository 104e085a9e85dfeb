"""Return a tensor once, though the graph has several names for it, as after `b = a.relu_()` or `b = a.float()`.

Autograd would take each position for a result of its own, with a gradient and hooks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.nodes import example_of

Call = Callable[..., Sequence[Any]]


def drop_repeats(module: fx.GraphModule) -> Callable[[Call], Call]:
    """Changes the graph. The result wraps what is compiled from it, so that the caller gets every position again."""
    output = module.graph.output_node()
    results: Any = output.args[0]
    keys = [_identity(position, example_of(result)) for position, result in enumerate(results)]
    kept = dict(zip(keys, results, strict=True))
    if len(kept) == len(results):
        return lambda compiled: compiled
    output.args = (tuple(kept.values()),)
    module.recompile()
    places = list(map(list(kept).index, keys))

    def repeating(compiled: Call) -> Call:
        def call(*inputs: Any) -> Sequence[Any]:
            distinct = compiled(*inputs)
            return [distinct[place] for place in places]

        return call

    return repeating


def _identity(position: int, example: Any) -> tuple[str, int]:
    has_gradient = isinstance(example, torch.Tensor) and example.requires_grad
    return ("tensor", id(example)) if has_gradient else ("position", position)
