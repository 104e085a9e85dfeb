"""The schedules that autotuning tries beside the chosen one. Each suits every input that it does."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.targets.triton.schedule import Schedule

CHANGES = ((2, 1), (0.5, 1), (1, 2), (1, 0.5))  # of the tile, and of the warps


def rivals_of(schedule: Schedule) -> list[Schedule]:
    """One for each of `CHANGES`, which is the schedule itself where that change cannot be made."""
    free = next(d for d in schedule.dimensions if d.name == ("r" if schedule.looped else "x"))

    def changed(stretch: float, more: float) -> Schedule:
        block, warps = int(free.block * stretch), int(schedule.warps * more)
        dimensions = tuple(replace(d, block=block) if d is free else d for d in schedule.dimensions)
        rival, elements = replace(schedule, dimensions=dimensions, warps=warps), math.prod(d.block for d in dimensions)
        overruns = stretch > 1 and (
            schedule.share is not None or (isinstance(free.axis.extent, int) and free.axis.extent <= free.block)
        )
        is_sound = block >= 1 + schedule.looped and 1 <= warps <= min(32, elements // 32) and not overruns
        return rival if is_sound and rival.registers <= min(schedule.chip.registers // (32 * warps), 200) else schedule

    return [changed(*each) for each in CHANGES]
