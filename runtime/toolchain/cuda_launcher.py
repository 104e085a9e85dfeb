"""Launch a built kernel through the CUDA driver itself, which takes neither Triton nor a C compiler."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch

from runtime.code import Code, c_type_of
from runtime.errors import UnsupportedError
from runtime.toolchain.binary import Binary
from runtime.torch_private import current_raw_stream

_SCRATCH = ("global_scratch", "profile_scratch")  # Triton gives every kernel these two pointers after its own.
_DEFAULT_SHARED_BYTES = 48 << 10


def load(code: Code, binary: Binary, device: torch.device, from_ptx: bool) -> Callable[..., None]:
    """`launch(grid_x, grid_y, *args)`, with tensors for pointers, on the current stream of `device`."""
    from cuda.bindings import driver

    def checked(outcome: tuple[Any, ...]) -> Any:
        if outcome[0] != driver.CUresult.CUDA_SUCCESS:
            raise UnsupportedError(f"the CUDA driver cannot run kernel {code.name} on {device}: {outcome[0].name}")
        return outcome[-1]

    def enter_context() -> None:
        """A thread that has only taken memory from PyTorch's pool has no context yet."""
        if not int(checked(driver.cuCtxGetCurrent())):
            context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
            checked(driver.cuCtxSetCurrent(context))

    enter_context()
    metadata, image = binary.metadata, binary.ptx.encode() + b"\0" if from_ptx else binary.image
    threads, shared = 32 * metadata["num_warps"], metadata["shared"]
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(image)), binary.name.encode()))
    if shared > _DEFAULT_SHARED_BYTES:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, shared))

    types = [*(c_type_of(each.type) for each in code.parameters), *(ctypes.c_void_p for _ in _SCRATCH)]
    is_pointer = [each is ctypes.c_void_p for each in types]
    scratch_bytes = [metadata[f"{name}_size"] for name in _SCRATCH]

    class Arguments(threading.local):
        """The driver reads them through a table of addresses before it returns, so a thread needs only one set."""

        def __init__(self) -> None:
            enter_context()
            self.cells = [each() for each in types]
            self.table = (ctypes.c_void_p * len(types))(*map(ctypes.addressof, self.cells))

    arguments = Arguments()

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        if not (programs := grid_x * grid_y):
            return
        scratch = [torch.empty(n * programs, dtype=torch.uint8, device=device) if n else None for n in scratch_bytes]
        for cell, pointer, value in zip(arguments.cells, is_pointer, (*args, *scratch), strict=True):
            cell.value = value.data_ptr() if pointer and value is not None else value
        stream, table = current_raw_stream(device), ctypes.addressof(arguments.table)
        checked(driver.cuLaunchKernel(function, grid_x, grid_y, 1, threads, 1, 1, shared, stream, table, 0))

    return launch
