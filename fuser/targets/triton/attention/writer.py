"""Write a `FlashSchedule` as nests. `fuser.targets.triton.attention.schedule` has their outline. In more detail:

    for each point of the looped axes, such as the query heads that share a key:
        for each step that is wholly inside the bounds: take it, with none of the masks that gave those bounds
        for each other step that may show a score: take it, with all masks
    if a row turns out to be wholly hidden by a finite fill:
        start again, and take every step

A tile of scores is [rows, positions]. Operands are [rows, depth], [positions, depth] and [positions, columns].
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Contract, Reduce, Ref
from fuser.kernel.products import Product
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    Dot,
    Expr,
    Extent,
    Lane,
    Literal,
    Matrix,
    Primitive,
    TileAxis,
    converted,
    where,
)
from fuser.loops.ir import Nest
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.targets.triton.attention.effects import InnerEffects
from fuser.targets.triton.attention.forms import Axes, WalkedOperand
from fuser.targets.triton.attention.order import place_of
from fuser.targets.triton.attention.schedule import FlashSchedule
from fuser.targets.triton.attention.scope import ScoreScope
from fuser.targets.triton.attention.spans import SpanFinder, StepSpan
from fuser.targets.triton.attention.tiles import Pieces


def nests_of(schedule: FlashSchedule) -> list[Nest]:
    """A split has two: one that walks a share, and one that finishes a tile."""
    if schedule.shares == 1:
        return [FlashWriter(schedule).whole()]
    return [FlashWriter(schedule).share(), FlashWriter(schedule).closing()]


class _Piece(NamedTuple):
    """Of a depth or of some columns."""

    start: Expr
    lanes: TileAxis
    is_inside: bool


class _Total(NamedTuple):
    """What the walk carries: `top`, a sum, or one piece of an outer product."""

    ref: Ref
    variable: Expr
    kind: str
    piece: _Piece | None = None


class FlashWriter:
    """Writes one nest: call one of `whole`, `share` and `closing`, once."""

    rows: ScoreScope  # Once `_each_tile` has set them: the scope in which the batch axes and the rows have positions,
    column_tile: Expr  # the number of this program's tile of columns,
    totals: list[_Total]  # and the variables, with `top` first.

    def __init__(self, schedule: FlashSchedule) -> None:
        self.schedule, self.form, self.tiling, self.kernel = schedule, schedule.form, schedule.tiling, schedule.kernel
        self.walk, self.build = self.form.walk, NestBuilder(self.kernel.elements)
        rows, step, _ = self.tiling.tile
        self.row = TileAxis("row", rows, 0)
        self.across, self.down = TileAxis("position", step, 1), TileAxis("position", step, 0)
        self.pieces: dict[Hashable, list[_Piece]] = {}

    def whole(self) -> Nest:
        with self._each_tile():
            self._walk(None)
            self._close()
        return self._nest(self.schedule.label)

    def share(self) -> Nest:
        with self._each_tile() as tile, self.build.parallel("share", self.schedule.shares) as share:
            self._walk(share)
            for total in self.totals:
                buffer, offset, mask = self._partial(total, tile, share)
                self.build.write(buffer, offset, total.variable, mask)
        return self._nest(f"{self.schedule.label}_stage0")

    def closing(self) -> Nest:
        with self._each_tile() as tile:
            self._start()
            with self.build.loop("share", 0, self.schedule.shares, stages=2) as share:
                self._merge(
                    [self.build.let("part", self.build.read(*self._partial(t, tile, share))) for t in self.totals]
                )
            self._close()
        return self._nest(f"{self.schedule.label}_stage1")

    def _nest(self, label: str) -> Nest:
        aligned = self.schedule.aligned.union(buffer for buffer in self.build.lengths if buffer.workspace)
        return self.build.finish(label, index_bits=64 if self.schedule.wide else 32, rank=2, aligned=aligned)

    # Tiles

    @contextmanager
    def _each_tile(self) -> Iterator[Expr]:
        """Gives the tile's number."""
        with self.build.parallel("program", self.schedule.tiles) as program:
            head, row_tile, self.column_tile = place_of(program, self.schedule, self.build)
            self.head = ScoreScope(self.form, self.build).at(self.walk.batch, head)
            self.rows = self.head.tiled(self.form.rows, row_tile * self.row.width, self.row)
            yield program

    def _pieces(self, axes: Axes, pieces: Pieces) -> list[_Piece]:
        """The same objects for equal widths, so that a depth and some columns can share an operand's tile."""
        extent, starts = extent_of(axes), itertools.accumulate(pieces.widths, initial=0)
        found = [
            _Piece(
                self.build.let("first_column", self.column_tile * width) if pieces.repeats else Extent(start),
                TileAxis("column", width, 1),
                isinstance(extent, int) and not pieces.repeats and start + width <= extent,
            )
            for start, width in zip(starts, pieces.widths)
        ]
        return self.pieces.setdefault((extent, pieces), found)

    def _columns(self, axes: Axes) -> list[_Piece]:
        return self._pieces(axes, self.tiling.columns(axes))

    @property
    def _is_first_of_columns(self) -> Expr | None:
        return None if self.schedule.column_tiles == 1 else self.column_tile.equals(0)

    # Totals

    def _start(self) -> None:
        refs = [ref for ref in (self.walk.top, *self.walk.sums) if ref is not None]
        wanted: list[tuple[Ref, _Piece | None]] = [(ref, None) for ref in refs]
        wanted += [(each.ref, None) for each in self.form.of_one_column]
        wanted += [(each.ref, p) for each in self.form.outer for p in self._columns(self.form.operands[each.ref].width)]
        self.totals = []
        for ref, piece in wanted:
            op, tile = self.kernel.body[ref], frozenset([self.row, *([piece.lanes] if piece else [])])
            kind = op.kind if isinstance(op, Reduce) else "sum"
            variable = self.build.variable("top" if ref == self.walk.top else "sum", _empty(kind, op.dtype), tile)
            self.totals.append(_Total(ref, variable, kind, piece))

    def _raise_top(self, scope: ScoreScope, greatest: Expr) -> None:
        """Rescale the sums too."""
        top, build = self.totals[0].variable, self.build
        old = build.copy("old_top", top)
        build.assign(top, Primitive("maximum", (old, greatest)))
        if self.walk.rescaled:
            factor = self._factor(scope, old)
            for total in (total for total in self.totals if total.ref in self.walk.rescaled):
                build.assign(total.variable, total.variable * converted(factor, total.variable.dtype))

    def _factor(self, scope: ScoreScope, earlier_top: Expr) -> Expr:
        """For sums that were taken under another `top` than the present one."""
        dtype = self.kernel.body[self.totals[0].ref].dtype
        least = Literal(torch.finfo(dtype).min, dtype)
        earlier, now = (Primitive("maximum", (each, least)) for each in (earlier_top, self.totals[0].variable))
        return self.build.let("factor", scope.exponential(earlier - now))

    def _partial(self, total: _Total, tile: Expr, share: Expr) -> tuple[Buffer, Expr, Expr | None]:
        """Where a share leaves a total. The workspace has no room for the rows that are only padding."""
        schedule, width = self.schedule, total.piece.lanes.width if total.piece else 1
        name, dtype = f"partial{self.totals.index(total)}", self.kernel.body[total.ref].dtype
        buffer = Buffer(name, dtype, fresh=True, workspace=True)
        self.build.lengths[buffer] = sizes.product([schedule.tiles, schedule.shares, schedule.rows_in_a_tile, width])
        offset = ((tile * schedule.shares + share) * schedule.rows_in_a_tile + Lane(self.row)) * width
        return buffer, offset + (Lane(total.piece.lanes) if total.piece else 0), self.rows.mask(self.form.rows[:1])

    def _merge(self, parts: list[Expr]) -> None:
        if self.walk.top is not None:
            self._raise_top(self.rows, parts[0])
        factor = self._factor(self.rows, parts[0]) if self.walk.rescaled else None
        for total, part in zip(self.totals, parts):
            if total.ref != self.walk.top:
                is_scaled = factor is not None and total.ref in self.walk.rescaled
                self._add(total, part * converted(factor, part.dtype) if factor and is_scaled else part)

    def _add(self, total: _Total, term: Expr) -> None:
        term = self.build.let("term", term)
        self.build.assign(total.variable, Primitive(REDUCTIONS[total.kind].combine, (total.variable, term)))

    # The walk

    def _walk(self, share: Expr | None) -> None:
        own = self._load_rows()
        self._start()
        effects = InnerEffects(self.rows, self.row, self.across, self._is_first_of_columns)
        with self._each_looped_point() as scopes:
            inside, others = SpanFinder(self.schedule, scopes[1], self.row).spans(share)
            for span in filter(None, [inside, others]):
                with self._each_step(span) as start:
                    effects.take(self._step(*scopes, own, start, is_inside=span is inside))
        effects.finish()

    def _walk_again_if_irregular(self) -> None:
        """Kernels that can come here have no inner effects."""
        scope = self.rows.inner()
        scope.known[self.totals[0].ref] = self.totals[0].variable
        with self.build.when(Primitive("not", (SpanFinder(self.schedule, scope, self.row).is_regular(),))):
            outer, self.rows = self.rows, self.rows.inner()
            own, steps = self._load_rows(), sizes.ceildiv(self.form.length, self.across.width)
            for total in self.totals:
                self.build.assign(total.variable, _empty(total.kind, self.kernel.body[total.ref].dtype))
            with self._each_looped_point() as scopes, self._each_step(StepSpan(Extent(0), Extent(steps))) as start:
                self._step(*scopes, own, start, is_inside=False)
            self.rows = outer

    def _load_rows(self) -> dict[Ref, list[Expr]]:
        """Evaluate what does not vary along the walk. Returns the pieces of each inner product's own operand."""
        kernel, needed, late = self.kernel, self.rows.missing(self.form.terms), set[Ref]()
        for ref in needed:
            op = kernel.body[ref]
            late.update([ref] if isinstance(op, Contract | Reduce) or not late.isdisjoint(op.uses) else [])
        at_hand = {*self.walk.batch, *self.walk.rows}
        self.rows.evaluate(ref for ref in needed if ref not in late and kernel.varies[ref] <= at_hand)
        return {
            each.ref: [self.rows.along(each.axes, *p).operand(each.pairs[0][0]) for p in self._pieces(each.axes, depth)]
            for each in self.walk.inner
            if not (depth := self.tiling.depth(each.axes)).repeats
        }

    @contextmanager
    def _each_looped_point(self) -> Iterator[tuple[ScoreScope, ScoreScope]]:
        """Gives a scope with no rows, for the walked operands, and one with them."""
        if not (looped := self.form.looped):
            yield self.head, self.rows
            return
        with self.build.loop("looped", 0, extent_of(looped)) as point:
            yield self.head.at(looped, point), self.rows.at(looped, point)

    @contextmanager
    def _each_step(self, span: StepSpan) -> Iterator[Expr]:
        """Gives its first position."""
        first, end, gap = span
        skipped = self.build.let("skipped", gap[1] - gap[0]) if gap else Extent(0)
        with self.build.loop("step", first, end - skipped, stages=self.tiling.stages) as counter:
            step = where(counter < gap[0], counter, counter + skipped) if gap else counter
            yield self.build.let("start", step * self.across.width)

    def _step(
        self, head: ScoreScope, rows: ScoreScope, own: Mapping[Ref, list[Expr]], start: Expr, is_inside: bool
    ) -> ScoreScope:
        """Returns the scope of the scores."""
        form, build, kernel = self.form, self.build, self.kernel
        is_whole = is_inside or sizes.exact_quotient(form.length, self.across.width) is not None
        scores = rows.along(form.walked, start, self.across, is_whole)
        operands = _OperandTiles(head.along(form.walked, start, self.down, is_whole), self.down)
        for ref, truth in form.skipping.inside.items() if is_inside else ():
            scores.known[ref] = Literal(truth, torch.bool)
        for product in self.walk.inner:
            scores.define(product.ref, self._inner(product, own, rows, operands))

        def padded(term: Expr, kind: str) -> Expr:
            assert isinstance(term.dtype, torch.dtype)
            return build.let("term", where(scores.mask(form.walked[:1]), term, _empty(kind, term.dtype)))

        outer = {each.ref: each for each in self.walk.outer}
        weights: dict[Ref, Expr] = {}
        for total in self.totals:
            op, along = kernel.body[total.ref], frozenset([self.across])
            if total.piece:
                if total.ref not in weights:
                    weights[total.ref] = padded(scores.value(outer[total.ref].weight), "sum")
                left = Matrix(weights[total.ref], frozenset([self.row]), along)
                right, tf32 = operands.matrix(form.operands[total.ref], total.piece), kernel.contracts[total.ref].tf32
                build.assign(total.variable, Dot(left, right, self.row, total.piece.lanes, total.variable, tf32))
                continue
            term, *others = (converted(scores.value(arg), op.dtype) for arg in op.args)
            folded = build.fold(total.kind, padded(term * others[0] if others else term, total.kind), along)
            if total.ref == self.walk.top:
                self._raise_top(scores, folded)
                scores.known[total.ref] = total.variable
            else:
                self._add(total, folded)
        return scores

    def _inner(self, product: Product, own: Mapping[Ref, list[Expr]], rows: ScoreScope, tiles: _OperandTiles) -> Expr:
        op, walked, depth = (
            self.kernel.contracts[product.ref],
            self.form.operands[product.ref],
            self.tiling.depth(product.axes),
        )

        def plus(total: Expr | None, left: Expr, piece: _Piece) -> Expr:
            matrix = tiles.matrix(walked, piece)
            right = Matrix(matrix.value, matrix.columns, matrix.rows)
            return Dot(Matrix(left, frozenset([self.row]), right.rows), right, self.row, self.across, total, op.tf32)

        if depth.repeats:
            scores = self.build.variable("scores", Literal(0, op.dtype), frozenset([self.row, self.across]))
            lanes = TileAxis("term", depth.widths[0], 1)
            with self.build.loop(
                "first_term", 0, extent_of(product.axes), lanes.width, stages=self.tiling.stages
            ) as first:
                piece = _Piece(first, lanes, sizes.exact_quotient(extent_of(product.axes), lanes.width) is not None)
                self.build.assign(
                    scores, plus(scores, rows.along(product.axes, *piece).operand(product.pairs[0][0]), piece)
                )
            return scores
        total = None
        for left, piece in zip(own[product.ref], self._pieces(product.axes, depth)):
            total = self.build.let("scores", plus(total, left, piece))
        assert total is not None
        return total

    # What follows the walk

    def _close(self) -> None:
        if self.form.restarts:
            self._walk_again_if_irregular()
        rows = self.rows.inner()
        rows.known.update((total.ref, total.variable) for total in self.totals if not total.piece)
        rows.do(self.walk.closing_effects.get((), ()), self._is_first_of_columns)
        for group in self.form.column_groups:
            every = self.walk.closing_effects.items()
            effects = [ref for axes, refs in every if self.form.columns_of(axes) == group for ref in refs]
            for piece in self._columns(group):
                scope = rows.along(group, *piece)
                scope.known.update((total.ref, total.variable) for total in self.totals if total.piece is piece)
                scope.do(effects, None if self.tiling.columns(group).repeats else self._is_first_of_columns)


class _OperandTiles:
    """The walked operands of one step. Each is loaded once, however many products use it."""

    def __init__(self, scope: ScoreScope, lanes: TileAxis) -> None:
        self.scope, self.lanes = scope, lanes
        self.loaded: dict[Hashable, Expr] = {}

    def matrix(self, operand: WalkedOperand, piece: _Piece) -> Matrix:
        if (key := (operand.identity, piece)) not in self.loaded:
            self.loaded[key] = self.scope.along(operand.width, *piece).operand(operand.ref)
        return Matrix(self.loaded[key], frozenset([self.lanes]), frozenset([piece.lanes]))


def _empty(kind: str, dtype: torch.dtype) -> Expr:
    return Literal(REDUCTIONS[kind].identity(dtype), dtype)
