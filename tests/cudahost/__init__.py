"""What a script or a test can ask of the mock of CUDA. `run.py` loads the mock; see README.md."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

COUNTERS = (
    *("driver_launches", "large_copies", "synchronisations", "replays", "lost_workspaces"),
    *("blocks", "allocations", "modules", "modules_from_ptx", "early_frees"),
)
RUN = sys.executable, str(Path(__file__).resolve().with_name("run.py"))  # followed by a command


def is_loaded() -> bool:
    """If so, no value on the device means anything."""
    return hasattr(ctypes.CDLL(None), "mock_replays")


def can_load() -> bool:
    import torch

    return sys.platform == "linux" and (torch.version.cuda or "").startswith("13.")


def avoid_cudnn() -> None:
    import torch

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def forget_values() -> None:
    """No kernel writes, so an op would read its status from what an earlier tensor left behind."""
    ctypes.CDLL(None).mock_forget_values()


def mock(name: str) -> ctypes.c_long:
    """One of the variables at the top of mock.c."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"mock_{name}")


@contextmanager
def setting(**values: int) -> Iterator[None]:
    """Have the driver answer as for another machine."""
    before = {name: mock(name).value for name in values}
    try:
        for name, value in values.items():
            mock(name).value = value
        yield
    finally:
        for name, value in before.items():
            mock(name).value = value


@contextmanager
def counting() -> Iterator[SimpleNamespace]:
    """After the block, by how much each counter rose in it."""
    before, seen = {name: mock(name).value for name in COUNTERS}, SimpleNamespace()
    yield seen
    vars(seen).update({name: mock(name).value - before[name] for name in COUNTERS})
