"""NumPy arrays of PyTorch's element types, and arrays over memory that something else owns."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser.runtime.archive.tensors import ALIGNMENT
from fuser.runtime.program.values import DType

_NUMPYS_OWN = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@functools.cache
def numpy_dtype(dtype: DType) -> np.dtype:
    """A type that NumPy lacks, such as bfloat16, is that of `ml_dtypes`. Without that, it is a record of its bits."""
    if dtype.name in _NUMPYS_OWN:
        return np.dtype(dtype.name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), dtype.name))
    except (ImportError, AttributeError):
        return np.dtype([(dtype.name, f"u{dtype.itemsize}")])


@functools.cache
def element_type(dtype: np.dtype) -> DType:
    """The inverse of `numpy_dtype`. The name may be one that PyTorch lacks, such as "object"."""
    if dtype.names and (named := DType(dtype.names[0])).is_known and named.name not in _NUMPYS_OWN:
        return named if dtype == np.dtype([(named.name, f"u{named.itemsize}")]) else DType(dtype.name)
    return DType(dtype.name)


def is_plain(array: np.ndarray) -> bool:
    """Whether a tensor could have its layout: aligned, in this machine's byte order, and with no negative stride."""
    if not (array.flags.aligned and array.dtype.isnative):
        return False
    return array.flags.c_contiguous or has_plain_strides(array)


def has_plain_strides(array: np.ndarray) -> bool:
    return all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def plain_copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype.newbyteorder("="), order="K")


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A contiguous copy that starts on a cache line, as the weights in a file do."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    copy = np.ndarray(array.shape, dtype, memory, -address_of(memory) % ALIGNMENT)
    copy[...] = array
    return copy


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def address_of(array: np.ndarray) -> int:
    buffer: Any = array  # NumPy's types say that it is one only from Python 3.12.
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # This takes a quarter of the time.
    except (TypeError, ValueError):  # It is read-only, strided or empty.
        return array.ctypes.data


class _Foreign:
    __slots__ = "__array_interface__", "owner"

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def array_at(
    address: int,
    dtype: np.dtype,
    shape: tuple[int, ...],
    strides: Sequence[int] | None,
    owner: object,
    is_read_only: bool = False,
) -> np.ndarray:
    """An array that keeps `owner` alive. The strides count elements, and None means contiguous."""
    if 0 in shape:  # Its address may be null, which NumPy refuses.
        return np.empty(shape, dtype)
    size, is_builtin = dtype.itemsize, dtype.isbuiltin == 1
    interface = {
        "version": 3,
        "data": (address, is_read_only),
        "typestr": dtype.str if is_builtin else f"u{size}",
        "shape": shape,
        "strides": None if strides is None else tuple([step * size for step in strides]),
    }
    array = np.asarray(_Foreign(interface, owner))
    return array if is_builtin else array.view(dtype)
