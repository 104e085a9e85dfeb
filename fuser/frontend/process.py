"""The state that the process is put in while it compiles."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fuser.runtime.interrupts import interrupted_safely


@contextmanager
def subnormals_kept() -> Iterator[None]:
    """Undo `torch.set_flush_denormal(True)` for a while.

    It affects Python's own arithmetic too, so a tiny constant would be compiled into the program as zero.
    """
    is_flushing = sys.float_info.min / 2 == 0
    try:
        if is_flushing:
            torch.set_flush_denormal(False)
        yield
    finally:
        if is_flushing:
            torch.set_flush_denormal(True)


@contextmanager
def set_for_compiling() -> Iterator[None]:
    with interrupted_safely(), subnormals_kept(), ExitStack() as restore:
        if gc.isenabled():  # Compiling makes many long-lived objects, which each full collection would walk.
            restore.callback(gc.enable)
            gc.disable()
        yield
