"""Read the nodes of Dynamo's graph, in which one op has many spellings: a function, a method or an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.torch_private import fakes, operators

IN_PLACE = (
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor",
    "ilshift", "irshift",
)  # fmt: skip
_OPERATORS = ("and_", "or_", "not_")  # Their names only avoid Python's keywords.
_OTHER_HOMES = ("builtins", "torch.functional", "torch._C._linalg", "torch._C._special", "torch._C._fft")


def example_of(item: Any) -> Any:
    """The fake value that Dynamo traced for a node. A constant operand is its own example."""
    return item.meta.get("example_value") if isinstance(item, fx.Node) else item


def changes_state(node: fx.Node) -> bool:
    """Such as the grad mode or autocast: a call that takes and gives neither tensors nor sizes."""
    values = map(example_of, (node, *node.all_input_nodes))
    kinds = torch.Tensor | fakes.Symbolic | int | float | tuple
    return node.op == "call_function" and not any(isinstance(each, kinds) for each in values)


def spelling(node: Any) -> str:
    """The name by which it calls a method, an operator or one of PyTorch's functions, such as "add_". Otherwise ""."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    home = getattr(node.target, "__module__", "")
    return node.target.__name__ if home in ("_operator", "torch", "torch.nn.functional", "torch._C._nn") else ""


def are_ordinary(*tensors: Any) -> bool:
    """Dense, of no subclass, and with no size from data."""
    return all(
        type(each) is fakes.FakeTensor
        and each.layout == torch.strided
        and not (each.is_nested or fakes.symbols_from_data(*each.shape, *each.stride()))
        for each in tensors
    )


def written_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that it may write to. An unknown function is taken to write to all of them."""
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
    by_name = name.strip("_") in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name not in _OPERATORS)
    has_flag = any(each is True for each in (*node.args, node.kwargs.get("inplace")))
    by_flag = has_flag and bool(operands) and example_of(node) is example_of(operands[0])
    return operands[:1] if by_name or by_flag else []
