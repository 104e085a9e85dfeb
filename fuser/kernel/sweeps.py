"""Divide a kernel into sweeps over a row. A reduction that needs another's result takes a later sweep.

A softmax has three: one finds the maximum, one sums the exponentials, and one writes the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Below, KernelIR, Load, Reduce, Ref, Scan, Sort, Store
from fuser.symbolic.index import Index
from fuser.symbolic.sizes import Size


@dataclass(frozen=True)
class RowSweep:
    reductions: tuple[Ref, ...]
    effects: tuple[Ref, ...]
    sorts: tuple[Ref, ...] = ()  # Like a reduction, a sort takes in a whole row before it has any result.

    @property
    def roots(self) -> tuple[Ref, ...]:
        return (*self.reductions, *self.sorts, *self.effects)


@dataclass(frozen=True)
class SplitPhase:
    """One launch of a kernel whose rows are split into shares."""

    finished: Sequence[RowSweep]  # It combines their partial results.
    running: RowSweep | None
    closes: bool  # It does the closing effects.


def in_loop(kernel: KernelIR, ref: Ref) -> bool:
    """Whether the op's value changes along a row."""
    return bool(kernel.varies[ref] & kernel.reduced)


def sweeps_of(kernel: KernelIR) -> list[RowSweep]:
    """Only the last can lack reductions. A buffer is overwritten in the last, since each sweep may read it again."""
    ready: list[int] = []  # for each op, the first sweep that can have its value
    for op in kernel.body:
        ready.append(max((ready[ref] for ref in op.uses), default=0) + isinstance(op, Reduce | Sort))
    reductions = {ref: ready[ref] - 1 for ref, op in enumerate(kernel.body) if isinstance(op, Reduce)}
    effects = {ref: ready[ref] for ref in kernel.effects if in_loop(kernel, ref)}
    last = max([*reductions.values(), *effects.values()], default=-1)
    effects |= {ref: last for ref in effects if overwrites(kernel, ref)}
    kinds = reductions, effects, {ref: ready[ref] - 1 for ref in kernel.sorts}
    return [
        RowSweep(*(tuple(ref for ref, when in timed.items() if when == number) for timed in kinds))
        for number in range(last + 1)
    ]


def closing_effects(kernel: KernelIR) -> list[Ref]:
    """The effects that happen once for a whole row, after every sweep."""
    return [ref for ref in kernel.effects if not in_loop(kernel, ref)]


def overwrites(kernel: KernelIR, ref: Ref) -> bool:
    op = kernel.body[ref]
    return isinstance(op, Store) and op.buffer in kernel.overwritten


def element_roots(kernel: KernelIR, sweep: RowSweep) -> list[Ref]:
    """What a sweep must have at each element: the operands of its reductions and sorts, and its effects."""
    return [*(arg for ref in (*sweep.reductions, *sweep.sorts) for arg in kernel.body[ref].args), *sweep.effects]


def end_of(kernel: KernelIR, sweep: RowSweep) -> Size | None:
    """Where along the innermost axis a sweep may stop, if all its work is on the top of a sorted row."""

    def limit(ref: Ref) -> Size | None:
        op, mask = kernel.body[ref], None
        if type(op) is Store and op.args[1:]:
            mask = kernel.body[op.args[1]]
        elif isinstance(op, Reduce) and isinstance(term := kernel.body[op.args[0]], Apply) and term.name == "select":
            mask, _, other = (kernel.body[arg] for arg in term.args)
            mask = mask if getattr(other, "value", None) == REDUCTIONS[op.kind].identity(op.dtype) else None
        return mask.limit if isinstance(mask, Below) and mask.index == Index.of(kernel.axes[-1]) else None

    limits = set(map(limit, sweep.roots)) if kernel.sorts and len(kernel.reduced) == 1 else set()
    return limits.pop() if len(limits) == 1 else None


def loop_body(kernel: KernelIR, sweep: RowSweep) -> list[Ref]:
    """The ops that a sweep runs at every element, other than its own reductions."""
    return kernel.needed_for(element_roots(kernel, sweep), lambda ref: not in_loop(kernel, ref))


def carried(kernel: KernelIR) -> set[Ref]:
    """The values that a sweep would take from an earlier one, if a whole row were kept."""
    seen: set[Ref] = set()
    found: set[Ref] = set()
    for sweep in sweeps_of(kernel):
        new = [ref for ref in loop_body(kernel, sweep) if ref not in seen]
        found.update(used for ref in (*new, *sweep.reductions) for used in kernel.body[ref].uses if used in seen)
        seen.update(new)
    return found


def closing_clobbers(kernel: KernelIR) -> bool:
    """Whether a closing effect overwrites something that the last sweep reads, and so must wait for all of it."""
    needed = kernel.needed_for(sweeps_of(kernel)[-1].effects)
    loads = ((ref, op) for ref in needed if isinstance(op := kernel.body[ref], Load))
    return any(op.buffer in kernel.overwritten and not in_loop(kernel, ref) for ref, op in loads)


def phases_of(kernel: KernelIR) -> list[SplitPhase]:
    """A launch for each sweep. The closing effects take one more if they must wait for every share of the last."""
    sweeps = sweeps_of(kernel)
    phases = [SplitPhase(sweeps[:number], sweep, closes=False) for number, sweep in enumerate(sweeps)]
    if sweeps[-1].reductions or closing_clobbers(kernel):
        return [*phases, SplitPhase(sweeps, None, closes=True)]
    return [*phases[:-1], replace(phases[-1], closes=True)]


def worth_reading_back(kernel: KernelIR, finished: Sequence[RowSweep], running: RowSweep) -> list[Ref]:
    """The stores of earlier launches whose values take fewer bytes to read back than to compute again."""

    def bytes_read(stores: Sequence[Ref]) -> int:
        given = {kernel.body[ref].args[0] for ref in stores}
        needed = kernel.needed_for(element_roots(kernel, running), lambda ref: ref in given or not in_loop(kernel, ref))
        loads = [ref for ref in needed if isinstance(kernel.body[ref], Load)]
        return sum(kernel.body[ref].dtype.itemsize for ref in (*stores, *loads))

    chosen: list[Ref] = []
    for ref in (ref for sweep in finished for ref in sweep.effects):
        op = kernel.body[ref]
        is_whole = kernel.varies[ref] == kernel.varies[op.args[0]]
        if type(op) is Store and is_whole and bytes_read([*chosen, ref]) < bytes_read(chosen):
            chosen.append(ref)
    return chosen


def with_split_scans(kernel: KernelIR) -> KernelIR:
    """For rows that are split: each scan starts from the total of the shares before its own, which takes a sweep."""
    if not kernel.scans:
        return kernel
    body = Body(kernel.facts)
    moved: dict[Ref, Ref] = {}
    for ref, op in enumerate(kernel.body):
        if isinstance(op, Scan):
            operand = moved[op.args[0]]
            start = body.add(Reduce(dtype=op.dtype, args=(operand,), kind=op.kind, axes=kernel.reduced, before=True))
            moved[ref] = body.add(replace(op, args=(operand, start)))
        else:
            moved[ref] = body.copy(op, moved)
    return body.finish(kernel)
