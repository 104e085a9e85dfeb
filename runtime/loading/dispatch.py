"""Send each call to an executor: the one in C if the file can run without PyTorch, and otherwise the one in Python."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from fuser.runtime.archive.manifest import Archive, Entry, obstacles_of
from fuser.runtime.archive.trees import fits
from fuser.runtime.errors import FuserError, UnsupportedError, UsageError, unknown_here
from fuser.runtime.loading import array_calls, effects, gpus, optional_torch, weights
from fuser.runtime.loading.callees import Callee, Execute
from fuser.runtime.loading.library import INTERFACE, NativeModel, NativeState
from fuser.runtime.program.values import HOST

T = TypeVar("T")
InstanceState: TypeAlias = NativeState | dict[str, Any]  # The executor in Python has a tensor for each name.


class Once(Generic[T]):
    """A value that is made when it is first asked for, by one thread."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock, self._made = make, threading.Lock(), list[T]()

    @property
    def is_made(self) -> bool:
        return bool(self._made)

    def forget(self) -> None:
        """The next call makes it again. No thread may be calling meanwhile."""
        self._made = []

    def __call__(self) -> T:
        if not self._made:
            with self._lock:
                self._made = self._made or [self._make()]
        return self._made[0]


class Dispatcher:
    """What all instances of a program share. Nothing is opened until it is needed, since it may not run here.

    `settings` replace the executor's options that the programs were saved with.
    """

    def __init__(self, archive: Archive[memoryview], target: str | None, device: Any, settings: Mapping[str, Any]):
        self.archive = archive
        self.callees = {name: Callee(archive.manifest, name) for name in archive.manifest.entries}
        # These close over no `self`, so that the weights are freed as soon as the last instance goes.
        self.placed = placed = Once(partial(optional_torch.placed, archive, target, device, settings))
        self.is_in_c = is_in_c = Once(partial(_runs_in_c, archive, target, device, settings, placed))
        self.on_gpu = on_gpu = Once(partial(gpus.without_pytorch, archive, target, device, partial(_opened, archive)))
        self.native = Once(lambda: on_gpu() or (_opened(archive, "cpu") if is_in_c() else None))

    @property
    def target(self) -> str:
        if model := self.on_gpu():
            return model.target
        return "cpu" if self.is_in_c() else self.placed().placement.target

    @property
    def device(self) -> Any:
        if model := self.on_gpu():
            return f"cuda:{model.gpu}"
        return optional_torch.constant(HOST) if self.is_in_c() else self.placed().placement.device

    def prepare(self) -> None:
        """Raises any reason why the program cannot run here."""
        if self.native() is None:
            weights.check_complete(self.archive)
            self.placed().bound()

    def new_state(self, original: Any = None) -> InstanceState:
        """A copy of `original`, or else of the state at export."""
        self.prepare()
        return NativeState(model, original) if (model := self.native()) else self.placed().new_state(original)

    def run(self, callee: Callee, state: InstanceState, operands: Sequence[Any]) -> tuple[Entry, list[Any]]:
        """The case that ran, and its outputs."""
        model, tensors = self.native(), optional_torch.imported() and optional_torch.tensor_calls()
        calls = tensors if tensors and tensors.gives_tensors(operands) else array_calls
        execute: Execute
        if model and not (tensors and tensors.is_profiled()):
            execute = partial(calls.in_c, callee, model.entries[callee.name], state)
        else:
            execute = partial(self.placed().run, callee.name, self._as_tensors(state))
            execute = execute if calls is tensors else partial(tensors.through_tensors, callee, execute)
        try:
            return calls.call(callee, execute, operands)
        except (IndexError, RuntimeError, MemoryError) as error:
            if not isinstance(error, FuserError):  # Those mean that the arguments were refused.
                effects.note_missing_writes(callee, error)
            raise

    def _as_tensors(self, state: InstanceState) -> dict[str, Any]:
        """A profiler sees only the executor in Python, which then works on the same state as the one in C."""
        return self.placed().state_over(state.memory_of) if isinstance(state, NativeState) else state


def _runs_in_c(
    archive: Archive[memoryview],
    target: str | None,
    device: Any,
    settings: Mapping[str, Any],
    placed: Callable[[], optional_torch.PlacedProgram],
) -> bool:
    """It imports PyTorch only if the executor in C will not do, or if a GPU may be the better choice."""
    targets, wants_the_cpu = archive.manifest.targets, str(device).strip().lower() in ("cpu", "cpu:0")
    if target is not None and target not in targets:
        raise UsageError(f"{archive.origin}: it has no target {target}; it has {', '.join(targets)}")
    reason = _why_not_in_c(archive, settings)
    if not reason and (target not in (None, "cpu") or not (device is None or wants_the_cpu)):
        reason = "it was asked to run on a GPU" if device is None else f"it was asked to run on the device {device}"
    has_a_choice = len(targets) > 1 and target is None and not wants_the_cpu
    if not reason and not (has_a_choice and optional_torch.may_reach_a_gpu()):
        return True
    if list(targets) == ["cpu"] and not _is_for_this_machine(archive) and not optional_torch.imported():
        raise UnsupportedError(f"{archive.origin}: none of its targets runs on this machine; {reason}")
    optional_torch.require(f"{archive.origin}: it", reason)
    return placed().placement.target == "cpu" and not reason


def _why_not_in_c(archive: Archive[memoryview], settings: Mapping[str, Any]) -> str:
    if (cpu := archive.manifest.targets.get("cpu")) is None:
        return "it has no target cpu"
    if not _is_for_this_machine(archive):
        return f"it has cpu ({cpu.platform}), and this is {_platform()}"
    if obstacles := obstacles_of(cpu):
        ops = list(dict.fromkeys(each.op for each in obstacles))
        others = f" and {len(ops) - 3} more, which `fuserc inspect` lists" if len(ops) > 3 else ""
        return f"it is not standalone, because of {', '.join(ops[:3])}{others}"
    if settings.get("log") or settings.get("check_values", "off") != "off":
        return "FUSER_LOG or FUSER_CHECK_VALUES is set"
    return ""


def _platform() -> str:
    """As a `Target` spells it. Importing the module `platform` would add to the time of the first result."""
    system = os.uname()
    return f"{system.sysname} {system.machine}"


def _is_for_this_machine(archive: Archive[memoryview]) -> bool:
    return archive.manifest.targets["cpu"].platform == _platform()


def _opened(archive: Archive[memoryview], target: str, gpu: int = 0) -> NativeModel:
    if (interface := archive.manifest.targets[target].interface) != INTERFACE:
        raise unknown_here(f"{archive.origin}: its library has version {interface} of the C interface")
    weights.check_complete(archive)
    model = NativeModel(archive, target, gpu)
    for name, entry in archive.manifest.entries.items():
        if not all(fits(case, len(entry.operands), model.entries[name].result_count) for case in entry.cases):
            raise UsageError(f"{archive.origin}: the file is damaged: its library is not that of its manifest")
    return model
