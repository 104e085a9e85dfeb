"""Read Dynamo's nodes, in which one op has many spellings: a function, a method or an operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.regions import example_of
from fuser.torch_private import fakes, operators

IN_PLACE = (
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor",
    "ilshift", "irshift",
)  # fmt: skip
_OPERATORS = ("and_", "or_", "not_")  # Their names only avoid Python's keywords.
_OTHER_HOMES = ("builtins", "torch.functional", "torch._C._linalg", "torch._C._special", "torch._C._fft")


def spelling(node: Any) -> str:
    """The name of the method, or of the function of PyTorch's, that it calls. It is empty for any other node."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    home = getattr(node.target, "__module__", "")
    return node.target.__name__ if home in ("_operator", "torch", "torch.nn.functional", "torch._C._nn") else ""


def are_ordinary(*tensors: Any) -> bool:
    """Whether all are dense, are of no subclass, and have no size that comes from data."""
    return all(
        type(each) is fakes.FakeTensor
        and each.layout == torch.strided
        and not (each.is_nested or fakes.symbols_from_data(*each.shape, *each.stride()))
        for each in tensors
    )


def written_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that `node` writes. For an op that is not known, all of them."""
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
