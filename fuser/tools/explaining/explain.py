"""`fuser.explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.aside import Aside, check_call
from fuser.options import Options
from fuser.pipeline import Compilation
from fuser.runtime.python.autograd.gradients import Runner
from fuser.tools.explaining.data_sizes import noting_sizes
from fuser.tools.explaining.report import Report


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **options: Any,
) -> Report:
    """Compile `fn` as `fuser.compile` would for these arguments, and report on it.

    `fn` is run once, on eager's ops and not on the kernels, so a GPU target needs no GPU.
    """
    check_call("explain", fn, args, kwargs)
    report, settings = Report(getattr(fn, "__name__", type(fn).__name__)), Options.read(options, mode)

    def record(compilation: Compilation, is_backward: bool) -> Runner:
        report.compilations.append(compilation)
        if is_backward:
            report.backward.append(compilation)
        return list  # It is never called.

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        first = len(report.compilations)
        compile_traced(module, inputs, settings, record, for_report=True)
        return noting_sizes(module, report.compilations[first:])

    aside = Aside(backend, dynamic, fullgraph)
    aside.call(fn, args, kwargs or {})
    report.breaks, report.recompilations = aside.breaks, aside.recompilations
    return report
