"""Watchers, which see each instruction's values as it runs. Two serve the options `log` and `check_values`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from fuser.runtime.plan.listing import describe
from fuser.runtime.plan.tasks import Task
from fuser.runtime.program.records import Call, Collective, Launch, Settings, Wait

Values = dict[str, Any]  # by name: an instruction's operands and buffers, and after it has run, its results too
Watcher = Callable[[Task, Values], AbstractContextManager[None]]  # The instruction runs inside it.

log = logging.getLogger("fuser.executor")


def asked_for(settings: Settings) -> list[Watcher]:
    """The watchers that the settings ask for. `log` gets a handler if logging has not been set up."""
    watchers: list[Watcher] = []
    if settings.check_values != "off":
        watchers.append(functools.partial(_checked, settings.check_values))
    if settings.log:
        watchers.append(_logged)
        log.setLevel(log.level or logging.INFO)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
    return watchers


@contextmanager
def watched(watchers: Sequence[Watcher], task: Task, values: Values) -> Iterator[Values]:
    with ExitStack() as stack:
        stack.callback(values.clear)  # so that each is freed when the plan says
        for each in watchers:
            stack.enter_context(each(task, values))
        yield values


def _spell(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value).partition("\n")[0]
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"


@contextmanager
def _logged(task: Task, values: Values) -> Iterator[None]:
    yield
    names = dict.fromkeys(task.access.defines + task.access.reads)
    shown = ", ".join(f"{name}: {_spell(values[name])}" for name in names)
    log.info("%s", f"{describe(task.instruction)}  # {shown}".removesuffix("  # "))


def _fault(value: Any, check: str) -> str | None:
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()) or value.is_meta:
        return None
    numbers = value.coalesce().values() if value.is_sparse else value
    if numbers.layout != torch.strided:
        numbers = numbers.values()
    numbers = numbers.float() if numbers.itemsize == 1 else numbers
    tests = {"NaN": torch.isnan, "infinite": torch.isinf} if check == "finite" else {"NaN": torch.isnan}
    for what, test in tests.items():
        if len(places := test(numbers).nonzero()):
            return f"{len(places)} of the {_spell(value)} elements are {what}, the first at {places[0].tolist()}"
    return None


def _computes(instruction: object) -> bool:
    """Whether it computes new values. A view, an `empty` and a collective that has only started do not."""
    if isinstance(instruction, Call) and not isinstance(instruction, Wait):
        is_a_view = instruction.base and not instruction.writes
        return not (isinstance(instruction, Collective) or "empty" in instruction.op or is_a_view)
    return isinstance(instruction, Launch | Wait)


@contextmanager
def _checked(check: str, task: Task, values: Values) -> Iterator[None]:
    yield
    changed = task.access.defines + task.access.writes if _computes(task.instruction) else ()
    for fault in filter(None, (_fault(values[name], check) for name in changed)):
        inherited = any(_fault(values[name], check) for name in task.access.reads if name not in changed)
        cause = "; an operand already had such a value" if inherited else ""
        raise FloatingPointError(f"{fault}, after {getattr(task.instruction, 'line', '') or 'an unknown line'}{cause}")
