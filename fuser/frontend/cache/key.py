"""A digest of all that decides what one of Dynamo's graphs compiles to.

A stale hit is a wrong answer, so only what is known to be plain is described. Anything else, such as a custom op, whose
formulas can change under the same name, leaves the graph with no key.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

import runtime
import symbolic
from fuser.frontend.cache import torch_private
from fuser.frontend.sources import users_name
from fuser.frontend.torch_private import HigherOrderOperator, OpOverload, Symbolic
from fuser.options import Options
from runtime.toolchain import active_gpu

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


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """Users' lines are left out, so that moving a file or editing a comment costs nothing."""
    if not torch_private.is_plain_context():
        raise Unhashable("a mode or a transform is active")
    parts = (
        _versions(),
        replace(options, workers=1),
        torch_private.settings(),
        torch_private.known_of_sizes(),
        *_gpus(module, options),
        *_inputs(module, inputs),
        *_graph(module),
    )
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()


@functools.cache
def _versions() -> str:
    """fuser's own is its source, which a checkout changes far more often than its number."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[2], Path(runtime.__path__[0]), Path(symbolic.__path__[0])):
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.h")]):
            digest.update(path.read_bytes())
    triton = [each.version for each in importlib.metadata.distributions(name="triton")]
    return f"{digest.hexdigest()} {torch.__version__} {torch.version.git_version} {triton} {sys.version_info[:2]}"


def _gpus(module: fx.GraphModule, options: Options) -> Iterator[object]:
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {each.device for each in examples if isinstance(each, torch.Tensor) and each.is_cuda}
    for device in sorted(devices, key=str):
        gpu = torch.cuda.get_device_properties(device)
        yield device, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, torch.backends.cudnn.version()
    if options.target == "triton":
        yield active_gpu()


def _inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[object]:
    first_with: dict[torch.UntypedStorage, int] = {}
    for position, (node, given) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        traced = node.meta.get("example_value")
        if isinstance(traced, Symbolic):
            yield users_name(node), type(traced), traced
        elif isinstance(traced, torch.Tensor) and _is_plain(given):
            layout = traced.dtype, traced.device, traced.shape, traced.stride(), traced.storage_offset()
            flags = given.requires_grad, given.is_leaf, given.is_inference(), given.is_neg(), given.is_conj()
            yield users_name(node), layout, flags, first_with.setdefault(given.untyped_storage(), position)
        else:
            raise Unhashable(f"an input is a {type(given).__name__}")


def _is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized)


def _graph(module: fx.GraphModule) -> Iterator[object]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    for node in numbers:
        target: object = ""
        if node.op == "get_attr":
            constant = functools.reduce(getattr, str(node.target).split("."), module)
            is_block = isinstance(constant, fx.GraphModule)  # A checkpoint's has its policy among its notes.
            target = [_argument(constant.meta, numbers), *_graph(constant)] if is_block else _constant(constant)
        elif node.op == "call_module":
            raise Unhashable("it calls a module")
        elif node.op != "placeholder":
            target = node.target if isinstance(node.target, str) else _function(node.target)
        tags = {name: node.meta[name] for name in _TAGS if name in node.meta}
        yield node.op, target, _argument((node.args, node.kwargs, tags), numbers)


def _constant(tensor: Any) -> object:
    if not _is_plain(tensor) or tensor.nbytes > LARGEST_CONSTANT or tensor.requires_grad or tensor.is_meta:
        raise Unhashable(f"it holds a {type(tensor).__name__}")
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.tolist()


def _argument(value: Any, numbers: dict[fx.Node, int]) -> object:
    if isinstance(value, fx.Node):
        return {numbers[value]}
    if type(value) in _PLAIN or isinstance(value, _OF_TORCH):
        return value
    if isinstance(value, tuple | list):
        return [isinstance(value, tuple), *(_argument(each, numbers) for each in value)]
    if isinstance(value, dict):
        return {_argument(key, numbers): _argument(each, numbers) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*(_argument(each, numbers) for each in (value.start, value.stop, value.step)))
    if value in (bool, int, float):
        return value
    raise Unhashable(f"an argument is a {type(value).__name__}")


def _function(function: Any) -> str:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if isinstance(function, HigherOrderOperator):
        is_known = name in _HIGHER_ORDER
    elif isinstance(function, OpOverload | torch_private.OpOverloadPacket):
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
