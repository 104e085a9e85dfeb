"""Everything that the executor asks of a GPU. The tests replace it with a fake device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from fuser.torch_private.running import release_failed_capture

_capturing = threading.Lock()  # A capture begins by synchronising the device, which would break another.
_failed: list[torch.cuda.CUDAGraph] = []  # empty graphs to which PyTorch's allocator of pinned memory still points


@functools.cache
def _side_stream(caller: torch.cuda.Stream, name: str, priority: int) -> torch.cuda.Stream:
    """Callers on different streams get different side streams, so that neither waits for the other's work."""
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
        """Once the tensor is freed, its memory is not reused until `stream` has finished the work queued by then."""
        tensor.record_stream(stream)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record `work` without doing it. Returns the way to replay it, and its result."""
        graph, pool, caller = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), self.current_stream()
        # Graphs of one stream may share a cuBLAS workspace, so those that may run at once get different streams.
        stream = _side_stream(caller, "CUDA graphs", 0)
        with _capturing, torch.cuda.stream(stream):  # After a failure, PyTorch would stay on it.
            _start_afresh(stream)
            try:
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    result = work()
            except BaseException:
                if release_failed_capture(graph, pool):
                    _failed.append(graph)
                _start_afresh(stream)
                raise
        return graph.replay, result


def _start_afresh(stream: torch.cuda.Stream) -> None:
    """Capture a trivial graph on the stream, and drop it. This works around two things in PyTorch.

    PyTorch keeps a cuBLAS workspace for each stream, and 2.14 frees it when any graph of that stream is destroyed, even
    if another graph still uses it. After this function there is no workspace, so the next graph allocates one in its
    own memory, which lives as long as that graph does.

    In 2.11, a failed capture leaves the random number generator unusable until another capture has ended.
    """
    cell = torch.empty(1, device=stream.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        cell.zero_()  # PyTorch warns of an empty graph.
