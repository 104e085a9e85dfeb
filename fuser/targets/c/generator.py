"""The code generator for a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuser.kernel.attention.skipping import Skipping, skipping_of
from fuser.kernel.attention.walk import as_walk
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.loops.writer import nests_of_sweeps
from fuser.runtime.program.records import Step
from fuser.targets.c.attention.schedule import WalkSchedule, choose_for_attention
from fuser.targets.c.attention.writer import nests_of_walk
from fuser.targets.c.printer import print_c
from fuser.targets.c.products.schedule import PanelSchedule, choose_for_products
from fuser.targets.c.products.writer import PanelWriter
from fuser.targets.c.schedule import TaskSchedule, TaskScheduler
from fuser.targets.c.writer import TaskWriter
from fuser.targets.generator import CodeGenerator

CSchedule = TaskSchedule | WalkSchedule | PanelSchedule


class CGenerator(CodeGenerator[CSchedule]):
    @functools.cached_property
    def scheduler(self) -> TaskScheduler:
        return TaskScheduler(self.kernel)

    @functools.cached_property
    def skipping(self) -> Skipping:
        return skipping_of(as_walk(self.kernel))

    def choose(self, ask: Questions) -> Sequence[CSchedule]:
        if self.kernel.walked:
            return [choose_for_attention(self.skipping, ask)]
        return [choose_for_products(self.kernel, ask)] if self.kernel.contracts else self.scheduler.choose(ask)

    def nests(self, schedule: CSchedule) -> list[Nest]:
        if isinstance(schedule, WalkSchedule):
            return nests_of_walk(schedule)
        if isinstance(schedule, PanelSchedule):
            return [PanelWriter(schedule).nest()]
        return nests_of_sweeps(schedule.kernel, schedule.label, schedule.shares, lambda phase: TaskWriter(schedule))

    def steps(self, schedule: CSchedule, nests: Sequence[Nest]) -> list[Step]:
        printed = ((nest, *print_c(nest, self.kernel.name, self.comment)) for nest in nests)
        return [Step(code, (), args, tuple(nest.failures), self.bytes_moved(nest)) for nest, code, args in printed]
