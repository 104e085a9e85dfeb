"""The "sm_XX" targets: Triton source, built with no GPU and launched through the active Triton driver."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.code import Code
from runtime.errors import UnsupportedError
from runtime.toolchain.binary import Binary, BuildError
from runtime.toolchain.cache import DiskCache
from runtime.toolchain.optional_triton import has_triton, require_triton

EXTENSION = ".py"


@dataclass(frozen=True)
class Gpu:
    target: str  # such as "sm_90"
    torch_device_type: str  # where its tensors live
    multiprocessors: int
    shared_bytes: int  # the most that one program can have


_gpus: dict[tuple[type, int], Gpu] = {}  # by kind of driver and device; reading the properties takes milliseconds


def active_gpu() -> Gpu | None:
    """The current device of the active Triton driver, if that is an NVIDIA GPU."""
    if not has_triton():
        return None
    from runtime.toolchain import triton_adapter

    driver = triton_adapter.active_driver()
    if driver is None:
        return None
    device = driver.get_current_device()
    if (type(driver), device) not in _gpus:
        target = driver.get_current_target()
        if target.backend != "cuda":
            return None
        properties = driver.utils.get_device_properties(device)
        _gpus[type(driver), device] = Gpu(
            f"sm_{target.arch}",
            driver.get_active_torch_device().type,
            properties["multiprocessor_count"],
            properties["max_shared_mem"],
        )
    return _gpus[type(driver), device]


def resources(binary: Binary) -> tuple[int, int]:
    """Registers per thread, and bytes of spill stores. A stack that libdevice uses as scratch is not a spill."""
    require_triton(binary.target)
    from runtime.toolchain import triton_adapter

    report = triton_adapter.assembler_report(binary)
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)))
    return registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def fingerprint(code: Code) -> object:
    require_triton(code.target)
    from runtime.toolchain import triton_adapter

    return triton_adapter.fingerprint(code)


def build(code: Code, path: Path) -> Binary:
    from runtime.toolchain import triton_adapter

    if triton_adapter.always_interprets():
        raise UnsupportedError(
            f"Triton cannot compile for {code.target} while TRITON_INTERPRET is set. "
            'Unset it, or use target="interpreter".'
        )
    try:
        return triton_adapter.compile_kernel(code)
    except Exception as error:
        raise BuildError(code.name, path, _with_causes(error)) from error


def load(code: Code, binary: Binary, cache: DiskCache, exact: bool = True) -> Callable[..., None]:
    """Touches no driver: a device gets the module at its first launch, and keeps it.

    Without `exact`, the caller has found that the binary serves the GPU, though it may have been built for another.
    """
    from runtime.toolchain import triton_adapter

    active_driver, count = triton_adapter.active_driver, len(code.parameters)
    loaded: dict[tuple[type, int], tuple[Callable[..., None], int, tuple[int, int, int]]] = {}

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        if len(args) != count:  # Triton's launcher would read past the end
            raise TypeError(f"kernel {code.name} takes {count} arguments after the grid, but got {len(args)}")
        driver = active_driver()
        if driver is None:
            raise _wrong_gpu(binary, None)
        device = driver.get_current_device()
        try:
            run, function, packed = loaded[type(driver), device]
        except KeyError:
            run, function, packed = loaded[type(driver), device] = load_on(driver, device)
        run(grid_x, grid_y, 1, driver.get_current_stream(device), function, packed, None, None, None, *args)

    def load_on(driver: Any, device: int) -> tuple[Callable[..., None], int, tuple[int, int, int]]:
        gpu = active_gpu()
        if gpu is None or (exact and gpu.target != binary.target):
            raise _wrong_gpu(binary, gpu) from None
        if binary.metadata["shared"] > gpu.shared_bytes:
            raise UnsupportedError(
                f"kernel {binary.name} needs {binary.metadata['shared']} bytes of shared memory, "
                f"but this GPU has {gpu.shared_bytes}."
            ) from None
        return triton_adapter.load_kernel(driver, device, code, binary)

    return launch


def _wrong_gpu(binary: Binary, gpu: Gpu | None) -> UnsupportedError:
    if gpu is None:
        found, advice = "Triton finds no NVIDIA GPU here", 'target="cpu" or target="interpreter"'
    else:
        found, advice = f"the current GPU is {gpu.target}", f'target="{gpu.target}" or target="auto"'
    return UnsupportedError(f"kernel {binary.name} was built for {binary.target}, but {found}. Use {advice}.")


def _with_causes(error: BaseException) -> str:
    """Triton's outer error shows only the call; the reason is at the end of the chain."""
    message = f"{type(error).__name__}: {error}"
    return f"{message}\n{_with_causes(error.__cause__)}" if error.__cause__ else message
