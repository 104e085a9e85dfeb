"""The code generator for a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuser.kernel.sweeps import SplitPhase
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.runtime.program.records import Step
from fuser.targets.c.printer import print_c
from fuser.targets.c.schedule import TaskSchedule, TaskScheduler
from fuser.targets.c.writer import TaskWriter
from fuser.targets.generator import CodeGenerator


class CGenerator(CodeGenerator[TaskSchedule]):
    @functools.cached_property
    def scheduler(self) -> TaskScheduler:
        return TaskScheduler(self.kernel)

    def choose(self, ask: Questions) -> Sequence[TaskSchedule]:
        return self.scheduler.choose(ask)

    def writer(self, schedule: TaskSchedule, phase: SplitPhase | None) -> TaskWriter:
        return TaskWriter(schedule)

    def steps(self, schedule: TaskSchedule, nests: Sequence[Nest]) -> list[Step]:
        printed = ((nest, *print_c(nest, self.kernel.name, self.comment)) for nest in nests)
        return [Step(code, (), args, tuple(nest.failures), self.bytes_moved(nest)) for nest, code, args in printed]
