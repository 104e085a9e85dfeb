"""The "sm_XX" targets: Triton source, built with no GPU and launched through the CUDA driver.

Triton's own driver is never started, since it runs a C compiler: once for itself, and in Triton 3.6 for each new
signature too. A driver that has been put in its place, such as a simulator, gets the launches instead.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary, BuildError
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.runtime.toolchain.triton import cuda_launcher
from fuser.runtime.toolchain.triton.optional_triton import has_triton, require_triton
from fuser.torch_private.running import current_gpu

EXTENSION = ".py"


@dataclass(frozen=True)
class Gpu:
    target: str  # such as "sm_90"
    torch_device_type: str  # where its tensors live
    multiprocessors: int
    shared_bytes: int  # the most that one program can have


def active_gpu() -> Gpu | None:
    """The current device, if it is an NVIDIA GPU and there is Triton to build for it."""
    if not has_triton():
        return None
    from fuser.runtime.toolchain.triton.adapter import drivers

    if (driver := drivers.replaced_driver()) is None:
        return _real_gpu(torch.cuda.current_device()) if torch.cuda.is_available() and not torch.version.hip else None
    if (target := driver.get_current_target()).backend != "cuda":
        return None
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Gpu(
        f"sm_{target.arch}",
        driver.get_active_torch_device().type,
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
    )


@functools.cache
def _real_gpu(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)  # PyTorch's type stub lacks the limit on shared memory.
    return Gpu(f"sm_{card.major}{card.minor}", "cuda", card.multi_processor_count, card.shared_memory_per_block_optin)


def resources(binary: Binary) -> tuple[int, int]:
    """Registers per thread, and bytes of spill stores. A stack that libdevice uses as scratch is not a spill."""
    require_triton(binary.target)
    from fuser.runtime.toolchain.triton.adapter import compiling

    report = compiling.assembler_report(binary)
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    return registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def fingerprint(code: Code) -> object:
    require_triton(code.target)
    from fuser.runtime.toolchain.triton.adapter import compiling

    return compiling.fingerprint(code)


def build(code: Code, path: Path) -> Binary:
    from fuser.runtime.toolchain.triton.adapter import compiling

    if compiling.always_interprets():
        raise UnsupportedError(
            f"Triton cannot compile for {code.target} while TRITON_INTERPRET is set. "
            'Unset it, or use target="interpreter".'
        )
    try:
        return compiling.compile_kernel(code)
    except Exception as error:
        raise BuildError(code.name, path, _with_causes(error)) from error


def load(code: Code, binary: Binary, cache: DiskCache, exact: bool = True) -> Callable[..., None]:
    """Touches no driver: a device gets the module at its first launch, and keeps it.

    Without `exact`, the caller has found that the binary serves the GPU, though it may have been built for another.
    """
    from fuser.runtime.toolchain.triton.adapter import drivers

    replaced_driver, count = drivers.replaced_driver, len(code.parameters)
    loaded: dict[object, Callable[..., None]] = {}  # by device, and for a replaced driver by its kind too

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        if len(args) != count:  # A launcher would read past the end.
            raise TypeError(f"kernel {code.name} takes {count} arguments after the grid, but got {len(args)}")
        driver = replaced_driver()
        place = current_gpu() if driver is None else (type(driver), driver.get_current_device())
        if (run := loaded.get(place)) is None:
            run = loaded[place] = load_here(driver)
        run(grid_x, grid_y, *args)

    def load_here(driver: Any) -> Callable[..., None]:
        gpu = active_gpu()
        if gpu is None or (exact and gpu.target != binary.target):
            raise _wrong_gpu(binary, gpu)
        if binary.metadata["shared"] > gpu.shared_bytes:
            raise UnsupportedError(
                f"kernel {binary.name} needs {binary.metadata['shared']} bytes of shared memory, "
                f"but this GPU has {gpu.shared_bytes}."
            )
        if driver is not None:
            return drivers.load_kernel(driver, code, binary)
        return cuda_launcher.load(code, binary, torch.device("cuda", torch.cuda.current_device()), from_ptx=False)

    return launch


def _wrong_gpu(binary: Binary, gpu: Gpu | None) -> UnsupportedError:
    if gpu is None:
        found, advice = "there is no NVIDIA GPU here", 'target="cpu" or target="interpreter"'
    else:
        found, advice = f"the current GPU is {gpu.target}", f'target="{gpu.target}" or target="auto"'
    return UnsupportedError(f"kernel {binary.name} was built for {binary.target}, but {found}. Use {advice}.")


def _with_causes(error: BaseException) -> str:
    """Triton's outer error shows only the call; the reason is at the end of the chain."""
    message = f"{type(error).__name__}: {error}"
    return f"{message}\n{_with_causes(error.__cause__)}" if error.__cause__ else message
