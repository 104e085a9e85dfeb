"""Launch a built kernel through the CUDA driver itself, which takes neither Triton nor a C compiler."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch

from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.program.code import Code, c_type_of
from fuser.runtime.toolchain.binaries.binary import Binary
from fuser.torch_private.running import current_raw_stream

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
    pointers = [i for i, each in enumerate(code.parameters) if each.type.startswith("*")]
    numbers = [i for i, each in enumerate(code.parameters) if not each.type.startswith("*")]
    sizes = enumerate((metadata[f"{name}_size"] for name in _SCRATCH), len(code.parameters))
    scratch_bytes = {i: size for i, size in sizes if size}
    launch_kernel, success, index = driver.cuLaunchKernel, driver.CUresult.CUDA_SUCCESS, device.index

    class ArgumentTable(threading.local):
        """The driver reads them through a table of addresses before it returns, so a thread needs only one set."""

        def __init__(self) -> None:
            enter_context()
            self.cells = [each() for each in types]
            self.table = (ctypes.c_void_p * len(types))(*map(ctypes.addressof, self.cells))
            self.address = ctypes.addressof(self.table)

    arguments = ArgumentTable()

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        if not (programs := grid_x * grid_y):
            return
        cells = arguments.cells
        for i in pointers:
            if (tensor := args[i]).get_device() != index and tensor.numel():  # The fault would end the process's CUDA.
                raise UsageError(f"kernel {code.name} runs on {device}, but was given a tensor on {tensor.device}")
            cells[i].value = tensor.data_ptr()
        for i in numbers:
            cells[i].value = args[i]
        scratch = []
        for i, size in scratch_bytes.items():
            scratch.append(torch.empty(size * programs, dtype=torch.uint8, device=device))
            cells[i].value = scratch[-1].data_ptr()
        stream = current_raw_stream(device)
        outcome = launch_kernel(function, grid_x, grid_y, 1, threads, 1, 1, shared, stream, arguments.address, 0)
        if outcome[0] != success:
            checked(outcome)

    return launch
