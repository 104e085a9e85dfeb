"""Launch through a driver that has been put in place of Triton's own, such as a simulator."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.runtime.driver import driver as _drivers

from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary
from fuser.runtime.toolchain.triton.adapter.language import signature_of


def replaced_driver() -> Any:
    """The active driver if it is not Triton's own, as a simulator's is not. Otherwise None."""
    driver = _drivers._active
    return None if driver is None or type(driver).__module__.startswith("triton.") else driver


def load_kernel(driver: Any, code: Code, binary: Binary) -> Callable[..., None]:
    """`launch(grid_x, grid_y, *args)` through a Triton driver, on the device that is its current one now."""
    device = driver.get_current_device()
    metadata = SimpleNamespace(**binary.metadata, asm={"ptx": binary.ptx, "ttgir": binary.ttgir})
    run = driver.launcher_cls(SimpleNamespace(signature=signature_of(code), constants={}), metadata)
    _, function, *_ = driver.utils.load_binary(binary.name, binary.image, metadata.shared, device)
    packed, current_stream = (metadata.num_warps, metadata.num_ctas, metadata.shared), driver.get_current_stream

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        run(grid_x, grid_y, 1, current_stream(device), function, packed, None, None, None, *args)

    return launch
