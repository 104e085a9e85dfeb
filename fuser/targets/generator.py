"""From a kernel to its decision tree of variants: choose schedules, write their nests, and print those."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.kernel import traffic
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions, decision_tree
from fuser.loops.ir import Nest
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Choice, Step, Tensor, Variant
from fuser.runtime.python.support.conversions import to_plain


class Schedule(Protocol):
    """A target's choices for one kernel at some sizes."""

    @property
    def label(self) -> str: ...

    @property
    def kernel(self) -> KernelIR: ...


ScheduleT = TypeVar("ScheduleT", bound=Schedule)


class CodeGenerator(ABC, Generic[ScheduleT]):
    def __init__(self, kernel: KernelIR, device: torch.device, comment: str) -> None:
        """`comment` describes the kernel at the top of each source."""
        self.kernel, self.device, self.comment = kernel, device, comment
        self.footprints = traffic.footprints(kernel)
        self.written: list[Nest] = []
        self._printed: list[tuple[ScheduleT, Variant]] = []

    def buckets(self) -> Choice | Variant:
        kernel = self.kernel
        kept = {*kernel.axes} - kernel.reduced - kernel.crossed - kernel.contracted
        empty = {axis for axis in kept if axis.extent == 0}
        if kernel.walked:  # With values of no width, attention may still have a result for each row.
            empty = empty if all(kernel.varies[ref] & empty for ref in kernel.effects) else set()
        if not kernel.effects or empty:
            return Variant(())
        return decision_tree(kernel.facts, self.variant)

    def variant(self, ask: Questions) -> Variant:
        if not (schedules := self.choose(ask)):
            return Variant(())
        first, *rest = schedules
        chosen, *rivals = (self._in_turn([each, *rest], ask) for each in (first, *self.rivals(first)))
        return replace(chosen, rivals=tuple(rivals))

    def _in_turn(self, schedules: Sequence[ScheduleT], ask: Questions) -> Variant:
        variants = [self._print_once(schedule) for schedule in schedules]
        for position in range(1, len(variants)):  # The partial results of each split need names of their own.
            passed_on = {buffer.name for buffer in schedules[position].kernel.elements}
            own = (each.name for each in variants[position].workspaces if each.name not in passed_on)
            variants[position] = variants[position].substituted({name: "later" * position + name for name in own})
        steps = [step for variant in variants for step in variant.steps]
        if [len(variant.steps) for variant in variants[:2]] == [1, 1]:
            steps[:2] = self.joined(steps[0], steps[1], ask)
        return Variant(tuple(steps), tuple(dict.fromkeys(each for variant in variants for each in variant.workspaces)))

    def _print_once(self, schedule: ScheduleT) -> Variant:
        """Several leaves of the tree may have the same schedule."""
        if (variant := next((variant for each, variant in self._printed if each == schedule), None)) is None:
            nests = self.nests(schedule)
            self.written += nests
            lengths = {buffer: length for nest in nests for buffer, length in nest.workspaces.items()}
            workspaces = (
                Tensor(buffer.name, to_plain(buffer.dtype), (to_formula(length),), (1,), to_plain(self.device))
                for buffer, length in lengths.items()
            )
            variant = Variant(tuple(self.steps(schedule, nests)), tuple(workspaces))
            self._printed.append((schedule, variant))
        return variant

    def footprints_in(self, nest: Nest) -> traffic.Footprints:
        own = {each: folded("*", to_formula(length), each.dtype.itemsize) for each, length in nest.workspaces.items()}
        return {**self.footprints, **own}

    def bytes_moved(self, nest: Nest) -> Formula:
        return traffic.total([*nest.reads, *nest.writes], self.footprints_in(nest))

    # What a target fills in

    @abstractmethod
    def choose(self, ask: Questions) -> Sequence[ScheduleT]:
        """The schedules that do the kernel's work, one after another. Usually there is one."""

    @abstractmethod
    def nests(self, schedule: ScheduleT) -> list[Nest]: ...

    @abstractmethod
    def steps(self, schedule: ScheduleT, nests: Sequence[Nest]) -> list[Step]:
        """Print a schedule's nests, and say how to launch them."""

    def rivals(self, schedule: ScheduleT) -> Sequence[ScheduleT]:
        """What autotuning times beside it."""
        return ()

    def joined(self, first: Step, second: Step, ask: Questions) -> list[Step]:
        """The launches of two kernels, of which the second needs all of the first's results."""
        return [first, second]
