"""Choose the order of a block's tasks by list scheduling.

A *slow* task is a collective or a task for the thread pool. The host starts it, goes on with other work, and waits for
it later. Of the tasks that are ready, the scheduler takes first:

1. those that do no work: size arithmetic, views and layout checks;
2. those that the author gave a higher priority;
3. those that the next slow task depends on, so that it starts early;
4. those that free at least as much memory as they allocate;
5. the earliest in the trace.

A task that has to wait for a slow one is put last, until `COVER` other tasks have run beside the slow one.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence

from fuser.runtime.plan.dependencies import OUTSIDE, Dependencies, Memory
from fuser.runtime.plan.tasks import POOL, Task
from fuser.runtime.program.records import Collective, Compute, Conform, View, Wait

# No slow task is started early while this many are running, since each holds the memory of its result.
MOST_IN_FLIGHT = 2
# How many tasks are moved ahead of a wait to hide it. Any more are better kept to hide the next wait.
COVER = 4


def choose_order(tasks: Sequence[Task], dependencies: Dependencies) -> list[Task]:
    """Schedule with and without rule 4, and take the order with the lower peak of memory."""
    usage = _Usage(tasks, dependencies)
    orders = (_Scheduler(tasks, dependencies, usage, thrifty).run() for thrifty in (False, True))
    return [tasks[number] for number in _with_late_views(min(orders, key=usage.peak), tasks, dependencies)]


class _Usage:
    """Which tasks use each allocation that the block makes, and how large it is."""

    def __init__(self, tasks: Sequence[Task], dependencies: Dependencies) -> None:
        self.weight: dict[Memory, int] = {}
        self.allocated = [0] * len(tasks)
        for task in tasks:
            if task.access.base:
                continue
            for each in task.access.allocates or getattr(task.instruction, "results", ()):
                self.weight[Memory(task.number, each.name)] = each.weight
                self.allocated[task.number] += each.weight
        self.needs = [
            set(filter(self.weight.__contains__, dependencies.memories_of(t.access.uses + t.access.defines)))
            for t in tasks
        ]
        self.users: defaultdict[Memory, set[int]] = defaultdict(set)
        for number, memories in enumerate(self.needs):
            for memory in memories:
                self.users[memory].add(number)

    def peak(self, order: Sequence[int]) -> int:
        left = {memory: len(users) for memory, users in self.users.items()}
        live = peak = 0
        for number in order:
            live += self.allocated[number]
            peak = max(peak, live)
            for memory in self.needs[number]:
                left[memory] -= 1
                live -= 0 if left[memory] else self.weight[memory]
        return peak


class _Scheduler:
    def __init__(self, tasks: Sequence[Task], dependencies: Dependencies, usage: _Usage, thrifty: bool) -> None:
        self.tasks, self.dependencies, self.usage, self.thrifty = tasks, dependencies, usage, thrifty
        self.unmet = [len(each) for each in dependencies.before]
        self.users = {memory: set(users) for memory, users in usage.users.items()}
        self.ready: list[tuple[tuple[int, ...], int]] = []  # a heap of (rank, task number)
        self.done: dict[int, None] = {}
        self.slow = deque(t.number for t in tasks if t.lane == POOL or isinstance(t.instruction, Collective))
        self.stalls = {number: self.stalled_by(tasks[number]) for number in self.slow}
        self.stalled = {each for stalled in self.stalls.values() for each in stalled}
        self.in_flight: dict[int, int] = {}  # for each slow task that is running, how many tasks have run since
        self.covered: set[int] = set()  # the stalled tasks that need be put off no longer
        self.urgent: set[int] = set()

    def stalled_by(self, slow: Task) -> set[int]:
        """The tasks that have to wait for `slow` to finish."""
        later = self.dependencies.after[slow.number]
        return {each for each in later if slow.lane == POOL or isinstance(self.tasks[each].instruction, Wait)}

    def rank(self, number: int) -> tuple[int, ...]:
        """The lowest runs first: (0 if free, 2 if it would stall, else 1; minus the priority; the reason; the
        position).
        """
        task = self.tasks[number]
        if number in self.stalled:
            if number not in self.covered:
                return 2, 0, 0, number
            needed_at = min(self.dependencies.after[number], default=number)
            return 1, -task.hints.priority, 2, needed_at if isinstance(task.instruction, Wait) else number
        if isinstance(task.instruction, Compute | View | Conform):
            return 0, 0, 0, number
        reason = 0 if number in self.urgent else 1 if self.thrifty and self.saves_memory(task) else 2
        return 1, -task.hints.priority, reason, number

    def saves_memory(self, task: Task) -> bool:
        """A write to an input never counts. Moved earlier, it could take effect before an earlier op raises."""
        freed = sum(self.usage.weight[each] for each in self.usage.needs[task.number] if len(self.users[each]) == 1)
        writes_outside = OUTSIDE in self.dependencies.memories_of(task.access.writes)
        return freed >= max(self.usage.allocated[task.number], 1) and not writes_outside

    def offer(self, number: int) -> None:
        """Queue a task if it is ready. Its older entries in the queue are skipped when they come up."""
        if not self.unmet[number] and number not in self.done:
            heapq.heappush(self.ready, (self.rank(number), number))

    def start_next_slow_task_early(self) -> None:
        """Mark the next slow task, and all that it depends on, as urgent, unless enough are running already."""
        while self.slow and self.slow[0] in self.done:
            self.slow.popleft()
        pending = [self.slow[0]] if self.slow and len(self.in_flight) < MOST_IN_FLIGHT else []
        while pending:
            if (number := pending.pop()) not in self.urgent and number not in self.done:
                self.urgent.add(number)
                self.offer(number)
                pending += self.dependencies.before[number]

    def follow_slow_tasks(self, number: int) -> None:
        """Update the record of the slow tasks that are running, now that task `number` has been scheduled."""
        for slow in list(self.in_flight):
            self.in_flight[slow] += not isinstance(self.tasks[number].instruction, Compute | View | Conform | Wait)
            if number in self.stalls[slow] or self.in_flight[slow] == COVER:
                self.covered |= self.stalls[slow]
                for each in self.stalls[slow]:
                    self.offer(each)
            if number in self.stalls[slow]:
                del self.in_flight[slow]
        if self.stalls.get(number):
            self.in_flight[number] = 0
        self.start_next_slow_task_early()

    def run(self) -> list[int]:
        self.offer(0)
        while self.ready:
            if (number := heapq.heappop(self.ready)[1]) in self.done:
                continue
            self.done[number] = None
            for memory in self.usage.needs[number]:
                self.users[memory].discard(number)
                if len(self.users[memory]) == 1:
                    self.offer(*self.users[memory])
            for later in self.dependencies.after[number]:
                self.unmet[later] -= 1
                self.offer(later)
            self.follow_slow_tasks(number)
        return list(self.done)


def _with_late_views(order: Sequence[int], tasks: Sequence[Task], dependencies: Dependencies) -> list[int]:
    """Move each view to just before its first use.

    The views of all the weights are ready from the start, and making them then would delay the first launch.
    """
    placed: dict[int, None] = {}
    for number in order:
        pending = [] if isinstance(tasks[number].instruction, View) else [number]
        while pending:
            if views := sorted((each for each in dependencies.before[pending[-1]] if each not in placed), reverse=True):
                pending += views
            else:
                placed[pending.pop()] = None
    return list(placed)
