"""Compile each backward program when it is first needed. Many are never needed."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from fuser.frontend.process import set_for_compiling
from fuser.runtime.python.autograd.gradients import Backward, Request, Runner


def compiled_once(compile_for: Backward, ready: Mapping[Request, Runner] | None = None) -> Backward:
    runners, lock = dict(ready or {}), threading.Lock()

    def runner_for(request: Request) -> Runner:
        if request not in runners:
            with lock, set_for_compiling():
                runners[request] = runners.get(request) or compile_for(request)
        return runners[request]

    return runner_for
