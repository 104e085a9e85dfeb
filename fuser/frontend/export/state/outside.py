"""Values that come from outside PyTorch: Python's and NumPy's random numbers, iterators and the clock.

A trace takes such a value for a constant, so a program would repeat it at every call. This module notices that a model
has taken one. `history.outside_value` then decides whether the value matters.
"""

from __future__ import annotations

import gc
import inspect
import io
import operator
import os
import queue
import random
import sys
import time
import traceback
import types
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy
import torch

from fuser.frontend.export.state.attributes import Attributes, is_users_module
from fuser.torch_private.per_thread import wrapped

_GLOBAL_GENERATORS = (random, "Python's `random`"), (numpy.random, "`numpy.random`")
_GENERATORS = random.Random, numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator
_SINGLE_DRAWS = {
    random: ("random", "uniform", "gauss", "randint", "randrange"),
    numpy.random: ("random", "uniform", "normal", "randint", "rand", "randn"),
}
_CLOCKS = "time", "monotonic", "perf_counter", "process_time"
_CLOCK_SHIFT = 1_234_567.891  # seconds. It changes the day, the hour, the minute and the second.
# These leave no state to watch, so they are recognised by name in the model's code.
_UNWATCHED = frozenset(
    (*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), "datetime", "now", "urandom", "secrets", "uuid1", "uuid4",
     "SystemRandom", "Random", "RandomState", "default_rng")
)  # fmt: skip
# An installed package's code is too much to search by name, so its calls of these are noticed as they happen.
_WATCHED = (
    *((time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")),
    (os, "urandom"), (uuid, "uuid1"), (uuid, "uuid4"), (numpy.random, "default_rng"),
)  # fmt: skip
_HIDDEN = object()  # the position in a pipe, or in a text file once `next` has been called on it
_DEEPEST = 8  # iterators inside iterators


class Outside:
    """The positions of the random generators and the iterators that a model can reach, when this was made."""

    def __init__(self, attributes: Attributes) -> None:
        held = [(value, repr(name)) for value, name in attributes.objects()]
        generators = [*_GLOBAL_GENERATORS, *((value, name) for value, name in held if _is_a_generator(value))]
        iterators = [(value, name) for value, name in held if isinstance(value, Iterator | queue.Queue)]
        self._generators = [(value, name, _state_of(value)) for value, name in generators]
        self._iterators = [
            (value, name, _position_of(value)) for value, name in iterators if not attributes.sees(value)
        ]
        self._pytorchs_state = torch.get_rng_state()
        names = attributes.names_in_code | {value.__name__ for value, _ in held if _is_a_builtin(value)}
        names.update(name for module in attributes.modules() for name in _names_in_forward(type(module)))
        self.may_read_the_clock = not names.isdisjoint(_UNWATCHED)  # or the system's entropy
        self.files_without_a_position = [(value, name) for value, name, old in self._iterators if _is_hidden(old)]

    @contextmanager
    def watching_clocks(self) -> Iterator[None]:
        """Sets `may_read_the_clock` at a call from any code but Python's, PyTorch's and ours, which time themselves."""

        def noted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            caller = next((name for name in callers if name not in (__name__, wrapped.__module__)), "")
            self.may_read_the_clock |= is_users_module(caller)
            return original(*args, **kwargs)

        with ExitStack() as patches:
            for module, name in _WATCHED:
                patches.enter_context(wrapped(module, name, noted))
            yield

    def undo_seeding(self) -> bool:
        """Whether `torch.manual_seed` has been called. Tracing draws nothing, so that leaves a freshly seeded state."""
        state, fresh = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state()
        if was_seeded := torch.equal(state, fresh) and not torch.equal(state, self._pytorchs_state):
            torch.set_rng_state(self._pytorchs_state)
        return was_seeded

    def moved_iterator(self) -> str | None:
        return next((name for value, name, old in self._iterators if _position_of(value) != old), None)

    def moved_generator(self) -> str | None:
        return next((name for value, name, old in self._generators if _text(_state_of(value)) != _text(old)), None)

    def generator_states(self) -> list[str]:
        return [_text(_state_of(value)) for value, _, _ in self._generators]

    def restore_generators(self) -> None:
        for generator, _, state in self._generators:
            if _text(_state_of(generator)) != _text(state):
                _set_state(generator, state)


def _names_in_forward(kind: type) -> Sequence[str]:
    """They show a clock that cannot be watched, such as `datetime.now` or one from `from time import time`."""
    code = getattr(inspect.unwrap(getattr(kind, "forward", print)), "__code__", None)
    return code.co_names if code and is_users_module(kind.__module__) else ()


def _is_a_builtin(value: Any) -> bool:
    return isinstance(value, types.BuiltinFunctionType)


def _is_a_generator(value: Any) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is numpy.random or isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is numpy.random or isinstance(generator, numpy.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _text(state: Any) -> str:
    """NumPy's states hold arrays, which `==` does not compare and `repr` may shorten."""
    if isinstance(state, dict):
        return repr({key: _text(item) for key, item in state.items()})
    return repr(state.tobytes() if isinstance(state, numpy.ndarray) else state)


def _position_of(value: Any, depth: int = 0) -> Any:
    """Something that changes whenever an iterator gives an item. Each kind of iterator is asked in its own way."""
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, queue.Queue):
        return value.qsize()
    if depth > _DEEPEST or not isinstance(value, tuple | Iterator):
        return len(value) if isinstance(value, list) else id(value)
    if isinstance(value, io.IOBase):
        return _position_in_file(value)
    return [_position_of(part, depth + 1) for part in (value if isinstance(value, tuple) else _parts_of(value))]


def _position_in_file(file: io.IOBase) -> Any:
    """In a file that can be written too, it is counted from the end, so that adding to a log does not move it."""
    try:
        if not file.readable():
            return None
        position = file.tell()
        if not file.writable():
            return position
        end = file.seek(0, io.SEEK_END)
        file.seek(position)
        return position - end
    except OSError:
        return _HIDDEN
    except ValueError:  # It is closed.
        return None


def _is_hidden(position: Any) -> bool:
    return position is _HIDDEN or (isinstance(position, list) and any(map(_is_hidden, position)))


def _parts_of(iterator: Any) -> Sequence[Any]:
    if isinstance(iterator, types.GeneratorType):  # Its referents are its variables and the iterators of its loops.
        frame = iterator.gi_frame
        return [frame and frame.f_lasti, *gc.get_referents(iterator)]
    if hasattr(iterator, "__length_hint__"):
        return [operator.length_hint(iterator)]
    if hasattr(iterator, "line_num"):  # a reader from `csv`
        return [iterator.line_num]
    if hasattr(iterator, "__dict__"):
        return list(vars(iterator).values())
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(TypeError):
        return iterator.__reduce__()[1:]  # how `pickle` would save it
    return ()


@contextmanager
def _replaced(places: Sequence[tuple[Any, str]], call: Callable[..., Any]) -> Iterator[None]:
    """In this thread, each `module.name(...)` becomes `call(original)`."""
    with ExitStack() as patches:
        for module, name in places:
            patches.enter_context(wrapped(module, name, lambda original, *args, **kwargs: call(original)))
        yield


def clock_shifted() -> Any:
    """So that even a model which reads only the whole seconds sees another time."""
    return _replaced([(time, name) for name in _CLOCKS], lambda clock: clock() + _CLOCK_SHIFT)


def single_draws_replaced(draw: Callable[[], Any]) -> Any:
    """`random.random()` and its kin return `draw()`, and leave their generators where they are."""
    return _replaced([(module, name) for module, names in _SINGLE_DRAWS.items() for name in names], lambda _: draw())
