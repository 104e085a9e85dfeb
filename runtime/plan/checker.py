"""Prove that a plan is safe, independently of the code that made it. The tests run it on every plan.

It trusts only each instruction's `Access`. From the lanes, events and joins it builds the whole happens-before
relation, and checks against it every pair of tasks that touch the same memory. A *root* is the name of an allocation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NoReturn

from fuser.runtime.errors import CompilerError
from fuser.runtime.plan.listing import describe
from fuser.runtime.plan.tasks import POOL, Enter, Mode, Plan, Task
from fuser.runtime.program.records import Call, Collective, Compute, Conform, Copy, If, Launch, Pop, Push, Wait, While

_GIVEN = "the inputs"


def check_plan(plan: Plan) -> None:
    """Raises CompilerError unless the plan has no race, no use after free and no leak, and keeps effects in order."""
    checker = _Checker(plan)
    checker.check_order()
    checker.check_lifetimes()
    checker.check_races()
    checker.check_stacks()
    checker.check_hand_overs()
    checker.check_allocator()
    for task in plan.tasks:
        for block in task.blocks:
            check_plan(block)


def _reject(task: Task, problem: str) -> NoReturn:
    raise CompilerError(f"the plan is unsafe: {task.number} ({describe(task.instruction)}) {problem}")


class _Checker:
    def __init__(self, plan: Plan) -> None:
        self.issued, self.traced = plan.tasks, sorted(plan.tasks, key=lambda task: task.number)
        self.place = {task.number: position for position, task in enumerate(plan.tasks)}
        self.finished = self.happens_before()
        # For each root: each task that touches it, in trace order, and whether it writes.
        self.touches: defaultdict[str, list[tuple[Task, bool]]] = defaultdict(list)
        self.roots: dict[str, list[str]] = {}
        for task in self.traced:
            self.note_touches(task)

    def happens_before(self) -> dict[int, int]:
        """For each task, a bit set of the tasks that have finished before its work begins."""
        finished: dict[int, int] = {}
        host, streams = 0, defaultdict[str, int](int)

        def including(waiter: Task, number: int) -> int:
            if number not in finished or not (self.traced[number].records or self.traced[number].lane == POOL):
                _reject(waiter, f"waits for an event that {number} has not recorded")
            return finished[number] | 1 << number

        for task in self.issued:
            for number in task.joins:
                host |= including(task, number)
            finished[task.number] = host
            if task.mode is not Mode.HOST:
                for number in task.waits:
                    streams[task.lane] |= including(task, number)
                finished[task.number] |= streams[task.lane]
                streams[task.lane] = finished[task.number] | 1 << task.number
            if task.lane != POOL and not task.lingers:
                host = finished[task.number] | 1 << task.number
        return finished

    def roots_of(self, names: Iterable[str]) -> list[str]:
        return [root for name in names for root in self.roots.get(name, ())]

    def note_touches(self, task: Task) -> None:
        access, made = task.access, []
        touched = dict.fromkeys(self.roots_of(access.reads), False) | dict.fromkeys(self.roots_of(access.writes), True)
        for name in access.defines:
            if isinstance(task.instruction, Enter):
                self.roots[name] = made = [_GIVEN]
            elif isinstance(task.instruction, Conform):
                made = [f"the copy of {name} by {task.number}"]
                self.roots[name] = [*self.roots[name], *made]
            elif access.base:
                self.roots[name] = self.roots[access.base]
            elif not isinstance(task.instruction, Compute):
                self.roots[name] = made = [name]
            touched |= dict.fromkeys(made, True)
        for root, writes in touched.items():
            self.touches[root].append((task, writes))

    def is_done_before(self, first: Task, second: Task) -> bool:
        return bool(self.finished[second.number] >> first.number & 1)

    def is_issued_before(self, first: Task, second: Task) -> bool:
        if first.lane == POOL:  # It is the pool that issues it, at some time before it is joined.
            return self.is_done_before(first, second)
        return self.place[first.number] < self.place[second.number]

    def is_safe(self, first: Task, second: Task) -> bool:
        """Whether `second` may touch memory after `first`.

        A host task need not wait for a stream, unless the stream runs a copy: no other device work touches host memory.
        """
        if second.mode is Mode.HOST and first.lingers and not isinstance(first.instruction, Copy):
            return self.is_issued_before(first, second)
        return self.is_done_before(first, second)

    def check_order(self) -> None:
        if [task.number for task in self.traced] != list(range(len(self.traced))):
            raise CompilerError("the plan is unsafe: it does not have each instruction once")
        ordered = barrier = self.traced[0]
        for task in self.traced[1:]:
            for earlier in (barrier, ordered) if task.access.ordered else (barrier,):
                if not self.is_issued_before(earlier, task):
                    _reject(task, f"overtakes {earlier.number}")
            ordered, barrier = task if task.access.ordered else ordered, task if task.access.barrier else barrier
        for task in self.traced[:-1]:
            if not self.is_done_before(task, self.traced[-1]):
                _reject(task, "may still be running when the caller goes on")

    def check_lifetimes(self) -> None:
        definer: dict[str, Task] = {}
        live: dict[str, Task] = {}
        wanted: dict[tuple[int, str], Task] = {}
        for task in self.traced:
            wanted |= {(task.number, name): definer[name] for name in task.access.uses if name in definer}
            definer |= dict.fromkeys(task.access.defines, task)
        for task in self.issued:
            for each in (self.traced[number] for number in task.joins if self.traced[number].lane == POOL):
                live |= dict.fromkeys(each.access.defines, each)
            for name in (*task.access.uses, *task.takes.values()):
                if name not in live or live[name] is not wanted.get((task.number, name), live[name]):
                    _reject(task, f"uses {name}, which is not live")
            live |= dict.fromkeys(() if task.lane == POOL else task.access.defines, task)
            for name in task.frees:
                if live.pop(name, None) is None:
                    _reject(task, f"frees {name}, which is not live")
        lasting = {*self.traced[-1].access.uses, *getattr(self.traced[0].instruction, "constants", ())}
        for name, task in live.items():
            if name not in lasting and not isinstance(task.instruction, Compute):
                _reject(task, f"makes {name}, which is never freed")

    def check_races(self) -> None:
        for root, touches in self.touches.items():
            for position, (writer, writes) in enumerate(touches):
                if not writes:
                    continue
                earlier = ((other, writer) for other, _ in touches[:position])
                later = ((writer, other) for other, _ in touches[position + 1 :])
                for first, second in (*earlier, *later):
                    if not self.is_safe(first, second):
                        _reject(second, f"races with {first.number} on {root}")
        for wait in (task for task in self.traced if isinstance(task.instruction, Wait)):
            self.check_collective(wait)

    def check_collective(self, wait: Task) -> None:
        """Between its start and its wait, nothing else touches its result."""
        (start, _), *others = self.touches[self.roots[wait.access.base][0]]
        if not isinstance(start.instruction, Collective):
            return
        for task, _ in others:
            if not isinstance(task.instruction, Wait) and not self.is_safe(wait, task):
                _reject(task, f"touches the result of {start.number} before it is waited for")

    def check_stacks(self) -> None:
        frozen: set[str] = set()
        for task in self.traced:
            writes_one = not frozen.isdisjoint(self.roots_of(task.access.writes))
            if writes_one and not isinstance(task.instruction, Push | Pop | If | While):
                _reject(task, "writes to a value that has been on a stack")
            if isinstance(task.instruction, Push | Pop):
                values = task.access.reads[1:] + task.access.defines
                frozen.update(root for root in self.roots_of(values) if root != _GIVEN)

    def check_hand_overs(self) -> None:
        """A result may take the memory of a value only if nothing can use that value any more."""
        taken: set[str] = set()
        for task in self.issued:
            for result, dead in task.takes.items():
                if self.roots[dead][0] != dead or dead in taken:
                    _reject(task, f"takes {dead}, whose memory is not its own to give")
                taken.add(dead)
                maker = self.touches[dead][0][0]
                is_contained = isinstance(maker.instruction, Call) and maker.instruction.contained
                if not is_contained and dead not in (each.name for each in maker.access.allocates):
                    _reject(task, f"takes {dead}, which something else may hold")
                for other, _ in (each for root in self.roots[dead] for each in self.touches[root]):
                    if other.access.keeps or isinstance(other.instruction, If | While):
                        _reject(task, f"takes {dead}, which {other.number} may keep")
                    if not (self.may_overwrite(task, result, dead) if other is task else self.is_safe(other, task)):
                        _reject(task, f"overwrites {dead} while {other.number} needs it")

    def may_overwrite(self, task: Task, result: str, operand: str) -> bool:
        is_allowed = isinstance(task.instruction, Launch) and (result, operand) in task.instruction.in_place
        return is_allowed and self.roots_of(task.access.reads).count(operand) == 1

    def check_allocator(self) -> None:
        """PyTorch's allocator reuses freed memory at once on the stream that allocated it.

        So a value that another stream uses must have been shared with that stream.
        """
        told: set[tuple[str, str]] = set()
        for task in self.issued:
            told.update((root, task.lane) for root in self.roots_of(task.shares) if root != _GIVEN)
            told.update((name, task.lane) for name in task.shares)
            if not task.lingers:
                continue
            for name in (*task.access.reads, *task.access.writes):
                for root in self.roots.get(name, ()):
                    maker = self.touches[root][0][0]
                    is_foreign = maker.mode is not Mode.HOST and maker.lane != task.lane
                    if is_foreign and told.isdisjoint([(root, task.lane), (name, task.lane)]):
                        _reject(task, f"uses {name} on {task.lane}, where {maker.lane} may reuse it too soon")
