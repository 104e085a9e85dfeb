"""Write a `DotSchedule` as nests. `fuser.targets.triton.products.schedule` has their outline.

Tiles are numbered so that programs which run together share operands in L2:

    for each band of 8 tiles' rows:
        for each tile's columns:
            for each tile's rows in the band
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Load, Ref, Store
from fuser.kernel.products import outer_effects
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    Divide,
    Dot,
    Expr,
    Extent,
    Lane,
    Literal,
    Matrix,
    Read,
    Tile,
    TileAxis,
    all_of,
    index,
    least,
    where,
)
from fuser.loops.ir import Barrier, LoopKind, Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.products.schedule import DotSchedule
from fuser.targets.triton.products.sums import DepthLoop, Sum, loads_of
from fuser.targets.triton.products.tiles import Block
from fuser.targets.triton.scope import TileScope

BAND = 8  # tiles


def nests_of(schedule: DotSchedule) -> list[Nest]:
    """A split has two: one that sums a share, and one that finishes a tile."""
    if schedule.shares == 1:
        return [DotWriter(schedule).whole()]
    return [DotWriter(schedule).share(), DotWriter(schedule).closing()]


def band_height(schedule: DotSchedule) -> int:
    """With few tiles across, the programs that run together span several tiles' rows anyway."""
    rows, columns = schedule.row_tiles, schedule.column_tiles
    if isinstance(columns, int) and columns <= 2 * BAND:
        return 1
    return min(rows, BAND) if isinstance(rows, int) else BAND


class _OperandScope(TileScope):
    zeroed: Sequence[object] = ()  # the loads that give zero where they are masked

    def load(self, op: Load) -> Expr:
        read = super().load(op)
        if op in self.zeroed and isinstance(read, Read) and read.mask is not None:
            return self.build.read(read.buffer, read.offset, read.mask, Literal(0, op.dtype))
        return read


class _ResultScope(TileScope):
    """A product with no row axis still has a tile with rows. All but the first of those must write nothing."""

    padding: Expr | None = None

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        super().store(op, value, all_of(mask, self.padding), tile)


class DotWriter:
    """Writes one nest: call one of `whole`, `share` and `closing`, once."""

    def __init__(self, schedule: DotSchedule) -> None:
        self.schedule, self.form, self.kernel = schedule, schedule.form, schedule.kernel
        self.build, shape = NestBuilder(self.kernel.elements), schedule.tiling.shape
        self.lanes = TileAxis("row", shape.rows, 0), TileAxis("column", shape.columns, 1)
        self.tile: Tile = frozenset(self.lanes)
        self.lines = self.form.rows, self.form.columns
        self.batch: dict[Axis, Expr] = {}  # Once `_each_tile` has set them: this program's point of the batch axes,
        self.starts: Sequence[Expr] = ()  # and its first row and first column.

    def whole(self) -> Nest:
        with self._each_tile():
            sums = self._multiply(None)
            self._finish(self._results(), sums)
        return self._nest(self.schedule.label)

    def share(self) -> Nest:
        with self._each_tile() as number, self.build.parallel("share", self.schedule.shares) as share:
            sums, results = self._multiply(share), self._results()
            for each, total in sums.items():
                buffer, offset, mask = self._partial(results, each, number, share)
                self.build.write(buffer, offset, total, mask)
        return self._nest(f"{self.schedule.label}_stage0")

    def closing(self) -> Nest:
        with self._each_tile() as number:
            sums, results = self._zeros(), self._results()
            with self.build.loop("share", 0, self.schedule.shares, stages=2) as share:
                for each, total in sums.items():
                    self.build.assign(total, total + self.build.read(*self._partial(results, each, number, share)))
            self._finish(results, sums)
        return self._nest(f"{self.schedule.label}_stage1")

    def _nest(self, label: str) -> Nest:
        aligned = self.schedule.aligned.union(buffer for buffer in self.build.lengths if buffer.workspace)
        return self.build.finish(label, index_bits=64 if self.schedule.wide else 32, rank=2, aligned=aligned)

    # Tiles

    @contextmanager
    def _each_tile(self) -> Iterator[Expr]:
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
        rows, columns, height = self.schedule.row_tiles, self.schedule.column_tiles, band_height(self.schedule)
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

    def _place(self, scope: TileScope, side: int, lanes: TileAxis) -> None:
        """Give the batch axes their positions, and the rows or the columns theirs along `lanes`."""
        for axis, position in self.batch.items():
            scope.bind(axis, position)
        axis, position = self.lines[side], self.build.let(lanes.name, self.starts[side] + Lane(lanes))
        is_whole = sizes.exact_quotient(axis.extent, lanes.width) is not None
        scope.bind(axis, position, None if is_whole else self.build.let(f"{lanes.name}_mask", position < axis.extent))

    # Sums

    def _zeros(self) -> dict[Sum, Expr]:
        zeros = {each: Literal(0, self.kernel.body[each.products[0]].dtype) for each in self.form.sums}
        return {each: self.build.variable("sum", zero, self.tile) for each, zero in zeros.items()}

    def _multiply(self, share: Expr | None) -> dict[Sum, Expr]:
        sums = self._zeros()
        for loop, block in zip(self.form.loops, self.schedule.tiling.blocks):
            sides = [_Side(self, loop, block, side) for side in (0, 1)]
            with self._each_block(loop, block, share) as first:
                lefts, rights = (side.operands(first) for side in sides)
                for pair in loop.pairs:
                    total, tf32 = sums[pair.sum], self.kernel.contracts[pair.product].tf32
                    self.build.assign(total, Dot(lefts[pair.left], rights[pair.right], *self.lanes, total, tf32))
            if loop.scales:
                self.build.assign(sums[loop.scales], sums[loop.scales] * loop.scales.factor)
        return sums

    @contextmanager
    def _each_block(self, loop: DepthLoop, block: Block, share: Expr | None) -> Iterator[Expr]:
        """Gives the number of its first term."""
        depth = extent_of(loop.axes)
        start, end = index(0), index(depth)
        if share is not None:
            length = sizes.mul(ceildiv(ceildiv(depth, block.terms), self.schedule.shares), block.terms)
            start, end = share * length, least((share + 1) * length, depth)
        with self.build.loop("first_term", start, end, block.terms, stages=block.stages) as first:
            yield first

    # What follows the products

    def _results(self) -> _ResultScope:
        scope = _ResultScope(self.kernel, self.build)
        for side, lanes in enumerate(self.lanes):
            self._place(scope, side, lanes)
        scope.padding = scope.mask(axis for axis in self.lines if axis.extent == 1)
        return scope

    def _partial(self, results: TileScope, total: Sum, tile: Expr, share: Expr) -> tuple[Buffer, Expr, Expr | None]:
        """Where a share's sums lie. The workspace has whole tiles, each contiguous along its longer side."""
        dtype, shares = self.kernel.body[total.products[0]].dtype, self.schedule.shares
        buffer = Buffer(f"partial{total.products[0]}", dtype, fresh=True, workspace=True)
        shorter, longer = sorted(self.lanes, key=lambda lanes: lanes.width)
        self.build.lengths[buffer] = sizes.product([self.schedule.tiles, shares, shorter.width, longer.width])
        offset = ((tile * shares + share) * shorter.width + Lane(shorter)) * longer.width + Lane(longer)
        axes = (axis for ref in total.members for axis in self.kernel.varies[ref])
        return buffer, offset, results.mask(axes)

    def _finish(self, results: _ResultScope, sums: Mapping[Sum, Expr]) -> None:
        for each, total in sums.items():
            first, *others = each.products
            dtype = self.kernel.body[first].dtype
            nothing = Literal(-0.0 if dtype.is_floating_point else 0, dtype)  # Adding it changes no number.
            results.known[first] = total
            results.known.update((ref, nothing) for ref in (*others, each.term) if ref is not None)
        effects = outer_effects(self.kernel)
        results.evaluate(effects)
        if any(sweeps.overwrites(self.kernel, ref) for ref in effects):
            self.build.add(Barrier())  # Threads that hold copies of an element must all have read it before one writes.
        results.perform(effects)


class _Side:
    """The left or the right operands of one loop. What does not vary along the depth is computed before the loop.

    An operand's tile is [rows, terms] or [terms, columns]. If its terms come in groups that share a load, it is
    [rows or columns, groups, terms of a group], so that the shared element is loaded once.
    """

    def __init__(self, writer: DotWriter, loop: DepthLoop, block: Block, side: int) -> None:
        form, kernel = writer.form, writer.kernel
        self.build, self.side, self.refs, self.checks = writer.build, side, loop.operands(side), loop.checks[side]
        self.axes, self.group, self.depth = form.depths[loop.axes], form.group(loop.axes), extent_of(loop.axes)
        self.is_whole = sizes.exact_quotient(self.depth, block.terms) is not None
        self.lines, self.terms = writer.lanes[side], [TileAxis("term", block.terms, 1 - side)]
        if any(self.axes[-1] not in kernel.varies[ref] for ref in loads_of(kernel, self.refs)):
            self.lines = TileAxis(self.lines.name, self.lines.width, 0, rank=3)
            self.terms = [
                TileAxis("group", block.terms // self.group, 1, rank=3),
                TileAxis("term", self.group, 2, rank=3),
            ]
        self.scope = _OperandScope(kernel, self.build)
        self.scope.zeroed = [] if self.is_whole else [kernel.body[ref] for ref in self.refs]
        writer._place(self.scope, side, self.lines)
        self.scope.hoist([*self.refs, *self.checks], out_of=self.axes)

    def operands(self, first: Expr) -> dict[Ref, Matrix]:
        scope, kernel = self.scope.inner(), self.scope.kernel
        inside = self._place_terms(scope, first)
        scope.perform(self.checks)
        scope.evaluate(self.refs)
        found = {}
        for ref in self.refs:
            op, value = kernel.body[ref], scope.known[ref]
            if not (isinstance(op, Load) and self.axes[0] in kernel.varies[ref]):
                value = self.build.let("operand", where(inside, value, Literal(0, op.dtype)))
            lines, terms = frozenset([self.lines]), frozenset(self.terms)
            found[ref] = Matrix(value, terms, lines) if self.side else Matrix(value, lines, terms)
        return found

    def _place_terms(self, scope: TileScope, first: Expr) -> Expr | None:
        """Returns the mask of the terms that exist."""
        let = self.build.let
        if len(self.terms) == 2:
            groups, terms = self.terms
            positions = [let("group", Divide(first, self.group) + Lane(groups)), let("term", Lane(terms))]
            inside = positions[0] < self.axes[0].extent
        else:
            term = let("term", first + Lane(self.terms[0]))
            positions = (
                [term] if self.group == 1 else [let("group", Divide(term, self.group)), let("term", term % self.group)]
            )
            inside = term < self.depth
        mask = None if self.is_whole else let("term_mask", inside)
        for axis, position in zip(self.axes, positions):
            scope.bind(axis, position, mask if axis == self.axes[0] else None)
        return mask
