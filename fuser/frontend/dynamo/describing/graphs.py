"""Describe one of Dynamo's graphs, or a node of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.describing.values import Unhashable, described, pytorchs_function, triton_kernel
from fuser.torch_private import dynamo

LARGEST_CONSTANT = 1 << 16  # bytes
_TAGS = ("custom", "recompute", "saved_tensor_with_no_vc_check")


def is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized)


def graph_parts(module: fx.GraphModule) -> Iterator[object]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    for node in numbers:
        if dynamo.is_a_launch(node):
            kernel, constants, rest = dynamo.launched_by(node)
            yield triton_kernel(kernel), described((constants, rest), numbers.__getitem__)
            continue
        is_named = isinstance(node.target, str)
        name = pytorchs_function(node.target) if not is_named else node.target if node.op == "call_method" else ""
        yield node.op, name, operands_of(node, numbers.__getitem__)


def operands_of(node: fx.Node, number: Callable[[fx.Node], int]) -> object:
    """Its arguments and tags, or the constant that it fetches."""
    if node.op == "call_module":
        raise Unhashable("it calls a module")
    if node.op != "get_attr":
        tags = {name: node.meta[name] for name in _TAGS if name in node.meta}
        return described((node.args, node.kwargs, tags), number)
    if isinstance(constant := fetched(node), fx.GraphModule):  # A checkpoint's has its policy among its notes.
        return described(constant.meta, number), *graph_parts(constant)
    return _constant(constant)


def fetched(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _constant(tensor: Any) -> object:
    if not is_plain(tensor) or tensor.nbytes > LARGEST_CONSTANT or tensor.requires_grad or tensor.is_meta:
        raise Unhashable(f"it holds a {type(tensor).__name__}")
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.tolist()
