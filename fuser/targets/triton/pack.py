"""One Triton kernel that does the work of several: each in its own range of the grid, or one after another.

It is made for the variants that the example's sizes choose. For any other sizes, the members are launched one by one.
Members with the same code share one copy of it, after a binary search has picked their arguments.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.graph.formulas import folded
from fuser.runtime.program import formula
from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Choice, Delegate, Kernel, Step, Variant
from fuser.targets.parameters import unique_name
from fuser.targets.triton.calls import Caller
from fuser.targets.triton.chain import chain, pays


class Member(NamedTuple):
    kernel: Kernel
    conditions: tuple[Formula, ...]  # under which the kernel chooses `variant`
    variant: Variant


def parameters_taken(member: Member) -> int:
    """The most parameters that a member can add to one launch of a pack."""
    return max(len(step.arguments) for step in member.variant.steps) + 2


def pack(members: Sequence[Member], follower: Member | None = None) -> Kernel:
    """It takes each member's parameters in turn. A follower is run by the last of the others' programs to finish."""
    fresh = (f"p{number}" for number in itertools.count())
    parameters: list[str] = []
    conditions: list[Formula] = []
    variants: list[Variant] = []
    delegates = []
    for kernel, holds, variant in [*members, *filter(None, [follower])]:
        names = dict(zip([*kernel.parameters, *(each.name for each in variant.workspaces)], fresh))
        parameters += (names[each] for each in kernel.parameters)
        conditions += (formula.substitute(each, names) for each in holds)
        variants.append(variant.substituted(names))
        delegates.append(Delegate(kernel.name, tuple(names[each] for each in kernel.parameters)))

    def combined(variants: Sequence[Variant]) -> Variant:
        stages = itertools.zip_longest(*(each.steps for each in variants[: len(members)]))
        steps = [_Dispatcher(list(filter(None, stage))).together() for stage in stages]
        if follower:
            conditions.append(pays(steps[-1], variants[-1].steps[0]))
            steps[-1] = chain(steps[-1], variants[-1].steps[0])
        return Variant(tuple(steps), tuple(workspace for each in variants for workspace in each.workspaces))

    rivals = () if follower else tuple(map(combined, zip(*(each.rivals for each in variants))))
    together, condition = replace(combined(variants), rivals=rivals), folded("and", *dict.fromkeys(conditions))
    buckets = together if condition is True else Choice(condition, together, Variant((), (), tuple(delegates)))
    name = unique_name(f"{members[0].kernel.name}_and_{len(delegates) - 1}_more", delegates, condition, together)
    return Kernel(name, tuple(parameters), members[0].kernel.device, buckets)


class _Dispatcher(Caller):
    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        self.families: dict[Code, list[Step]] = {}
        for step in steps:
            self.families.setdefault(step.code, []).append(step)
        self.steps = [step for family in self.families.values() for step in family]
        counts = [folded("*", *step.grid) for step in self.steps]
        self.starts = [folded("+", 0, *counts[:position]) for position in range(len(counts) + 1)]

    def search(self, runs: Sequence[range], found: Sequence[Sequence[str]]) -> Iterator[str]:
        """Lines that run `found[i]` in the programs of the members in `runs[i]`."""
        if len(runs) == 1:
            yield from found[0]
            return
        half = len(runs) // 2
        yield f"if program < {self.integer(self.starts[runs[half].start])}:"
        yield from (f"    {line}" for line in self.search(runs[:half], found[:half]))
        yield "else:"
        yield from (f"    {line}" for line in self.search(runs[half:], found[half:]))

    def in_turn(self, runs: Sequence[range], found: Sequence[Sequence[str]]) -> Iterator[str]:
        """Like `search`, with no `else`.

        Triton merges the ends of an `if` and an `else` that are alike. Their shared memory is then in use at the same
        time, so a pack of products would need the sum of its members' and not the greatest.
        """
        for run, lines in zip(runs, found):
            start, end = (self.integer(self.starts[member]) for member in (run.start, run.stop))
            yield f"if ({start} <= program) & (program < {end}):"
            yield from (f"    {line}" for line in lines)

    def family(self, code: Code, run: range) -> list[str]:
        """Each family's variables are its own, since Triton wants one type for a name on both sides of an `if`."""
        is_split = any(self.steps[member].grid[1] != 1 for member in run)
        placing = ["start", "width"] if is_split else ["start"]  # where in the grid a member's programs lie
        names = [f"{name}_{run.start}" for name in (*placing, *(parameter.name for parameter in code.parameters))]

        def arguments(member: int) -> list[str]:
            step = self.steps[member]
            values = [*map(self.integer, (self.starts[member], *step.grid)[: len(placing)]), *self.arguments(step)]
            return [f"{name} = {value}" for name, value in zip(names, values)]

        lines = list(self.search([range(member, member + 1) for member in run], list(map(arguments, run))))
        program = f"(program - {names[0]})"
        ids = f"{program} % {names[1]}, {program} // {names[1]}" if is_split else f"{program}, {self.integer(0)}"
        return [*lines, f"{code.name}({ids}, {', '.join(names[len(placing) :])})"]

    def together(self) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        ends = itertools.accumulate(map(len, self.families.values()), initial=0)
        runs = [range(*pair) for pair in itertools.pairwise(ends)]
        dispatch = self.in_turn if any("tl.dot(" in code.source for code in self.families) else self.search
        lines = ["program = tl.program_id(0)", *dispatch(runs, list(map(self.family, self.families, runs)))]
        label, warps = f"{self.steps[0].code.name}_and_{len(self.steps) - 1}_more", max(c.warps for c in self.families)
        return self.step(label, self.steps, lines, (self.starts[-1], 1), warps)
