"""Write a GPU's schedule as a nest. The modules of `schedules/` have the outline of each.

A piece is one tile of a row, as a scope in which the row's axes have positions. A schedule works on all of its pieces
at once: each loads before any stores, so that the loads are in flight together.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuser.kernel import sweeps
from fuser.kernel.ir import Partial, Reduce, Ref, Scan
from fuser.kernel.sweeps import RowSweep
from fuser.loops.accumulators import Accumulator, RunningState
from fuser.loops.expressions import SCALAR, Expr, Extent, Lane, Tile, TileAxis, all_of, least
from fuser.loops.ir import Barrier, LoopKind, Nest
from fuser.loops.writer import NestWriter
from fuser.symbolic import sizes
from fuser.symbolic.sizes import ceildiv
from fuser.targets.triton.placing import TilePlacer
from fuser.targets.triton.schedule import Role, TileDimension, TileSchedule
from fuser.targets.triton.scope import TileScope


class TileWriter(NestWriter[TileScope]):
    def __init__(self, schedule: TileSchedule) -> None:
        reduced = schedule.kernel.reduced
        self.in_row = [d for d in schedule.dimensions if d.role in (Role.OUTER, Role.ROW) or d.axis in reduced]
        row_axes = [d.axis for d in schedule.dimensions if d not in self.in_row]
        super().__init__(schedule.kernel, row_axes, schedule.shares)
        self.schedule, self.placer = schedule, TilePlacer(schedule, self.build)
        self.vector = self.placer.tile(d for d in self.in_row if d.role is Role.VECTOR)  # if it is reduced
        self.held: list[TileScope] = []  # the pieces of a row that stays in registers
        self.partials: dict[tuple[Ref, int], RunningState] = {}  # the accumulators of each `Partial`, for each piece
        self.sweeps_done = 0

    def nest(self, label: str, visits_rows: bool) -> Nest:
        aligned = self.schedule.aligned.union(buffer for buffer in self.build.lengths if buffer.workspace)
        return self.build.finish(
            label, index_bits=64 if self.schedule.wide else 32, rank=self.placer.rank, aligned=aligned
        )

    @contextmanager
    def each_row(self, is_shared: bool) -> Iterator[TileScope]:
        dimensions, program = (
            self.schedule.dimensions,
            TileScope(self.kernel, self.build, self.schedule.chip.has_float8),
        )
        counts = {d: (f"{d.name}_block", ceildiv(d.axis.extent, d.block)) for d in dimensions if d.role is Role.GRID}
        with self.build.each_point("program", counts, LoopKind.PARALLEL) as (_, blocks):
            for dimension, block in blocks.items():
                self.placer.place_block(program, dimension, block * dimension.block)
            if vector := self.schedule.dimension(Role.VECTOR):
                self.placer.place_block(program, vector, Extent(0))
            if is_shared:
                with self.build.parallel("share", self.shares) as self.share:
                    yield program
            elif walked := self.schedule.dimension(Role.STRIP):
                with self._each_tile_of_strip(program, walked) as row:
                    yield row
            else:
                yield program

    def close(self, row: TileScope) -> None:
        self._perform([row], sweeps.closing_effects(self.kernel))

    def _perform(self, pieces: Sequence[TileScope], effects: Sequence[Ref]) -> None:
        partials = [ref for ref in effects if isinstance(self.kernel.body[ref], Partial)]
        for number, piece in enumerate(pieces):
            piece.evaluate(effects)
            for ref in partials:
                summed = self._summed(ref)
                operand, mask = piece.known[self.kernel.body[ref].args[0]], piece.mask(d.axis for d in summed)
                self.accumulator(ref).step(
                    self.partials[ref, number], operand, mask, self.vector & self.placer.tile(summed)
                )
        if any(sweeps.overwrites(self.kernel, ref) for ref in effects):
            self.build.add(Barrier())  # Threads that hold copies of an element must all have read it before one writes.
        for piece in pieces:
            piece.perform(ref for ref in effects if ref not in partials)

    # Partial results of reductions across rows

    def _summed(self, partial: Ref) -> list[TileDimension]:
        return [d for d in self.schedule.dimensions if d.axis not in self.kernel.body[partial].index.axes]

    @contextmanager
    def _accumulating(self, scope: TileScope, effects: Sequence[Ref]) -> Iterator[None]:
        """Keep the partial results among `effects` in registers while the body runs, and then write them."""
        partials = {ref: op for ref in effects if isinstance(op := self.kernel.body[ref], Partial)}
        whole_tile = self.placer.tile(self.schedule.dimensions)
        for ref in partials:
            tile = whole_tile - (self.vector & self.placer.tile(self._summed(ref)))
            self.partials |= {
                (ref, number): self.accumulator(ref).start(tile) for number in range(self.schedule.pieces)
            }
        yield
        if not partials:
            return
        for number, piece in enumerate([scope] if self.schedule.looped else self.placer.held_pieces(scope)):
            for ref, op in partials.items():
                state = self.partials[ref, number]
                (total,) = self.accumulator(ref).fold(state, state[0].tile & self.placer.tile(self._summed(ref)))
                self.build.write(op.buffer, piece.index(op.index), total, piece.mask(op.index.axes))

    @contextmanager
    def _each_tile_of_strip(self, program: TileScope, walked: TileDimension) -> Iterator[TileScope]:
        """Programs take the tiles in turn, so those that run together touch neighbouring memory."""
        strips = self.schedule.dimensions[0].axis
        first, step = program.known[strips] * walked.block, sizes.mul(strips.extent, walked.block)
        with (
            self._accumulating(program, self.kernel.effects),
            self.build.loop(f"{walked.name}_start", first, walked.axis.extent, step) as start,
        ):
            row = program.inner()
            self.placer.place_block(row, walked, start)
            yield row

    # Sweeps

    def walk(self, row: TileScope, sweep: RowSweep, stored: Sequence[Ref]) -> dict[Ref, RunningState]:
        row.hoist(sweep.roots, out_of=self.kernel.reduced, but=sweep.reductions)
        states = self._walk_in_loop(row, sweep, stored) if self.schedule.looped else self._walk_held(row, sweep)
        self.sweeps_done += 1
        return states

    def _operands(self, piece: TileScope, ref: Ref) -> list[Expr]:
        return [piece.known[arg] for arg in self.kernel.body[ref].args]

    def _walk_held(self, row: TileScope, sweep: RowSweep) -> dict[Ref, RunningState]:
        self.held = self.held or self.placer.held_pieces(row)
        for piece in self.held:
            piece.evaluate(arg for ref in sweep.reductions for arg in self.kernel.body[ref].args)
        states = {}
        for ref in sweep.reductions:
            accumulator, by_tile = self.accumulator(ref), dict[Tile, list[RunningState]]()
            for piece in self.held:
                state = accumulator.state_of(self._operands(piece, ref), self.placer.mask_in_row(piece))
                # The positions of a ragged row's edges differ from row to row, and so have the rows' lanes too.
                along_row = piece.tile(piece.kernel.reduced) - row.tile(self.row_axes)
                by_tile.setdefault(along_row, []).append(state)
            folded = [
                accumulator.fold(functools.reduce(accumulator.merged, same), tile) for tile, same in by_tile.items()
            ]
            states[ref] = functools.reduce(accumulator.merged, folded)
        self._perform(self.held, sweep.effects)
        return states

    def _walk_in_loop(self, row: TileScope, sweep: RowSweep, stored: Sequence[Ref]) -> dict[Ref, RunningState]:
        kernel, over = self.kernel, self.placer.tile(self.in_row) - self.vector
        scans = {ref: op for ref in row.missing(sweep.roots) if type(op := kernel.body[ref]) is Scan}
        row.start_user_scans(row.missing(sweep.roots), in_tiles=bool(over or self.vector))
        row.carries = {ref: self._start_scan(row, ref, op) for ref, op in scans.items()}
        states = {ref: self._start_state(row, ref, over) for ref in sweep.reductions}

        def work_on(pieces: Sequence[TileScope], vector: Tile) -> None:
            for piece in pieces:
                piece.read_back(stored)
                piece.evaluate(sweeps.element_roots(kernel, sweep))
            for piece in pieces:
                for ref, state in states.items():
                    self.accumulator(ref).take(
                        state, self._operands(piece, ref), self.placer.mask_in_row(piece), vector
                    )
            self._perform(pieces, sweep.effects)

        with self._each_outer_tile(row, sweep) as scope, self._accumulating(scope, sweep.effects):
            end = self.placer.end_of_row(scope)
            with self._each_turn() as start:
                work_on(self.placer.looped_pieces(scope, start, end), self.vector)
            if self.schedule.ragged:
                is_first_share = None if self.share is None else self.share.equals(0)
                work_on([self.placer.edges(scope, end, is_first_share)], SCALAR)
        return {ref: self.accumulator(ref).fold(state, over) for ref, state in states.items()}

    def _start_state(self, row: TileScope, ref: Ref, over: Tile) -> RunningState:
        """Neighbouring rows take in equally many elements, but states that were found earlier have their own counts."""
        accumulator, rows = self.accumulator(ref), row.tile(self.kernel.varies[ref])
        takes_elements = len(self.kernel.body[ref].args) == 1
        return accumulator.start(over, alike=rows) if takes_elements else accumulator.start(over | rows)

    def _start_scan(self, row: TileScope, ref: Ref, op: Scan) -> Expr:
        first = row.known[op.args[1]] if op.args[1:] else Accumulator(self.build, op.kind, op.dtype).empty[0]
        return self.build.variable("carry", first, row.tile(self.kernel.varies[ref] - self.kernel.reduced))

    @contextmanager
    def _each_outer_tile(self, row: TileScope, sweep: RowSweep) -> Iterator[TileScope]:
        if not (outer := self.schedule.dimension(Role.OUTER)):
            yield row
            return
        with self.build.loop(f"{outer.name}_start", 0, outer.axis.extent, outer.block) as start:
            scope = row.inner()
            self.placer.place_block(scope, outer, start)
            scope.hoist(sweep.roots, out_of=self.kernel.reduced - {outer.axis}, but=sweep.reductions)
            yield scope

    @contextmanager
    def _each_turn(self) -> Iterator[Expr]:
        """Every other sweep runs backwards, so that it starts with what the last one left in L2."""
        dimension = self.placer.row
        length, step = dimension.axis.extent, dimension.block * self.schedule.pieces
        bounds: tuple[Expr, Expr, int] = Extent(0), Extent(length), step
        if self.share is not None:
            bounds = self.share * self.schedule.share, least((self.share + 1) * self.schedule.share, length), step
        elif self.sweeps_done % 2 and not self.kernel.scans:
            bounds = Extent(sizes.mul(sizes.sub(ceildiv(length, step), 1), step)), Extent(-1), -step
        with self.build.loop(f"{dimension.name}_start", *bounds) as start:
            yield start

    def combine_shares(self, row: TileScope, reductions: Sequence[Ref]) -> dict[Ref, RunningState]:
        (along_row,) = self.placer.tile([self.placer.row])
        shares = self.build.let("shares", Lane(TileAxis("shares", self.schedule.most_shares, along_row.position)))
        exists, states = self.build.let("shares_mask", shares < self.shares), {}
        for ref in reductions:
            op = self.kernel.body[ref]
            is_earlier = shares < self.share if isinstance(op, Reduce) and op.before and self.share else None
            states[ref] = self.read_partials(row, ref, shares, all_of(exists, is_earlier))
        return {ref: self.accumulator(ref).fold(state, shares.tile) for ref, state in states.items()}
