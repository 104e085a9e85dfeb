"""Share each row among several programs, where there are too few rows to fill the chip.

`fuser.loops.writer` has the nest. A program reads all the partial results of its rows as one tile, which limits the
number of shares.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.kernel import sweeps
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.schedule import Role, TileSchedule, power_of_two

WAVES = 16  # A split aims at this many programs for each multiprocessor, so that the last few leave little of it idle.
LEAST_BLOCKS = 2  # programs for each multiprocessor, so that one can load while another waits at a barrier
MOST_SHARES = 1024
MOST_PARTIALS = 8192  # of one reduction, that one program combines


def shared_out(ask: Questions, schedule: TileSchedule, programs: Size, least: int, most: int) -> TileSchedule:
    """`programs` is how many there are with no split. There will be at most `most` shares, of at least `least`."""
    row, multiprocessors = schedule.dimension(Role.ROW), schedule.chip.multiprocessors
    assert row is not None
    length, step, few = row.axis.extent, row.block * schedule.pieces, LEAST_BLOCKS * multiprocessors - 1
    if not sweeps.sweeps_of(schedule.kernel) or ask.at_most(length, max(2 * least, 4 * row.block)):
        return schedule
    if schedule.kernel.user_scans or not ask.at_most(programs, few):
        return schedule
    shares = sizes.minimum(ceildiv(WAVES * multiprocessors, programs), most)
    share = sizes.mul(ceildiv(sizes.maximum(ceildiv(length, shares), least), step), step)
    return replace(
        schedule,
        label=f"split_{schedule.label}",
        kernel=sweeps.with_split_scans(schedule.kernel),
        share=share,
        most_shares=max(power_of_two(ceildiv(length, share), most), 2),
        most_rows=programs if isinstance(programs, int) else few,
    )


def for_closing(schedule: TileSchedule) -> TileSchedule:
    """The schedule of the launch that only combines partial results. Each program takes as few rows as it must."""
    rows, excess = schedule.dimension(Role.GRID), schedule.columns * schedule.most_shares // MOST_PARTIALS
    return schedule.with_block(rows, max(rows.block // excess, 1)) if rows and excess > 1 else schedule
