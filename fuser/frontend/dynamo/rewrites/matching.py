"""Match a chain of Dynamo's nodes, whichever way each op in it is spelled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.nodes import IN_PLACE, changes_state, example_of, spelling
from fuser.torch_private import fakes, state

_SYNONYMS = {
    "truediv": "div", "itruediv": "div", "div_": "div", "imul": "mul", "mul_": "mul", "iadd": "add", "add_": "add",
    "bmm": "matmul", "reshape": "view", "flatten": "view", "contiguous": "view",
    "type": "to", "type_as": "to", "float": "to",
}  # fmt: skip


def name_of(node: Any) -> str:
    return _SYNONYMS.get(spelled := spelling(node), spelled)


def arguments(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """The call's arguments by name. `defaults` name the first ones in order; any after those are named "0", "1"..."""
    names = [*defaults, *map(str, range(len(node.args)))]
    return defaults | dict(zip(names, node.args)) | dict(node.kwargs)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return list(map(str, a)) == list(map(str, b))


def may_multiply(node: fx.Node, *operands: torch.Tensor) -> bool:
    """Whether eager takes these types in the product `node`. The tracer takes any."""
    result = example_of(node)
    if all(each.dtype == result.dtype for each in operands):
        return True
    kind = result.device.type
    is_cast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and not state.sets_autocast(node.graph)
    return is_cast and all(each.dtype in (torch.float32, torch.float16, torch.bfloat16) for each in operands)


def has_separate_rows(x: torch.Tensor, may_repeat: bool = False) -> bool:
    """Whether a step along any other dimension clears a whole row, as the libraries' attention takes for granted.

    If it `may_repeat`, its matrices can be one and the same. This adds guards where strides are symbolic.
    """
    steps = [(axis, x.stride(axis)) for axis in range(x.dim() - 1) if x.shape[axis] != 1]
    return all(step >= x.shape[-1] or (may_repeat and axis < x.dim() - 2 and step == 0) for axis, step in steps)


def elements(shape: Sequence[Any]) -> int:
    return math.prod(map(fakes.example_size, shape))


class Chain:
    """Nodes that lead to a last one, each read only by the next. It is extended backwards, from that last one."""

    def __init__(self, last: fx.Node, operand: Any) -> None:
        self.nodes, self.head = [last], operand

    def take(self, *names: str) -> fx.Node | None:
        """If the head is one of these ops, add it to the chain and return it. Its first operand becomes the head."""
        node = self.head
        if name_of(node) not in names or len(node.users) != 1 or not node.args or "out" in node.kwargs:
            return None
        if not isinstance(example_of(node.args[0]), torch.Tensor):
            return None
        self.nodes.insert(0, node)
        self.head = node.args[0]
        return node

    def skip(self, *names: str) -> None:
        while self.take(*names):
            pass

    def is_undisturbed(self) -> bool:
        """Whether all of it can run where its last node does: nothing between writes a tensor or changes a mode."""
        node = self.nodes[0]
        while (node := node.next) is not self.nodes[-1]:
            if node not in self.nodes and (changes_state(node) or may_write(node)):
                return False
        return True


def may_write(node: fx.Node) -> bool:
    """A cautious answer, since a false alarm only costs a rewrite."""
    name = spelling(node)
    if node.op.startswith("call") and not name:
        return True
    # `relu(x, True)` and `batch_norm` do not say so in their names.
    is_operand = (
        bool(node.args) and example_of(node) is example_of(node.args[0]) and name_of(node) not in ("to", "view")
    )
    return is_operand or "out" in node.kwargs or "norm" in name or name.endswith("_") or name in IN_PLACE
