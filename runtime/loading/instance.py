"""What `fuser.export` and `fuser.load` return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from fuser.runtime.archive import container
from fuser.runtime.archive.files import FileName
from fuser.runtime.archive.manifest import Entry
from fuser.runtime.errors import UsageError
from fuser.runtime.loading import arguments, effects, optional_torch
from fuser.runtime.loading.callees import Callee
from fuser.runtime.loading.dispatch import Dispatcher, Once


class Instance:
    """A program that was built ahead of time, with its own copy of the state that it writes."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._archive, self._dispatcher = dispatcher.archive, dispatcher
        self._state = Once(dispatcher.new_state)

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._archive.manifest.entries)

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(self._archive.manifest.targets)

    @property
    def target(self) -> str:
        """The target that runs on this machine."""
        return self._dispatcher.target

    @property
    def device(self) -> Any:
        """Where it computes: a `torch.device`, or its name if PyTorch has not been imported."""
        return self._dispatcher.device

    def instance(self) -> Self:
        """A new instance that shares the kernels and weights. Its state starts as it was when exported."""
        return type(self)(self._dispatcher)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A new instance that shares the kernels and weights, with a copy of the current state."""
        fork = self.instance()
        if self._state.is_made:
            state = self._dispatcher.new_state(self._state())
            fork._state = Once(lambda: state)
            fork._state()
        return fork

    def __copy__(self) -> Self:
        """It shares the state, as a module's shallow copy shares its buffers."""
        same = self.instance()
        same._state = self._state
        return same

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self._archive.origin}: a program cannot be pickled, since it holds native code and memory; "
            "give the other process the path of its file, and call fuser.load there"
        )

    def module(self) -> Any:
        """A `torch.nn.Module` that calls this instance, to stand in a pipeline in the model's place."""
        return optional_torch.module_of(self, self._run, self._archive.manifest)

    def save(self, path: FileName, *, weights: bool = True) -> None:
        """Without `weights`, what the model's state dict holds is left out, to be given to `fuser.load`."""
        archive = self._archive
        kept = {each.key for each in archive.manifest.weights if weights or not each.in_state_dict}
        container.write(replace(archive, tensors={k: each for k, each in archive.tensors.items() if k in kept}), path)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        self._callee(name)
        return lambda *args, **kwargs: self._run(name, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._archive.manifest.entries:
            raise AttributeError(f"the program has no attribute or entry point {name!r}")
        return self[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, args, kwargs)

    def __repr__(self) -> str:
        return f"<fuser program: {', '.join(self.entries)}; for {', '.join(self.targets)}>"

    def _callee(self, name: str | None) -> Callee:
        """If `name` is None, the only entry point, or else "forward"."""
        callees = self._dispatcher.callees
        if name is None and len(callees) == 1:
            return next(iter(callees.values()))
        if (found := callees.get("forward" if name is None else name)) is None:
            problem = "choose an entry point" if name is None else f"it has no entry point {name!r}"
            raise UsageError(f"{self._archive.origin}: {problem}; it has {', '.join(callees)}")
        return found

    def _run(
        self, name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any], make: arguments.MakeObject | None = None
    ) -> Any:
        if (torch := optional_torch.imported()) and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._run)(name, args, kwargs, make)  # There is nothing here to trace.
        callee = self._callee(name)
        is_flat = callee.is_flat and not kwargs and len(args) == len(callee.operands)
        case, outputs = self._run_flat(callee, args if is_flat else arguments.operands_of(callee.entry, args, kwargs))
        if case.edits:
            effects.edit_arguments(case, {**dict(zip(case.parameters, args)), **kwargs}, outputs)
        return arguments.result_of(case.result, outputs, make)

    def _run_flat(self, callee: Callee, operands: Sequence[Any]) -> tuple[Entry, list[Any]]:
        return self._dispatcher.run(callee, self._state(), operands)


def entry_of(instance: Instance, name: str | None) -> tuple[Entry, Callable[[Sequence[Any]], tuple[Entry, list[Any]]]]:
    """For the command line: an entry point's record, and a function from its operands to a case and its outputs."""
    callee = instance._callee(name)
    instance._state()
    return callee.entry, functools.partial(instance._run_flat, callee)
