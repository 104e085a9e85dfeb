"""A record of all the Python objects that a model can reach and change, from which they can be put back."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

MISSING: Any = type("Missing", (), {})()
_NUMBERS = int, float, complex, str, bytes, numpy.generic
_MOST_ARRAY_BYTES = 64 << 20  # A larger one is a data set, which it would take too long to copy.
_CACHE: Any = type(functools.cache(print))
_TABLES = "_parameters", "_buffers", "_modules"  # A module's dicts, which are left out of the names of their items.


class Change(NamedTuple):
    holder: Any
    key: Any
    name: str
    old: Any
    new: Any


def items_of(holder: Any) -> dict[Any, Any] | None:
    """An object's items or attributes, by key. None for an object that is not watched, such as a tensor."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | tuple | collections.deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder, True)
    if isinstance(holder, numpy.ndarray):
        is_watched = holder.flags.writeable and not holder.dtype.hasobject and holder.nbytes <= _MOST_ARRAY_BYTES
        return {"data": holder.tobytes()} if is_watched else None
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {"cell_contents": holder.cell_contents}
        return {}
    if isinstance(holder, type):
        return {name: each for name, each in vars(holder).items() if not name.startswith("__")}
    opaque = torch.Tensor, types.ModuleType, types.FunctionType, logging.Logger, torch.fx.Graph, *_NUMBERS
    if isinstance(holder, opaque) or not (isinstance(holder, torch.nn.Module) or _is_users(type(holder))):
        return None
    slots = (each for kind in type(holder).__mro__ for each in vars(kind).values())
    found = dict(getattr(holder, "__dict__", {}))
    for slot in () if isinstance(holder, torch.nn.Module) else slots:
        if isinstance(slot, types.MemberDescriptorType) and slot.__name__ != "__dict__":
            with contextlib.suppress(AttributeError):
                found[slot.__name__] = slot.__get__(holder)
    return found


def _is_users(kind: Any) -> bool:
    """Python's and PyTorch's own objects hold none of a model's state, and lead to most of the process."""
    return kind is types.SimpleNamespace or is_users_module(str(getattr(kind, "__module__", "")))


def is_users_module(name: str) -> bool:
    """An installed package counts, unless it is one of those that do the tracing."""
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "sympy", "fuser")


def put(holder: Any, key: Any, value: Any) -> None:
    """Set an item or attribute, bypassing any `__setattr__`. `MISSING` deletes it. This fails for a tuple."""
    if isinstance(holder, list | collections.deque):
        holder[key] = value
    elif isinstance(holder, dict):
        kind: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        kind.__delitem__(holder, key) if value is MISSING else kind.__setitem__(holder, key, value)
    else:
        kind = type if isinstance(holder, type) else object
        kind.__delattr__(holder, key) if value is MISSING else kind.__setattr__(holder, key, value)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    return old == new if isinstance(old, bytes) else isinstance(old, _NUMBERS) and repr(old) == repr(new)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


class _Held(NamedTuple):
    holder: Any
    name: str
    items: dict[Any, Any]
    keys: set[str] | None = None  # of a function's globals, those that it names


class Attributes:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._held: dict[int, _Held] = {}
        self._caches: dict[Any, int] = {}  # each `functools.cache`, with the number of times that it has missed
        self._leaves: list[tuple[torch.Tensor, bool]] = []  # each with whether it required a gradient
        self._seen: dict[int, tuple[Any, str]] = {}  # by id: every object that was reached, with its name
        self.names_in_code: set[str] = set()  # the globals and attributes that the user's functions mention
        pending = collections.deque((root, "") for root in roots)
        while pending:
            value, name = pending.popleft()
            if id(value) not in self._seen and not isinstance(value, (*_NUMBERS, torch.Tensor, types.NoneType)):
                self._seen[id(value)] = value, name
                pending += self._visit(value, name)
            elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_leaf:
                self._leaves.append((value, value.requires_grad))

    def _visit(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        if isinstance(value, types.MethodType):
            yield from ((value.__self__, name), (value.__func__, name))
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):  # such as `iterator.__next__`
            yield value.__self__, name
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__, name
        elif isinstance(value, _CACHE):
            self._caches[value] = value.cache_info().misses
            yield value.__wrapped__, name
        elif isinstance(value, functools.partial):
            yield from ((each, name) for each in (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, types.FunctionType):
            yield from zip(value.__closure__ or (), value.__code__.co_freevars)
            if _is_users(value):
                yield from ((each, value.__name__) for each in (vars(value), *(value.__defaults__ or ())))
                # A library's globals are its registries and its caches.
                if "-packages" not in value.__code__.co_filename:
                    names = set(_global_names(value.__code__))
                    self.names_in_code |= names
                    yield from self._visit_globals(value.__globals__, names)
        elif (not isinstance(value, type) or _is_users(value)) and (items := items_of(value)) is not None:
            self._held[id(value)] = _Held(value, name, items)
            yield from ((item, _name(value, name, key)) for key, item in items.items())
            if isinstance(value, dict | list) and _is_users(type(value)):  # It may have attributes beside its items.
                yield getattr(value, "__dict__", None), name
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
                if _is_users(kind) and "-packages" not in file:
                    yield kind, kind.__name__

    def _visit_globals(self, namespace: dict[str, Any], names: set[str]) -> Iterator[tuple[Any, str]]:
        held = self._held.setdefault(id(namespace), _Held(namespace, "", {}, set()))
        if held.keys is not None:
            held.keys.update(names)
            held.items.update(found := {name: namespace[name] for name in sorted(names) if name in namespace})
            yield from ((value, name) for name, value in found.items())

    def sees(self, holder: Any) -> bool:
        """Whether a change to that object's items or attributes would be among `changes`."""
        return id(holder) in self._held

    def objects(self) -> Iterable[tuple[Any, str]]:
        """All that was reached, but for tensors and numbers, each with its name."""
        return self._seen.values()

    def places_of(self, value: Any) -> list[tuple[Any, Any]]:
        """Each holder of `value`, with the key that it has there."""
        return [(held.holder, key) for held in self._held.values() for key, item in held.items.items() if item is value]

    def modules(self) -> Iterator[torch.nn.Module]:
        return (each.holder for each in self._held.values() if isinstance(each.holder, torch.nn.Module))

    def tensors(self) -> Iterator[Change]:
        """Each place that held a tensor, as a `Change` whose `old` and `new` are both that tensor."""
        for holder, name, items, _ in self._held.values():
            for key, item in items.items():
                if isinstance(item, torch.Tensor):
                    yield Change(holder, key, _name(holder, name, key), item, item)

    def changes(self) -> list[Change]:
        found = []
        for holder, name, items, keys in self._held.values():
            now = (items_of(holder) or {}) if keys is None else {key: holder[key] for key in keys if key in holder}
            for key in items | now:
                if not _is_same(old := items.get(key, MISSING), new := now.get(key, MISSING)):
                    found.append(Change(holder, key, _name(holder, name, key), old, new))
        return found

    def restore(self) -> None:
        for tensor, requires_grad in self._leaves:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
        for cache, misses in self._caches.items():
            if cache.cache_info().misses != misses:  # It may hold a fake tensor now.
                cache.cache_clear()
        for holder, key, _, old, _ in self.changes():
            items = self._held[id(holder)].items
            if isinstance(holder, list | collections.deque | set):
                holder.clear()
                holder.update(items) if isinstance(holder, set) else holder.extend(items.values())
            elif isinstance(holder, numpy.ndarray):
                holder[...] = numpy.frombuffer(old, holder.dtype).reshape(holder.shape)
            else:
                put(holder, key, old)


def _name(holder: Any, name: str, key: Any) -> str:
    if isinstance(holder, types.CellType | numpy.ndarray) or (isinstance(holder, torch.nn.Module) and key in _TABLES):
        return name
    return f"{name}.{key}" if name else str(key)
