"""Have ptxsim run what an exported library launches, on the values that the mock holds for the device."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from ptxsim.binary import Binary
from ptxsim.gpu import Gpu

from fuser.runtime.archive.manifest import Archive, kernel_member
from fuser.runtime.native.strided_copy import strided_copy
from fuser.runtime.toolchain import Toolchain

_LAUNCH_FAILED = 719
_PARAMETER = re.compile(r"\.param \.([a-z])(\d+)( \.ptr)?")


class _CKernel(ctypes.Structure):
    _fields_ = ("name", c_char_p), ("most_shared_bytes", c_int)


_Simulator = ctypes.CFUNCTYPE(c_int, POINTER(_CKernel), POINTER(c_uint), c_uint, c_uint, POINTER(c_void_p))


def on_the_host(address: int | None) -> torch.Tensor | None:
    """The bytes from a device's address on. Their storage is the whole allocation, so ptxsim checks its bounds."""
    start, offset, find = c_void_p(), c_size_t(), ctypes.CDLL(None).mock_allocation_at
    find.restype = c_size_t
    if not (size := find(c_void_p(address), byref(start), byref(offset))):
        return None
    return torch.frombuffer((ctypes.c_char * size).from_address(start.value), dtype=torch.uint8)[offset.value :]


def _binaries(archive: Archive[Any], target: str) -> dict[str, tuple[bytes, str, Mapping[str, int]]]:
    copy = Toolchain().build(strided_copy(target))
    found = {copy.name: (copy.image, copy.ptx, copy.metadata)}
    for name, metadata in archive.manifest.targets[target].kernels.items():
        cubin, ptx = (archive.members[kernel_member(target, name, each)] for each in ("cubin", "ptx"))
        found[name] = cubin, ptx.decode(), metadata
    return found


def _arguments(ptx: str, cells: Any) -> list[tuple[str, str, Any]]:
    """As the PTX declares them. An address that a kernel takes as an integer, to report a failure, counts too."""
    found = []
    for place, (_, bits, is_pointer) in enumerate(_PARAMETER.findall(ptx[ptx.index(".entry") :].partition(")")[0])):
        value = int.from_bytes(ctypes.string_at(cells[place], int(bits) // 8), "little")
        if bits == "64" and (memory := on_the_host(value)) is not None:
            found.append((str(place), "*u8", memory))
        else:  # An address that is not the device's is one that nothing may read.
            found.append((str(place), "*u8", None) if is_pointer else (str(place), f"u{bits}", value))
    return found


@contextmanager
def simulating(archive: Archive[Any], target: str = "sm_90") -> Iterator[Gpu]:
    """A fault makes the launch fail, and is raised at the end."""
    gpu, built = Gpu(int(target.removeprefix("sm_")), False, True, 2_000_000), _binaries(archive, target)
    loaded: dict[str, Binary] = {}
    faults: list[Exception] = []

    @_Simulator
    def launch(kernel: Any, grid: Any, threads: int, shared: int, cells: Any) -> int:
        try:
            cubin, ptx, fields = built[name := kernel.contents.name.decode()]
            assert (threads, shared) == (32 * fields["num_warps"], fields["shared"])
            assert shared <= kernel.contents.most_shared_bytes
            binary = loaded[name] = loaded.get(name) or Binary(name, cubin)
            metadata = SimpleNamespace(**fields, asm={"ptx": ptx}, hash=None)
            gpu.launch(binary, metadata, tuple(grid[:3]), _arguments(ptx, cells))
        except Exception as fault:
            faults.append(fault)
            return _LAUNCH_FAILED
        return 0

    hook = c_void_p.in_dll(ctypes.CDLL(None), "mock_simulator")
    hook.value = ctypes.cast(launch, c_void_p).value
    try:
        yield gpu
    finally:
        hook.value = None
        if faults:
            raise faults[0]
