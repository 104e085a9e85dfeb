"""The "interpreter" target: a GPU kernel's source, run one program at a time on NumPy arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuser.runtime.errors import FuserError
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary, BuildError
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.runtime.toolchain.triton.optional_triton import require_triton

EXTENSION = ".py"


class DeviceAssertError(FuserError, RuntimeError):
    """A `tl.device_assert` failed. The message is the kernel's own."""


def fingerprint(code: Code) -> object:
    require_triton(code.target)
    return None


def build(code: Code, path: Path) -> Binary:
    """There is nothing to compile, but the source must at least define its kernel."""
    from fuser.runtime.toolchain.triton.adapter import interpreting

    try:
        interpreting.interpreted_kernel(code, path)
    except Exception as error:
        raise BuildError(code.name, path, f"{type(error).__name__}: {error}") from error
    return Binary(code.name, code.target, code.source.encode())


def load(code: Code, binary: Binary, cache: DiskCache) -> Callable[..., None]:
    from fuser.runtime.toolchain.triton.adapter import interpreting

    kernel = interpreting.interpreted_kernel(code, cache.file(code.name, EXTENSION, binary.image))

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        with (
            _on_host(args) as values,
            interpreting.interpreting(grid_x, grid_y, _check if code.asserts else None) as enter_program,
            np.errstate(all="ignore"),
        ):
            scalars = [
                interpreting.scalar(value, each.type) for value, each in zip(values, code.parameters, strict=True)
            ]
            for y, x in itertools.product(range(grid_y), range(grid_x)):
                enter_program(x, y, 0)
                kernel(*scalars)

    return launch


def _check(holds: np.ndarray, message: str) -> None:
    if not holds.all():
        raise DeviceAssertError(message)


@contextmanager
def _on_host(args: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments with addresses for tensors. Another device's storages are copied whole, which keeps aliasing."""
    copies: dict[int, tuple[torch.UntypedStorage, Any]] = {}

    def address(tensor: torch.Tensor) -> int:
        if tensor.is_cpu:
            return tensor.data_ptr()
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = storage, storage.cpu()
        return copies[storage.data_ptr()][1].data_ptr() + int(tensor.storage_offset()) * tensor.element_size()

    yield [address(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    for storage, copy in copies.values():
        storage.copy_(copy)
