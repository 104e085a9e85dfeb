"""Put each task on a lane, which is a stream, the thread pool or the calling thread, and make the lanes meet safely."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from runtime.plan.dependencies import Dependencies
from runtime.plan.tasks import COMPUTE, POOL, THIS_THREAD, TO_DEVICE, TO_HOST, Mode, Task
from runtime.program import Call, Collective, Conform, Copy, If, Launch, Wait, While

# Bytes of a result. Handing work to a thread and getting it back takes about as long as a host op takes to write these.
WORTH_A_THREAD = 1 << 18

Clock = dict[str, int]  # for each stream, the place in the order of its latest task that is known to come first


def choose_lanes(tasks: Sequence[Task], dependencies: Dependencies, main: torch.device | None, use_pool: bool) -> None:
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
        elif isinstance(instruction, Conform):  # beside its producer, so that no other stream waits for that too soon
            producer = tasks[max(dependencies.hazards[task.number])]
            task.lane = producer.lane if producer.lingers else COMPUTE


def _pays_to_offload(task: Task, main: torch.device | None) -> bool:
    """A large host op would keep a device waiting for launches. With no device, its own threads use the cores."""
    instruction = task.instruction
    if type(instruction) not in (Call, Launch) or task.access.base or task.access.barrier:
        return False
    if task.hints.stream:
        return task.hints.stream != COMPUTE
    weight = sum(each.weight for each in (*getattr(instruction, "results", ()), *task.access.allocates))
    return main is not None and not task.access.ordered and weight >= WORTH_A_THREAD


def place_events(tasks: Sequence[Task], dependencies: Dependencies) -> None:
    """`tasks` are in their final order. A stream waits for no event that its other waits imply."""
    place = {task.number: position for position, task in enumerate(tasks)}
    streams: dict[str, Clock] = {}
    clocks: dict[int, Clock] = {}  # by place
    behind: dict[int, set[int]] = {}  # by number: the device work that a task is, or that it has not waited for
    unjoined: set[int] = set()
    shared: set[tuple[str, str]] = set()

    def latest(places: Iterable[int]) -> Clock:
        return {tasks[each].lane: each for each in sorted(places)}

    for position, task in enumerate(tasks):
        is_last = task is tasks[-1]
        needed = {each for earlier in dependencies.hazards[task.number] for each in behind[earlier]}
        joins = set(unjoined if is_last else unjoined & dependencies.before[task.number])
        if task.mode is Mode.HOST or isinstance(task.instruction, If | While):
            joins.update(tasks[each].number for each in needed if isinstance(tasks[each].instruction, Copy))
        task.joins = tuple(sorted(joins))
        unjoined -= joins
        unjoined.update([task.number] if task.lane == POOL else [])
        if task.mode is Mode.HOST:
            behind[task.number] = needed
            continue

        needed.update((each for each in clocks if tasks[each].lingers) if is_last else [0] if position else [])
        clock = streams.setdefault(task.lane, {})
        missing = [each for lane, each in latest(needed).items() if clock.get(lane, -1) < each]
        waits = [a for a in missing if all(clocks[b].get(tasks[a].lane, -1) < a for b in missing if b != a)]
        for each in waits:
            clock |= {lane: max(known, clock.get(lane, -1)) for lane, known in clocks[each].items()}
        clock[task.lane] = position
        clocks[position], behind[task.number] = dict(clock), {position} if task.lingers else set()
        task.waits = tuple(sorted(tasks[each].number for each in waits))

        def is_foreign(name: str, lane: str = task.lane) -> bool:
            makers = (tasks[place[memory.maker]] for memory in dependencies.memories_of([name]))
            return (name, lane) not in shared and any(
                each.mode is not Mode.HOST and each.lane != lane for each in makers
            )

        if task.lingers:
            task.shares = tuple(filter(is_foreign, dict.fromkeys((*task.access.reads, *task.access.writes))))
            shared.update((name, task.lane) for name in task.shares if name not in task.access.defines)

    for task in tasks:
        for number in (*task.waits, *task.joins):
            tasks[place[number]].records = tasks[place[number]].lane != POOL
