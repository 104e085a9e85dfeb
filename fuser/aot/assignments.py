"""What a model does to its own attributes as it is exported.

`torch.export` takes an assignment to a buffer for a write only in the outermost module. It drops others in silence.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fuser.aot.torch_private import pytree
from runtime.errors import UnsupportedError


@contextlib.contextmanager
def as_writes(module: torch.nn.Module, prefix: str) -> Iterator[None]:
    """Meanwhile, `module` ends a call by copying each assigned buffer into the old. Users' names lack `prefix`."""
    buffers: dict[str, torch.Tensor] = {}
    numbers: dict[str, Any] = {}

    def before(*_: Any) -> None:
        buffers.update(each for each in module.named_buffers(remove_duplicate=False) if "." in each[0])
        numbers.update(_numbers(module))

    def after(_: Any, args: Any, result: Any) -> Any:
        for name, value in _numbers(module):
            if numbers.get(name, value) != value:
                message = f"the model changes the attribute {name.removeprefix(prefix)!r}, which the program will not"
                warnings.warn(f"{message}; keep it in a buffer", stacklevel=1)
        now = dict(module.named_buffers(remove_duplicate=False))
        assigned = {name: now.get(name) for name, old in buffers.items() if now.get(name) is not old}
        if not assigned:
            return result
        values = {name: _like(buffers[name], new, name.removeprefix(prefix)) for name, new in assigned.items()}
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)  # It may be a view of an old buffer.
        for name, value in values.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, buffers[name].copy_(value))
        return result

    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        yield


def _numbers(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for path, each in module.named_modules():
        for name, value in vars(each).items():
            if type(value) in (int, float) or isinstance(value, torch.SymInt):
                yield f"{path}.{name}".lstrip("."), str(value)


def _like(old: torch.Tensor, new: torch.Tensor | None, name: str) -> torch.Tensor:
    if new is None or (new.dtype, str(new.shape)) != (old.dtype, str(old.shape)):
        raise UnsupportedError(
            f"the model gives the buffer {name!r} another shape or type; make it as large as needed, and write to it"
        )
    return new.clone()
