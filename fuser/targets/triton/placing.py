"""Give a schedule's axes their positions in a tile, with masks for the lanes that lie past an axis's end."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Divide, Expr, Extent, Lane, Tile, TileAxis, all_of, greatest, where
from fuser.symbolic import sizes
from fuser.targets.triton.schedule import Role, TileDimension, TileSchedule
from fuser.targets.triton.scope import TileScope


class TilePlacer:
    def __init__(self, schedule: TileSchedule, build: NestBuilder) -> None:
        """A dimension whose block is 1 is a scalar, and no part of the tile."""
        self.schedule, self.build = schedule, build
        dimensions = schedule.dimensions
        widths = [(d, f"{d.name}_part", d.warp_parts) for d in dimensions]
        widths += [(d, d.name, d.block // d.warp_parts) for d in dimensions]
        self._axes: dict[TileDimension, list[TileAxis]] = {dimension: [] for dimension in dimensions}
        self.rank = 0
        for dimension, name, width in widths:
            if width > 1:
                self._axes[dimension].append(TileAxis(name, width, self.rank))
                self.rank += 1

    @property
    def row(self) -> TileDimension:
        dimension = self.schedule.dimension(Role.ROW)
        assert dimension is not None
        return dimension

    def tile(self, dimensions: Iterable[TileDimension]) -> Tile:
        return frozenset(axis for dimension in dimensions for axis in self._axes[dimension])

    def mask_in_row(self, piece: TileScope) -> Expr | None:
        """True in the lanes that hold an element of the row."""
        in_row = [d.axis for d in self.schedule.dimensions if d.role in (Role.OUTER, Role.ROW)]
        return piece.mask([*in_row, *piece.kernel.reduced])

    def _place(self, scope: TileScope, dimension: TileDimension, start: Expr, end: Expr | None) -> None:
        """With no `end`, every lane is known to lie inside the axis."""
        within: Expr = Extent(0)
        for axis in self._axes[dimension]:
            within = within * axis.width + Lane(axis)
        position = self.build.let(dimension.name, start + within)
        scope.starts[dimension.axis] = start
        mask = None if end is None else self.build.let(f"{dimension.name}_mask", position < end)
        scope.bind(dimension.axis, position, mask)

    def place_block(self, scope: TileScope, dimension: TileDimension, start: Expr) -> None:
        """`start` is a multiple of the block, and lies inside the axis."""
        extent = dimension.axis.extent
        is_whole = sizes.exact_quotient(extent, dimension.block) is not None
        self._place(scope, dimension, start, None if is_whole else Extent(extent))

    # The pieces of a row

    def end_of_row(self, row: TileScope) -> Expr:
        """Along the ROW dimension. In a ragged row, that is the number of its aligned vectors."""
        if not (ragged := self.schedule.ragged):
            return Extent(self.row.axis.extent)
        after_head = Extent(ragged.plain.axes[1].extent) - row.index(ragged.head)
        return self.build.let("vectors", Divide(greatest(after_head, 0), ragged.lanes))

    def held_pieces(self, row: TileScope) -> list[TileScope]:
        dimension, facts = self.row, self.schedule.kernel.facts
        end, pieces = self.end_of_row(row), [row.inner() for _ in range(self.schedule.pieces)]
        for number, piece in enumerate(pieces):
            start = number * dimension.block
            # A ragged row's head can cost it its last vector.
            is_inside = facts.at_most(start + dimension.block + bool(self.schedule.ragged), dimension.axis.extent)
            self._place(piece, dimension, Extent(start), None if is_inside else end)
        return [*pieces, self.edges(row, end)] if self.schedule.ragged else pieces

    def looped_pieces(self, row: TileScope, start: Expr, end: Expr) -> list[TileScope]:
        dimension, pieces = self.row, [row.inner() for _ in range(self.schedule.pieces)]
        is_whole = sizes.exact_quotient(dimension.axis.extent, dimension.block * len(pieces)) is not None
        for number, piece in enumerate(pieces):
            mask_at = None if is_whole and not self.schedule.ragged else end
            self._place(piece, dimension, start + number * dimension.block, mask_at)
        return pieces

    def edges(self, row: TileScope, vectors: Expr, is_wanted: Expr | None = None) -> TileScope:
        """The piece that has a ragged row's head and then its tail, an element to a lane."""
        ragged, (along_row,) = self.schedule.ragged, self._axes[self.row]
        assert ragged is not None
        # In a loop it shares the other pieces' accumulators, and so must have their lanes.
        lanes = along_row if self.schedule.looped else TileAxis("edge", 2 * ragged.lanes, along_row.position)
        r, number = ragged.plain.axes[1], self.build.let("edge", Lane(lanes))
        position = self.build.let("r", where(number < row.index(ragged.head), number, number + vectors * ragged.lanes))
        inside = all_of(position < r.extent, is_wanted)
        assert inside is not None
        piece = row.inner()
        piece.kernel = ragged.plain
        piece.bind(r, position, self.build.let("r_mask", inside))
        return piece
