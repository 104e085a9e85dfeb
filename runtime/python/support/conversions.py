"""Convert between PyTorch's objects and the plain stand-ins for them that a program holds."""

from __future__ import annotations

import functools
from typing import Any, overload

import torch

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.values import Device, DType, MemoryLayout, OperatorName, TensorBytes
from fuser.runtime.python.support.operators import find_operator
from fuser.torch_private.running import Operator


@overload
def to_plain(value: torch.dtype) -> DType: ...
@overload
def to_plain(value: torch.device) -> Device: ...
@overload
def to_plain(value: object) -> Any: ...
def to_plain(value: object) -> Any:
    """The stand-in for a dtype, a device, a layout, a memory format or an op. Anything else is returned as it is."""
    match value:
        case torch.dtype():
            return DType(str(value).removeprefix("torch."))
        case torch.device():
            return Device(value.type, value.index)
        case torch.layout() | torch.memory_format():
            return MemoryLayout(str(value).removeprefix("torch."))
        case Operator():
            return OperatorName(str(value))
    return value


@overload
def to_torch(value: DType) -> torch.dtype: ...
@overload
def to_torch(value: Device) -> torch.device: ...
@overload
def to_torch(value: object) -> Any: ...
def to_torch(value: object) -> Any:
    """PyTorch's object for a stand-in. Anything else is returned as it is."""
    match value:
        case DType(name) | MemoryLayout(name):
            constant = vars(torch).get(name)
            if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
                raise UnsupportedError(f"it holds a torch.{name:.60}, which this version of PyTorch lacks")
            return constant
        case Device():
            return _device(value)
        case OperatorName(name):
            return find_operator(name)
        case TensorBytes(dtype, shape, strides, device, memory):
            raw = torch.tensor(bytearray(memory), dtype=torch.uint8)
            return raw.view(to_torch(dtype)).to(_device(device)).as_strided(shape, strides)
    return value


@functools.cache
def _device(device: Device) -> torch.device:
    return torch.device(str(device))


def tensor_bytes(tensor: torch.Tensor) -> TensorBytes:
    memory = memory_spanned(tensor.detach()).resolve_conj().resolve_neg().cpu().view(torch.uint8).numpy().tobytes()
    return TensorBytes(to_plain(tensor.dtype), tuple(tensor.shape), tensor.stride(), to_plain(tensor.device), memory)


def memory_spanned(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of all the memory from the tensor's first element to its last, with any gaps between them."""
    return tensor.as_strided((elements_spanned(tensor),), (1,))


def elements_spanned(tensor: torch.Tensor) -> int:
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
