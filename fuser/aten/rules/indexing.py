"""Reads at positions that tensors hold. A bad position fails with eager's exception."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser.aten.rules.registry import Unfusible, axis_of, lowers
from fuser.graph.calls import add_transfer
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Failure
from fuser.symbolic.sizes import Size


def check_indices(x: Value, *indices: Value) -> None:
    for index in indices:
        if index.dtype not in (torch.int32, torch.int64):
            raise UsageError(f"indices must be int32 or int64, not {index.dtype}")
        if index.device != x.device:
            raise UsageError(f"the indices are on {index.device}, but the tensor is on {x.device}")


def beside(b: Emitter, index: Any, x: Value) -> Any:
    """`index` on the device of `x`. Eager takes subscripts, and the values written at them, from the CPU too."""
    if not isinstance(index, Value) or index.device == x.device or index.device.type != "cpu":
        return index
    if not index.rank:
        return b.where(b.full((), True, torch.bool, x.device), index, index)
    return add_transfer(b, index, x.device)


def from_the_end(b: Emitter, index: Value, size: Size) -> Value:
    index = b.cast(index, torch.int64)
    return b.where(b.lt(index, 0), b.add(index, size), index)


def _at_least_1d(b: Emitter, x: Value) -> Value:
    return x if x.rank else b.reshape(x, [1])


def _take_rows(b: Emitter, x: Value, axis: int, indices: Sequence[Value], failure: Failure) -> Value:
    """Index one dimension with each of `indices`, from `axis` on. With axis=1 and two of them, `x[:, i, j]`."""
    block = b.common_shape(*(index.shape for index in indices))
    after = x.shape[axis + len(indices) :]
    placed = [b.reshape(index, (*index.shape, *[1] * len(after))) for index in indices]
    followed: list[int | Value] = [*range(axis), *placed, *range(axis + len(block), axis + len(block) + len(after))]
    return b.gather(x, followed, (*x.shape[:axis], *block, *after), failure)


@lowers("embedding")
def embedding(b: Emitter, weight: Value, indices: Value, *for_backward: Any) -> Value:
    if weight.rank != 2:
        raise UsageError(f"an embedding table has 2 dimensions, not {weight.rank}")
    check_indices(weight, indices)
    return _take_rows(b, weight, 0, [indices], Failure("IndexError", "index out of range in self"))


def rows(b: Emitter, x: Value, dim: int, index: Value, failure: Failure) -> Value:
    check_indices(x, index)
    taken = _take_rows(b, _at_least_1d(b, x), axis_of(dim, x.rank), [_at_least_1d(b, index)], failure)
    return taken if x.rank or taken.shape != (1,) else b.reshape(taken, ())


@lowers("index_select")
def index_select(b: Emitter, x: Value, dim: int, index: Value) -> Value:
    # Eager's exception depends on which of its loops meets the index.
    exception = "IndexError" if axis_of(dim, x.rank) != 1 else "RuntimeError"
    if not x.rank and index.numel != 1:
        raise Unfusible("a 0-d tensor takes one index, and there may be more or fewer")
    return rows(b, x, dim, index, Failure(exception, "index out of range in self"))


@lowers("gather")
def gather(b: Emitter, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return b.full(index.shape, 0, x.dtype, x.device)
    check_indices(x, index)
    axis, source, places = axis_of(dim, x.rank), _at_least_1d(b, x), _at_least_1d(b, index)
    if source.rank != places.rank:
        raise UsageError(f"the index has {index.rank} dimensions, but the tensor has {x.rank}")
    for wanted, size in zip(replaced(places.shape, axis, 0), source.shape):
        b.require_at_most(wanted, size, "the index has size {} where the tensor has only {}")
    followed: list[int | Value] = [places if each == axis else each for each in range(source.rank)]
    failure = Failure("RuntimeError", f"index is out of bounds for dimension {axis}")
    return b.reshape(b.gather(source, followed, places.shape, failure), index.shape)


@lowers("index.Tensor", "_unsafe_index")
def index(b: Emitter, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        raise Unfusible("the size of its result depends on a mask")
    given = {axis: beside(b, each, x) for axis, each in given.items()}
    check_indices(x, *given.values())
    wrapped = [from_the_end(b, each, x.shape[axis]) for axis, each in given.items()]
    first = min(given)
    if max(given) - first >= len(given):  # Indexed dimensions that are not neighbours go to the front.
        x, first = b.permute(x, [*given, *(axis for axis in range(x.rank) if axis not in given)]), 0
    return _take_rows(b, x, first, wrapped, Failure("IndexError", "index is out of bounds for its dimension"))


@lowers("take")
def take(b: Emitter, x: Value, index: Value) -> Value:
    check_indices(x, index)
    failure = Failure("IndexError", "out of range: tried to access an index past the tensor's elements")
    return _take_rows(b, b.reshape(x, [x.numel]), 0, [from_the_end(b, index, x.numel)], failure)
