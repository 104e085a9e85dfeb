"""Read and write a user's safetensors files as arrays. The safetensors package may not be installed."""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuser.runtime.archive import files, tensors
from fuser.runtime.archive.manifest import Weight
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.loading import arrays
from fuser.runtime.program.values import DType

_DTYPES = {stored: DType(name) for name, stored in tensors.TYPES.items()}


def read(path: files.FileName) -> dict[str, np.ndarray]:
    """The arrays are mapped from the file. A write to one does not reach it."""
    try:
        with files.existing(path).open("rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return _arrays_in(memory)
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path}: it is not a whole safetensors file ({error!s:.200})") from None


def _arrays_in(memory: memoryview) -> dict[str, np.ndarray]:
    if (end := 8 + int.from_bytes(memory[:8], "little")) > len(memory):
        raise ValueError("its header runs past its end")
    if not isinstance(header := json.loads(bytes(memory[8:end])), dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    found = {name: _array(name, described, memory[end:]) for name, described in header.items()}
    covered = 0
    for first, last in sorted(described["data_offsets"] for described in header.values()):
        if first != covered:
            raise ValueError("its tensors overlap, or have gaps between them")
        covered = last
    if end + covered != len(memory):
        raise ValueError("it has bytes after its last tensor")
    return found


def _array(name: str, described: Any, data: memoryview) -> np.ndarray:
    match described:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(first), int(last)]} if kind in _DTYPES:
            is_a_shape = all(isinstance(size, int) and size >= 0 for size in shape)
            if is_a_shape and 0 <= first <= last == first + math.prod(shape) * _DTYPES[kind].itemsize <= len(data):
                return np.frombuffer(data[first:last], arrays.numpy_dtype(_DTYPES[kind])).reshape(shape)
    raise ValueError(f"the tensor {name!r:.100} has an unknown type, or does not lie where the header says")


def write(contents: Mapping[str, np.ndarray], path: files.FileName) -> None:
    records = []
    for name, array in contents.items():
        if (dtype := arrays.element_type(array.dtype)).name not in tensors.TYPES:
            raise UnsupportedError(f"{path}: safetensors cannot hold a result of torch.{dtype}")
        records.append(Weight((name,), dtype, array.shape, tuple(range(array.ndim)), name, in_state_dict=False))
    memory = {name: arrays.bytes_of(np.ascontiguousarray(array)) for name, array in contents.items()}
    with files.replacing(path) as file:
        file.writelines(tensors.pieces(memory, records))
