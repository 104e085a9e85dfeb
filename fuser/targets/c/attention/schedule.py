"""Choose how a CPU walks an attention kernel. `fuser.kernel.attention.walk` says what such a kernel computes.

    parallel for each tile of rows, at each point of the other axes:
        pack the rows' own operands
        find the first and the last position that any of these rows can see
        for each tile of the positions between, unless a mask in memory hides all of it:
            multiply, to get a tile of each inner product
            compute the scores, raise each row's top, and rescale its sums
            compute the weights, and do the inner effects
            multiply the weights by the values, and add that to the sums
        do the closing effects

With many rows, a vector holds neighbouring rows. Keys and values are then read from where they lie and never packed,
and a maximum or a sum needs no step across lanes. With few rows, as in decoding, a vector holds neighbouring positions.

Where tasks are too few, the walk is split into shares, and a second launch merges those. How the work is divided
depends on sizes alone, so results repeat with any number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fuser.kernel.attention.skipping import Skipping
from fuser.kernel.attention.walk import Walk
from fuser.kernel.ir import KernelIR, Load, Ref, Scatter
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.products.schedule import VECTOR
from fuser.targets.c.schedule import own_terms

FEW_ROWS = 8  # With more, over half of a vector's lanes hold rows.
MANY_ROWS = 64  # of a tile: the widest block of a microkernel
# Of a tile. Its scores then take 32 KB. With few rows, a longer tile lets keys and values stream for longer.
POSITIONS, POSITIONS_WITH_FEW_ROWS = 128, 512
ENOUGH_TASKS, LEAST_SHARE = 32, 1024


@dataclass(frozen=True)
class WalkSchedule:
    skipping: Skipping
    rows: tuple[Axis, ...]  # those of the walk's rows that a tile spans. Any others are treated as batch axes.
    rows_in_lanes: bool
    shares: Size = 1

    @property
    def label(self) -> str:
        return ("split_" if self.shares != 1 else "") + ("attention" if self.rows_in_lanes else "attention_few_rows")

    @property
    def walk(self) -> Walk:
        return self.skipping.walk

    @property
    def kernel(self) -> KernelIR:
        return self.walk.kernel

    @property
    def along(self) -> Axis:
        """A tile's positions lie along this axis. Any other walked axes are loops around that."""
        return self.walk.walked[-1]

    @property
    def height(self) -> int:
        """The most rows of a tile."""
        rows = extent_of(self.rows)
        if self.rows_in_lanes:
            return _even_part(rows, MANY_ROWS)
        return min(max(rows, 1), FEW_ROWS) if isinstance(rows, int) else FEW_ROWS

    @property
    def length(self) -> int:
        """The most positions of a tile."""
        return _even_part(self.along.extent, POSITIONS if self.rows_in_lanes else POSITIONS_WITH_FEW_ROWS)

    @property
    def batch(self) -> tuple[Axis, ...]:
        return *self.walk.batch, *(axis for axis in self.walk.rows if axis not in self.rows)

    @property
    def row_tiles(self) -> Size:
        return ceildiv(extent_of(self.rows), self.height)

    @property
    def streams_keys(self) -> bool:
        """Whether scores may be summed in another order than `fz_dot`'s, which is faster with few rows.

        Backward subtracts forward's top from scores that it computes again, and for huge scores every bit matters. So
        this is only for a kernel that has a top, and saves nothing for each row. Nor may it compare scores, as
        `scores - scores.amax() == 0` does with the top of an earlier walk.
        """
        walk = self.walk
        compares = any(self.kernel.body[ref].dtype == torch.bool for ref in from_products(walk))
        return not (self.rows_in_lanes or compares) and walk.top is not None and () not in walk.closing_effects

    @property
    def colliding(self) -> frozenset[Axis]:
        """The axes along which a scatter may add to one place twice. One thread takes all their points, in order."""
        walk, scatters = self.walk, [op for op in self.kernel.body if isinstance(op, Scatter)]
        axes = (*walk.batch, *walk.rows, *walk.walked)
        return frozenset(axis for axis in axes if any(axis not in own_terms(op.index) for op in scatters))


def _even_part(count: Size, most: int) -> int:
    """Cut `count` into the fewest parts of at most `most`, all about equal, and round a part up to whole vectors."""
    if not isinstance(count, int):
        return most
    return ceildiv(ceildiv(count, ceildiv(count, most)), VECTOR) * VECTOR if count else VECTOR


def from_products(walk: Walk) -> set[Ref]:
    """The inner products, and what is computed from them for each score."""
    found = {product.ref for product in walk.inner}
    totals = {walk.top, *walk.sums, *(product.ref for product in walk.outer)}
    for ref, op in enumerate(walk.kernel.body):
        found.update([ref] if ref not in totals and not found.isdisjoint(op.uses) else [])
    return found


def choose_for_attention(skipping: Skipping, ask: Questions) -> WalkSchedule:
    walk = skipping.walk
    # Lanes past the last row hold garbage, which must not decide what is read.
    scores_pick_places = any(isinstance(walk.kernel.body[ref], Load) for ref in from_products(walk))
    if scores_pick_places or ask.at_most(extent_of(walk.rows), FEW_ROWS):
        schedule = WalkSchedule(skipping, walk.rows, rows_in_lanes=False)
    else:
        schedule = WalkSchedule(skipping, _rows_of_a_tile(walk, ask), rows_in_lanes=True)
    tasks, length = sizes.mul(extent_of(schedule.batch), schedule.row_tiles), schedule.along.extent
    if schedule.colliding or ask.at_most(length, 2 * LEAST_SHARE - 1) or not ask.at_most(tasks, ENOUGH_TASKS // 2):
        return schedule
    shares = sizes.minimum(ceildiv(ENOUGH_TASKS, sizes.maximum(tasks, 1)), sizes.floordiv(length, LEAST_SHARE))
    return replace(schedule, shares=shares)


def _rows_of_a_tile(walk: Walk, ask: Questions) -> tuple[Axis, ...]:
    """Just the longest axis, if that fills tiles, since masks are simplest along one. Otherwise all of them."""
    longest = max(reversed(walk.rows), key=lambda axis: sizes.typical(axis.extent))
    return walk.rows if len(walk.rows) == 1 or ask.at_most(longest.extent, MANY_ROWS - VECTOR) else (longest,)
