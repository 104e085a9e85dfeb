"""Dynamo's record of a function's earlier compilations: read it for a report, and compile without adding to it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.utils import guard_failures

from fuser.torch_private import patches
from fuser.torch_private.dynamo import uncompiled
from fuser.torch_private.frames import has_compiled


def failed_guards(code: CodeType) -> list[str]:
    """Why Dynamo has traced it again in this process."""
    return list(guard_failures.get(code, ()))


def has_hit_the_limit(failures: Iterable[str]) -> bool:
    """Each failure begins with the number of the compilation whose guard it is."""
    return len({failure.partition(":")[0] for failure in failures}) >= dynamo_config.recompile_limit


def at_the_limit() -> list[CodeType]:
    """The functions that Dynamo has compiled as often as it will."""
    return [code for code, failures in guard_failures.items() if has_hit_the_limit(failures)]


def reopen(codes: Iterable[CodeType]) -> None:
    """Have Dynamo look again at functions that it has given up on."""
    frames = torch._C._dynamo.eval_frame
    usual = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    for code in codes:
        frames.set_code_exec_strategy(code, usual)


def users_stack(error: BaseException) -> list[FrameSummary]:
    """Where in the traced code one of Dynamo's errors arose."""
    return list(getattr(error, "real_stack", None) or ())


@contextmanager
def parts_uncompiled(fn: Any) -> Iterator[None]:
    """A module that has been compiled in place, or whose `forward` has, would go to its own backend."""
    owner = getattr(fn, "__self__", fn)
    with ExitStack() as stack:
        for module in owner.modules() if isinstance(owner, torch.nn.Module) else ():
            if (plain := uncompiled(forward := module.forward)) is not forward:
                stack.enter_context(patches.with_attribute(module, "forward", plain))
            if module._compiled_call_impl:
                stack.enter_context(patches.with_attribute(module, "_compiled_call_impl", None))
        yield


def trace_aside(code: CodeType, trace: Callable[[], Any], on_failure: Callable[[str], None]) -> Any:
    """Trace a frame with no regard to its earlier compilations, and with no effect on its later ones.

    `on_failure` is told whenever a guard of this tracing causes another.
    """
    failed = failed_guards(code)
    try:
        with patches.earlier_sizes_forgotten(), patches.no_limit_on_compilations():
            traced = trace()
    finally:
        guard_failures[code] = failed
    if has_compiled(traced):
        # Only compilations for the same objects count toward the limit, and no frame has this one.
        guards = traced.guarded_code.guard_manager
        guards.id_matched_objs["<aside>"] = weakref.ref(trace_aside)
        guards.guard_fail_fn = lambda failure: on_failure(guard_failures[failure.orig_code].pop())
    return traced
