"""The state that the process is put in while it compiles."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that last, and each of the garbage collector's passes would walk them again."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        try:
            if gc.get_count()[0] > gc.get_threshold()[0] > 0:
                gc.collect(1)  # One pass is due. This one takes what lasts straight to the oldest generation.
        finally:
            gc.enable()


@contextmanager
def set_for_compiling() -> Iterator[None]:
    with interrupted_safely(), subnormals_kept(), collector_paused():
        yield
