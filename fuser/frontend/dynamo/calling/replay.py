"""After a call has failed on the CPU, leave its arguments as eager would have.

A program writes its arguments last, where eager may have written them before it failed. So the traced graph is run
again, unfused, up to its own error. `fusion/failures.py` sees to it that nothing is then written twice to any effect.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fuser.runtime.errors import UnsupportedError
from fuser.torch_private import dynamo, state


def on_failure(
    compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any], written: Collection[int]
) -> Callable[..., Any]:
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if not written or not all(each.is_cpu for each in tensors) or _has_other_effects(module):
        return compiled

    def call(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except (IndexError, RuntimeError) as error:
            if not isinstance(error, UnsupportedError):
                with suppress(IndexError, RuntimeError, ValueError), state.restored_on_failure(module):
                    fx.Interpreter(module).run(*inputs)  # Calling the module would print the error too.
            raise

    return call


def _has_other_effects(module: fx.GraphModule) -> bool:
    """A custom op, a collective, a user's kernel or a print must not run twice."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(dynamo.is_foreign(node) for graph in graphs for node in graph.nodes)
