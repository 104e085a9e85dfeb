"""Compile a function for one call of a report, with no effect on its other compilations, and note what Dynamo did."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import fx

from fuser.aten.importer.sources import as_written, innermost_line
from fuser.aten.user_scans import scans_as_one_op
from fuser.frontend.dynamo.calling.repeated_results import drop_repeats
from fuser.frontend.dynamo.compile import compile_with, trace_frame
from fuser.frontend.dynamo.corrections.first import correct
from fuser.frontend.process import set_for_compiling
from fuser.runtime.errors import UsageError
from fuser.torch_private import dynamo, frames, patches, recompilations


class Cause(NamedTuple):
    reason: str
    line: str


def check_call(name: str, fn: Any, args: Any, kwargs: Any) -> None:
    if not callable(fn):
        raise UsageError(f"cannot {name} a {type(fn).__name__}; expected a module or a function")
    if not isinstance(args, tuple | list):
        raise UsageError(f"the argument 'args' is a {type(args).__name__}; expected a tuple, as in {name}(fn, (x,))")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"the argument 'kwargs' is a {type(kwargs).__name__}; expected a dict")


def _cause(error: BaseException) -> Cause:
    """Dynamo's messages have a title, an explanation, and then pages of hints."""
    text, stack = str(error).strip(), recompilations.users_stack(error)
    reason = text.partition("\n")[0]
    if raised := re.search(r"got (\w+(?:Error|Exception)\(.*)", text):
        reason = raised[1]
    elif explanation := re.search(r"Explanation: (.*)", text):
        reason += f": {explanation[1]}"
    return Cause(reason, innermost_line([(each.filename, each.lineno, each.line) for each in stack]))


def _failed_condition(failure: str) -> str:
    """Dynamo's "0/1: L['n'] == 3  # if n == 3:" becomes "n == 3"."""
    return as_written(re.sub(r"^\S+: |\s+#.*", "", failure.partition("\n")[0]))


class Aside:
    """Calls a function through `backend`, and collects its graph breaks and the reasons for its recompilations."""

    def __init__(self, backend: Callable[..., Any], dynamic: bool | None, fullgraph: bool) -> None:
        self.backend, self.dynamic, self.fullgraph = backend, dynamic, fullgraph
        self.breaks: list[Cause] = []
        self.failed_guards: dict[CodeType, list[str]] = {}

    @property
    def recompilations(self) -> list[Cause]:
        """Why the functions that this call went through were compiled again, now or earlier in this process."""
        found: list[Cause] = []
        for code, failures in self.failed_guards.items():
            reasons = [_failed_condition(failure) for failure in failures]
            if recompilations.has_hit_the_limit(failures):
                reasons.insert(0, "it has hit Dynamo's limit, so new cases run uncompiled")
            line = f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname}"
            for reason in dict.fromkeys(reasons):
                if reason and "BACKEND_MATCH" not in reason:  # A report's own backend fails that guard.
                    found.append(Cause(reason, line))
        return found

    def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recompilations.reopen(recompilations.at_the_limit())
        try:
            with recompilations.parts_uncompiled(fn := dynamo.uncompiled(fn)), scans_as_one_op():
                return compile_with(self._backend, fn, self.dynamic, self.fullgraph, {}, self._around)(*args, **kwargs)
        except frames.TorchDynamoException as error:
            reason, line = _cause(error)
            raise UsageError(f"cannot trace {line or 'the function'}\n  {reason}") from error
        finally:
            recompilations.reopen(self.failed_guards)
            # Copied, since later compilations will go on adding to these lists.
            self.failed_guards = {code: list(each) for code, each in self.failed_guards.items()}

    @set_for_compiling()
    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """`self.backend` gets the graph that fuser's own backend would compile."""
        repeating = drop_repeats(module)
        return repeating(self.backend(module, correct(module, inputs)))

    def _around(self, code: CodeType, arguments: list[Any], trace: Callable[[], Any]) -> Any:
        failures, found = self.failed_guards.setdefault(code, recompilations.failed_guards(code)), list[Cause]()

        def attempt() -> Any:
            found.clear()
            with patches.graph_breaks_noted(lambda error: found.append(_cause(error))):
                return trace()

        traced = recompilations.trace_aside(
            code, lambda: trace_frame(self.dynamic, code, arguments, attempt), failures.append
        )
        self.breaks += (each for each in dict.fromkeys(found) if each not in self.breaks)
        return traced
