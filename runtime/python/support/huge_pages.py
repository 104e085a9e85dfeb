"""Ask Linux for huge pages behind a large tensor on the CPU.

Such a tensor is new memory at each call, and faulting it in 4 KB at a time takes several times as long as filling it.
"""

from __future__ import annotations

import ctypes
import mmap

import torch

from fuser.torch_private.running import allocator

PAGE = 1 << 21
LEAST_BYTES = 2 * PAGE  # so that a whole page lies inside
IS_AVAILABLE = hasattr(mmap, "MADV_HUGEPAGE")

_empty = allocator(torch.device("cpu"))


def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The advice may be refused, which changes nothing but the time."""
    tensor = _empty(shape, strides, dtype)
    if (size := tensor.untyped_storage().nbytes()) >= LEAST_BYTES:
        skipped = -tensor.data_ptr() % PAGE
        _madvise(tensor.data_ptr() + skipped, (size - skipped) // PAGE * PAGE, mmap.MADV_HUGEPAGE)
    return tensor


if IS_AVAILABLE:
    _madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
