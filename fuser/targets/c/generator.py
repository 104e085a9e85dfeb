"""The code generator for a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuser.kernel.attention.skipping import Skipping, skipping_of
from fuser.kernel.attention.walk import as_walk
from fuser.kernel.products import Products, as_products
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.loops.writer import nests_of_sweeps
from fuser.runtime.program.records import Step
from fuser.symbolic.index import extent_of
from fuser.targets.c.attention.schedule import WalkSchedule, choose_for_attention
from fuser.targets.c.attention.writer import nests_of_walk
from fuser.targets.c.printer import print_c
from fuser.targets.c.products.coded import CodedProducts, as_coded
from fuser.targets.c.products.depths import as_reduction, for_vectors
from fuser.targets.c.products.depthwise import DepthwiseSchedule, choose_depthwise, nest_of_depthwise
from fuser.targets.c.products.grouped import writer_for
from fuser.targets.c.products.recurrent import nest_of_recurrence
from fuser.targets.c.products.schedule import PanelSchedule, choose_panels
from fuser.targets.c.products.streams.coded import CodedStreamSchedule, CodedStreamWriter
from fuser.targets.c.products.streams.schedule import FEW_ROWS, StreamSchedule, choose_streams
from fuser.targets.c.products.streams.writer import StreamWriter
from fuser.targets.c.products.strips.schedule import StripSchedule, choose_decoded_strips, choose_strips
from fuser.targets.c.products.strips.writer import StripWriter
from fuser.targets.c.products.winograd import WinogradSchedule, WinogradWriter, choose_winograd
from fuser.targets.c.products.writer import PanelWriter
from fuser.targets.c.schedule import TaskSchedule, TaskScheduler
from fuser.targets.c.writer import TaskWriter
from fuser.targets.generator import CodeGenerator

CSchedule = (
    TaskSchedule | WalkSchedule | PanelSchedule | StreamSchedule | StripSchedule | WinogradSchedule | DepthwiseSchedule
)


class CGenerator(CodeGenerator[CSchedule]):
    @functools.cached_property
    def scheduler(self) -> TaskScheduler:
        return TaskScheduler(self.kernel)

    @functools.cached_property
    def skipping(self) -> Skipping:
        return skipping_of(as_walk(self.kernel))

    @functools.cached_property
    def products(self) -> Products:
        return as_products(for_vectors(self.kernel))

    @functools.cached_property
    def coded(self) -> CodedProducts | None:
        return as_coded(self.kernel)

    def choose(self, ask: Questions) -> Sequence[CSchedule]:
        if self.kernel.walked:
            return [choose_for_attention(self.skipping, ask)]
        return self._choose_for_products(ask) if self.kernel.contracts else self.scheduler.choose(ask)

    def _choose_for_products(self, ask: Questions) -> Sequence[CSchedule]:
        if self.kernel.is_alone:
            return [PanelSchedule(as_products(self.kernel), is_swapped=False)]
        if coded := self.coded:
            if ask.at_most(extent_of(coded.products.rows), FEW_ROWS):
                return [CodedStreamSchedule(coded.products, along_depth=True, coded=coded)]
            if decoded := choose_decoded_strips(coded):
                return [decoded]
        products = self.products
        if laid_out := choose_winograd(products) or choose_strips(products, ask) or choose_depthwise(products):
            return [laid_out]
        if streams := choose_streams(products, ask):
            return [streams, *(TaskScheduler(streams.closing_kernel()).choose(ask) if streams.share else ())]
        if len(products.by_depth) == 1 and not (products.rows and products.columns):  # A panel would be mostly padding.
            return TaskScheduler(as_reduction(products.kernel)).choose(ask)
        return [choose_panels(products, ask)]

    def nests(self, schedule: CSchedule) -> list[Nest]:
        if isinstance(schedule, WalkSchedule):
            return nests_of_walk(schedule)
        if isinstance(schedule, PanelSchedule) and self.kernel.is_recurrent:
            return [nest_of_recurrence(schedule.products)]
        if isinstance(schedule, PanelSchedule):
            return [(writer_for(groups) if (groups := self.kernel.groups) else PanelWriter)(schedule).nest()]
        if isinstance(schedule, StripSchedule):
            return [StripWriter(schedule).nest()]
        if isinstance(schedule, WinogradSchedule):
            return [WinogradWriter(schedule).nest()]
        if isinstance(schedule, DepthwiseSchedule):
            return [nest_of_depthwise(schedule)]
        if isinstance(schedule, CodedStreamSchedule):
            return [CodedStreamWriter(schedule).nest()]
        if isinstance(schedule, StreamSchedule):
            return [StreamWriter(schedule).nest()]
        return nests_of_sweeps(schedule.kernel, schedule.label, schedule.shares, lambda phase: TaskWriter(schedule))

    def steps(self, schedule: CSchedule, nests: Sequence[Nest]) -> list[Step]:
        printed = ((nest, *print_c(nest, self.kernel.name, self.comment)) for nest in nests)
        return [Step(code, (), args, tuple(nest.failures), self.bytes_moved(nest)) for nest, code, args in printed]
