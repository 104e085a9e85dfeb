"""Divide a kernel into passes over its reduced axes. A reduction that needs another's result takes a later pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser.kernel.body import Body
from fuser.kernel.ir import KernelIR, Load, Reduce, Ref, Scan, Store


@dataclass(frozen=True)
class RowSweep:
    reductions: tuple[Ref, ...]
    effects: tuple[Ref, ...]

    @property
    def roots(self) -> tuple[Ref, ...]:
        return (*self.reductions, *self.effects)


def in_loop(kernel: KernelIR, ref: Ref) -> bool:
    return bool(kernel.varies[ref] & kernel.reduced)


def sweeps_of(kernel: KernelIR) -> list[RowSweep]:
    """Only the last can lack reductions. A buffer is overwritten in the last, since each pass may read it again."""
    ready: list[int] = []  # for each op, the first pass that can have its value
    for op in kernel.body:
        ready.append(max((ready[ref] for ref in op.uses), default=0) + isinstance(op, Reduce))
    reductions = {ref: ready[ref] - 1 for ref, op in enumerate(kernel.body) if isinstance(op, Reduce)}
    effects = {ref: ready[ref] for ref in kernel.effects if in_loop(kernel, ref)}
    last = max([*reductions.values(), *effects.values()], default=-1)
    effects |= {ref: last for ref in effects if overwrites(kernel, ref)}
    return [
        RowSweep(*(tuple(ref for ref, when in timed.items() if when == number) for timed in (reductions, effects)))
        for number in range(last + 1)
    ]


def closing_effects(kernel: KernelIR) -> list[Ref]:
    """The effects that happen once for a whole row, after every pass."""
    return [ref for ref in kernel.effects if not in_loop(kernel, ref)]


def overwrites(kernel: KernelIR, ref: Ref) -> bool:
    op = kernel.body[ref]
    return isinstance(op, Store) and op.buffer in kernel.overwritten


def loop_body(kernel: KernelIR, each: RowSweep) -> list[Ref]:
    """The ops that one pass runs at every element, less its own reductions."""
    starts = [*(arg for ref in each.reductions for arg in kernel.body[ref].args), *each.effects]
    return kernel.needed_for(starts, lambda ref: not in_loop(kernel, ref))


def carried(kernel: KernelIR) -> set[Ref]:
    """The values that a pass would take from an earlier one, if a whole row were kept."""
    seen: set[Ref] = set()
    found: set[Ref] = set()
    for each in sweeps_of(kernel):
        new = [ref for ref in loop_body(kernel, each) if ref not in seen]
        found.update(used for ref in (*new, *each.reductions) for used in kernel.body[ref].uses if used in seen)
        seen.update(new)
    return found


def closes_apart(kernel: KernelIR) -> bool:
    """Whether a split's closing effects wait for every share: for its result, or until it has read what they write."""
    last = sweeps_of(kernel)[-1]
    loads = ((ref, op) for ref in kernel.needed_for(last.effects) if isinstance(op := kernel.body[ref], Load))
    return bool(last.reductions) or any(
        op.buffer in kernel.overwritten and not in_loop(kernel, ref) for ref, op in loads
    )


def stages_of(kernel: KernelIR) -> list[tuple[list[RowSweep], RowSweep | None]]:
    """The launches of a split kernel: the passes whose partial results each combines, and the pass that it runs."""
    passes = sweeps_of(kernel)
    stages: list[tuple[list[RowSweep], RowSweep | None]] = [
        (passes[:number], each) for number, each in enumerate(passes)
    ]
    return [*stages, (passes, None)] if closes_apart(kernel) else stages


def worth_reading_back(kernel: KernelIR, finished: Sequence[RowSweep], running: RowSweep) -> list[Store]:
    """What earlier launches stored, where reading that takes fewer bytes than computing it again."""

    def bytes_read(known: Sequence[Store]) -> int:
        given = {op.args[0] for op in known}
        starts = [*(arg for ref in running.reductions for arg in kernel.body[ref].args), *running.effects]
        needed = kernel.needed_for(starts, lambda ref: ref in given or not in_loop(kernel, ref))
        return sum(
            op.dtype.itemsize
            for op in (*known, *(kernel.body[ref] for ref in needed))
            if op in known or isinstance(op, Load)
        )

    chosen: list[Store] = []
    for ref, op in ((ref, kernel.body[ref]) for each in finished for ref in each.effects):
        is_whole = kernel.varies[ref] == kernel.varies[op.args[0]]
        if type(op) is Store and is_whole and bytes_read([*chosen, op]) < bytes_read(chosen):
            chosen.append(op)
    return chosen


def with_split_scans(kernel: KernelIR) -> KernelIR:
    """For a row that is shared out: each scan starts from the total of the shares before, which takes a pass."""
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
