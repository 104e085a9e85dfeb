"""Kernels that reduce two ways: along rows, and across them. A norm's input and weight gradients are the usual case.

A reduction across rows is finished only when every row is. So only late effects, which run after all the rows, may use
its result. Each function here turns such a kernel into two ordinary ones, with workspaces between them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuser.kernel import sweeps
from fuser.kernel.axes import tidy_loops
from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction, Workspace
from fuser.kernel.ir import Derivation, KernelIR, Partial, Reduce, Ref
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import Size


def _reductions(kernel: KernelIR, crossing: bool) -> dict[Ref, Reduce]:
    ops = ((ref, op) for ref, op in enumerate(kernel.body) if isinstance(op, Reduce))
    return {ref: op for ref, op in ops if (op.axes != kernel.reduced) == crossing}


def _late_effects(kernel: KernelIR) -> list[Ref]:
    crossing = _reductions(kernel, crossing=True)
    return [ref for ref in kernel.effects if not crossing.keys().isdisjoint(kernel.needed_for([ref]))]


def summed_rows(kernel: KernelIR) -> list[Axis]:
    """The axes that tell rows apart, and that the crossing reductions take away."""
    return [axis for axis in kernel.axes if axis in kernel.crossed and axis not in kernel.reduced]


def takes_whole_rows(kernel: KernelIR) -> bool:
    """Whether the crossing reductions take away the row's axes too, as a loss's final sum does."""
    return kernel.crossed >= kernel.reduced


def in_one_pass(kernel: KernelIR, strips: Size | None) -> tuple[KernelIR, KernelIR]:
    """The first kernel does the rows and leaves partial results, and the second combines those.

    A strip is a run of rows. There is one partial result for each strip, and the first kernel's first axis numbers the
    strips. With no `strips` there is one for each row. If `takes_whole_rows`, the partial results are ordinary
    reductions, and any schedule serves.
    """
    crossing, late = _reductions(kernel, crossing=True), _late_effects(kernel)
    strip = [] if strips is None else [Axis(max(axis.number for axis in kernel.axes) + 1, strips)]
    summed = [axis for axis in strip or summed_rows(kernel) if axis.extent != 1]
    kept = sorted((axis for axis in kernel.axes if axis not in kernel.crossed), key=kernel.reduced.__contains__)
    partials = {ref: Workspace(f"passed{ref}", op.dtype, [*summed, *kept]) for ref, op in crossing.items()}

    first, early = Extraction(kernel), [ref for ref in kernel.effects if ref not in late]
    first.take([*early, *(op.args[0] for op in crossing.values())])
    for ref, op in crossing.items():
        operand, partial = (first.moved[op.args[0]],), partials[ref]
        if takes_whole_rows(kernel):
            partial.store(first.body, first.body.add(replace(op, args=operand, axes=kernel.reduced)))
        else:
            first.body.add(
                Partial(dtype=op.dtype, args=operand, index=partial.index, buffer=partial.buffer, kind=op.kind)
            )

    def combined(ref: Ref) -> Callable[[Body], Ref]:
        def obtain(body: Body) -> Ref:
            loaded = partials[ref].load(body)
            return body.add(replace(crossing[ref], args=(loaded,), axes=frozenset(summed))) if summed else loaded

        return obtain

    second = Extraction(kernel, {ref: combined(ref) for ref in crossing})
    second.take(late)
    return (
        first.finish(Derivation.ALONG_ROWS, [*strip, *kernel.axes], kernel.reduced, partials.values()),
        tidy_loops(second.finish(Derivation.ACROSS_ROWS, [*summed, *kept], summed, partials.values())),
    )


def in_two_passes(kernel: KernelIR) -> tuple[KernelIR, KernelIR]:
    """The first kernel only reduces the rows. The second reads them again, does the rest, and reduces across them."""
    along, late = _reductions(kernel, crossing=False), _late_effects(kernel)
    rows = [axis for axis in kernel.axes if axis not in kernel.reduced]
    totals = {ref: Workspace(f"passed{ref}", op.dtype, rows) for ref, op in along.items()}
    for_rows = [ref for ref in sweeps.closing_effects(kernel) if ref not in late]

    second = Extraction(kernel, {ref: total.load for ref, total in totals.items()})
    second.take(ref for ref in kernel.effects if ref not in for_rows)
    first, wanted = Extraction(kernel), [ref for ref in totals if ref in second.moved]
    first.take([*for_rows, *wanted])
    for ref in wanted:
        totals[ref].store(first.body, first.moved[ref])
    return (
        tidy_loops(first.finish(Derivation.ALONG_ROWS, kernel.axes, kernel.reduced, totals.values())),
        tidy_loops(second.finish(Derivation.ACROSS_ROWS, kernel.axes, kernel.crossed, totals.values())),
    )
