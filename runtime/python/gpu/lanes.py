"""The streams, pooled tasks and collectives of one run of a block. Most blocks need none, and make no `Lanes`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

import torch

from fuser.runtime.plan.tasks import COMPUTE
from fuser.runtime.python.gpu.devices import Cuda
from fuser.torch_private.running import dense_parts

WORKERS = 4


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(WORKERS, thread_name_prefix="fuser-host")


os.register_at_fork(after_in_child=_pool.cache_clear)


def _in_worker(work: Callable[[], Any], is_inference: bool) -> Any:
    with torch.inference_mode(is_inference), torch.no_grad():
        return work()


class Lanes:
    def __init__(self, accelerator: Cuda, side_streams: Mapping[str, int] | None) -> None:
        """`side_streams` has the priority of each, or is None for a block with no events."""
        self.accelerator = accelerator
        self.streams: dict[str, Any] = {}
        if side_streams is not None:
            caller = self.streams[COMPUTE] = self.stream = accelerator.current_stream()
            self.streams |= {name: accelerator.side_stream(caller, name, rank) for name, rank in side_streams.items()}
        self.pooled: dict[int, futures.Future[Any]] = {}
        self.unwaited: dict[str, torch.Tensor] = {}  # the results of collectives that have started

    def use(self, name: str) -> None:
        self.stream = self.streams[name]
        self.accelerator.use(self.stream)

    def share(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Tensor) and value.device.type == self.accelerator.device_type:
                for part in dense_parts(value):
                    self.accelerator.share(part, self.stream)

    def submit(self, number: int, work: Callable[[], Any]) -> None:
        try:
            self.pooled[number] = _pool().submit(_in_worker, work, torch.is_inference_mode_enabled())
        except RuntimeError:  # The pool closes when the main thread ends, and other threads may go on.
            self.pooled[number] = futures.Future()
            self.pooled[number].set_result(work())

    def join(self, number: int) -> Any:
        return self.pooled.pop(number).result()

    def __enter__(self) -> Lanes:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an error, wait for all that is still running, and put the caller back on its stream.

        A run that ends normally has done both already.
        """
        if kind is None:
            return
        if self.streams:
            self.use(COMPUTE)
            for stream in list(self.streams.values())[1:]:
                self.stream.wait_stream(stream)
        futures.wait(self.pooled.values())
        if issubclass(kind, Exception):  # Ctrl-C must not wait for another rank.
            for tensor in self.unwaited.values():
                torch.ops._c10d_functional.wait_tensor(tensor)
        self.pooled.clear()
        self.unwaited.clear()
