"""`program.module()`: a program that can stand in a pipeline in its model's place."""

from __future__ import annotations

import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fuser.runtime.archive.manifest import Branch, Entry, Fixed, Manifest, ModelFacts
from fuser.runtime.errors import UsageError
from fuser.runtime.python.support.conversions import to_torch


class Fields(OrderedDict[Any, Any]):
    """A dict whose items are also its attributes, and can be taken by position, as a `transformers` output's can."""

    _absent: tuple[str, ...] = ()  # the fields that were None

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in self._absent:
            return None
        raise AttributeError(f"it has no field {name!r}; it has {', '.join(map(str, self))}")

    def __getitem__(self, key: Any) -> Any:
        is_a_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_a_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class ProgramModule(torch.nn.Module):
    """`forward` calls the program, and each entry point is a method. The module shares the program's state."""

    def __init__(self, program: Any, run: Callable[..., Any], manifest: Manifest) -> None:
        super().__init__()
        self.program, self._run, self._entries = program, run, manifest.entries
        floats = [each for each in manifest.weights if to_torch(each.dtype).is_floating_point]
        dtype = to_torch(max(floats, key=lambda each: each.nbytes).dtype) if floats else torch.float32
        self._exported = program.device, dtype
        # Pipelines ask a module's first parameter for its device and dtype. It also shows what `to` has been asked.
        self.marker = torch.nn.Parameter(torch.empty(0, dtype=dtype, device=program.device), requires_grad=False)
        if facts := next((each.model for each in manifest.entries.values() if each.model and each.model.config), None):
            self.config = _config(facts)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.marker.device

    @property
    def dtype(self) -> torch.dtype:
        return self.marker.dtype

    def can_generate(self) -> bool:
        """`transformers` asks this of each model that it puts in a pipeline."""
        return False

    def extra_repr(self) -> str:
        return repr(self.program)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_entries", ()):
            return functools.partial(self._call, name)
        return super().__getattr__(name)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(next(iter(self._entries)) if len(self._entries) == 1 else "forward", *args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self.program[name]  # It refuses a name that it lacks.
        entry, (device, dtype) = self._entries[name], self._exported
        if (self.device, self.dtype) != self._exported:
            raise UsageError(
                f"the module was moved to {self.device} and {self.dtype}, but its program is for {device} and {dtype}; "
                "choose the device in fuser.load, and the dtype before fuser.export"
            )
        wants_a_tuple = "return_dict" not in entry.parameters and kwargs.pop("return_dict", None) is False
        result = self._run(name, args, _keywords_for(entry, len(args), kwargs), _object_of)
        return tuple(result.values()) if wants_a_tuple and isinstance(result, Mapping) else result


def _object_of(branch: Branch, fields: dict[Any, Any]) -> Any:
    """A file does not always say which of its dicts were objects, so any dict with names for keys gets attributes."""
    if not all(isinstance(key, str) for key in fields):
        return fields
    kind = _class_named(branch.name)
    if kind and issubclass(kind, Mapping):
        return kind(**fields)
    stand_in = Fields(fields)
    stand_in._absent = branch.absent
    return stand_in


def _keywords_for(entry: Entry, by_position: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out a keyword that the example lacked if it has its default, and add a fixed one that had its default."""
    defaults = (entry.model and entry.model.defaults) or {}
    kept = {
        name: value
        for name, value in given.items()
        if name in entry.parameters or not _is_the_same(value, defaults.get(name))
    }
    for name, tree in list(entry.parameters.items())[by_position:]:
        if isinstance(tree, Fixed) and name in defaults and _is_the_same(tree.value, defaults[name]):
            kept.setdefault(name, tree.value)
    return kept


def _is_the_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _config(facts: ModelFacts) -> Any:
    saved = dict(facts.config or {})
    kind = _class_named(facts.config_class)
    return kind.from_dict(saved) if kind and hasattr(kind, "from_dict") else Fields(saved)


def _class_named(name: str) -> Any:
    """None unless this process has imported the class's package, as it has if it runs one of that one's pipelines."""
    module, _, path = name.partition(":")
    package = module.partition(".")[0]
    if not path or package not in sys.modules:
        return None
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None
    return found if isinstance(found, type) else None
