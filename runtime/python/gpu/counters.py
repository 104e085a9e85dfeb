"""The counters by which the programs (thread blocks) of a launch learn which of them is the last to finish.

That last program resets its counter, so the counters are zero between launches. Launches that cannot overlap can
therefore share them, and there is one set for each thread and stream. A CUDA graph may be replayed on any stream, and
so has a set of its own.
"""

from __future__ import annotations

import threading

import torch

from fuser.runtime.python.gpu.devices import Cuda

MOST = 1 << 16  # in one launch
_CUDA = Cuda()


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[object, torch.Tensor] = {}


_known = _OfThread()


def current(device: torch.device, count: int) -> torch.Tensor:
    on_gpu = device.type == _CUDA.device_type
    if on_gpu and _CUDA.is_capturing():
        return torch.zeros(count, dtype=torch.int32, device=device)
    key = _CUDA.current_stream() if on_gpu else device
    if (found := _known.by_stream.get(key)) is None:
        found = _known.by_stream[key] = torch.zeros(MOST, dtype=torch.int32, device=device)
    return found


def forget() -> None:
    """Drop this thread's counters. After an error, Triton's interpreter may have left them nonzero."""
    _known.by_stream.clear()
