"""DLPack, by which arrays and tensors cross into and out of a model's library with no copy."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from fuser.runtime.errors import UsageError
from fuser.runtime.loading import arrays
from fuser.runtime.program.values import DType

HOST = 1  # DLPack's kDLCPU
_HOST_MEMORY = HOST, 3  # The second is memory that CUDA has pinned.
_READ_ONLY = 1
_UINT, _BFLOAT, _BOOL = 1, 4, 6
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"  # A capsule holds its name by address.

# Each type's code and bits.
_CODES = {
    **{DType(f"int{bits}"): (0, bits) for bits in (8, 16, 32, 64)},
    **{DType(f"uint{bits}"): (_UINT, bits) for bits in (8, 16, 32, 64)},
    **{DType(f"float{bits}"): (2, bits) for bits in (16, 32, 64)},
    **{DType(f"complex{bits}"): (5, bits) for bits in (32, 64, 128)},
    **{DType(f"float8_{kind}"): (10 + i, 8) for i, kind in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))},
    DType("float8_e8m0fnu"): (14, 8),
    DType("bfloat16"): (_BFLOAT, 16),
    DType("bool"): (_BOOL, 8),
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    """The versioned one."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("owner", c_void_p),
        ("release", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A copy, since another library may declare other types for the one in `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_capsule = _python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_name_of = _python_function("PyCapsule_GetName", c_char_p, py_object)
_pointer_in = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)


def layout(dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> DLTensor | None:
    """A tensor in the CPU's memory that lacks only its address. None if DLPack has no such type."""
    if dtype not in _CODES:
        return None
    numbers = c_int64 * len(shape)
    return DLTensor(None, HOST, 0, len(shape), *_CODES[dtype], 1, numbers(*shape), numbers(*strides))


def capsule_of(managed: int) -> object:
    """For a consumer, which then owns the `DLManagedTensor` at that address."""
    return _new_capsule(managed, _VERSIONED, None)


class _Offer(int):
    """The address of a `DLManagedTensor`, as `numpy.from_dlpack` takes it."""

    __slots__ = ()

    def __dlpack__(self, **wishes: Any) -> Any:
        return capsule_of(self)


def adopted(managed: int) -> np.ndarray:
    """An array that owns the `DLManagedTensor` at that address. A type that NumPy lacks crosses as its bits."""
    tensor = DLManagedTensor.from_address(managed).tensor
    if (code := tensor.code) != _BFLOAT and code <= _BOOL:
        return _writable(np.from_dlpack(_Offer(managed)))
    dtype, tensor.code = _DTYPES[code, tensor.bits], _UINT
    return _writable(np.from_dlpack(_Offer(managed))).view(arrays.numpy_dtype(dtype))


def _writable(array: np.ndarray) -> np.ndarray:
    """Before version 2.2.5, NumPy makes all that it takes through DLPack read-only."""
    if array.flags.writeable:
        return array
    strides = [step // array.itemsize for step in array.strides]
    return arrays.array_at(array.ctypes.data, array.dtype, array.shape, strides, array)


def is_on_a_device(value: Any) -> bool:
    return hasattr(type(value), "__dlpack_device__") and int(value.__dlpack_device__()[0]) not in _HOST_MEMORY


def as_array(value: Any, what: str) -> np.ndarray | None:
    """An array over the same memory, or None if the value is no kind of array.

    `numpy.from_dlpack` would refuse bfloat16, and make an older producer's memory read-only.
    """
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__") or isinstance(value, type):
        return None
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__()
        return _array_in(capsule)
    except (BufferError, ValueError) as error:
        raise UsageError(f"{what} cannot be read through DLPack: {error}") from None


def _array_in(capsule: object) -> np.ndarray:
    """The array holds the capsule and never marks it as used, so the producer's own destructor frees the memory."""
    if (name := _name_of(capsule)) == _PLAIN:
        tensor, is_read_only = DLTensor.from_address(_pointer_in(capsule, name)), False
    elif name == _VERSIONED and (managed := DLManagedTensor.from_address(_pointer_in(capsule, name))).major == 1:
        tensor, is_read_only = managed.tensor, bool(managed.flags & _READ_ONLY)
    else:
        raise ValueError("its capsule has been used, or is of a version after 1")
    if tensor.device_type not in _HOST_MEMORY:
        raise ValueError("it is not in the CPU's memory")
    if tensor.lanes != 1 or (dtype := _DTYPES.get((tensor.code, tensor.bits))) is None:
        raise ValueError(f"its type has the code {tensor.code}, {tensor.bits} bits and {tensor.lanes} lanes")
    shape, strides = tuple(tensor.shape[: tensor.ndim]), tensor.strides[: tensor.ndim] if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return arrays.array_at(address, arrays.numpy_dtype(dtype), shape, strides, capsule, is_read_only)
