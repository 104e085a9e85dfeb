"""A target's shared library, called through ctypes. `runtime/native/include/fuser.h` is the other side."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import numpy as np

from fuser.runtime.archive.manifest import Archive, native_member
from fuser.runtime.errors import SizeError, UnsupportedError, UsageError
from fuser.runtime.loading import dlpack
from fuser.runtime.loading.dlpack import DLManagedTensor, DLTensor

INTERFACE = 1  # the FUSER_VERSION that the structures below are of
# By `fuser_status`, from 1.
_EXCEPTIONS = UsageError, SizeError, IndexError, RuntimeError, MemoryError, UnsupportedError, ZeroDivisionError


class _CError(ctypes.Structure):
    _fields_ = ("message", c_char * 1024), ("origin", c_char * 512)

    def exception(self, status: int) -> Exception:
        error = _EXCEPTIONS[status - 1](self.message.decode(errors="replace"))
        if self.origin:
            error.add_note(self.origin.decode(errors="replace"))
        return error


class _CResult(ctypes.Structure):
    _fields_ = ("managed", DLManagedTensor), ("is_a_number", c_int32)


class _CEntry(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("operands", c_void_p),
        ("result_labels", c_void_p),
        ("operand_count", c_int32),
        ("result_count", c_int32),
        ("is_random", c_int32),
    )


class _CDescription(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("device_type", c_int32),
        ("target", c_char_p),
        ("entries", POINTER(_CEntry)),
        ("entry_count", c_int32),
        ("weight_count", c_int32),
        ("has_state", c_int32),
    )


class _CWeight(ctypes.Structure):
    _fields_ = ("data", c_void_p), ("bytes", c_int64), ("is_mapped", c_int32)


class _COptions(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("threads", c_int32),
        ("weights_path", c_char_p),
        ("weights", POINTER(_CWeight)),
        ("device", c_int32),
    )


class _CCall(ctypes.Structure):
    _fields_ = (
        ("entry", c_int32),
        ("operand_count", c_int32),
        ("operands", POINTER(DLTensor)),
        ("results", POINTER(c_void_p)),
        ("result_count", c_int32),
        ("threads", c_int32),
        ("seed", POINTER(c_int64)),
        ("stream", c_void_p),
        ("case_taken", c_int32),
    )


class NativeModel:
    """A `fuser_model`. It holds the weights that the library reads."""

    def __init__(self, archive: Archive[memoryview], target: str, gpu: int = 0) -> None:
        self.target, self.gpu = target, gpu
        try:
            self.library = library = _opened(archive.members[native_member(target)])
        except OSError as cause:
            raise UnsupportedError(f"{archive.origin}: this system cannot load its library: {cause}") from None
        described, manifest = library.fuser_describe().contents, archive.manifest
        self.entries = {
            each.name.decode(): NativeEntry(library, number, each)
            for number, each in enumerate(described.entries[: described.entry_count])
        }
        counts = {name: each.operand_count for name, each in self.entries.items()}, described.weight_count
        if counts != ({name: len(each.operands) for name, each in manifest.entries.items()}, len(manifest.weights)):
            raise UsageError(f"{archive.origin}: the file is damaged: its library is not that of its manifest")
        self.memory = [archive.tensors.get(each.key) for each in manifest.weights]
        weights = (_CWeight * len(self.memory))(*map(_weight, self.memory))
        self.handle, error = c_void_p(), _CError()
        options = _COptions(version=INTERFACE, weights=weights, device=gpu)
        if status := library.fuser_open(byref(options), byref(self.handle), byref(error)):
            raise _EXCEPTIONS[status - 1](f"{archive.origin}: {error.exception(status)}")
        _when_collected(self, library.fuser_close, self.handle, self.memory)

    @property
    def instruction_set(self) -> str:
        return self.library.fuser_instruction_set().decode()


class NativeState:
    """A `fuser_instance`."""

    def __init__(self, model: NativeModel, original: NativeState | None) -> None:
        self.library, self.handle, error = model.library, c_void_p(), _CError()
        copied = original.handle if original else None
        if status := self.library.fuser_new_instance(model.handle, copied, byref(self.handle), byref(error)):
            raise error.exception(status)
        _when_collected(self, self.library.fuser_free_instance, self.handle, model)

    def memory_of(self, weight: int, nbytes: int) -> memoryview:
        """This instance's copy of a weight that is state, for as long as the instance lives."""
        address = self.library.fuser_state(self.handle, weight) if nbytes else 0
        return memoryview((c_char * nbytes).from_address(address))


class _CallFrame:
    """All that one call hands to the library. It is used again, since making it takes longer than a small call."""

    def __init__(self, entry: NativeEntry) -> None:
        self.operands, self.results = (DLTensor * entry.operand_count)(), (c_void_p * entry.result_count)()
        self.each_operand, self.seed, self.error = list(self.operands), c_int64(), _CError()
        self.call = _CCall(entry.number, entry.operand_count, self.operands, self.results, entry.result_count)
        self.call.seed = ctypes.pointer(self.seed)
        self.arguments = byref(self.call), byref(self.error)


class NativeEntry:
    def __init__(self, library: ctypes.CDLL, number: int, described: _CEntry) -> None:
        self.number, self.operand_count, self.result_count = number, described.operand_count, described.result_count
        self.is_random = bool(described.is_random)
        self._fuser_run, self._idle = library.fuser_run, list[_CallFrame]()

    def run(
        self,
        state: NativeState,
        operands: Sequence[tuple[DLTensor, int]],
        adopt: Callable[[int], Any],
        threads: int,
        seed: int,
    ) -> tuple[int, list[Any]]:
        """The case that ran, and its outputs. ctypes releases Python's global lock meanwhile.

        An operand is a layout and an address. `adopt` makes an array or a tensor from a result's address.
        """
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _CallFrame(self)
        try:
            for position, (layout, address) in enumerate(operands):
                frame.operands[position] = layout
                frame.each_operand[position].data = address
            frame.call.threads, frame.seed.value = threads, seed
            if status := self._fuser_run(state.handle, *frame.arguments):
                raise frame.error.exception(status)
            return frame.call.case_taken, [each and _output(each, adopt) for each in frame.results[:]]
        finally:
            self._idle.append(frame)


def _output(result: int, adopt: Callable[[int], Any]) -> Any:
    return dlpack.adopted(result).item() if _CResult.from_address(result).is_a_number else adopt(result)


def _weight(memory: memoryview | None) -> _CWeight:
    if memory is None:
        return _CWeight()
    return _CWeight(np.frombuffer(memory, np.uint8).ctypes.data, memory.nbytes, _is_mapped(memory))


def _is_mapped(memory: object) -> bool:
    while isinstance(memory, memoryview | np.ndarray):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    return isinstance(memory, mmap.mmap)


def _when_collected(owner: object, free: Callable[[c_void_p], None], handle: c_void_p, needed: object) -> None:
    """`needed` lives until then. Nothing is freed at exit, when a daemon thread may still be in a call."""
    weakref.finalize(owner, lambda needed: free(handle), needed).atexit = False


@functools.cache
def _opened(image: bytes) -> ctypes.CDLL:
    """A library is never closed, since a result may outlive its model and is freed by the library's code."""
    library = _from_memory(image) or _from_a_file(image)
    library.fuser_describe.restype = POINTER(_CDescription)
    library.fuser_instruction_set.restype = c_char_p
    library.fuser_state.restype = c_void_p
    return library


_libraries = itertools.count(1)


def _from_memory(image: bytes) -> ctypes.CDLL | None:
    """This needs no disk that can be written, and a container may have none."""
    with contextlib.suppress(AttributeError, OSError), open(os.memfd_create("fuser"), "wb") as file:
        file.write(image)
        file.flush()
        # The loader would take a path that it has seen before for the same library. So each is spelled differently.
        detour = f"{next(_libraries):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    return None


def _from_a_file(image: bytes) -> ctypes.CDLL:
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="fuser-", suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)
