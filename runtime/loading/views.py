"""Take a model's views of its arguments again, on the caller's NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fuser.runtime.archive.manifest import Entry, ViewStep
from fuser.runtime.archive.trees import with_numbers

Array = np.ndarray


def take_views(entry: Entry, operands: Sequence[Any], outputs: list[Any]) -> None:
    """Replaces the outputs that are to share memory with arguments. The others have the right values already."""
    for view in entry.views:
        found, computed = _view(operands[view.operand], view.steps, outputs), outputs[view.output]
        if found is not None and (found.shape, found.dtype) == (computed.shape, computed.dtype):
            outputs[view.output] = found


def _view(array: Array, steps: Sequence[ViewStep], outputs: Sequence[Any]) -> Array | None:
    """None if the array's strides allow no such view, or NumPy has none."""
    for step in steps:
        if (take := _STEPS.get(step.op.split(".")[1].removesuffix("_"))) is None:
            return None
        try:
            made = take(array, *with_numbers(step.args, outputs), **step.kwargs)
        except (ValueError, TypeError, AttributeError, IndexError):
            return None
        array = made if step.item is None else made[step.item]
    return array


def _along(x: Array, dim: int, index: int | slice) -> Array:
    return x[(*[slice(None)] * (dim % x.ndim), index, ...)]


def _narrow(x: Array, dim: int, start: int, length: int) -> Array:
    start += x.shape[dim] if start < 0 else 0
    return _along(x, dim, slice(start, start + length))


def _reshape(x: Array, shape: Sequence[int]) -> Array:
    if not np.may_share_memory(reshaped := x.reshape(shape), x):
        raise ValueError("it is a copy")
    return reshaped


def _unflatten(x: Array, dim: int, sizes: Sequence[int]) -> Array:
    return _reshape(x, [*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :]])


def _contiguous(x: Array, memory_format: object = "contiguous_format") -> Array:
    in_memory = np.moveaxis(x, 1, -1) if str(memory_format).startswith("channels_last") else x
    if str(memory_format) != "preserve_format" and not in_memory.flags.c_contiguous:
        raise ValueError("it is a copy")
    return x


def _expand(x: Array, sizes: Sequence[int], implicit: bool = False) -> Array:
    kept = [*[1] * (len(sizes) - x.ndim), *x.shape]
    return np.broadcast_to(x, [old if new == -1 else new for old, new in zip(kept, sizes)])


def _squeeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze(tuple(each for each in dims if x.shape[each] == 1))


def _split(x: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    starts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes[:-1])
    return np.split(x, [*starts], dim)


def _diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    found = x.diagonal(offset, dim1, dim2)
    found.flags.writeable = x.flags.writeable
    return found


def _unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    windows = sliding_window_view(x, size, dimension, writeable=x.flags.writeable)
    return _along(windows, dimension % x.ndim, slice(None, None, step))


_STEPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "detach"), lambda x: x.view()),
    **dict.fromkeys(("t", "numpy_T"), np.transpose),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), np.swapaxes),
    **dict.fromkeys(("movedim", "moveaxis"), np.moveaxis),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "chunk": lambda x, chunks, dim=0: _split(x, -(-x.shape[dim] // chunks), dim),
    "contiguous": _contiguous,
    "diagonal": _diagonal,
    "mT": lambda x: x.swapaxes(-1, -2),
    "narrow": _narrow,
    "permute": np.transpose,
    "select": _along,
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)),
    "squeeze": _squeeze,
    "tensor_split": lambda x, sections, dim=0: np.array_split(x, sections, dim),
    "unbind": lambda x, dim=0: [_along(x, dim, index) for index in range(x.shape[dim])],
    "unflatten": _unflatten,
    "unfold": _unfold,
    "unsqueeze": np.expand_dims,
    "view": _reshape,
}
