"""`fuser.verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.aside import Aside, check_call
from fuser.options import Options
from fuser.tools.verifying import whole
from fuser.tools.verifying.checking import Checker, Fault
from fuser.tools.verifying.scripts import write_script
from fuser.tools.verifying.state import StateSnapshot
from fuser.torch_private import dynamo

LINES_SHOWN = 6
_DECIDE_KERNELS = "target", "eager_rounding", "autotune", "products"


@dataclass(frozen=True, repr=False)
class Verdict:
    ok: bool
    _text: str
    script: Path | None = None  # reproduces a kernel's fault

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def _checked(checker: Checker, settings: Options, dynamic: bool | None, fullgraph: bool = False) -> Aside:
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return checker.around(compile_traced(module, inputs, settings, checker.runner, for_report=True))

    return Aside(backend, dynamic, fullgraph)


def _is_wrong(fn: Callable[..., Any], args: Sequence[Any], dynamic: bool, **options: Any) -> bool:
    try:
        _checked(checker := Checker(), Options.read(options), dynamic).call(fn, args, {})
    except Fault:
        return True
    finally:
        checker.known = {}
    return False


def _of_fault(fault: Fault, checker: Checker, settings: Options) -> Verdict:
    options = {name: value for name in _DECIDE_KERNELS if (value := getattr(settings, name))}
    script, line = write_script(fault, {"dynamic": False, **options}, _is_wrong)
    first, *others = list(dict.fromkeys(filter(None, [line, *fault.lines]))) or ["an unknown line"]
    lines = [
        f"Wrong: the kernel {fault.kernel}, in the {'backward' if fault.is_backward else 'forward'} pass.",
        f"  at {first}",
        *(f"  with {each}" for each in others[:LINES_SHOWN]),
    ]
    if len(others) > LINES_SHOWN:
        lines.append(f"  and {len(others) - LINES_SHOWN} more")
    lines += [
        fault.mismatch.summary,
        f"The {checker.groups} groups before it are right. This script shows the fault again: {script}",
    ]
    return Verdict(False, "\n".join(lines), script)


class _Runs:
    """Runs the user's function several times, each from the same state. The first run is eager's."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.fn, self.state = fn, StateSnapshot(fn, args, kwargs)
        self.written: list[torch.Tensor] | None = None
        self.eager = self.in_eager(self.state)

    def outcome(self, call: Callable[..., Any], twins: Mapping[torch.Tensor, torch.Tensor]) -> whole.Outcome:
        with self.state.borrowed():
            result = call()
            self.written = self.state.written() if self.written is None else self.written
            return whole.outcome(result, [twins.get(each, each) for each in self.written], self.state.differentiable)

    def in_eager(self, mode: AbstractContextManager[Any]) -> whole.Outcome:
        def call() -> Any:
            with mode:
                args, kwargs = self.state.arguments()
                return self.fn(*args, **kwargs)

        with torch.compiler.set_stance("force_eager"):
            return self.outcome(call, getattr(mode, "twins", {}))

    def compiled(self, aside: Aside) -> whole.Outcome:
        return self.outcome(lambda: aside.call(self.fn, *self.state.arguments()), {})

    def excuse(self, ours: whole.Outcome) -> str | None:
        """A harmless explanation for a large difference from eager, if there is one."""
        if max(whole.distances(self.in_eager(nullcontext()), self.eager).values()) > whole.GROSS / 4:
            return "Eager's own differ from one run to the next, so that shows nothing."
        with suppress(Exception):  # Not every function runs in float64, and its random numbers would be others.
            if not (self.state.has_drawn or whole.beyond_rounding(ours, self.eager, self.in_eager(whole.InFloat64()))):
                return "Eager's own are about as far from float64's, so that is rounding."
        return None


def _of_whole(runs: _Runs, ours: whole.Outcome, checker: Checker) -> Verdict:
    """The verdict on the call as a whole, once every kernel has passed."""
    in_backward = f", {checker.backward} in backward," if checker.backward else ""
    checked = f"{checker.groups} groups of {len(checker.kernels)} kernels{in_backward}"
    right = f"{checked} agree with their unfused ops to within rounding." if checker.groups else "no kernel ran."
    if checker.draws:
        hint = "The random numbers are not eager's; with eager_random=True the results are compared too."
        return Verdict(True, f"OK: {right}\n{hint}")
    if not runs.eager["results"]:
        return Verdict(True, f"OK: {right}\nIt neither returns nor writes a tensor, so nothing else was compared.")
    distances = whole.distances(ours, runs.eager)
    apart = ", and ".join(f"the {name} by {distance:.2g}" for name, distance in distances.items())
    apart = f"Relative to eager's norm, {apart.replace(' by ', ' differ by ', 1)}."
    if not (gross := [name for name, distance in distances.items() if distance > whole.GROSS]):
        return Verdict(True, f"OK: {right}\n{apart}")
    if excuse := runs.excuse(ours):
        return Verdict(True, f"OK: {right}\n{apart} {excuse}")
    causes = (
        "Either the fault lies outside the kernels, or the function magnifies rounding, as a choice of experts can."
    )
    return Verdict(False, f"Wrong: the {' and '.join(gross)} are not eager's, though {right}\n{apart}\n{causes}")


def verify(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **options: Any,
) -> Verdict:
    """Compile `fn` as `fuser.compile` would, and check each kernel on these arguments, in backward too.

    `fn` is run two to four times. Its tensors, its objects' attributes and the random state are put back after each.
    """
    check_call("verify", fn, args, kwargs)
    settings, checker = Options.read(options, mode), Checker()
    runs = _Runs(dynamo.uncompiled(fn), args, kwargs or {})
    try:
        ours = runs.compiled(_checked(checker, settings, dynamic, fullgraph))
    except Fault as fault:
        with runs.state.borrowed():
            return _of_fault(fault, checker, settings)
    finally:
        checker.known = {}  # Dynamo keeps the checker.
    return _of_whole(runs, ours, checker)
