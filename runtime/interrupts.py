"""Delay Ctrl-C during the moments in which it would do lasting harm.

An import that is cut short leaves its registrations behind, and fails when it is tried again. A context manager that is
cut short leaves one of PyTorch's modes on. Either would break every later compilation in the process.
"""

from __future__ import annotations

import _thread
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

RETRY_SECONDS = 0.02
_UNBROKEN = ("_find_and_load", "__enter__", "__exit__")  # the first is `importlib`'s


def _unbroken(frame: FrameType | None) -> set[FrameType]:
    """The frames on the stack that must not be interrupted."""
    return {each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name in _UNBROKEN}


class _Handler:
    """Passes SIGINT on to the previous handler if that is safe, and otherwise raises it again a moment later."""

    def __init__(self, theirs: Any) -> None:
        self.theirs, self.outer = theirs, _unbroken(inspect.currentframe())  # The caller may be an import itself.
        self.retry: threading.Timer | None = None
        self.is_closing = False
        self.was_interrupted = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.retry:
            self.retry.cancel()
        if self.is_closing or _unbroken(frame) - self.outer:
            self.retry = threading.Timer(RETRY_SECONDS, _thread.interrupt_main)
            if not self.is_closing:
                self.retry.start()
        else:
            self.retry = None
            try:
                self.theirs(number, frame)
            except KeyboardInterrupt:
                self.was_interrupted = True
                raise


@contextmanager
def interrupted_safely() -> Iterator[None]:
    """Does nothing outside the main thread, which is the only one that gets signals."""
    theirs = signal.getsignal(signal.SIGINT)
    if (
        threading.current_thread() is not threading.main_thread()
        or isinstance(theirs, _Handler)
        or not callable(theirs)
    ):
        yield
        return
    signal.signal(signal.SIGINT, handler := _Handler(theirs))
    try:
        yield
        if handler.was_interrupted:  # Something swallowed it, as Dynamo's guards and Python's `__del__` do.
            raise KeyboardInterrupt
    finally:
        handler.is_closing = True
        if (retry := handler.retry) and retry.is_alive():
            retry.cancel()
            retry.join()
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, theirs)
        if handler.retry:
            theirs(signal.SIGINT, None)
