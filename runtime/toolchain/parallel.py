"""Runs jobs side by side, and returns only when none is running.

Threads are enough, since the time goes to LLVM and to subprocesses, outside the GIL. Unlike processes, they need no
`__main__` guard and work in a daemon process.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_BAR_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


@contextmanager
def _progress(label: str, total: int, delay: float) -> Iterator[Callable[[int], object]]:
    """Yields the function that counts finished jobs. Off a terminal it shows nothing, and tqdm is not needed."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda finished: None
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor is a thread that would outlive the bar

    Bar.set_lock(threading.RLock())  # the default is a multiprocessing lock, which can start a tracker process
    with Bar(desc=label, total=total, delay=delay, miniters=0, leave=False) as bar:
        yield bar.update


def counted(items: Collection[T], label: str) -> Iterator[T]:
    """For a few long steps in this thread. The bar is shown at once, since it moves only between them."""
    with _progress(label, len(items), delay=0) as count:
        for item in items:
            yield item
            count(1)


@contextmanager
def running(jobs: Sequence[Callable[[], T]], workers: int, label: str) -> Iterator[Sequence[Future[T]]]:
    """The jobs run beside the body. Its end waits for them, and raises the first failure in job order."""
    pool = ThreadPoolExecutor(workers, thread_name_prefix="fuser")
    try:
        futures = [pool.submit(job) for job in jobs]
        yield futures
        pending = set(futures)
        with _progress(label, len(jobs), _BAR_DELAY_SECONDS) as count:
            while pending:
                done, pending = wait(pending, _REDRAW_SECONDS, FIRST_EXCEPTION)
                if any(future.exception() is not None for future in done):
                    break
                count(len(done))
    finally:
        pool.shutdown(cancel_futures=True)
    for future in futures:  # Jobs start in order, so every cancelled one comes after the failure.
        future.result()


def run_parallel(jobs: Sequence[Callable[[], T]], workers: int, label: str) -> list[T]:
    """The results in job order."""
    with running(jobs, workers, label) as futures:
        pass
    return [future.result() for future in futures]
