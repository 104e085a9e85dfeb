"""Write a `DotSchedule` as nests. `fuser.targets.triton.products.schedule` has their outline.

Tiles are numbered so that programs which run together share operands in L2:

    for each band of 8 tiles' rows:
        for each tile's columns:
            for each tile's rows in the band
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Ref, Store
from fuser.kernel.products import outer_effects
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    Divide,
    Dot,
    Expr,
    Extent,
    HalfOfTile,
    Lane,
    Literal,
    Matrix,
    Primitive,
    Tile,
    TileAxis,
    all_of,
    index,
    least,
    where,
)
from fuser.loops.ir import Barrier, LoopKind, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.products.operands import OperandScope, OperandSide
from fuser.targets.triton.products.room import DotBlock
from fuser.targets.triton.products.schedule import DotSchedule
from fuser.targets.triton.products.sums import DepthLoop, Sum
from fuser.targets.triton.scope import TileScope

MOST_SUMMED_APART = 32  # sums that a thread holds


def nests_of(schedule: DotSchedule) -> list[Nest]:
    """A split has two: one that sums a share, and one that finishes a tile."""
    if schedule.shares == 1:
        return [DotWriter(schedule).whole()]
    return [DotWriter(schedule).share(), DotWriter(schedule).closing()]


class _Piece(TileScope):
    """A rectangle of a tile, once the products are done."""

    lanes: Sequence[TileAxis]
    corner: Sequence[int]  # its first row and column, within the tile
    sums: Mapping[Sum, Expr]

    def finish(self) -> None:
        for each, total in self.sums.items():
            first, *others = each.products
            dtype = self.kernel.body[first].dtype
            nothing = Literal(-0.0 if dtype.is_floating_point else 0, dtype)  # Adding it changes no number.
            self.known[first] = total
            self.known.update((ref, nothing) for ref in (*others, each.term) if ref is not None)
        effects = outer_effects(self.kernel)
        self.evaluate(effects)
        if any(sweeps.overwrites(self.kernel, ref) for ref in effects):
            self.build.add(Barrier())  # Threads that hold copies of an element must all have read it before one writes.
        self.perform(effects)

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        """A product with no row axis still has a tile with rows. All but the first of those must write nothing."""
        super().store(op, value, all_of(mask, self.mask(axis for axis in self.masks if axis.extent == 1)), tile)


class DotWriter:
    """Writes one nest: call one of `whole`, `share` and `closing`, once."""

    def __init__(self, schedule: DotSchedule) -> None:
        self.schedule, self.form, self.kernel = schedule, schedule.form, schedule.kernel
        self.build, shape = NestBuilder(self.kernel.elements), schedule.tiling.shape
        self.lanes = TileAxis("row", shape.rows, 0), TileAxis("column", shape.columns, 1)
        self.lines = self.form.rows, self.form.columns
        self.batch: dict[Axis, Expr] = {}  # Once `each_tile` has set them: this program's point of the batch axes,
        self.starts: Sequence[Expr] = ()  # and its first row and first column.
        self.own_terms: tuple[Expr, Expr] | None = None  # the stretch of the depth that counts, if not all of it does

    def whole(self) -> Nest:
        with self.each_tile():
            for piece in self._pieces(self._multiply(None)):
                piece.finish()
        return self._nest(self.schedule.label)

    def share(self) -> Nest:
        with self.each_tile() as number, self.build.parallel("share", self.schedule.shares) as share:
            for piece in self._pieces(self._multiply(share)):
                for each, total in piece.sums.items():
                    buffer, offset, mask = self._partial(piece, each, number, share)
                    self.build.write(buffer, offset, total, mask)
        return self._nest(f"{self.schedule.label}_stage0")

    def closing(self) -> Nest:
        with self.each_tile() as number:
            for piece in self._pieces({}):
                piece.sums = self._zeros(frozenset(piece.lanes))
                with self.build.loop("share", 0, self.schedule.shares) as share:
                    for each, total in piece.sums.items():
                        self.build.assign(total, total + self.build.read(*self._partial(piece, each, number, share)))
                piece.finish()
        return self._nest(f"{self.schedule.label}_stage1")

    def _nest(self, label: str) -> Nest:
        aligned = self.schedule.aligned.union(buffer for buffer in self.build.lengths if buffer.workspace)
        return self.build.finish(label, index_bits=64 if self.schedule.wide else 32, rank=2, aligned=aligned)

    # Tiles

    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        """Gives the tile's number."""
        counts: dict[Axis | None, tuple[str, Size]] = {axis: (str(axis), axis.extent) for axis in self.form.batch}
        counts[None] = "tile", sizes.mul(self.schedule.row_tiles, self.schedule.column_tiles)
        with self.build.each_point("program", counts, LoopKind.PARALLEL) as (number, digits):
            self.batch = {axis: digits[axis] for axis in self.form.batch}
            self.starts = [
                self.build.let(f"first_{lanes.name}", block * lanes.width)
                for block, lanes in zip(self._place_of(digits[None]), self.lanes)
            ]
            yield number

    def _place_of(self, tile: Expr) -> tuple[Expr, Expr]:
        """How many tiles lie above a tile, and how many to its left. The last band may be lower than the others."""
        rows, columns, height = self.schedule.row_tiles, self.schedule.column_tiles, self.schedule.band
        band, within = self._divided("band", tile, sizes.mul(columns, height)) if rows != height else (Extent(0), tile)
        column, row = self._divided("column_tile", within, height)
        if sizes.exact_quotient(rows, height) is None:
            low_column, low_row = self._divided("column_tile", within, sizes.maximum(sizes.mod(rows, height), 1))
            is_whole = self.build.let("is_whole", band < sizes.floordiv(rows, height))
            column, row = where(is_whole, column, low_column), where(is_whole, row, low_row)
        return band * height + row, column

    def _divided(self, name: str, number: Expr, divisor: Size) -> tuple[Expr, Expr]:
        if divisor == 1:
            return number, Extent(0)
        quotient = self.build.let(name, Divide(number, divisor))
        return quotient, number - quotient * divisor

    def place(self, scope: TileScope, side: int, lanes: TileAxis, skipped: int = 0) -> None:
        """Give the batch axes their positions, and the rows or the columns theirs along `lanes`."""
        for axis, position in self.batch.items():
            scope.bind(axis, position)
        axis, position = self.lines[side], self.build.let(lanes.name, self.starts[side] + skipped + Lane(lanes))
        is_whole = sizes.exact_quotient(axis.extent, self.lanes[side].width) is not None
        scope.bind(axis, position, None if is_whole else self.build.let(f"{lanes.name}_mask", position < axis.extent))

    def _placed(self, side: int, lanes: TileAxis) -> OperandScope:
        self.place(scope := OperandScope(self.kernel, self.build, self.schedule.chip.has_float8), side, lanes)
        return scope

    # Sums

    def _zeros(self, tile: Tile) -> dict[Sum, Expr]:
        zeros = {each: Literal(0, self.kernel.body[each.products[0]].dtype) for each in self.form.sums}
        return {each: self.build.variable("sum", zero, tile) for each, zero in zeros.items()}

    def _add_product(self, total: Expr, product: Ref, left: Matrix, right: Matrix) -> None:
        """In float32 a dot adds its terms one by one, so a long sum is far less accurate than eager's. Where there are
        registers for it, each block therefore starts from zero. Triton would fold a plain addition into the dot."""
        op, held = self.kernel.contracts[product], self.schedule.tiling.shape.per_thread * len(self.form.sums)
        if left.value.dtype == torch.float32 and not op.tf32 and held <= MOST_SUMMED_APART:
            block = self.build.let("block_sum", Dot(left, right, *self.lanes))
            self.build.assign(total, Primitive("fma", (block, Literal(1, op.dtype), total)))
        else:
            self.build.assign(total, Dot(left, right, *self.lanes, total, op.tf32))

    def _multiply(self, share: Expr | None) -> dict[Sum, Expr]:
        sums = self._zeros(frozenset(self.lanes))
        for loop, block in zip(self.form.loops, self.schedule.tiling.blocks):
            (start, end), step = self.terms(loop, block, share), block.terms // self.form.group(loop.axes)
            sides = [
                OperandSide(self.form, loop, block, side, self.lanes[side], self._placed, self.own_terms)
                for side in (0, 1)
            ]
            with self.build.loop("first", start, end, step, stages=block.stages) as first:
                lefts, rights = (side.operands(first) for side in sides)
                for pair in loop.pairs:
                    self._add_product(sums[pair.sum], pair.product, lefts[pair.left], rights[pair.right])
            if loop.scales and (ref := loop.scales.factor) is not None:
                (scope := TileScope(self.kernel, self.build)).evaluate([ref])
                total, is_first = sums[loop.scales], None if share is None else share.equals(0)
                self.build.assign(
                    total, total * where(is_first, scope.known[ref], Literal(1, scope.kernel.body[ref].dtype))
                )
        return sums

    def terms(self, loop: DepthLoop, block: DotBlock, share: Expr | None) -> tuple[Expr, Expr]:
        """Where a program's sums start and end, in terms, or in groups if the terms come in groups."""
        depth, step = self.form.depths[loop.axes][0].extent, block.terms // self.form.group(loop.axes)
        start, end = index(0), index(depth)
        if share is not None and loop.is_scaled:  # The first takes it all: times an infinity, parts could sum to NaN.
            end = where(share.equals(0), end, start)
        elif share is not None:
            length = sizes.mul(ceildiv(ceildiv(depth, step), self.schedule.shares), step)
            start, end = share * length, least((share + 1) * length, depth)
        return start, end

    # What follows the products

    def _pieces(self, sums: Mapping[Sum, Expr]) -> Iterator[_Piece]:
        def cut(lanes: list[TileAxis], corner: list[int], sums: Mapping[Sum, Expr]) -> Iterator[_Piece]:
            for side, (axis, count) in enumerate(zip(lanes, self.schedule.tiling.pieces)):
                if axis.width * count > self.lanes[side].width:
                    half = TileAxis(axis.name, axis.width // 2, side)
                    for is_second in (False, True):
                        halves = {
                            each: self.build.let("part", HalfOfTile(sums[each], axis, half, is_second)) for each in sums
                        }
                        moved = [start + half.width * (is_second and at == side) for at, start in enumerate(corner)]
                        yield from cut([half if each is axis else each for each in lanes], moved, halves)
                    return
            piece = _Piece(self.kernel, self.build, self.schedule.chip.has_float8)
            piece.lanes, piece.corner, piece.sums = lanes, corner, sums
            for side in (0, 1):
                self.place(piece, side, lanes[side], corner[side])
            yield piece

        return cut(list(self.lanes), [0, 0], sums)

    def _partial(self, piece: _Piece, total: Sum, tile: Expr, share: Expr) -> tuple[Buffer, Expr, Expr | None]:
        """Where a share's sums lie. The workspace has whole tiles, each contiguous along its longer side."""
        (height, width, _), shares = self.schedule.tiling.shape, self.schedule.shares
        first = total.products[0]
        buffer = Buffer(f"partial{first}", self.kernel.body[first].dtype, fresh=True, workspace=True)
        self.build.lengths[buffer] = sizes.product([self.schedule.tiles, shares, height, width])
        row, column = (Lane(lanes) + first for lanes, first in zip(piece.lanes, piece.corner))
        within = column * height + row if height > width else row * width + column
        axes = (axis for ref in total.members for axis in self.kernel.varies[ref])
        return buffer, (tile * shares + share) * (height * width) + within, piece.mask(axes)
