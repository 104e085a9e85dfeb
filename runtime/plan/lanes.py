"""Put each task on a lane (a stream, the thread pool or the calling thread), and synchronise the lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.runtime.plan.dependencies import Dependencies
from fuser.runtime.plan.tasks import COMPUTE, POOL, THIS_THREAD, TO_DEVICE, TO_HOST, Mode, Task
from fuser.runtime.program.records import Call, Collective, Conform, Copy, If, Launch, Wait, While
from fuser.runtime.program.values import Device

# In bytes of results. Handing an op to a thread and back takes about as long as the op takes to write so many.
WORTH_A_THREAD = 1 << 18

Clock = dict[str, int]  # for each stream, the place of its latest task that is known to have finished


def choose_lanes(tasks: Sequence[Task], dependencies: Dependencies, main: Device | None, use_pool: bool) -> None:
    for task in tasks:
        instruction, device = task.instruction, task.access.device
        if main is None or device is None or device.type != main.type:
            task.lane = POOL if use_pool and _pays_to_offload(task, main) else THIS_THREAD
            continue
        task.mode, task.lane = Mode.SYNC if task.access.synchronises else Mode.ASYNC, COMPUTE
        if device != main or isinstance(instruction, Collective | Wait):
            continue  # PyTorch orders other devices' streams, and a process group's, against the current ones.
        if task.hints.stream:
            task.lane = task.hints.stream
        elif isinstance(instruction, Copy):
            task.lane = TO_HOST if instruction.to_host else TO_DEVICE
        elif isinstance(instruction, Conform):
            # It goes on its producer's stream, so that no other stream has to wait for the producer yet.
            producer = tasks[max(dependencies.hazards[task.number])]
            task.lane = producer.lane if producer.lingers else COMPUTE


def _pays_to_offload(task: Task, main: Device | None) -> bool:
    """Whether a host op should run in the thread pool.

    On the calling thread, a large one would keep the GPU waiting for launches. With no GPU nothing is gained, since the
    op's own threads fill the cores.
    """
    instruction = task.instruction
    if type(instruction) not in (Call, Launch) or task.access.base or task.access.barrier:
        return False
    if task.hints.stream:
        return task.hints.stream != COMPUTE
    weight = sum(each.weight for each in (*getattr(instruction, "results", ()), *task.access.allocates))
    return main is not None and not task.access.ordered and weight >= WORTH_A_THREAD


def place_events(tasks: Sequence[Task], dependencies: Dependencies) -> None:
    """Fill in `waits`, `joins`, `shares` and `records`. `tasks` are in their final order.

    No task waits for an event that its lane's earlier waits already imply.
    """
    placer = _EventPlacer(tasks, dependencies)
    for position in range(len(tasks)):
        placer.place(position)
    for task in tasks:
        for each in (placer.by_number[number] for number in (*task.waits, *task.joins)):
            each.records = each.lane != POOL


def _advance(clock: Clock, other: Clock) -> None:
    clock |= {lane: max(known, clock.get(lane, -1)) for lane, known in other.items()}


class _EventPlacer:
    """Keeps a vector clock for the host and for each stream. A *place* is an index into the final order."""

    def __init__(self, tasks: Sequence[Task], dependencies: Dependencies) -> None:
        self.tasks, self.dependencies = tasks, dependencies
        self.by_number = {task.number: task for task in tasks}
        self.host: Clock = {}
        self.streams: dict[str, Clock] = {}
        self.clocks: dict[int, Clock] = {}  # by place
        # By task number: the places of the unfinished device work that whatever follows the task must wait for.
        self.behind: dict[int, set[int]] = {}
        self.unjoined: set[int] = set()  # the numbers of the pooled tasks that may still be running
        self.shared: set[tuple[str, str]] = set()  # (value, lane)

    def catch_up(self, clock: Clock, needed: Iterable[int]) -> list[int]:
        """Advance `clock` past the places `needed`. Returns the numbers of the fewest tasks to wait for to do that."""
        tasks, clocks = self.tasks, self.clocks
        latest = {tasks[each].lane: each for each in sorted(needed)}
        missing = [each for lane, each in latest.items() if clock.get(lane, -1) < each]
        waits = [a for a in missing if all(clocks[b].get(tasks[a].lane, -1) < a for b in missing if b != a)]
        for each in waits:
            _advance(clock, clocks[each])
        return [tasks[each].number for each in waits]

    def place(self, position: int) -> None:
        task, is_last = self.tasks[position], position == len(self.tasks) - 1
        needed = {each for earlier in self.dependencies.hazards[task.number] for each in self.behind[earlier]}
        pooled = self.unjoined if is_last else self.unjoined & self.dependencies.before[task.number]
        reads_on_host = task.mode is Mode.HOST or isinstance(task.instruction, If | While)
        copies = (each for each in needed if reads_on_host and isinstance(self.tasks[each].instruction, Copy))
        task.joins = tuple(sorted([*pooled, *self.catch_up(self.host, copies)]))
        self.unjoined = self.unjoined - pooled | ({task.number} if task.lane == POOL else set())
        if task.mode is Mode.HOST:
            self.behind[task.number] = needed
            return

        if is_last:  # The caller's stream waits for all the others.
            needed.update(place for place in self.clocks if self.tasks[place].lingers)
        elif position > 0:  # A side stream waits for what the caller's stream had been given before the call.
            needed.add(0)
        _advance(clock := self.streams.setdefault(task.lane, {}), self.host)
        task.waits = tuple(sorted(self.catch_up(clock, needed)))
        clock[task.lane] = position
        self.clocks[position], self.behind[task.number] = dict(clock), {position} if task.lingers else set()
        if task.lingers:
            operands = dict.fromkeys((*task.access.reads, *task.access.writes))
            task.shares = tuple(name for name in operands if self.is_foreign(name, task.lane))
            self.shared.update((name, task.lane) for name in task.shares if name not in task.access.defines)
        else:
            _advance(self.host, clock)

    def is_foreign(self, name: str, lane: str) -> bool:
        """Whether the value was allocated on another stream, and has not yet been shared with `lane`."""
        makers = (self.by_number[memory.maker] for memory in self.dependencies.memories_of([name]))
        return (name, lane) not in self.shared and any(m.mode is not Mode.HOST and m.lane != lane for m in makers)
