"""Write a CPU's schedule as a nest. `fuser.targets.c.schedule` has the outline of each.

A reduction keeps an array of accumulators, so its order of operations is ours and not the C compiler's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import Apply, Load, Partial, Reduce, Ref, Scan, Scatter, Sort, Store
from fuser.kernel.sweeps import RowSweep
from fuser.kernel.tiling import runs_along
from fuser.loops.accumulators import RunningState, accumulator_for
from fuser.loops.expressions import Expr, Extent, Lane, TileAxis, greatest, least
from fuser.loops.ir import LoopKind, Microkernel, Nest, Prefetch
from fuser.loops.writer import NestWriter
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of, flatten
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.blocks import AxisBlock, only_gathers, write_block
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.schedule import SEGMENT, TaskSchedule
from fuser.targets.c.scope import LaneScope

LANES = 32  # accumulators along a row: four AVX2 vectors, enough to hide an addition's latency
BYTES_AHEAD = 2048  # of a row's reads. On a Xeon, 1 to 4 KB were alike, and up to 40% faster than none.
CACHE_LINE = 64
WRITES_PREFETCHED = range(SEGMENT, 1 << 16)  # row lengths. Shorter rows' writes overlap the next row; longer leave L2.
ROWS_PER_FLUSH = 128  # of a column's float32 sum into its float64 total
WORK_OF_SORTING = 8  # for each element, beside that of a pointwise op
SORTING_WORDS = 4  # of working memory for each element: see include/sort.h
SORTS = ("stable", "unstable", "top", "unordered top")  # as include/sort.h numbers them
WORTH_KEEPING = 8  # A value that costs this much is kept for the next sweep over a row, and not computed again.

States = Mapping[Ref, RunningState]


class TaskWriter(NestWriter[LaneScope]):
    def __init__(self, schedule: TaskSchedule) -> None:
        super().__init__(schedule.kernel, list(schedule.counts(reduced=False)), schedule.shares)
        self.schedule = schedule
        self.column = self.kernel.axes[-1] if self.kernel.reduced and not schedule.by_rows else None
        self.blocks: dict[Axis, AxisBlock] = {}
        self.kept: dict[Ref, Buffer] = {}  # scratch memory for a row of each value that is kept between sweeps
        self.sorted_rows: dict[Ref, list[Buffer]] = {}  # scratch memory for each sort: see include/sort.h
        self.filled: set[Ref] = set()  # the kept values that a sweep has written

    def nest(self, label: str, visits_rows: bool) -> Nest:
        extents = [axis.extent for axis in (self.kernel.axes if visits_rows else self.row_axes)]
        work = sizes.product(extents if visits_rows else [*extents, self.shares])
        work = sizes.mul(work, WORK_OF_SORTING) if self.kernel.sorts else work
        # A pointwise result may be written over an operand.
        nest = self.build.finish(label, may_alias=not self.kernel.reduced, work=work)
        nest.body = with_lane_loops(nest.body)
        return nest

    def type_of_total(self, op: Reduce | Partial) -> torch.dtype:
        return torch.float64 if op.kind == "sum" and op.dtype == torch.float32 else op.dtype

    # Tasks

    @contextmanager
    def each_row(self, is_shared: bool) -> Iterator[LaneScope]:
        counts: dict[Axis | None, tuple[str, Size]] = {None: ("share", self.shares)} if is_shared else {}
        counts |= {axis: (str(axis), count) for axis, count in self.schedule.counts(reduced=False).items()}
        with self._scratch_rows(), self.build.each_point("task", counts, LoopKind.PARALLEL) as (_, digits):
            self.share, task = digits.get(None), LaneScope(self.kernel, self.build)
            task.sorted_rows = self.sorted_rows
            for axis in self.row_axes:
                self._place_axis(task, axis, digits[axis])
            if self.column:
                start, _, lanes = self.blocks[self.column]
                task.starts[self.column] = start
                task.bind(self.column, start + Lane(lanes))
            with self._each_row_of_strip(task) as row:
                yield row

    def _place_axis(self, scope: LaneScope, axis: Axis, step: Expr) -> None:
        """An axis that is taken in blocks gets its position later, in the loop over the block."""
        if not (width := self.schedule.blocks.get(axis)):
            scope.bind(axis, step)
            return
        start = self.build.let(f"{axis}_start", step * width)
        is_whole = sizes.exact_quotient(axis.extent, width) is not None
        length = Extent(width) if is_whole else least(Extent(axis.extent) - start, width)
        length = self.build.let(f"{axis}_length", length)
        self.blocks[axis] = AxisBlock(start, length, TileAxis(str(axis), width, used=length))

    @contextmanager
    def _scratch_rows(self) -> Iterator[None]:
        kernel, length = self.kernel, sizes.product(axis.extent for axis in self.kernel.reduced)
        with ExitStack() as scratch:
            for ref in sorted(sweeps.carried(kernel)) if self.schedule.by_rows and self.shares == 1 else ():
                ops = (kernel.body[each] for each in kernel.needed_for([ref], lambda r: not sweeps.in_loop(kernel, r)))
                if any(isinstance(op, Apply) and ELEMENTWISE[op.name].cost >= WORTH_KEEPING for op in ops):
                    memory = self.build.scratch(f"kept{ref}", kernel.body[ref].dtype, length, on_stack=False)
                    self.kept[ref] = scratch.enter_context(memory)
            for ref, op in kernel.sorts.items():
                parts = ("values", op.dtype, 1), ("places", torch.int64, 1), ("work", torch.int64, SORTING_WORDS)
                self.sorted_rows[ref] = [
                    scratch.enter_context(self.build.scratch(name, dtype, sizes.mul(length, each), on_stack=False))
                    for name, dtype, each in parts
                ]
            yield

    @contextmanager
    def _each_row_of_strip(self, task: LaneScope) -> Iterator[LaneScope]:
        """A task's partial results lie together, and stay in the cache while it adds its rows to them."""
        kernel, build = self.kernel, self.build
        for ref, op in enumerate(kernel.body):
            if isinstance(op, Partial):
                kept = [axis for axis in kernel.axes if axis in op.index.axes & kernel.reduced]
                start, count = task.index(op.index - flatten(kept)), sizes.product(axis.extent for axis in kept)
                with build.loop("column", 0, count, kind=LoopKind.VECTOR) as column:
                    build.write(op.buffer, start + column, self.accumulator(ref).empty[0])
        if not (walked := self.schedule.walked):
            yield task
            return
        rows, strips = sizes.product(axis.extent for axis in walked), kernel.axes[0]
        strip, length = task.known[strips], ceildiv(rows, strips.extent)
        span = build.let("first_row", strip * length), least((strip + 1) * length, rows)
        with build.each_point("row", {axis: (str(axis), axis.extent) for axis in walked}, span=span) as (_, digits):
            row = task.inner()
            for axis, position in digits.items():
                row.bind(axis, position)
            yield row

    def close(self, row: LaneScope) -> None:
        blocks = {axis: self.blocks[axis] for axis in self.row_axes if axis in self.blocks}
        if sweeps.closing_effects(self.kernel):
            write_block(row, blocks)

    # Sweeps

    def _start_totals(self, row: LaneScope, reductions: Sequence[Ref]) -> dict[Ref, RunningState]:
        return {ref: self.totaller(ref).start(row.tile(self.kernel.varies[ref]), name="total") for ref in reductions}

    def combine_shares(self, row: LaneScope, reductions: Sequence[Ref]) -> dict[Ref, RunningState]:
        totals = self._start_totals(row, reductions)
        with self.build.loop("earlier", 0, self.shares) as share:
            for ref, total in totals.items():
                self.totaller(ref).merge(total, self.read_partials(row, ref, share))
        return totals

    def walk(self, row: LaneScope, sweep: RowSweep, stored: Sequence[Ref]) -> dict[Ref, RunningState]:
        kernel, inner = self.kernel, self.kernel.axes[-1]
        row.hoist(sweep.roots, out_of=[*kernel.reduced, inner], but=sweep.reductions)
        row.hoist(sweep.roots, out_of=kernel.reduced, but=sweep.reductions)
        totals, needed = self._start_totals(row, sweep.reductions), row.missing(sweep.roots)
        row.carries = {ref: self._start_scan(row, ref, op) for ref in needed if type(op := kernel.body[ref]) is Scan}
        row.start_user_scans(needed)
        (self._down_columns if self.column else self._along_row)(row, sweep, stored, totals)
        if sweeps.end_of(kernel, sweep) is None:
            self.filled.update(self.kept.keys() & set(needed))
        for ref in sweep.sorts:
            self._sort(row, ref, kernel.sorts[ref])
        return totals

    def _sort(self, row: LaneScope, ref: Ref, op: Sort) -> None:
        memory = (self.build.address(each, Extent(0), is_written=True) for each in self.sorted_rows[ref])
        numbers = extent_of(self.kernel.reduced), op.count, int(op.descending), SORTS.index(op.kind)
        self.build.add(Microkernel("sort", op.dtype, (*memory, *map(Extent, numbers))))
        row.known[ref] = Extent(0)  # Later sweeps read its parts from that memory.

    def _start_scan(self, row: LaneScope, ref: Ref, op: Scan) -> Expr:
        """Eager keeps a running float32 sum or product in float64."""
        dtype = torch.float64 if op.dtype == torch.float32 and op.kind in ("sum", "prod") else op.dtype
        return accumulator_for(self.build, op.kind, dtype).start(row.tile(self.kernel.varies[ref]), name="carry")[0]

    @contextmanager
    def _each_step(
        self,
        row: LaneScope,
        sweep: RowSweep,
        start: Callable[[], States],
        flush: Callable[[LaneScope, States], None],
        period: int,
    ) -> Iterator[tuple[LaneScope, States]]:
        """A step is one point of the reduced axes, or one segment of the innermost.

        `start` makes the accumulators, and `flush` adds them to the totals, which happens every `period` steps.
        """
        counts, build = self.schedule.counts(reduced=True), self.build
        steps = sizes.product(counts.values())
        span: tuple[Expr, Expr] = Extent(0), Extent(steps)
        if self.share is not None:
            length = self.schedule.share
            span = build.let("first_step", self.share * length), least((self.share + 1) * length, steps)
        states = start() if period > 1 else {}
        with build.each_point("step", {axis: (str(axis), n) for axis, n in counts.items()}, span=span) as (
            step,
            digits,
        ):
            scope = row.inner()
            for axis, digit in digits.items():
                self._place_axis(scope, axis, digit)
            scope.hoist(sweep.roots, out_of=self.kernel.axes[-1:], but=sweep.reductions)
            states = states if period > 1 else start()
            yield scope, states
            if period == 1:
                flush(scope, states)
            elif states and not self.kernel.facts.at_most(steps, period):
                with build.when(((step + 1) % period).equals(0)):
                    flush(scope, states)
                    for ref, state in states.items():
                        self.accumulator(ref).overwrite(state, self.accumulator(ref).empty)
        if period > 1:
            flush(row, states)

    def _at_element(self, scope: LaneScope, sweep: RowSweep, stored: Sequence[Ref], states: States) -> None:
        kernel, build = self.kernel, self.build
        roots = [*(arg for ref in (*states, *sweep.sorts) for arg in kernel.body[ref].args), *sweep.effects]
        place = scope.index(flatten([axis for axis in kernel.axes if axis in kernel.reduced])) if self.kept else None
        scope.read_back(stored)
        wanted = kernel.needed_for(roots, lambda ref: ref in scope.known or ref in self.filled)
        for ref in sorted(self.filled.intersection([*roots, *(used for r in wanted for used in kernel.body[r].uses)])):
            assert place is not None
            scope.define(ref, build.read(self.kept[ref], place))
        scope.evaluate(roots)
        for ref in sorted(self.kept.keys() - self.filled):
            if ref in scope.known and place is not None:
                build.write(self.kept[ref], place, scope.known[ref])
        for ref, state in states.items():
            self.accumulator(ref).take(state, [scope.known[arg] for arg in kernel.body[ref].args])
        for ref in sweep.sorts:
            build.write(
                self.sorted_rows[ref][0], scope.index(kernel.body[ref].index), scope.known[kernel.body[ref].args[0]]
            )
        scope.perform(ref for ref in sweep.effects if ref not in states)

    def _along_row(self, row: LaneScope, sweep: RowSweep, stored: Sequence[Ref], totals: States) -> None:
        kernel, build, inner = self.kernel, self.build, self.kernel.axes[-1]
        is_ordered = row.carries or row.states or any(isinstance(op, Scatter) for op in kernel.body)
        # A partial result that is the same all along the innermost axis is found as a row's total is.
        partials = {ref: op for ref in sweep.effects if isinstance(op := kernel.body[ref], Partial)}
        summed = {ref: op for ref, op in partials.items() if inner not in op.index.axes}
        padded = 1 << max(inner.extent - 1, 1).bit_length() if isinstance(inner.extent, int) else SEGMENT
        lanes = TileAxis(str(inner), min(padded, LANES) if totals or summed else SEGMENT)

        def start() -> States:
            return {ref: self.accumulator(ref).start(frozenset([lanes])) for ref in (*totals, *summed)}

        def flush(scope: LaneScope, states: States) -> None:
            for ref, state in states.items():
                folded = self.accumulator(ref).fold(state, frozenset([lanes]))
                if ref in summed:
                    build.write(summed[ref].buffer, scope.index(summed[ref].index), folded[0], kind=summed[ref].kind)
                else:
                    self.totaller(ref).merge(totals[ref], folded)

        def elements(first: Expr, count: Expr) -> None:
            with build.each_lane(lanes, 0, count, LoopKind.SERIAL if is_ordered else LoopKind.VECTOR) as lane:
                element = scope.inner()
                element.bind(inner, first + lane)
                self._at_element(element, sweep, stored, states)

        period = 1 if summed else max(SEGMENT // padded, 1)
        with self._each_step(row, sweep, start, flush, period) as (scope, states):
            first, length, _ = self.blocks[inner]
            if (end := sweeps.end_of(kernel, sweep)) is not None:
                length = build.let("length", least(length, greatest(Extent(end) - first, 0)))
            if not states or padded <= LANES:
                elements(first, length)
                return
            is_whole = end is None and sizes.exact_quotient(inner.extent, LANES) is not None
            in_vectors = length if is_whole else build.let("in_vectors", length & -LANES)
            with build.loop("done", 0, in_vectors, LANES) as done:
                self._prefetch(scope, sweep, first + done)
                elements(first + done, Extent(LANES))
            if not is_whole:
                elements(first + in_vectors, length - in_vectors)

    def _prefetch(self, scope: LaneScope, sweep: RowSweep, position: Expr) -> None:
        """Ask early for what a row's first sweep streams in. A processor's own prefetching stops at each page's end.

        A later sweep finds its row in the cache, and would leave memory idle. So it asks for what the next will write.
        """
        kernel, inner, every_sweep = self.kernel, self.kernel.axes[-1], sweeps.sweeps_of(self.kernel)
        number, rows, here = every_sweep.index(sweep), set(self.schedule.walked or self.row_axes), scope.inner()
        if number == 0:
            wanted, bytes_ahead = sweeps.loop_body(kernel, sweep), BYTES_AHEAD
        else:
            length = sizes.product(axis.extent for axis in kernel.reduced)
            is_worthwhile = self.shares == 1 and isinstance(length, int) and length in WRITES_PREFETCHED
            following = every_sweep[number + 1 : number + 2] if is_worthwhile else []
            wanted, bytes_ahead = [ref for later in following for ref in later.effects], 0
        here.bind(inner, position)
        for op in (kernel.body[ref] for ref in wanted):
            is_streamed = op.index.is_affine and runs_along(op, inner) and op.index.axes >= rows
            if isinstance(op, Store if number else Load) and is_streamed:
                for ahead in range(bytes_ahead, bytes_ahead + LANES * op.dtype.itemsize, CACHE_LINE):
                    self.build.add(Prefetch(op.buffer, here.index(op.index) + ahead // op.dtype.itemsize))

    def _down_columns(self, row: LaneScope, sweep: RowSweep, stored: Sequence[Ref], totals: States) -> None:
        kernel, column = self.kernel, self.kernel.axes[-1]

        def start() -> States:
            return {ref: self.accumulator(ref).start(row.tile(kernel.varies[ref])) for ref in totals}

        def flush(scope: LaneScope, states: States) -> None:
            for ref, state in states.items():
                self.totaller(ref).merge(totals[ref], state)

        with self._each_step(row, sweep, start, flush, ROWS_PER_FLUSH) as (scope, states):
            by_column = {ref: state for ref, state in states.items() if column in kernel.varies[ref]}
            for ref in (ref for ref in states if ref not in by_column):
                self.accumulator(ref).take(states[ref], [scope.known[arg] for arg in kernel.body[ref].args])
            is_serial = only_gathers(kernel, scope.missing(sweep.roots), column)
            kind = LoopKind.SERIAL if is_serial else LoopKind.VECTOR
            with self.build.each_lane(self.blocks[column].lanes, 0, self.blocks[column].length, kind):
                self._at_element(scope.inner(), sweep, stored, by_column)
