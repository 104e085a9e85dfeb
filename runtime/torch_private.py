"""The private PyTorch names that running a program uses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from runtime.errors import UnsupportedError

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device: torch.device) -> Allocator:
    """`empty_strided` without the dispatcher, which takes most of its time. CUDA's uses the current device."""
    if device.type in ("cpu", "cuda"):
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def find_op(name: str) -> Callable[..., Any]:
    try:
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise UnsupportedError(f"the program calls torch.ops.{name}; import the library that defines it") from None
    return op._op if type(op) is torch._ops.OpOverload else op


def extension_path() -> str:
    """PyTorch's extension module, which links all of its libraries."""
    return torch._C.__file__
