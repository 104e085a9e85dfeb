"""The only way from this package to PyTorch.

A value can be a tensor only if the caller has imported PyTorch, so only `require` imports it.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fuser.runtime.archive.manifest import Archive, Manifest
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.interrupts import interrupted_safely
from fuser.runtime.program.values import PlainValue

if TYPE_CHECKING:
    from fuser.runtime.python.loading.placed import PlacedProgram as PlacedProgram


def imported() -> Any:
    """The module `torch`, or None if this process has not imported it."""
    torch = sys.modules.get("torch")
    return torch if torch and hasattr(torch, "compiler") else None  # Another thread may be halfway through the import.


def may_reach_a_gpu() -> bool:
    """If the caller has not imported PyTorch, it is imported only on a machine that has the CUDA driver."""
    return bool(imported()) or (has_cuda_driver() and is_there())


def has_cuda_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def is_there() -> bool:
    """If it is, it has now been imported."""
    try:
        return bool(require("it"))
    except UnsupportedError:
        return False


def require(subject: str, reason: str = "") -> Any:
    """The module `torch`. The error says that `subject` needs it, and ends with `reason`."""
    try:
        with interrupted_safely():
            return importlib.import_module("torch")
    except ImportError as error:
        cause = "is not installed" if error.name == "torch" else f"cannot be imported ({error})"
        raise UnsupportedError(f"{subject} needs PyTorch, which {cause}{reason and ': '}{reason}") from None


@functools.cache
def tensor_calls() -> ModuleType:
    from fuser.runtime.loading import tensor_calls

    return tensor_calls


def is_tensor(value: Any) -> bool:
    return (torch := imported()) is not None and isinstance(value, torch.Tensor)


def constant(saved: Any) -> Any:
    """A fixed value as the model had it. Without PyTorch, a dtype or a device is its name."""
    if not isinstance(saved, PlainValue):
        return saved
    if not imported():
        return str(saved)
    from fuser.runtime.python.support.conversions import to_torch

    return to_torch(saved)


def children_of(value: Any) -> list[Any] | None:
    """The parts of an object whose class is registered with PyTorch as a container."""
    if not imported():
        return None
    from fuser.torch_private import running

    return running.children_of(value)


def plain_parts(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    """The tensors that a tensor subclass holds, each with its name. Anything else is its own one part."""
    if not is_tensor(value):
        return [(name, value)]
    from fuser.torch_private import running

    return running.plain_parts(name, value)


def placed(archive: Archive[memoryview], target: str | None, device: Any, settings: Mapping[str, Any]) -> PlacedProgram:
    from fuser.runtime.python.loading.placed import PlacedProgram

    return PlacedProgram(archive, target, device, settings)


def module_of(program: Any, run: Callable[..., Any], manifest: Manifest) -> Any:
    require("program.module()")
    from fuser.runtime.python.loading.module import ProgramModule

    return ProgramModule(program, run, manifest)
