"""The schedules that autotuning tries beside the chosen one. Each suits every input that the chosen one does."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.targets.triton.schedule import WARP, Role, TileSchedule

CHANGES = ((2, 1), (0.5, 1), (1, 2), (1, 0.5))  # of the tile, and of the warps


def rivals_of(schedule: TileSchedule) -> list[TileSchedule]:
    """One for each of `CHANGES`, which is the schedule itself where that change cannot be made."""
    free = schedule.dimension(Role.ROW if schedule.looped else Role.STRIP) or schedule.dimension(Role.GRID)
    assert free is not None

    def changed(stretch: float, more: float) -> TileSchedule:
        block, warps = int(free.block * stretch), int(schedule.warps * more)
        rival = replace(schedule.with_block(free, block), warps=warps)
        elements = math.prod(dimension.block for dimension in rival.dimensions)
        covers_axis = isinstance(free.axis.extent, int) and free.axis.extent <= free.block
        overruns = stretch > 1 and (schedule.share is not None or covers_axis)
        least_block = 2 if schedule.looped else free.warp_parts
        is_sound = block >= least_block and 1 <= warps <= min(32, elements // WARP) and not overruns
        return (
            rival if is_sound and rival.registers <= min(schedule.chip.registers // (WARP * warps), 200) else schedule
        )

    return [changed(*change) for change in CHANGES]
