"""All that the executor asks of an asynchronous device. The tests stand in for it where there is no GPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_capturing = threading.Lock()  # A capture begins by synchronising the device, which would break another.


@functools.cache
def _side_stream(caller: torch.cuda.Stream, name: str, priority: int) -> torch.cuda.Stream:
    """Callers on different streams get different ones, so that neither waits for the other or joins its capture."""
    return torch.cuda.Stream(caller.device, priority)


class Cuda:
    """A stream has `record_event`, `wait_event` and `wait_stream`, and an event has `synchronize`."""

    device_type = "cuda"

    def on(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.cuda.device(device.index)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream()

    def side_stream(self, caller: Any, name: str, priority: int) -> Any:
        return _side_stream(caller, name, priority)

    def use(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def share(self, tensor: torch.Tensor, stream: Any) -> None:
        """Once freed, its memory is not given out again until `stream` is done with what it had been given by then."""
        tensor.record_stream(stream)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record `work` without doing it. Returns the way to replay it, and its result."""
        graph = torch.cuda.CUDAGraph()
        caller = self.current_stream()
        stream = _side_stream(torch.cuda.default_stream(), "CUDA graphs", 0)
        try:
            with _capturing, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = work()
        finally:
            self.use(caller)  # PyTorch does not after a capture that has failed.
        return graph.replay, result
