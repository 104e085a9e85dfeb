"""Find the user's Python objects that a function or a result refers to, and restore their contents later."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

_PLAIN_HOLDERS = types.SimpleNamespace, collections.UserDict, collections.UserList


def _globals_of(function: types.FunctionType) -> list[str]:
    return [name for name in function.__code__.co_names if name in function.__globals__]


def _is_a_librarys(function: types.FunctionType) -> bool:
    return "site-packages" in function.__code__.co_filename or function.__module__ in sys.stdlib_module_names


def _parts(item: Any) -> Iterable[Any]:
    """Nothing is followed into modules, classes or the standard library's objects, which other threads may share."""
    if isinstance(item, dict | list | tuple):
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.FunctionType):
        named = () if _is_a_librarys(item) else map(item.__globals__.get, _globals_of(item))
        return *(item.__closure__ or ()), *named
    if isinstance(item, types.CellType):
        with suppress(ValueError):  # It is empty.
            return [item.cell_contents]
    is_standard = type(item).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    is_opaque = isinstance(item, type | torch.Tensor) or (is_standard and not isinstance(item, _PLAIN_HOLDERS))
    return [vars(item)] if not is_opaque and isinstance(getattr(item, "__dict__", None), dict) else ()


def reachable(root: Any) -> Iterator[Any]:
    """Each object once, in an order that does not depend on the order in which a dict was filled."""
    seen, pending = dict[int, Any](), [root]
    while pending:
        if type(item := pending.pop()) not in (int, float, str, bool) and id(item) not in seen:
            seen[id(item)] = item
            yield item
            is_named = isinstance(item, dict) and all(type(key) is str for key in item)
            pending += reversed([dict.get(item, key) for key in sorted(item)] if is_named else list(_parts(item)))


def _refill(container: dict[Any, Any] | list[Any], items: list[Any]) -> None:
    """The container is not touched unless it has changed."""
    if isinstance(container, list):
        if list(map(id, container)) != list(map(id, items)):
            container[:] = items
    elif [(key, id(value)) for key, value in container.items()] != [(key, id(value)) for key, value in items]:
        container.clear()
        container.update(items)


def restorer(item: Any) -> Callable[[], object] | None:
    """A function that puts back what the object holds now, or None if it holds nothing that can change."""
    if isinstance(item, dict | list):
        return functools.partial(_refill, item, list(item.items() if isinstance(item, dict) else item))
    if isinstance(item, types.CellType) and (contents := list(_parts(item))):
        return lambda: setattr(item, "cell_contents", contents[0])
    if isinstance(item, types.FunctionType) and not _is_a_librarys(item):
        return functools.partial(item.__globals__.update, {name: item.__globals__[name] for name in _globals_of(item)})
    if isinstance(item, torch.Generator):
        return functools.partial(item.set_state, item.get_state())
    return None
