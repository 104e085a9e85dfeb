"""Autotuning: time a variant's rivals when it is first launched, on copies of its tensors, and remember the fastest."""

from __future__ import annotations

import hashlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.runtime.toolchain import Toolchain

REPEATS = 9
MARGIN = 0.98  # A rival must beat the default by more than timings wander.

Launcher = Callable[..., None]


class Clock:
    """Times work on a GPU. The tests replace it where there is none."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def card(self) -> str | None:
        """None if nothing can be timed here."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def milliseconds(self, work: Callable[[], None]) -> float:
        """L2 is cleared first. That also keeps the GPU busy while the host launches, so the launch is not timed."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.zeros(
            4 * torch.cuda.get_device_properties(self.device).L2_cache_size, dtype=torch.uint8, device=self.device
        )
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


class Tuned:
    """A launcher that calls the fastest of `candidates`. The first is the default, and `identity` keys the cache."""

    def __init__(
        self, candidates: Sequence[Launcher], identity: str, device: torch.device, toolchain: Toolchain
    ) -> None:
        self.candidates, self.identity, self.clock, self.toolchain = candidates, identity, Clock(device), toolchain
        self.chosen: Launcher | None = None

    def __call__(self, *args: Any) -> None:
        (self.chosen or self.choose(args))(*args)

    def choose(self, args: Sequence[Any]) -> Launcher:
        if (card := self.clock.card()) is None:
            self.chosen = self.candidates[0]
            return self.chosen
        key = hashlib.sha256(f"{card}\n{self.identity}".encode()).hexdigest()
        if (best := self.toolchain.recall(key)) is None:
            if self.clock.is_capturing():
                return self.candidates[0]
            try:
                times = self.times(args)
            except torch.OutOfMemoryError:  # There is no room for the copies now, and may be at a later call.
                return self.candidates[0]
            times[0] *= MARGIN
            self.toolchain.note(key, best := times.index(min(times)))
        self.chosen = self.candidates[best]
        return self.chosen

    def times(self, args: Sequence[Any]) -> list[float]:
        """Each run starts from fresh copies of the arguments, since a kernel may overwrite indices that it reads."""
        storages = {each: each.clone() for each in {x.untyped_storage() for x in args if isinstance(x, torch.Tensor)}}

        def copied(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            return x.new_empty(0).set_(storages[x.untyped_storage()], x.storage_offset(), x.shape, x.stride())

        def once(launch: Launcher) -> float:
            for source, copy in storages.items():
                copy.copy_(source)
            return self.clock.milliseconds(lambda: launch(*scratch))

        scratch = list(map(copied, args))
        return [statistics.median([once(each) for _ in range(REPEATS + 1)][1:]) for each in self.candidates]
