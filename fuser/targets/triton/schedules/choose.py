"""Which schedule a kernel gets. Where one kernel becomes several, each of those comes back here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.kernel import crossing, regrouping, sweeps
from fuser.kernel.axes import crossing_axis
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.symbolic.index import extent_of
from fuser.targets.triton.schedule import TileSchedule
from fuser.targets.triton.schedules.columns import columns, short_columns
from fuser.targets.triton.schedules.ordered import is_worth_stepping, sorted_rows, stepped_columns
from fuser.targets.triton.schedules.pointwise import pointwise, transposing
from fuser.targets.triton.schedules.rows import held_rows, long_rows
from fuser.targets.triton.schedules.strips import CrossingKernel, nested, strips
from fuser.targets.triton.schedules.tileable import NARROW, Tileable


def choose(work: Tileable, ask: Questions) -> list[TileSchedule]:
    kernel = work.kernel
    if not kernel.effects or ask.at_most(extent_of({*kernel.axes} - kernel.reduced), 0):
        return []
    schedule: TileSchedule | None
    if not kernel.reduced:
        across = crossing_axis(kernel)
        schedule = transposing(work, ask, across) if across else pointwise(work, ask)
    elif kernel.sorts:
        schedule = sorted_rows(work, ask)
    elif is_worth_stepping(kernel, ask):
        schedule = stepped_columns(work, ask)
    elif kernel.axes[-1] in kernel.reduced:
        schedule = held_rows(work, ask)
        if not schedule and (inner := regrouping.interleaved_axes(kernel)) and work.can_regroup:
            return _in_turn(work.sweep_by_sweep(*inner), ask)
        schedule = schedule or long_rows(work, ask)
    elif (batch := regrouping.batch_axes(kernel)) and work.can_regroup and _regroups_into_few_variants(kernel):
        return _in_turn(work.sweep_by_sweep(*batch), ask)
    else:
        work = work.joined
        if not (schedule := short_columns(work, ask) or columns(work, ask)):
            return _in_turn(work.sweep_by_sweep(), ask)
    return [replace(schedule, wide=not work.is_narrow(ask, schedule.kernel))]


def choose_crossing(work: CrossingKernel, ask: Questions) -> list[TileSchedule]:
    """Rows that suit neither `strips` nor `nested` are reduced in a launch of their own, and then read again."""
    kernel = work.kernel
    if crossing.takes_whole_rows(kernel):
        return _in_turn(work.in_one_pass(None), ask)
    innermost, is_nested = kernel.axes[-1], not kernel.reduced.isdisjoint(kernel.crossed)
    is_walkable = innermost in kernel.reduced and (not is_nested or innermost in kernel.crossed)
    if is_walkable and not ask.at_most(extent_of(kernel.axes), 0):
        first = work.in_one_pass(None)[0]
        chosen = (nested if is_nested else strips)(work, ask) if ask.at_most(first.reach, NARROW) else None
        if chosen and first.is_narrow(ask, chosen[0].kernel):
            return [chosen[0], *choose(chosen[1], ask)]
    return _in_turn(work.in_two_passes, ask)


def _regroups_into_few_variants(kernel: KernelIR) -> bool:
    """Each sweep becomes two kernels. If they must ask about their sizes, their variants multiply."""
    return isinstance(extent_of(kernel.axes), int) or len(sweeps.sweeps_of(kernel)) == 1


def _in_turn(kernels: Iterable[Tileable], ask: Questions) -> list[TileSchedule]:
    return [schedule for work in kernels for schedule in choose(work, ask)]
