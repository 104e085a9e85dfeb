"""After a call has failed on the CPU, leave its arguments as eager would have.

A program writes its arguments last, where eager may have written them before it failed. So the traced graph is run
again, unfused, up to its own error. `fusion/failures.py` sees to it that nothing is then written twice to any effect.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fuser.runtime.errors import UnsupportedError
from fuser.torch_private import dynamo, state

_MISSING = (
    "The function's writes to its arguments between the op {!r} and this error may be missing; "
    "go on from a copy that was made before the call"
)


def on_failure(
    compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any], written: Collection[int]
) -> Callable[..., Any]:
    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    if not written or not all(each.is_cpu for each in tensors):
        return compiled

    last = next((node for node in module.graph.nodes if _has_other_effects(module, node)), None)

    def call(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except (IndexError, RuntimeError) as error:
            if not isinstance(error, UnsupportedError):
                with suppress(IndexError, RuntimeError, ValueError), state.restored_on_failure(module):
                    _UpTo(module, last).run(*inputs)  # Calling the module would print the error too.
                    if last:
                        error.add_note(_MISSING.format(last.name))
            raise

    return call


class _UpTo(fx.Interpreter):
    """Runs the nodes before `last`, or all of them if that is None."""

    def __init__(self, module: fx.GraphModule, last: fx.Node | None) -> None:
        super().__init__(module, garbage_collect_values=last is None)
        self.last = last

    def run_node(self, node: fx.Node) -> Any:
        return None if self.last and node >= self.last else super().run_node(node)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Eager would go on past the offsets of `grouped_mm` that the program has refused."""
        if "grouped_mm" in getattr(target, "__name__", ""):
            ends = args[2] if len(args) > 2 else kwargs.get("offs")
            if ends is not None and (ends.diff(prepend=ends.new_zeros(1)) < 0).any():
                raise RuntimeError("the offsets are out of order")
        return super().call_function(target, args, kwargs)


def _has_other_effects(module: fx.GraphModule, node: fx.Node) -> bool:
    """A custom op, a collective, a user's kernel or a print must not run twice, nor must a block that holds one."""
    block = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
    if isinstance(block, fx.GraphModule):
        return any(_has_other_effects(block, inner) for inner in block.graph.nodes)
    return dynamo.is_foreign(node)
