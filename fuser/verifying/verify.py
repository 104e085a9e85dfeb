"""`fuser.verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fuser.frontend.aside import Aside, check_call
from fuser.frontend.stages import compile_traced
from fuser.frontend.torch_private import dynamo
from fuser.options import Options
from fuser.verifying import whole
from fuser.verifying.checking import Checker, Fault, Tally
from fuser.verifying.scripts import write_script
from fuser.verifying.state import State

LINES_SHOWN = 6
_DECIDE_KERNELS = "target", "eager_rounding", "autotune"


@dataclass(frozen=True, repr=False)
class Verdict:
    ok: bool
    _text: str
    script: Path | None = None  # that shows a kernel's fault again

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def _checked(settings: Options, dynamic: bool | None, fullgraph: bool, tally: Tally) -> Aside:
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        checker = Checker(tally)
        return checker.around(compile_traced(module, inputs, settings, checker.runner, for_report=True))

    return Aside(backend, dynamic, fullgraph)


def _is_wrong(fn: Callable[..., Any], args: Sequence[Any], dynamic: bool, **options: Any) -> bool:
    try:
        _checked(Options.read(options), dynamic, False, Tally()).call(fn, args, {})
    except Fault:
        return True
    return False


def _of_fault(fault: Fault, tally: Tally, settings: Options) -> Verdict:
    options = {name: value for name in _DECIDE_KERNELS if (value := getattr(settings, name))}
    script, (first, *others) = write_script(fault, {"dynamic": False, **options}, _is_wrong), fault.lines or [""]
    lines = [
        f"Wrong: the kernel {fault.kernel}, in the {'backward' if fault.is_backward else 'forward'} pass.",
        f"  at {first or 'an unknown line'}",
        *(f"  with {each}" for each in others[:LINES_SHOWN]),
        fault.mismatch.summary,
        f"The {tally.groups} groups before it are right. This script shows the fault again: {script}",
    ]
    return Verdict(False, "\n".join(lines), script)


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

    `fn` is run two or three times. Tensors, their gradients and the random state are put back after each.
    """
    check_call("verify", fn, args, kwargs)
    fn, settings, tally = dynamo.uncompiled(fn), Options.read(options, mode), Tally()
    state, aside = State(fn, (tuple(args), dict(kwargs or {}))), _checked(settings, dynamic, fullgraph, tally)

    def in_eager(mode: AbstractContextManager[Any]) -> whole.Outcome:
        with state.borrowed() as (args, kwargs), torch.compiler.set_stance("force_eager"):
            with mode:
                result = fn(*args, **kwargs)
            return whole.outcome(result, list(state.differentiable))

    eager = in_eager(state)
    try:
        with state.borrowed() as given:
            ours = whole.outcome(aside.call(fn, *given), list(state.differentiable))
    except Fault as fault:
        return _of_fault(fault, tally, settings)

    checked = f"{tally.groups} groups of {len(tally.kernels)} kernels" + f", {tally.backward} in backward," * bool(
        tally.backward
    )
    right = f"{checked} agree with their unfused ops to within rounding." if tally.groups else "no kernel ran."
    if tally.draws:
        return Verdict(
            True,
            f"OK: {right}\nThe random numbers are not eager's; with eager_random=True the results are compared too.",
        )
    distances = whole.distances(ours, eager)
    apart = ", and ".join(f"the {name} by {distance:.2g}" for name, distance in distances.items())
    apart = f"Relative to eager's norm, {apart.replace(' by ', ' differ by ', 1)}."
    gross = [name for name, distance in distances.items() if distance > whole.GROSS]
    with suppress(RuntimeError):  # Not every function runs in float64.
        gross = gross and whole.beyond_rounding(ours, eager, in_eager(whole.InFloat64()))
    if not gross:
        return Verdict(True, f"OK: {right}\n{apart}")
    causes = (
        "Either the fault lies outside the kernels, or the function magnifies rounding, as a choice of experts can."
    )
    return Verdict(False, f"Wrong: the {' and '.join(gross)} are not eager's, though {right}\n{apart}\n{causes}")
