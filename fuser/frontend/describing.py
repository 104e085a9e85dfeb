"""Describe one of Dynamo's graphs, or a node of it, as plain values whose text is equal only if they compute alike.

Only what is known to be plain is described. A custom op, for one, can change its formulas under the same name.
"""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_private.fakes import HigherOrderOperator, OpOverload, OpOverloadPacket

LARGEST_CONSTANT = 1 << 16  # bytes

_PLAIN = (type(None), type(...), bool, int, float, complex, str)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
_BUILT_IN = ("_operator", "builtins", "math", "torch")
# Their functions read nothing but their arguments and the settings that are in the key.
_MODULES = (
    "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.attention",
    "torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.fx.experimental.symbolic_shapes",
)  # fmt: skip
_HIGHER_ORDER = (
    "cond", "while_loop", "scan", "map_impl", "autograd_function_apply", "tag_activation_checkpoint",
    "wrap_with_set_grad_enabled", "wrap_with_autocast",
)  # fmt: skip
_TAGS = ("custom", "recompute", "saved_tensor_with_no_vc_check")


class Unhashable(Exception):
    pass


def is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized)


def graph_parts(module: fx.GraphModule) -> Iterator[object]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    for node in numbers:
        is_named = isinstance(node.target, str)
        name = _function(node.target) if not is_named else node.target if node.op == "call_method" else ""
        yield node.op, name, operands_of(node, numbers.__getitem__)


def operands_of(node: fx.Node, number: Callable[[fx.Node], int]) -> object:
    """Its arguments and tags, or the constant that it fetches."""
    if node.op == "call_module":
        raise Unhashable("it calls a module")
    if node.op != "get_attr":
        return _argument(
            (node.args, node.kwargs, {name: node.meta[name] for name in _TAGS if name in node.meta}), number
        )
    if isinstance(constant := fetched(node), fx.GraphModule):  # A checkpoint's has its policy among its notes.
        return _argument(constant.meta, number), *graph_parts(constant)
    return _constant(constant)


def fetched(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _constant(tensor: Any) -> object:
    if not is_plain(tensor) or tensor.nbytes > LARGEST_CONSTANT or tensor.requires_grad or tensor.is_meta:
        raise Unhashable(f"it holds a {type(tensor).__name__}")
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.tolist()


def _argument(value: Any, number: Callable[[fx.Node], int]) -> object:
    if isinstance(value, fx.Node):
        return {number(value)}
    if type(value) in _PLAIN or isinstance(value, _OF_TORCH):
        return value
    if isinstance(value, tuple | list):
        return [isinstance(value, tuple), *(_argument(each, number) for each in value)]
    if isinstance(value, dict):
        return {_argument(key, number): _argument(each, number) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*(_argument(each, number) for each in (value.start, value.stop, value.step)))
    if value in (bool, int, float):
        return value
    raise Unhashable(f"an argument is a {type(value).__name__}")


def _function(function: Any) -> str:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if isinstance(function, HigherOrderOperator):
        is_known = name in _HIGHER_ORDER
    elif isinstance(function, OpOverload | OpOverloadPacket):
        is_known, name = str(function).startswith(("aten.", "prims.")), str(function)
    elif isinstance(function, types.FunctionType):
        is_torchs = function.__code__.co_filename.startswith(torch.__path__[0])
        is_known = module in _MODULES and is_torchs and getattr(sys.modules[module], name, None) is function
    elif isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        is_known, name = issubclass(torch.Tensor, function.__objclass__), function.__qualname__
    else:
        is_known = isinstance(function, types.BuiltinFunctionType) and module.partition(".")[0] in _BUILT_IN
    if not is_known:
        raise Unhashable(f"it calls {module}.{name}")
    return f"{module}.{name}"
