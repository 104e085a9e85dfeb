"""Print each schedule that a kernel can have, as the leaves of its decision tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.graph.formulas import to_formula
from fuser.kernel import traffic
from fuser.kernel.ir import KernelIR
from fuser.kernel.sweeps import stages_of
from fuser.loops.buckets import Questions, decision_tree
from fuser.runtime.program.records import Choice, Step, Tensor, Variant
from fuser.runtime.python.support.conversions import to_plain
from fuser.targets.printer import Printer

Scheduler = Callable[[Questions], Sequence[Any]]  # It gives a schedule, or two that run in turn, or none for no work.


def print_variants(
    kernel: KernelIR,
    choose: Scheduler,
    printer_for: Callable[[Any], Printer],
    device: torch.device,
    comment: str,
    rivals_of: Callable[[Any], Sequence[Any]] | None = None,
) -> Choice | Variant:
    footprints, printed = traffic.footprints(kernel), list[tuple[Any, Variant]]()

    def print_schedule(schedule: Any) -> Variant:
        printer, steps = printer_for(schedule), list[Step]()
        if printer.shares == 1:
            printer.whole()
            steps.append(printer.step(comment, schedule.label, footprints))
        workspaces = printer.workspaces
        for finished, running in () if steps else stages_of(printer.kernel):
            printer = printer_for(schedule)
            printer.stage(finished, running)
            step = printer.step(comment, f"{schedule.label}_stage{len(steps)}", footprints)
            steps += [step] if running else printer.closed(steps.pop(), step)
            workspaces |= printer.workspaces
        tensors = (
            Tensor(each.name, to_plain(each.dtype), (to_formula(size),), (1,), to_plain(device))
            for each, size in workspaces.items()
        )
        return Variant(tuple(steps), tuple(tensors))

    def print_once(schedule: Any) -> Variant:
        if (variant := next((variant for each, variant in printed if each == schedule), None)) is None:
            printed.append((schedule, variant := print_schedule(schedule)))
        return variant

    def variant(ask: Questions) -> Variant:
        if not (schedules := choose(ask)):
            return Variant(())
        first, *rest = schedules
        chosen, *rivals = (in_turn([each, *rest], ask) for each in (first, *(rivals_of(first) if rivals_of else ())))
        return replace(chosen, rivals=tuple(rivals))

    def in_turn(schedules: Sequence[Any], ask: Questions) -> Variant:
        if len(schedules) == 1:
            return print_once(schedules[0])
        first, second = map(print_once, schedules)
        shared = {each.name for each in schedules[1].kernel.elements}
        second = second.substituted({w.name: f"later{w.name}" for w in second.workspaces if w.name not in shared})
        steps = [*first.steps, *second.steps]
        steps = printer_for(schedules[0]).joined(steps[0], steps[1], ask) if len(steps) == 2 else steps
        return Variant(tuple(steps), tuple(dict.fromkeys([*first.workspaces, *second.workspaces])))

    return decision_tree(kernel.facts, variant)
