"""An archive on the device that it is to run on, with an executor for each case."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.archive.manifest import Archive
from fuser.runtime.python.loading import weights
from fuser.runtime.python.loading.binding import Bound, bind
from fuser.runtime.python.loading.placement import place


class PlacedProgram:
    def __init__(
        self,
        archive: Archive[memoryview],
        target: str | None,
        device: torch.device | str | int | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.archive, self.settings = weights.as_tensors(archive), settings
        self.placement = place(self.archive, target, device)
        self._files = {each.obj for each in archive.tensors.values() if isinstance(each.obj, mmap.mmap)}
        self._bound: Mapping[str, Bound] = {}
        self._binding = threading.Lock()

    def bound(self) -> Mapping[str, Bound]:
        """A weight that has been folded, or copied to a GPU, is not read again. So the mapped pages are given back."""
        with self._binding:
            if not self._bound:
                self._bound = bind(self.archive, self.placement, self.settings)
                for pages in self._files:
                    with contextlib.suppress(OSError):  # They may be locked in memory.
                        pages.madvise(mmap.MADV_DONTNEED)
        return self._bound

    def new_state(self, original: Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
        if original is None:
            return weights.placed(self.archive, self.placement.device, state=True)
        with torch.inference_mode(False):
            return {name: each.clone() for name, each in original.items()}

    def state_over(self, memory_of: Callable[[int, int], memoryview]) -> dict[str, torch.Tensor]:
        """State in memory that something else owns. `memory_of` is given a weight's number and its bytes."""
        with torch.inference_mode(False):
            return {
                each.names[0]: weights.in_models_order(weights.over(memory_of(number, each.nbytes), each), each)
                for number, each in enumerate(self.archive.manifest.weights)
                if each.is_state
            }

    def run(self, name: str, state: Mapping[str, torch.Tensor], operands: Sequence[Any]) -> tuple[int, list[Any]]:
        """The number of the case that ran, and its outputs."""
        bound = (self._bound or self.bound())[name]
        case = bound.choose(operands)
        entry = self.archive.manifest.entries[name].cases[case]
        names = entry.weights if state else ()
        if self.placement.device.type == "cuda":
            operands = [
                value if each.is_written else self._moved(value) for each, value in zip(entry.operands, operands)
            ]
        # Kernels ignore autocast and autograd, so the unfused ops must too.
        with torch.no_grad(), torch.autocast(self.placement.device.type, enabled=False):
            return case, bound.executors[case].consume([*operands, *(state[each] for each in names if each in state)])

    def _moved(self, operand: Any) -> Any:
        """The executor would move a tensor from the host too, but it would wait, and could replay no CUDA graph."""
        if not (type(operand) is torch.Tensor and operand.is_cpu and operand.layout is torch.strided):
            return operand
        # The driver has read memory that is not pinned by the time that it returns.
        return operand.detach().to(self.placement.device, non_blocking=not operand.is_pinned())
