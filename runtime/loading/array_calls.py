"""A call whose operands are NumPy arrays, or have DLPack. Its results are NumPy arrays."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser.runtime.archive.manifest import Entry, Operand
from fuser.runtime.errors import UsageError
from fuser.runtime.loading import arrays, dlpack, views
from fuser.runtime.loading.callees import Callee, Execute
from fuser.runtime.loading.library import NativeEntry, NativeState

LAYOUTS_KEPT = 4096  # each takes about 1 kB


def call(callee: Callee, execute: Execute, given: Sequence[Any]) -> tuple[Entry, list[Any]]:
    """The case that ran, and its outputs."""
    operands = [
        value if isinstance(operand.dtype, str) else array_for(operand, value, position in callee.written)
        for position, (operand, value) in enumerate(zip(callee.operands, given))
    ]
    if callee.written:
        check_apart(callee, given)
    number, outputs = execute(operands)
    if (case := callee.cases[number]).views:
        views.take_views(case, operands, outputs)
    return case, outputs


def array_for(operand: Operand, value: Any, is_written: bool) -> np.ndarray:
    """An array that a tensor could be made over. It is a copy only if the value's own layout is not such."""
    array = value if type(value) is np.ndarray else dlpack.as_array(value, f"argument {operand.label!r}")
    if array is None:
        raise UsageError(f"argument {operand.label!r} is a {type(value).__name__}; expected a tensor or an array")
    if is_written and isinstance(value, np.generic):
        raise UsageError(f"argument {operand.label!r} is written, but it is a NumPy scalar; pass an array")
    if is_written and not (array.flags.writeable and arrays.is_plain(array)):
        problem = "it is read-only" if not array.flags.writeable else "it is reversed, misaligned or byte-swapped"
        raise UsageError(f"argument {operand.label!r} is written, but {problem}; pass a copy")
    return array if arrays.is_plain(array) else arrays.plain_copy(array)


def check_apart(callee: Callee, given: Sequence[Any]) -> None:
    """The model was traced with arguments that did not overlap. `given` has the caller's own, and not their copies."""
    labels = [each.label for each in callee.operands]
    found = [dlpack.as_array(value, f"argument {label!r}") for label, value in zip(labels, given)]
    for written in (position for position in callee.written if found[position] is not None):
        for position, other in enumerate(found):
            if position != written and other is not None and np.may_share_memory(found[written], other):
                raise UsageError(
                    f"argument {labels[written]!r} is written, so it cannot share memory with {labels[position]!r}"
                )


def in_c(callee: Callee, entry: NativeEntry, state: NativeState, given: Sequence[Any]) -> tuple[int, list[Any]]:
    held = [
        number_for(each, value) if isinstance(each.dtype, str) else value for each, value in zip(callee.operands, given)
    ]
    seed = int(np.random.randint(-(1 << 63), 1 << 63, dtype=np.int64)) if entry.is_random else 0
    return entry.run(state, list(map(described, callee.operands, held)), dlpack.adopted, 0, seed)


def number_for(operand: Operand, value: Any) -> np.ndarray:
    """The library takes a number as a tensor with no dimensions."""
    if operand.dtype == "float" and isinstance(value, numbers.Real):
        return np.array(float(value))
    if isinstance(value, numbers.Integral) and -(1 << 63) <= int(value) < 1 << 63:
        return np.array(int(value), np.int64)
    expected = "a float" if operand.dtype == "float" else "an int of 64 bits"
    raise UsageError(f"argument {operand.label!r} is this {type(value).__name__}; expected {expected}")


def described(operand: Operand, array: np.ndarray) -> tuple[dlpack.DLTensor, int]:
    if (layout := _layout(array.dtype, array.shape, array.strides)) is None:
        raise wrong_dtype(operand, array.dtype)
    return layout, arrays.address_of(array)


def wrong_dtype(operand: Operand, found: object) -> UsageError:
    return UsageError(f"argument {operand.label!r} has dtype {found}; expected torch.{operand.dtype}")


@functools.lru_cache(LAYOUTS_KEPT)
def _layout(dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> dlpack.DLTensor | None:
    return dlpack.layout(arrays.element_type(dtype), shape, [step // (dtype.itemsize or 1) for step in strides])
