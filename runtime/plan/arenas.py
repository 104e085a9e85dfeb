"""Decide where a block's tensors lie, for an executor that runs its tasks one after another and has no allocator.

Temporaries share an *arena*. They are first packed at their typical sizes. That fixes only which lies above which, and
at run time each starts where the highest of those beneath it ends. So the layout is safe at every size, and tight near
the typical ones. A tensor that leaves the block has memory of its own.

A block usually has one arena. It has another wherever a size becomes known that depends on data.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.runtime.plan.tasks import Plan, Task
from fuser.runtime.program.formula import names_in, reads_a_tensor
from fuser.runtime.program.records import Compute, Launch, Require, Tensor, While, uses_in

ALIGNMENT = 64  # FZ_ALIGNMENT


class Tenant(NamedTuple):
    tensor: Tensor
    above: tuple[str, ...]  # It starts where the highest of these ends. They come earlier in the arena's list.


class Arena(NamedTuple):
    """The memory that is provided at one point of a block."""

    places: tuple[Tenant, ...]
    leaving: tuple[Tensor, ...]  # each in memory of its own


@dataclass(frozen=True)
class MemoryPlan:
    tasks: Sequence[Task]
    arenas: Mapping[int, Arena]  # by the number of the task before which each is laid out
    overwrites: Mapping[str, str]  # for a result, the operand whose memory it takes


def plan_arenas(plan: Plan, given: Collection[str] = ()) -> MemoryPlan:
    """`given` names the results for which the executor has memory already."""
    tasks = _with_early_sizes(plan.tasks)
    overwrites = _overwrites(tasks, given)
    wanted = {each.name: each for task in tasks for each in task.access.allocates}
    wanted = {name: each for name, each in wanted.items() if name not in given and name not in overwrites}
    lives = _lives(tasks, wanted, overwrites)
    arenas, known = {}, set[str]()
    for task in tasks:
        if any(each.name in wanted for each in task.access.allocates):
            ready = [wanted.pop(name) for name, each in list(wanted.items()) if known.issuperset(_sizes_of(each))]
            leaving = tuple(each for each in ready if lives[each.name].stop == len(tasks))
            temporaries = [each for each in ready if lives[each.name].stop < len(tasks)]
            arenas[task.number] = Arena(_packed(temporaries, lives), leaving)
        known.update(task.access.defines)
    return MemoryPlan(tasks, arenas, overwrites)


def static_bytes(tensor: Tensor) -> int | None:
    """From its first element to the end of its last, or None if that is not a constant."""
    shape, strides = (
        [each for each in sizes if isinstance(each, int)] for sizes in (tensor.shape, tensor.strides or ())
    )
    if len(shape) != len(tensor.shape) or len(strides) != len(shape):
        return None
    return (
        0 if 0 in shape else (1 + sum((size - 1) * step for size, step in zip(shape, strides))) * tensor.dtype.itemsize
    )


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _sizes_of(tensor: Tensor) -> Iterable[str]:
    return (name for size in (*tensor.shape, *(tensor.strides or ())) for name in names_in(size))


def _with_early_sizes(tasks: Sequence[Task]) -> list[Task]:
    """Size arithmetic goes right after its operands, but never ahead of a check of sizes, on which it may rely."""
    groups: list[list[Task]] = []  # each a task, and the arithmetic that has moved up behind it
    group_of, last_check = dict[str, int](), 0
    for task in tasks:
        if isinstance(task.instruction, Compute) and not reads_a_tensor(task.instruction.formula):
            group = max([last_check, *(group_of[name] for name in task.access.uses)])
            groups[group].append(task)
        else:
            group = len(groups)
            groups.append([task])
        last_check = group if isinstance(task.instruction, Require) else last_check
        group_of |= dict.fromkeys(task.access.defines, group)
    return [task for group in groups for task in group]


def _overwrites(tasks: Sequence[Task], given: Collection[str]) -> dict[str, str]:
    """Those of the plan's hand-overs in which a kernel writes over its own operand, and so keeps it in the cache."""
    ours = {each.name for task in tasks for each in task.access.allocates}.difference(given)
    launches = ((task.instruction, task.takes) for task in tasks if isinstance(task.instruction, Launch))
    pairs = (pair for launch, takes in launches for pair in takes.items() if pair in launch.in_place)
    return dict(pair for pair in pairs if ours.issuperset(pair))


def _lives(tasks: Sequence[Task], tensors: Collection[str], overwrites: Mapping[str, str]) -> dict[str, range]:
    """The positions of the tasks during which each tensor's memory is needed."""
    owner, lives = {name: name for name in tensors}, dict[str, range]()
    for position, task in enumerate(tasks):
        sharing = {name: overwrites.get(name, task.access.base) for name in task.access.defines}
        if isinstance(loop := task.instruction, While):
            updated = (each for each in loop.results if each.path[0] in loop.owns)
            sharing |= {each.name: name for each in updated for name in uses_in(loop.initial[int(each.path[0])])}
        owner |= {name: owner[other] for name, other in sharing.items() if other in owner}
        for tensor in (owner[name] for name in (*task.access.uses, *task.access.defines) if name in owner):
            lives[tensor] = range(lives[tensor].start if tensor in lives else position, position + 1)
    return lives


def _packed(tensors: Sequence[Tensor], lives: Mapping[str, range]) -> tuple[Tenant, ...]:
    """The largest go first, each into the lowest gap that the tensors which live beside it leave."""
    beside = _neighbours([each.name for each in tensors], lives)
    sizes = {each.name: aligned(max(static_bytes(each) or each.weight, 1)) for each in tensors}
    starts: dict[str, int] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        start = 0
        for other in sorted((each for each in beside[name] if each in starts), key=starts.__getitem__):
            if starts[other] < start + sizes[name]:
                start = max(start, starts[other] + sizes[other])
        starts[name] = start
    places: list[Tenant] = []
    bits, beneath = dict[str, int](), dict[str, int]()  # `beneath` has sets of those bits
    for tensor in sorted(tensors, key=lambda each: starts[each.name]):
        above, implied = [], 0
        for other in sorted((each for each in beside[tensor.name] if each in bits), key=lambda each: -bits[each]):
            if not implied & bits[other]:
                above.append(other)
                implied |= bits[other] | beneath[other]
        bits[tensor.name], beneath[tensor.name] = 1 << len(places), implied
        places.append(Tenant(tensor, tuple(above)))
    return tuple(places)


def _neighbours(names: Sequence[str], lives: Mapping[str, range]) -> dict[str, list[str]]:
    """For each, the others whose lives overlap its own."""
    beside, alive = dict[str, list[str]](), list[str]()
    for name in sorted(names, key=lambda name: lives[name].start):
        alive = [each for each in alive if lives[each].stop > lives[name].start]
        beside[name] = list(alive)
        for other in alive:
            beside[other].append(name)
        alive.append(name)
    return beside
