"""What `fuser.export` and `fuser.load` return."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fuser.runtime.archive import container
from fuser.runtime.archive.files import FileName
from fuser.runtime.archive.manifest import Archive, Entry
from fuser.runtime.errors import UsageError
from fuser.runtime.python.autograd.gradients import refuse_tangents
from fuser.runtime.python.loading import calling, effects
from fuser.runtime.python.loading.binding import Bound, bind
from fuser.runtime.python.loading.placement import Placement, place
from fuser.runtime.python.loading.weights import as_bytes, placed

T = TypeVar("T")


def _once(make: Callable[[], T]) -> Callable[[], T]:
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> T:
        with lock:
            return cached()

    return get


class Instance:
    """A program that was built ahead of time, with its own copy of the state that it writes.

    Nothing is placed or bound until it is needed, since a machine may build a program that it cannot run.
    """

    def __init__(
        self,
        archive: Archive[torch.Tensor],
        placement: Callable[[], Placement],
        executors: Callable[[], Mapping[str, Bound]],
    ) -> None:
        self._archive, self._placement, self._executors = archive, placement, executors
        self._state = _once(lambda: placed(archive, placement().device, state=True))
        self._has_run = False

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._archive.manifest.entries)

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(self._archive.manifest.targets)

    @property
    def target(self) -> str:
        """The target that runs on this machine."""
        return self._placement().target

    @property
    def device(self) -> torch.device:
        """Where its arguments must be."""
        return self._placement().device

    def instance(self) -> Instance:
        """A new instance that shares the kernels and weights. Its state starts as it was when exported."""
        return Instance(self._archive, self._placement, self._executors)

    def __deepcopy__(self, memo: dict[int, Any]) -> Instance:
        """A new instance that shares the kernels and weights, with a copy of the current state."""
        fork = self.instance()
        if self._has_run:
            with torch.inference_mode(False):
                state = {name: each.clone() for name, each in self._state().items()}
            fork._state, fork._has_run = lambda: state, True
        return fork

    def save(self, path: FileName, *, weights: bool = True) -> None:
        """Without `weights`, what the model's state dict holds is left out, to be given to `fuser.load`."""
        archive = self._archive
        kept = {each.key for each in archive.manifest.weights if weights or not each.in_state_dict}
        tensors = {key: tensor for key, tensor in archive.tensors.items() if key in kept}
        container.write(as_bytes(replace(archive, tensors=tensors)), path)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._run, _entry_named(self._archive, name))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._archive.manifest.entries:
            raise AttributeError(f"the program has no attribute or entry point {name!r}")
        return self[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(_entry_named(self._archive, None), *args, **kwargs)

    def __repr__(self) -> str:
        return f"<fuser program: {', '.join(self.entries)}; for {', '.join(self.targets)}>"

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        case, outputs = self._run_flat(name, calling.operands_of(self._archive.manifest.entries[name], args, kwargs))
        if case.edits:
            effects.edit_arguments(case, {**dict(zip(case.parameters, args)), **kwargs}, outputs)
        return calling.result_of(case.result, outputs)

    def _run_flat(self, name: str, operands: Sequence[Any]) -> tuple[Entry, list[Any]]:
        """The case that ran, and its outputs."""
        refuse_tangents(operands)
        bound, state = self._executors()[name], self._state()
        case = bound.choose(operands)
        entry, executor = self._archive.manifest.entries[name].cases[case], bound.executors[case]
        calling.check_apart(entry, operands)
        calling.note_writes(entry, operands)
        self._has_run = True
        held = [state[each] for each in entry.weights if each in state] if state else ()
        # Kernels ignore autocast and autograd, so the unfused ops must too.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            try:
                outputs = executor.consume([*operands, *held])
            except (IndexError, RuntimeError) as error:
                if not isinstance(error, UsageError):  # That one means that the arguments were refused.
                    effects.note_missing_writes(entry, bool(held), error)
                raise
        if entry.views:
            effects.take_views(entry, operands, outputs)
        return entry, outputs


def _entry_named(archive: Archive[torch.Tensor], name: str | None) -> str:
    """If `name` is None, the only entry point, or else "forward"."""
    names = archive.manifest.entries
    if name is None and len(names) == 1:
        return next(iter(names))
    if (found := "forward" if name is None else name) not in names:
        problem = "choose an entry point" if name is None else f"it has no entry point {name!r}"
        raise UsageError(f"{archive.origin}: {problem}; it has {', '.join(names)}")
    return found


def entry_of(instance: Instance, name: str | None) -> tuple[Entry, Callable[[Sequence[Any]], tuple[Entry, list[Any]]]]:
    """For the command line: an entry point's record, and a function from its operands to a case and its outputs."""
    name = _entry_named(instance._archive, name)
    instance._state()
    return instance._archive.manifest.entries[name], functools.partial(instance._run_flat, name)


def instance_of(archive: Archive[torch.Tensor]) -> Instance:
    placement = _once(lambda: place(archive, None, None))
    return Instance(archive, placement, _once(lambda: bind(archive, placement(), {})))


def loaded(
    archive: Archive[torch.Tensor],
    target: str | None,
    device: torch.device | str | int | None,
    settings: Mapping[str, Any],
) -> Instance:
    """An instance that is placed and bound at once, so that any reason why it cannot run here is raised now."""
    placement = place(archive, target, device)
    executors = bind(archive, placement, settings)
    return Instance(archive, lambda: placement, lambda: executors)
