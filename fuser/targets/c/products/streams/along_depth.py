"""Multiply a block whose weights are contiguous along the depth, as a linear layer's are.

Each stream is a column, and has a vector accumulator for each row. So the processor's registers bound the number of
streams. The code for as many as any processor takes is written, and the C compiler drops those whose sums are unused.

With 8 rows that leaves 3 streams, and reading the rows from L2 then holds up reading the weights from memory. So where
a weight is a plain float32, rows are *paired*: half of an accumulator's lanes serve each of two rows, and half a vector
of the weight is loaded into both halves. That allows 6 streams, and was 1.4 times as fast on a Zen 5.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch

from fuser.kernel.ir import Load
from fuser.kernel.products import Product, points
from fuser.loops.expressions import Convert, Divide, Expr, Extent, Lane, Literal, Primitive, greatest, least, where
from fuser.loops.ir import LoopKind
from fuser.symbolic import sizes
from fuser.symbolic.index import Index, extent_of, flatten
from fuser.symbolic.sizes import Size
from fuser.targets.c.products.decoding import (
    Decoder,
    VectorScope,
    each_vector,
    has_no_tail,
    in_whole_vectors,
    reads_whole_vectors,
    tabulated,
)
from fuser.targets.c.products.spans import BlockScope, Span, at_position, each_position, each_run
from fuser.targets.c.products.streams.blocks import (
    MOST_REGISTERS,
    SPARE_REGISTERS,
    RowBuffer,
    StreamBlock,
    prefetch,
    with_positions,
)
from fuser.targets.c.products.streams.schedule import is_plain_float32
from fuser.targets.c.vectors import HALF_LANES, IN_REGISTER, LANES, REGISTER, REGISTERS

STREAMS, PAIRED_STREAMS = 4, 6
MOST_UNPAIRED_ROWS = 4
BYTES_AHEAD = 1024  # On a Zen 5, 1 and 2 KB were alike, and up to 30% faster than none.
ZERO = Literal(0, torch.float32)

Accumulators = Sequence[dict[int, Expr]]  # for each stream, by the first row that each serves


def pairs_rows(task: BlockScope, rows: Span, depth: Span, alike: Sequence[Product]) -> bool:
    kernel, weights = task.kernel, [right for product in alike for _, right in product.pairs]
    if rows.most <= MOST_UNPAIRED_ROWS or len(depth.axes) > 1:
        return False
    return all(is_plain_float32(kernel, ref) and reads_whole_vectors(kernel, ref, *depth.axes) for ref in weights)


def pair_rows(task: BlockScope, rows: Span, depth: Span, lefts: Iterable[RowBuffer]) -> None:
    """In each whole vector, the first line of a pair gets both rows' lower halves, and the second their upper ones."""
    build, whole = task.build, in_whole_vectors(task.build, depth, depth.length)
    for left in lefts:
        with build.when((rows.length % 2).equals(1)), build.loop("term", 0, whole, 1, LoopKind.VECTOR) as term:
            left.write(build, ZERO, rows.length, term)  # Garbage might be subnormal, and so slow.
        with (
            build.loop("row", 0, rows.length, 2) as row,
            build.loop("done", 0, whole, LANES) as done,
            build.loop("term", done, done + HALF_LANES, 1, LoopKind.VECTOR) as term,
        ):
            upper = build.let("upper", left.read(build, row, term + HALF_LANES))
            left.write(build, left.read(build, row + 1, term), row, term + HALF_LANES)
            left.write(build, upper, row + 1, term)


def multiply_along_depth(block: StreamBlock, is_paired: bool) -> None:
    build, columns, first_rows = block.task.build, block.columns, range(0, block.rows.most, 1 + is_paired)
    fit = (MOST_REGISTERS - SPARE_REGISTERS) // len(first_rows)
    most = min(PAIRED_STREAMS if is_paired else STREAMS, fit, points(columns.axes))
    streams = build.let("streams", least(greatest(Divide(REGISTERS - SPARE_REGISTERS, len(first_rows)), 1), most))
    scope = VectorScope.inside(block.task, block.weights.kernel)
    apart = build.let("apart", (columns.length + streams - 1) // streams)
    with build.loop("step", 0, apart) as step:
        wanted = [build.let("column", step + apart * stream) for stream in range(most)]
        # A stream that has reached the end reads the last column again.
        read = [build.let("read", columns.start + least(column, columns.length - 1)) for column in wanted]
        totals: Accumulators = [{row: build.variable("total", ZERO, IN_REGISTER) for row in first_rows} for _ in read]
        _sum_vectors(block, [at_position(scope, columns.axes, each) for each in read], totals, is_paired)
        for stream, column in enumerate(wanted):
            with build.when((Extent(stream) < streams) & (column < columns.length)):
                for row in block.each_row():
                    total = _half(totals[stream][row - row % 2], row % 2) if is_paired else totals[stream][row]
                    block.sums.add(build, build.fold("sum", total, IN_REGISTER), Extent(row), column)
    if not has_no_tail(block.depth):
        _sum_leftovers(block, scope)


def _half(vector: Expr, number: int) -> Expr:
    is_lower = Convert(Lane(REGISTER), torch.int32) < Convert(HALF_LANES, torch.int32)
    return where(is_lower, ZERO, vector) if number else where(is_lower, vector, ZERO)


def _sum_vectors(block: StreamBlock, lines: Sequence[VectorScope], totals: Accumulators, is_paired: bool) -> None:
    build, depth, weights, axis = block.task.build, block.depth, block.weights, block.depth.axes[-1]
    tables = tabulated(weights.kernel, weights.roots, axis)
    with each_run(block.task, depth) as (run, start, length), ExitStack() as scratch:
        scopes = (with_positions(line, run, depth.axes[:-1]) for line in lines)
        decoders = [Decoder(scope, weights.roots, depth, tables, scratch) for scope in scopes]
        before = build.let("before", run.index(flatten(depth.axes) - Index.of(axis)) - depth.start)
        with each_vector(build, start, in_whole_vectors(build, depth, length)) as first:
            decoded = [decoder.vector_at(first) for decoder in decoders]
            for scope in decoded:
                scope.perform(weights.checks)
                for load in weights.streamed(axis):
                    prefetch(scope, load, Extent(_ahead(block, load)))
            for left, value in zip(block.lefts, weights.values):
                for half in range(1 + is_paired):
                    vectors = [scope.twice(value, half) if is_paired else scope.known[value] for scope in decoded]
                    for row in block.each_row(step=1 + is_paired):
                        factor = build.let("left", left.read(build, Extent(row + half), before + first, Lane(REGISTER)))
                        for total, vector in zip(totals, vectors):
                            build.assign(total[row], Primitive("fma", (factor, vector, total[row])))


def _ahead(block: StreamBlock, load: Load) -> Size:
    """How many elements further on a stream prefetches. After a short block, it goes on in the next column."""
    depth, next_column = block.depth, load.index.coefficient(block.columns.axes[-1])
    is_cut = sizes.typical(extent_of(depth.axes)) > depth.most and depth.most * load.dtype.itemsize <= 2 * BYTES_AHEAD
    return next_column if is_cut else BYTES_AHEAD // load.dtype.itemsize


def _sum_leftovers(block: StreamBlock, scope: VectorScope) -> None:
    """The terms at the end of each run, which fill no vector."""
    build, depth, weights = block.task.build, block.depth, block.weights
    with each_position(scope, block.columns) as (line, column):
        totals = [build.variable("total", ZERO) for _ in range(block.rows.most)]
        with (
            each_run(line, depth) as (run, start, length),
            build.loop("leftover", start + in_whole_vectors(build, depth, length), start + length) as position,
        ):
            term = run.inner()
            term.bind(depth.axes[-1], position)
            term.evaluate(weights.values)
            term.perform(weights.checks)
            place = build.let("place", term.index(flatten(depth.axes)) - depth.start)
            for row in block.each_row():
                for left, value in zip(block.lefts, weights.values):
                    factor = left.read(build, Extent(row), place)
                    build.assign(totals[row], Primitive("fma", (factor, term.known[value], totals[row])))
        for row in block.each_row():
            block.sums.add(build, totals[row], Extent(row), column)
