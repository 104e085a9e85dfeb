"""A call whose operands are PyTorch tensors, and so are its results. Only `optional_torch` imports this."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fuser.runtime.archive.manifest import Entry, Operand
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.loading import array_calls, arrays, dlpack
from fuser.runtime.loading.callees import Callee, Execute
from fuser.runtime.loading.library import NativeEntry, NativeState
from fuser.runtime.python.autograd.gradients import refuse_tangents
from fuser.runtime.python.loading import calling
from fuser.runtime.python.observing import profiling
from fuser.runtime.python.support.conversions import to_plain, to_torch
from fuser.torch_private import running

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}  # by size


def gives_tensors(operands: Sequence[Any]) -> bool:
    """It does unless the operands include an array in the CPU's memory, and no tensor."""
    has_an_array = False
    for each in operands:
        if isinstance(each, torch.Tensor):
            return True
        has_an_array = has_an_array or (hasattr(each, "__dlpack__") and not dlpack.is_on_a_device(each))
    return not has_an_array


def is_profiled() -> bool:
    return bool(profiling.traces) or running.is_profiled()


def call(callee: Callee, execute: Execute, given: Sequence[Any]) -> tuple[Entry, list[Any]]:
    """The case that ran, and its outputs."""
    if running.is_recorded():
        raise UnsupportedError("an exported program cannot be traced, since the trace would miss its kernels")
    operands = [
        value if isinstance(value, torch.Tensor) else _operand(callee, position, value)
        for position, value in enumerate(given)
    ]
    refuse_tangents(operands)
    for position in callee.starting:
        if operands[position].storage_offset():
            label = callee.operands[position].label
            raise UsageError(f"the model's result depends on the storage offset of {label!r}; pass a clone of it")
    if callee.written:
        callee.choose = callee.choose or calling.case_chooser(callee.entry)
        case = callee.cases[callee.choose(operands)]
        calling.check_apart(case, operands)
        if any(each is not value for each, value in zip(operands, given)):  # An array's tensor has its own storage.
            array_calls.check_apart(callee, list(map(_on_the_host, given)))
        calling.note_writes(case, operands)
    number, outputs = execute(operands)
    if (case := callee.cases[number]).views:
        calling.take_views(case, operands, outputs)
    return case, outputs


def _operand(callee: Callee, position: int, value: Any) -> Any:
    if isinstance((operand := callee.operands[position]).dtype, str):
        return value
    if dlpack.is_on_a_device(value):
        return torch.from_dlpack(value)
    array = array_calls.array_for(operand, value, position in callee.written)
    if not arrays.element_type(array.dtype).is_known:
        raise array_calls.wrong_dtype(operand, array.dtype)
    return tensor_of(array)


def _on_the_host(value: Any) -> Any:
    """A tensor's memory as an array, or None if that is not in the CPU's memory. Anything else stays as it is."""
    if isinstance(value, torch.Tensor):
        return array_of(value) if value.is_cpu and value.layout is torch.strided else None
    return None if dlpack.is_on_a_device(value) else value


def in_c(callee: Callee, entry: NativeEntry, state: NativeState, given: Sequence[Any]) -> tuple[int, list[Any]]:
    held = list(map(_readable, callee.operands, given))
    # It is drawn as the executor in Python draws its first. The library derives a loop's further seeds from it.
    seed = int(torch.randint(-(1 << 63), (1 << 63) - 1, (), device="cpu")) if entry.is_random else 0
    operands, threads = list(map(_described, callee.operands, held)), torch.get_num_threads()
    if entry.result_count < 2:
        number, outputs = entry.run(state, operands, _adopted, threads, seed)
    else:
        results = _Results()
        number, outputs = entry.run(state, operands, results.adopt, threads, seed)
        outputs = results.with_shared_storages(outputs)
    for position in callee.written:
        if held[position] is not given[position] and callee.cases[number].operands[position].is_written:
            given[position].detach().copy_(held[position])
    return number, outputs


def _readable(operand: Operand, value: Any) -> Any:
    """The library reads raw memory on the CPU, so it would miss a lazy negation."""
    if isinstance(operand.dtype, str):
        return array_calls.number_for(operand, value)
    if value.layout is not torch.strided:
        raise UsageError(f"argument {operand.label!r} has layout {value.layout}; expected a dense tensor")
    if value.is_cpu and not (value.is_neg() or value.is_conj()):
        return value
    if value.is_meta:
        raise UsageError(f"argument {operand.label!r} is on {value.device}; expected cpu")
    return value.detach().resolve_conj().resolve_neg().cpu()


def _described(operand: Operand, value: Any) -> tuple[dlpack.DLTensor, int]:
    if type(value) is np.ndarray:
        return array_calls.described(operand, value)
    if (layout := _layout(value.dtype, value.shape, value.stride())) is None:
        raise array_calls.wrong_dtype(operand, value.dtype)
    return layout, value.data_ptr()


@functools.lru_cache(array_calls.LAYOUTS_KEPT)
def _layout(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> dlpack.DLTensor | None:
    return dlpack.layout(to_plain(dtype), shape, strides)


def _adopted(result: int) -> torch.Tensor:
    return running.from_capsule(dlpack.capsule_of(result))


class _Results:
    """DLPack gives each tensor a storage of its own. PyTorch must know of those that lie in one piece of memory."""

    def __init__(self) -> None:
        self.by_owner: dict[int, list[torch.Tensor]] = {}

    def adopt(self, result: int) -> torch.Tensor:
        owner = dlpack.DLManagedTensor.from_address(result).owner
        if (tensor := _adopted(result)).numel():
            self.by_owner.setdefault(owner, []).append(tensor)
        return tensor

    def with_shared_storages(self, outputs: list[Any]) -> list[Any]:
        groups = (each for each in self.by_owner.values() if len(each) > 1)
        views = {id(tensor): view for each in groups for tensor, view in zip(each, _as_views_of_one(each))}
        return [views.get(id(each), each) for each in outputs] if views else outputs


def _as_views_of_one(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    starts = [each.data_ptr() for each in tensors]
    ends = [start + each.untyped_storage().nbytes() for start, each in zip(starts, tensors)]
    first = min(starts)
    memory = torch.from_numpy(arrays.array_at(first, np.dtype(np.uint8), (max(ends) - first,), None, tensors))
    return [
        memory[start - first : end - first].view(each.dtype).as_strided(each.shape, each.stride())
        for each, start, end in zip(tensors, starts, ends)
    ]


def through_tensors(callee: Callee, execute: Execute, given: Sequence[Any]) -> tuple[int, list[Any]]:
    """Run the executor in Python on arrays."""
    number, outputs = execute([_operand(callee, position, value) for position, value in enumerate(given)])
    return number, [array_of(each) if isinstance(each, torch.Tensor) else each for each in outputs]


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """The same memory, unless that is read-only, which no tensor can be. The array must be `arrays.is_plain`."""
    array = array if array.flags.writeable else array.copy(order="K")
    bits = array.view(arrays.numpy_dtype(to_plain(_BITS[array.itemsize])))
    if not arrays.has_plain_strides(bits):  # It is contiguous, and the odd ones lead to no element.
        bits = np.ndarray(bits.shape, bits.dtype, bits)
    return torch.from_numpy(bits).view(to_torch(arrays.element_type(array.dtype)))


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """The same memory, if that is the CPU's. A sparse tensor is made dense."""
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    return dense.view(_BITS[dense.itemsize]).numpy().view(arrays.numpy_dtype(to_plain(dense.dtype)))
