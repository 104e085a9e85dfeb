"""`fuser.explain`: what fused, what did not, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fuser.frontend import torch_private
from fuser.frontend.compile import compile_with, trace_frame
from fuser.frontend.stages import compile_traced
from fuser.fusion.plan import Fused
from fuser.graph.ir import Node
from fuser.launches import costs_of
from fuser.options import Options
from fuser.pipeline import Compilation
from runtime.errors import UsageError
from runtime.program import Launch, walk
from runtime.wrapping import Runner

ROWS_SHOWN = 12


@dataclass
class Report:
    """Print it. Its attributes are not part of the public interface."""

    compilations: list[Compilation] = field(default_factory=list)

    @property
    def groups(self) -> list[tuple[str, Fused]]:
        return [(kernel.name, fused) for each in self.compilations for fused, kernel in each.kernels.items()]

    @property
    def unfused(self) -> list[Node]:
        """The calls that move data."""
        steps = (step for each in self.compilations for step in each.plan.steps if isinstance(step, Node))
        return [step for step in steps if step.op == "call" and step.attrs["reason"]]

    def __str__(self) -> str:
        groups, unfused = self.groups, self.unfused
        refusals = [refusal for each in self.compilations for refusal in each.plan.refusals]
        counts = {
            "graphs": len(self.compilations),
            "groups": len(groups),
            "kernels": len({name for name, _ in groups}),
            "launches": sum(
                isinstance(step, Launch) for each in self.compilations for step in walk(each.program.instructions)
            ),
            "unfused ops": len(unfused),
        }
        lines = [", ".join(f"{what}: {count}" for what, count in counts.items())]
        lines += _table("Fused", ((name, fused.line) for name, fused in groups))
        lines += self._launches()
        lines += _table("Unfused", ((f"{n.attrs['op']}: {n.attrs['reason']}", n.origin.line) for n in unfused))
        apart = ((f"{r.first.origin.op} and {r.second.origin.op}: {r.reason}", r.second.origin.line) for r in refusals)
        return "\n".join(lines + _table("Left apart", apart))

    def _launches(self) -> list[str]:
        """At the example's sizes, those that move the most first."""
        costs = Counter(
            c for each in self.compilations for it in each.launches for c in costs_of(it, each.examples) or ()
        )
        moved = sum(cost.bytes * count for cost, count in costs.items())
        lines = ["", f"Launched, moving {moved:,} bytes by the cost model"] if costs else []
        for cost, count in sorted(costs.items(), key=lambda each: -each[0].bytes * each[1])[:ROWS_SHOWN]:
            grid = f", grid {' x '.join(map(str, cost.grid))} of {cost.code.warps} warps" if cost.grid else ""
            lines += [f"  {count:4} x {cost.code.name}", f"         {cost.bytes:,} bytes{grid}"]
        return lines + [f"  and {len(costs) - ROWS_SHOWN} more"] * (len(costs) > ROWS_SHOWN)


def _table(title: str, rows: Iterable[tuple[str, str]]) -> list[str]:
    """Rows that are alike are counted, and shown with the line of the last."""
    rows = list(rows)
    counts, line_of = Counter(what for what, _ in rows), dict(rows)
    lines = ["", title] if rows else []
    for what, count in counts.most_common(ROWS_SHOWN):
        lines += [f"  {count:4} x {what}", *([f"         {line_of[what]}"] if line_of[what] else [])]
    return lines + [f"  and {len(counts) - ROWS_SHOWN} more"] * (len(counts) > ROWS_SHOWN)


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool | None = None,
    **options: Any,
) -> Report:
    """Compile `fn` as `fuser.compile` would for these arguments, and report on it.

    `fn` is run once, on eager's ops and not on the kernels, so a GPU target needs no GPU.
    """
    if not isinstance(args, tuple | list):
        raise UsageError(f"the argument 'args' is a {type(args).__name__}; expected a tuple, as in explain(fn, (x,))")
    report, settings = Report(), Options.read(options)

    def record(compilation: Compilation, is_backward: bool) -> Runner:
        report.compilations.append(compilation)
        return list  # It is never called.

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compile_traced(module, inputs, settings, record, lazy_backward=False)
        return module.forward

    def around(arguments: list[Any], trace: Callable[[], Any]) -> Any:
        return torch_private.trace_aside(lambda: trace_frame(dynamic, arguments, trace))

    compile_with(backend, torch_private.uncompiled(fn), dynamic, False, {}, around)(*args, **(kwargs or {}))
    return report
