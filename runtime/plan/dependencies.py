"""The dependency graph of a block, from its names, its effects, and the hazards on its memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuser.runtime.plan.tasks import Enter, Task
from fuser.runtime.program.records import Compute, Conform


class Memory(NamedTuple):
    """One allocation, known by the task that made it and the name that it gave."""

    maker: int
    name: str


OUTSIDE = Memory(0, "")  # All that a block is given counts as one, since any two inputs may overlap.


class Dependencies:
    """Tasks are known by their numbers."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.before: list[set[int]] = [set() for _ in tasks]  # what must be issued first
        self.hazards: list[set[int]] = [set() for _ in tasks]  # of those, what must also be done with some memory
        self.memories: dict[str, tuple[Memory, ...]] = {}  # where a value may lie
        self._follow_names(tasks)
        self._follow_effects(tasks)
        self._follow_memory(tasks)
        self.before[-1].update(set(range(len(tasks) - 1)).difference(*self.before))
        self.after: list[list[int]] = [[] for _ in tasks]
        for number, earlier in enumerate(self.before):
            for each in earlier:
                self.after[each].append(number)

    def memories_of(self, names: Iterable[str]) -> list[Memory]:
        return [memory for name in names for memory in self.memories.get(name, ())]

    def _follow_names(self, tasks: Sequence[Task]) -> None:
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
        """Returns the memory that is new."""
        access, new = task.access, []
        if isinstance(task.instruction, Enter):
            self.memories = dict.fromkeys(access.defines, (OUTSIDE,))
            return [OUTSIDE]
        for name in () if isinstance(task.instruction, Compute) else access.defines:
            own = [Memory(task.number, name)] if not access.base or isinstance(task.instruction, Conform) else []
            self.memories[name] = (*self.memories.get(access.base, ()), *own)
            new += own
        return new
