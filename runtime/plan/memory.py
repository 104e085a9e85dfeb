"""Decide when each value is freed, and which results reuse the memory of dead values.

Only memory that is private to the block is reused: never an input, an output, a pushed value, or an operand of an op
that might have kept a reference to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from fuser.runtime.plan.dependencies import Dependencies, Memory
from fuser.runtime.plan.tasks import POOL, Enter, Task
from fuser.runtime.program.records import Call, Compute, Launch, Tensor

SMALL = 1 << 12  # bytes. A dead buffer up to this size is kept until a use for it comes.


def plan_memory(tasks: Sequence[Task], dependencies: Dependencies, reuse: bool) -> None:
    """`tasks` are in their final order, and on their lanes."""
    if reuse:
        _hand_over(tasks, dependencies)
    by_number = {task.number: task for task in tasks}
    start = tasks[0].instruction
    assert isinstance(start, Enter)
    live = {name for task in tasks if not isinstance(task.instruction, Compute) for name in task.access.defines}
    live -= {*start.constants, *tasks[-1].access.uses}
    for task in reversed(tasks):
        # A pooled task's results arrive where it is joined, and any other task's at once.
        arriving = [by_number[number] for number in task.joins if by_number[number].lane == POOL]
        if task.lane != POOL:
            arriving.append(task)
        mentioned = [*task.access.uses, *task.takes.values(), *(name for t in arriving for name in t.access.defines)]
        task.frees = tuple(sorted(live.intersection(mentioned)))
        live.difference_update(task.frees)


def _layout(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.strides, tensor.device


def _is_small(tensor: Tensor) -> bool:
    return 0 < tensor.weight <= SMALL and all(isinstance(size, int) for size in tensor.shape)


def _private(tasks: Sequence[Task], dependencies: Dependencies) -> Iterator[tuple[str, Task]]:
    """Each value whose memory only one lane of this block has used, with the last task to use it."""
    users: defaultdict[Memory, list[Task]] = defaultdict(list)
    for task in tasks:
        for memory in dependencies.memories_of(task.access.uses + task.access.defines):
            users[memory].append(task)
    for task in tasks:
        is_contained = isinstance(task.instruction, Call) and task.instruction.contained and not task.access.base
        for name in task.access.defines if is_contained else (each.name for each in task.access.allocates):
            its_users = users[dependencies.memories[name][0]]
            working = (each for each in its_users if each.access.device is not None)
            if task.lane != POOL and all(each.lane == task.lane and not each.access.keeps for each in working):
                yield name, its_users[-1]


def _hand_over(tasks: Sequence[Task], dependencies: Dependencies) -> None:
    """Fill in `takes`.

    A result first tries to overwrite an operand that dies in the same launch, and then a dead buffer of the same
    layout. Dead buffers are given up as soon as anything else is allocated, so that reuse does not raise the peak. Only
    small ones are kept for longer.
    """
    dying: defaultdict[int, list[str]] = defaultdict(list)
    for name, last in _private(tasks, dependencies):
        dying[last.number].append(name)
    allocated = {each.name: (each, task.lane) for task in tasks for each in task.access.allocates}
    spare: defaultdict[Hashable, list[str]] = defaultdict(list)
    small: defaultdict[Hashable, list[str]] = defaultdict(list)

    for task in tasks:
        for result, operand in task.instruction.in_place if isinstance(task.instruction, Launch) else ():
            memories = dependencies.memories_of(task.access.reads)
            is_only_view = operand in dying[task.number] and memories.count(dependencies.memories[operand][0]) == 1
            if is_only_view and result not in task.takes:
                task.takes[result] = operand
                dying[task.number].remove(operand)
        for each in task.access.allocates:
            found = (small if _is_small(each) else spare)[_layout(each), task.lane]
            if found and each.name not in task.takes:
                task.takes[each.name] = found.pop()
        if task.access.device is not None and not task.access.base and len(task.access.defines) > len(task.takes):
            spare.clear()
        for tensor, lane in (allocated[name] for name in dying[task.number] if name in allocated):
            (small if _is_small(tensor) else spare)[_layout(tensor), lane].append(tensor.name)
