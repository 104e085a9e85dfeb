"""The dimensions of a program's tiles.

A tile of scores is [row, across]. The operands of its products are [row, depth], [down, depth] and [down, columns],
where `across` and `down` are the same positions of the walk.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from fuser.kernel.ir import Ref
from fuser.loops.expressions import Expr, Extent, TileAxis
from fuser.symbolic.index import extent_of
from fuser.targets.triton.attention.forms import Axes
from fuser.targets.triton.attention.schedule import FlashSchedule
from fuser.targets.triton.attention.tiles import Pieces


class WidthPiece(NamedTuple):
    """Of a depth, or of some columns."""

    start: Expr
    lanes: TileAxis
    is_inside: bool  # None of its lanes lies past the end.


class FlashLanes:
    def __init__(self, schedule: FlashSchedule, column_tile: Expr) -> None:
        self.form, self.tiling, self.column_tile = schedule.form, schedule.tiling, column_tile
        rows, step, _ = self.tiling.tile
        self.row = TileAxis("row", rows, 0)
        self.across, self.down = TileAxis("position", step, 1), TileAxis("position", step, 0)
        # What does not vary along the columns is written by just one of the programs that share them.
        self.is_first_of_columns = None if schedule.column_tiles == 1 else column_tile.equals(0)
        self._made: dict[Hashable, list[WidthPiece]] = {}

    def depth(self, axes: Axes) -> list[WidthPiece]:
        return self._pieces(axes, self.tiling.depth(axes))

    def columns(self, axes: Axes) -> list[WidthPiece]:
        return self._pieces(axes, self.tiling.columns(axes))

    def columns_of(self, product: Ref) -> list[WidthPiece]:
        return self.columns(self.form.operands[product].width)

    def _pieces(self, axes: Axes, pieces: Pieces) -> list[WidthPiece]:
        """The same objects for equal widths, so that a depth and some columns can share an operand's tile."""
        extent, starts = extent_of(axes), itertools.accumulate(pieces.widths, initial=0)
        found = [
            WidthPiece(
                self.column_tile * width if pieces.repeats else Extent(start),
                TileAxis("column", width, 1),
                isinstance(extent, int) and not pieces.repeats and start + width <= extent,
            )
            for start, width in zip(starts, pieces.widths)
        ]
        return self._made.setdefault((extent, pieces), found)
