"""Multiply a block whose weights are contiguous along the columns, as those of GPT-2's `Conv1D` are.

Each stream is a term of the depth. The registers hold each row's factor for each stream, and the sums stay in L1.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.loops.expressions import Divide, Expr, Extent, Literal, Primitive
from fuser.symbolic import sizes
from fuser.symbolic.index import Index, extent_of, flatten
from fuser.targets.c.products.decoding import VectorScope, walk_run
from fuser.targets.c.products.spans import at_position, each_run
from fuser.targets.c.products.streams.blocks import (
    MOST_REGISTERS,
    SPARE_REGISTERS,
    RowBuffer,
    StreamBlock,
    each_sum,
    prefetch,
    with_positions,
)

STREAMS = 4  # Eight were no faster. It is the same on all processors, since a factor can also be read from L1.
TERMS_AHEAD = 2  # A stream's pieces have gaps between them, at which the processor's own prefetching stops.


def multiply_along_columns(block: StreamBlock, recent: RowBuffer) -> None:
    """`recent` takes the block's own sums, which are added to the others last, for accuracy."""
    build, depth = block.task.build, block.depth
    streams = max(min(STREAMS, (MOST_REGISTERS - SPARE_REGISTERS) // (block.rows.most * len(block.lefts))), 1)
    with each_sum(build, block.rows, block.columns) as place:
        recent.write(build, Literal(0, torch.float32), *place)
    apart = build.let("apart", Divide(depth.length, streams))
    with build.loop("step", 0, apart) as step:
        _add_terms(block, recent, [build.let("term", step + apart * stream) for stream in range(streams)])
    if any(sizes.exact_quotient(size, streams) is None for size in (extent_of(depth.axes), depth.most)):
        with build.loop("term", apart * streams, depth.length) as term:
            _add_terms(block, recent, [term])
    with each_sum(build, block.rows, block.columns) as place:
        block.sums.add(build, recent.read(build, *place), *place)


def _add_terms(block: StreamBlock, recent: RowBuffer, terms: Sequence[Expr]) -> None:
    """`terms` are counted from the block's start."""
    build, columns, depth, weights = block.task.build, block.columns, block.depth, block.weights
    scope, axis = VectorScope.inside(block.task, weights.kernel), columns.axes[-1]
    lines = [at_position(scope, depth.axes, depth.start + term) for term in terms]
    factors = [
        [build.let("left", left.read(build, Extent(row), term)) for term in terms for left in block.lefts]
        for row in range(block.rows.most)
    ]
    with each_run(block.task, columns) as (run, start, length):
        before = build.let("before", run.index(flatten(columns.axes) - Index.of(axis)) - columns.start)

        def add_products(decoded: Sequence[VectorScope], position: Expr, lane: Expr) -> None:
            for each in decoded:
                each.perform(weights.checks)
                for load in weights.streamed(axis) if lane.tile else ():
                    if (step := load.index.coefficient(depth.axes[-1])) != 0:
                        prefetch(each, load, Extent(step) * TERMS_AHEAD)
            values = [each.known[value] for each in decoded for value in weights.values]
            for row in block.each_row():
                total = factors[row][0] * values[0]
                for factor, value in zip(factors[row][1:], values[1:]):
                    total = Primitive("fma", (factor, value, build.let("total", total)))
                recent.add(build, total, Extent(row), before + position, lane)

        scopes = [with_positions(line, run, columns.axes[:-1]) for line in lines]
        walk_run(scopes, weights.roots, columns, start, length, add_products)
