"""One Triton kernel that does the work of several, each in its own range of the grid.

It is made for the variants that the example's sizes choose. For any other sizes, the members are launched one by one.
Members with the same code share one copy of it, after a binary search has picked their arguments.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.codegen.triton_writer import as_device_function
from runtime import formula
from runtime.code import Code, Parameter
from runtime.formula import Formula
from runtime.program import Choice, Delegate, Kernel, Step, Tensor, Variant


class Member(NamedTuple):
    kernel: Kernel
    conditions: tuple[Formula, ...]  # under which the kernel chooses `variant`
    variant: Variant


def parameters_taken(member: Member) -> int:
    """At most, in any one launch."""
    return max(len(step.arguments) for step in member.variant.steps) + 2


def pack(members: Sequence[Member]) -> Kernel:
    """It takes each member's parameters in turn."""
    fresh = (f"p{number}" for number in itertools.count())
    parameters: list[str] = []
    conditions: dict[Formula, None] = {}
    workspaces: list[Tensor] = []
    stages: list[list[Step]] = [[] for _ in range(max(len(each.variant.steps) for each in members))]
    delegates = []
    for kernel, holds, variant in members:
        names = dict(zip([*kernel.parameters, *(each.name for each in variant.workspaces)], fresh))

        def renamed(formulas: Sequence[Formula], names: dict[str, str] = names) -> tuple[Formula, ...]:
            return tuple(formula.substitute(each, names) for each in formulas)

        parameters += (names[each] for each in kernel.parameters)
        conditions |= dict.fromkeys(renamed(holds))
        workspaces += (replace(each, name=names[each.name], shape=renamed(each.shape)) for each in variant.workspaces)
        delegates.append(Delegate(kernel.name, renamed(kernel.parameters)))
        for stage, step in zip(stages, variant.steps):
            stage.append(replace(step, grid=renamed(step.grid), arguments=renamed(step.arguments)))

    together = Variant(tuple(_Dispatcher(stage).step() for stage in stages), tuple(workspaces))
    buckets = Choice(("and", *conditions), together, Variant((), (), tuple(delegates))) if conditions else together
    name = _name(
        members[0].kernel.name, len(members), ([each.kernel.name for each in members], tuple(conditions), together)
    )
    return Kernel(name, tuple(parameters), members[0].kernel.device, buckets)


def _name(first: str, count: int, content: object) -> str:
    return f"{first}_and_{count - 1}_more_{hashlib.sha256(repr(content).encode()).hexdigest()[:8]}"


def _folded(operator: str, *operands: Formula) -> Formula:
    whole = (operator, *operands)
    return formula.evaluate(whole, {}) if all(isinstance(each, int) for each in operands) else whole


class _Dispatcher:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.families: dict[Code, list[Step]] = {}
        for step in steps:
            self.families.setdefault(step.code, []).append(step)
        self.steps = [step for family in self.families.values() for step in family]
        counts = [_folded("*", *step.grid) for step in self.steps]
        self.starts = [_folded("+", 0, *counts[:position]) for position in range(len(counts) + 1)]
        self.parameters: dict[tuple[Formula, Parameter], Parameter] = {}

    def argument(self, value: Formula, like: Parameter) -> str:
        key = value, replace(like, name="")
        return self.parameters.setdefault(key, replace(like, name=f"a{len(self.parameters)}")).name

    def integer(self, value: Formula) -> str:
        return (
            f"tl.full((), {value}, tl.int32)" if isinstance(value, int) else self.argument(value, Parameter("", "i32"))
        )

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

    def family(self, code: Code, run: range) -> list[str]:
        """Each family's variables are its own, since Triton wants one type for a name on both sides of an `if`."""
        is_split = any(self.steps[member].grid[1] != 1 for member in run)
        names = [f"{each}_{run.start}" for each in ("start", *["width"] * is_split, *(p.name for p in code.parameters))]

        def arguments(member: int) -> list[str]:
            step = self.steps[member]
            values = [self.integer(each) for each in (self.starts[member], *step.grid[:is_split])]
            values += map(self.argument, step.arguments, code.parameters)
            return [f"{name} = {value}" for name, value in zip(names, values)]

        lines = list(self.search([range(member, member + 1) for member in run], list(map(arguments, run))))
        program = f"(program - {names[0]})"
        ids = f"{program} % {names[1]}, {program} // {names[1]}" if is_split else f"{program}, {self.integer(0)}"
        return [*lines, f"{code.name}({ids}, {', '.join(names[1 + is_split :])})"]

    def step(self) -> Step:
        if len(self.steps) == 1:
            return self.steps[0]
        ends = itertools.accumulate(map(len, self.families.values()), initial=0)
        runs = [range(*pair) for pair in itertools.pairwise(ends)]
        lines = ["program = tl.program_id(0)", *self.search(runs, list(map(self.family, self.families, runs)))]
        parameters, first = tuple(self.parameters.values()), self.steps[0].code
        name = _name(first.name, len(self.steps), (lines, parameters))
        head = f"@triton.jit\ndef {name}({', '.join(each.name for each in parameters)}):"
        source = "\n\n".join([*map(as_device_function, self.families), "\n    ".join([head, *lines]) + "\n"])
        warps, asserts = max(code.warps for code in self.families), any(code.asserts for code in self.families)
        failures = tuple(dict.fromkeys(failure for step in self.steps for failure in step.failures))
        code = Code(name, first.target, source, parameters, warps, asserts)
        return Step(code, (self.starts[-1], 1), tuple(value for value, _ in self.parameters), failures)
