"""Prove, for all sizes, that a `MemoryPlan` never gives two live tensors the same memory. Export runs it on each.

It shares nothing with the planner but each instruction's `Access`. It goes through the tasks as the executor will, and
notes which tensors each new one clobbers: all those of its arena that it is not known to lie above or beneath. No task
may then use a value whose memory has been clobbered.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

from fuser.runtime.errors import CompilerError
from fuser.runtime.plan.arenas import Arena, MemoryPlan
from fuser.runtime.plan.listing import describe
from fuser.runtime.plan.tasks import Leave, Task
from fuser.runtime.program.formula import names_in
from fuser.runtime.program.records import Launch, Tensor, While, uses_in


def check_arenas(plan: MemoryPlan, given: Collection[str] = ()) -> None:
    """Raises CompilerError unless the plan is safe."""
    checker = _ArenaChecker(plan, given)
    for task in plan.tasks:
        checker.run(task)


def _reject(task: Task, problem: str) -> NoReturn:
    raise CompilerError(f"the arena is unsafe: {task.number} ({describe(task.instruction)}) {problem}")


class _ArenaChecker:
    """A *root* is a tensor that a task allocates. A *home* is one that the plan gives memory to."""

    def __init__(self, plan: MemoryPlan, given: Collection[str]) -> None:
        self.plan, self.defined = plan, set[str]()
        self.roots: dict[str, set[str]] = {}  # those whose memory each value may share
        self.homes = {name: name for name in given}  # of each root
        self.arena_of: dict[str, int] = {}  # of each home that is a temporary
        self.beneath: dict[str, set[str]] = {}  # and all that end before it starts
        self.intact: set[str] = set()  # the roots whose contents are still there

    def run(self, task: Task) -> None:
        access = task.access
        if task.number in self.plan.arenas:
            self.lay_out(task, self.plan.arenas[task.number])
        if undefined := set(access.uses) - self.defined:
            _reject(task, f"uses {min(undefined)} before it is defined")
        used = self.roots_of(access.uses)
        overwritten = [self.allocate(task, each) for each in access.allocates]
        if lost := (used | {each.name for each in access.allocates}) - self.intact:
            _reject(task, f"needs {min(lost)}, whose memory has been given to another")
        self.intact.difference_update(overwritten)
        if isinstance(task.instruction, Leave) and (inside := {r for r in used if self.homes[r] in self.arena_of}):
            _reject(task, f"returns {min(inside)}, which is in an arena")
        if access.base:
            self.roots |= dict.fromkeys(access.defines, self.roots_of([access.base]))
        if isinstance(loop := task.instruction, While):
            for result in loop.results:
                changed = [
                    each for place, each in enumerate(loop.initial) if place in loop.owns and (place,) == result.path
                ]
                self.roots[result.name] = self.roots_of(list(uses_in(changed)))
        self.defined.update(access.defines)

    def roots_of(self, names: Collection[str]) -> set[str]:
        return {root for name in names for root in self.roots.get(name, ())}

    def lay_out(self, task: Task, arena: Arena) -> None:
        for tensor in (*arena.leaving, *(each.tensor for each in arena.places)):
            sizes = {name for size in (*tensor.shape, *(tensor.strides or ())) for name in names_in(size)}
            if not sizes <= self.defined or tensor.name in self.homes:
                _reject(task, f"lays out {tensor.name} twice, or before its size is known")
            self.homes[tensor.name] = tensor.name
        for tensor, above in arena.places:
            if any(self.arena_of.get(each) != task.number for each in above):
                _reject(task, f"puts {tensor.name} above a tensor that is not before it in its arena")
            self.arena_of[tensor.name] = task.number
            self.beneath[tensor.name] = set(above).union(*(self.beneath[each] for each in above))

    def allocate(self, task: Task, tensor: Tensor) -> str:
        """Returns the operand that it overwrites, if any. That stays intact while the task runs."""
        name, operand = tensor.name, self.plan.overwrites.get(tensor.name, "")
        if operand:
            is_allowed = isinstance(task.instruction, Launch) and (name, operand) in task.instruction.in_place
            readers = [each for each in task.access.reads if operand in self.roots.get(each, ())]
            if not is_allowed or readers != [operand]:
                _reject(task, f"may not write {name} over {operand}")
            self.homes[name] = self.homes[operand]
        if name not in self.homes:
            _reject(task, f"has no memory for {name}")
        self.intact = {each for each in self.intact if each == operand or self.are_apart(each, name)} | {name}
        self.roots[name] = {name}
        return operand

    def are_apart(self, one: str, other: str) -> bool:
        first, second = self.homes[one], self.homes[other]
        if first in self.arena_of and self.arena_of[first] == self.arena_of.get(second):
            return first in self.beneath[second] or second in self.beneath[first]
        return first != second
