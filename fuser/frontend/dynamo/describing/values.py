"""Describe an argument or a function. PyTorch's go by name, and a user's by its code and all that the code names."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fuser.torch_private.fakes import HigherOrderOperator, OpOverload, OpOverloadPacket

_PLAIN = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, CheckpointPolicy)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
_CLASSES = (bool, int, float, list, tuple, range, zip, enumerate, torch.Tensor, CheckpointPolicy)
_BUILT_IN = ("_operator", "builtins", "math", "torch")
_READS_BY_NAME = ("eval", "exec", "globals", "vars", "next", "__import__")
# Their functions read nothing but their arguments and the settings that are in the key.
_MODULES = (
    "math", "torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.attention",
    "torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.fx.experimental.symbolic_shapes",
    "torch.utils.checkpoint", "torch.ops.aten",
)  # fmt: skip
_HIGHER_ORDER = (
    "cond", "while_loop", "scan", "map_impl", "autograd_function_apply", "tag_activation_checkpoint",
    "wrap_with_set_grad_enabled", "wrap_with_autocast", "associative_scan",
)  # fmt: skip
_IMPURE = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")  # instructions


class Unhashable(Exception):
    """Something cannot be described, so its graph is not cached. The message says what."""


def described(value: Any, number: Callable[[fx.Node], int] = id, within: tuple[Any, ...] = ()) -> object:
    """A plain value whose text identifies `value`. `within` has the user's functions that are being described."""
    if type(value) in _PLAIN or isinstance(value, _OF_TORCH):
        return value
    part = functools.partial(described, number=number, within=within)
    match value:
        case fx.Node():
            return {number(value)}
        case tuple() | list():
            return [isinstance(value, tuple), *map(part, value)]
        case set() | frozenset():
            return sorted(str(part(each)) for each in value)
        case dict():
            return {str(part(key)): part(each) for key, each in value.items()}
        case slice():
            return slice(*map(part, (value.start, value.stop, value.step)))
        case functools.partial():
            return "partial", part((value.func, value.args, value.keywords))
        case types.ModuleType() if value.__name__ in _MODULES:
            return "module", value.__name__
        case type() if value in _CLASSES:
            return value
        case types.FunctionType() if not _is_pytorchs(value) and value not in within:
            return tuple(_users_function(value, functools.partial(described, within=(*within, value))))
        case _ if (type(value).__module__, type(value).__name__) == ("triton.language.core", "dtype"):
            return "triton", str(value)
    return ("function", pytorchs_function(value))


def pytorchs_function(function: Any) -> str:
    """The full name of a function that is known to depend only on its arguments. Any other is refused."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if isinstance(function, HigherOrderOperator):
        is_known = name in _HIGHER_ORDER
    elif isinstance(function, OpOverload | OpOverloadPacket):
        is_known, name = str(function).startswith(("aten.", "prims.", "fuser.scan")), str(function)
    elif isinstance(function, types.FunctionType):
        is_known = (
            module in _MODULES and _is_pytorchs(function) and getattr(sys.modules[module], name, None) is function
        )
    elif isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        is_known, name = issubclass(torch.Tensor, function.__objclass__), function.__qualname__
    else:
        is_built_in = isinstance(function, types.BuiltinFunctionType) and module.partition(".")[0] in _BUILT_IN
        is_known = is_built_in and name not in _READS_BY_NAME
    if not is_known:
        raise Unhashable(f"it uses {f'{module}.{name}' if name else f'a {type(function).__name__}'}")
    return f"{module}.{name}"


def triton_kernel(kernel: Any) -> object:
    """Triton's own digest covers the source, with the functions and constants that it uses."""
    configs = getattr(kernel, "configs", ())
    while not hasattr(kernel, "cache_key"):  # An autotuner, or heuristics.
        kernel = kernel.fn
    return kernel.cache_key, described([each.kwargs for each in configs])


def _is_pytorchs(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(torch.__path__[0] + os.sep)


def _users_function(function: types.FunctionType, part: Callable[[Any], object]) -> Iterator[object]:
    """Its bytecode and all that it names. A function that may keep state between calls is refused."""

    def steps(code: types.CodeType) -> Iterator[object]:
        yield code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_flags
        yield code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        for each in code.co_consts:
            yield tuple(steps(each)) if isinstance(each, types.CodeType) else part(each)
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            if step.argval == "ops" and following.argval not in ("aten", "prims"):
                raise Unhashable(f"{function.__qualname__} may call a custom op")
            if step.opname in _IMPURE or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
                raise Unhashable(f"{function.__qualname__} may keep state")
            if step.opname == "LOAD_GLOBAL":
                yield part(function.__globals__.get(step.argval, vars(builtins).get(step.argval)))

    yield from steps(function.__code__)
    try:
        cells = [each.cell_contents for each in function.__closure__ or ()]
    except ValueError:
        raise Unhashable(f"{function.__qualname__} names a variable that has no value yet") from None
    yield part((cells, function.__defaults__, function.__kwdefaults__, vars(function)))
