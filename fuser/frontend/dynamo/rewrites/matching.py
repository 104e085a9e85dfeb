"""Read Dynamo's nodes, in which one op has many spellings: a function, a method or an operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.regions import changes_state, example_of
from fuser.torch_private import fakes, operators, state

_SYNONYMS = {
    "truediv": "div", "itruediv": "div", "div_": "div", "imul": "mul", "mul_": "mul", "iadd": "add", "add_": "add",
    "bmm": "matmul", "reshape": "view", "flatten": "view", "contiguous": "view",
    "type": "to", "type_as": "to", "float": "to",
}  # fmt: skip
_IN_PLACE = (
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor",
    "ilshift", "irshift",
)  # fmt: skip
_OPERATORS = ("and_", "or_", "not_")  # Their names only avoid Python's keywords.
_OTHER_HOMES = ("builtins", "torch.functional", "torch._C._linalg", "torch._C._special", "torch._C._fft")


def spelling(node: Any) -> str:
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    home = getattr(node.target, "__module__", "")
    return node.target.__name__ if home in ("_operator", "torch", "torch.nn.functional", "torch._C._nn") else ""


def name_of(node: Any) -> str:
    return _SYNONYMS.get(spelled := spelling(node), spelled)


def arguments(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """By the names given, in their order. It has more if the call does."""
    names = [*defaults, *map(str, range(len(node.args)))]
    return defaults | dict(zip(names, node.args)) | dict(node.kwargs)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return list(map(str, a)) == list(map(str, b))


def are_ordinary(*tensors: Any) -> bool:
    """Dense, of no subclass, and with no size from data."""
    return all(
        type(each) is fakes.FakeTensor
        and each.layout == torch.strided
        and not (each.is_nested or fakes.symbols_from_data(*each.shape, *each.stride()))
        for each in tensors
    )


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
    """Nodes that lead to a last one, each read only by the next. It grows backwards."""

    def __init__(self, last: fx.Node, operand: Any) -> None:
        self.nodes, self.head = [last], operand

    def take(self, *names: str) -> fx.Node | None:
        """The head, if it is such an op. Its first operand is then the head."""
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
    name = spelling(node)
    if node.op.startswith("call") and not name:
        return True
    # `relu(x, True)` and `batch_norm` do not say so in their names.
    is_operand = (
        bool(node.args) and example_of(node) is example_of(node.args[0]) and name_of(node) not in ("to", "view")
    )
    return is_operand or "out" in node.kwargs or "norm" in name or name.endswith("_") or name in _IN_PLACE


def written_operands(node: fx.Node) -> list[fx.Node]:
    """Closer to the truth than `may_write`, for where a false alarm would refuse a program."""
    operands, name = node.all_input_nodes, spelling(node)
    if not node.op.startswith("call"):
        return []
    if node.kwargs.get("out") is not None or (name.startswith(("_foreach", "_fused")) and name.endswith("_")):
        return operands
    if isinstance(node.target, fakes.OpOverload):
        return operands if operators.schema_of(node.target).is_mutable else []
    if not name:
        return [] if getattr(node.target, "__module__", "") in _OTHER_HOMES else operands
    if "batch_norm" in name or "instance_norm" in name:
        return operands[1:]
    by_name = name.strip("_") in _IN_PLACE or (
        name.endswith("_") and not name.endswith("__") and name not in _OPERATORS
    )
    has_flag = any(each is True for each in (*node.args, node.kwargs.get("inplace")))
    by_flag = has_flag and bool(operands) and example_of(node) is example_of(operands[0])
    return operands[:1] if by_name or by_flag else []
