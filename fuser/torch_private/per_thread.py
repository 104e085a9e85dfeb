"""Change an attribute of one of PyTorch's objects for the calling thread alone.

While any thread has asked for a change, the attribute holds a stand-in. The stand-in forwards each use to the calling
thread's own value, which is the original for a thread that has asked for nothing. The last thread to leave puts the
original back.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


class _Current(threading.local):
    def __init__(self, original: Any) -> None:  # Python runs this again in each thread that reads `value`.
        self.value = original


@dataclass
class _Installed:
    original: Any
    stand_in: Any
    current: _Current
    users: int = 0


_installed: dict[tuple[int, str], _Installed] = {}  # by the owner's id and the attribute's name
_lock = threading.Lock()


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:  # A config module's own `__setattr__` takes only the names of settings.
        vars(owner)[name] = value


@contextmanager
def _changed(
    owner: Any, name: str, make_stand_in: Callable[[_Current], Any], change: Callable[[Any], Any]
) -> Iterator[None]:
    """`change` is given this thread's present value, and returns its new one."""
    key = id(owner), name
    with _lock:
        if key not in _installed:
            current = _Current(getattr(owner, name))
            _installed[key] = _Installed(vars(owner)[name], make_stand_in(current), current)
            _set(owner, name, _installed[key].stand_in)
        installed = _installed[key]
        installed.users += 1
    before = installed.current.value
    try:
        installed.current.value = change(before)
        yield
    finally:
        installed.current.value = before
        with _lock:
            installed.users -= 1
            if not installed.users:
                del _installed[key]
                if vars(owner)[name] is installed.stand_in:  # If someone has patched over it, their patch stays.
                    _set(owner, name, installed.original)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread, a call `owner.name(*args)` becomes `wrapper(original, *args)`. `owner` is a module or a class."""

    def make_stand_in(current: _Current) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return current.value(*args, **kwargs)

        return staticmethod(stand_in) if isinstance(vars(owner)[name], staticmethod) else stand_in

    with _changed(owner, name, make_stand_in, lambda function: functools.partial(wrapper, function)):
        yield


class _Table(MutableMapping[Any, Any]):
    """Stands in for a dict."""

    def __init__(self, current: _Current) -> None:
        self.current = current

    def __getitem__(self, key: Any) -> Any:
        return self.current.value[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.current.value[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.current.value[key]

    def __contains__(self, key: Any) -> bool:
        return key in self.current.value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current.value)

    def __len__(self) -> int:
        return len(self.current.value)

    def copy(self) -> dict[Any, Any]:
        return dict(self.current.value)


class _NoCache(dict[Any, Any]):
    """Stands in for a cache that C++ reads directly, and that would hand one thread's entries to another."""

    def __init__(self, current: _Current) -> None:
        current.value.clear()  # It would miss whatever invalidates it meanwhile.

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@contextmanager
def own_kernels(op: Any, kernels: dict[Any, Callable[..., Any]] | None = None) -> Iterator[None]:
    """This thread has its own table of the op's Python kernels: `kernels`, or else a copy that it may change."""
    with (
        _changed(op, "_dispatch_cache", _NoCache, lambda cache: cache),
        _changed(op, "py_kernels", _Table, lambda table: dict(table if kernels is None else kernels)),
    ):
        yield


@contextmanager
def configured(config: Any, **settings: Any) -> Iterator[None]:
    """As `config.patch`, which in torch 2.11 changes a setting for all threads."""

    def with_own_entries(entries: dict[str, Any]) -> dict[str, Any]:
        return {**entries, **{name: copy.copy(entries[name]) for name in settings}}

    with ExitStack() as stack:
        if not all(isinstance(config._config[name].user_override, ContextVar) for name in settings):
            stack.enter_context(_changed(config, "_config", _Table, with_own_entries))
        stack.enter_context(config.patch(**settings))
        yield
