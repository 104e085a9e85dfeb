"""The dependency graph of a block.

A task depends on the tasks that define the names it uses, on earlier side effects if it has one, and on earlier
accesses to the same memory if either of the two is a write (a hazard).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuser.runtime.plan.tasks import Enter, Task
from fuser.runtime.program.records import Compute, Conform


class Memory(NamedTuple):
    """One allocation, identified by the task that made it and the name that it gave."""

    maker: int
    name: str


OUTSIDE = Memory(0, "")  # All of a block's inputs count as one allocation, since any two may overlap.


class Dependencies:
    """The lists are indexed by task number, and hold task numbers."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.before: list[set[int]] = [set() for _ in tasks]  # the tasks that must be issued first
        self.hazards: list[set[int]] = [set() for _ in tasks]  # those of them that must also have finished
        self.memories: dict[str, tuple[Memory, ...]] = {}  # the allocations in which each value may lie
        self._follow_names(tasks)
        self._follow_effects(tasks)
        self._follow_memory(tasks)
        # `Leave` follows every task that nothing else follows.
        self.before[-1].update(set(range(len(tasks) - 1)).difference(*self.before))
        self.after: list[list[int]] = [[] for _ in tasks]
        for number, earlier in enumerate(self.before):
            for each in earlier:
                self.after[each].append(number)

    def memories_of(self, names: Iterable[str]) -> list[Memory]:
        return [memory for name in names for memory in self.memories.get(name, ())]

    def _follow_names(self, tasks: Sequence[Task]) -> None:
        """A use follows its definition. A name that is defined again, by a `Conform`, follows its earlier uses."""
        definer: dict[str, int] = {}
        users: defaultdict[str, list[int]] = defaultdict(list)
        for task in tasks:
            before = self.before[task.number]
            before.update(definer[name] for name in task.access.uses)
            for name in task.access.defines:
                before.update(users.pop(name, ()))
                definer[name] = task.number
            for name in task.access.uses:
                users[name].append(task.number)

    def _follow_effects(self, tasks: Sequence[Task]) -> None:
        """An ordered task follows the last ordered one, and any other task follows the last barrier."""
        last_ordered = last_barrier = 0
        for task in tasks[1:]:
            self.before[task.number].add(last_ordered if task.access.ordered else last_barrier)
            last_ordered = task.number if task.access.ordered else last_ordered
            last_barrier = task.number if task.access.barrier else last_barrier

    def _follow_memory(self, tasks: Sequence[Task]) -> None:
        writer: dict[Memory, int] = {}
        readers: defaultdict[Memory, list[int]] = defaultdict(list)
        for task in tasks:
            access, hazards = task.access, self.hazards[task.number]
            read, written = self.memories_of(access.reads), self.memories_of(access.writes)
            hazards.update(writer[memory] for memory in (*read, *written))
            for memory in read:
                readers[memory].append(task.number)
            for memory in (*written, *self._define(task)):
                hazards.update(readers.pop(memory, ()))
                writer[memory] = task.number
            hazards.discard(task.number)
            self.before[task.number] |= hazards

    def _define(self, task: Task) -> list[Memory]:
        """Record where the task's results lie, and return the allocations that are new."""
        access, new = task.access, []
        if isinstance(task.instruction, Enter):
            self.memories = dict.fromkeys(access.defines, (OUTSIDE,))
            return [OUTSIDE]
        if isinstance(task.instruction, Compute):
            return []
        for name in access.defines:
            own = [Memory(task.number, name)] if not access.base or isinstance(task.instruction, Conform) else []
            self.memories[name] = (*self.memories.get(access.base, ()), *own)
            new += own
        return new
