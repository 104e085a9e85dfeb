"""Choose how a CPU walks a kernel whose right operands lie in strips, and so need no packing.

    parallel for each point of the batch axes, each block of rows, each strip, and each run of the block's rows:
        for each block of the depth:
            decode the strip's block, if it is coded
            note where the left operand's runs start, or else stage it
            for each few rows:
                add them times the strip's block to the sums, and prefetch some of the strip's next block
                if that was the last block: do the effects, on those sums

A thread's strips follow each other in memory, so it reads the weights as one stream. How a sum is divided depends on
sizes alone, so results repeat with any number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser.kernel.ir import KernelIR
from fuser.kernel.products import Product, Products
from fuser.loops.buckets import Questions
from fuser.passes.coded_strips import STEP
from fuser.passes.strips import WIDEST
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, divide, extent_of, flatten
from fuser.symbolic.sizes import ceildiv
from fuser.targets.c.products.coded import CodedProducts
from fuser.targets.c.products.laid_out import is_a_multiple, with_weights_on_the_right
from fuser.targets.c.products.schedule import VECTOR

# On a Zen 5, times were within 3% of each other from 128 to 420 rows, and from 128 to 384 terms.
MOST_ROWS, DEEPEST_BLOCK = 384, 384
# With few rows a product waits for memory, and a block that stays in L1 was 10% faster.
FEW_ROWS, DEEPEST_FOR_FEW_ROWS = 24, 128
ROWS_OF_A_TASK = 6  # the microkernel's height
SHORTEST_BLOCK = 32  # If no longer one divides a run, the operand is staged.


@dataclass(frozen=True)
class StripSchedule:
    products: Products
    width: int  # the columns of a task
    is_swapped: bool  # The results are contiguous along the rows of `products`.
    deepest: int  # the most terms of a block
    coded: CodedProducts | None = None  # If the weights are, each block is decoded first.

    @property
    def label(self) -> str:
        return "product_of_decoded_strips" if self.coded else "product_of_strips"

    @property
    def kernel(self) -> KernelIR:
        return self.products.kernel

    @property
    def most_rows(self) -> int:
        rows = extent_of(self.products.rows)
        return min(ceildiv(rows, ROWS_OF_A_TASK) * ROWS_OF_A_TASK, MOST_ROWS) if isinstance(rows, int) else MOST_ROWS

    def block_of(self, depth: Sequence[Axis]) -> int:
        """How many terms are summed at a time. If it can, it holds whole runs of the innermost axis, or divides one."""
        runs, run = int(extent_of(depth[:-1])), int(depth[-1].extent)
        if run <= self.deepest:
            return ceildiv(runs, ceildiv(runs, self.deepest // run)) * run
        even = ceildiv(ceildiv(run, ceildiv(run, self.deepest)), VECTOR) * VECTOR
        dividing = (terms for terms in range(self.deepest, SHORTEST_BLOCK - 1, -1) if run % terms == 0)
        return even if runs == 1 else next(dividing, even)


def choose_strips(products: Products, ask: Questions) -> StripSchedule | None:
    """None unless each product's weight is in strips, and the kernel reads neighbouring columns of each together."""
    if not all(op.strip and not (op.transformed or op.is_coded) for op in products.kernel.contracts.values()):
        return None
    if not (way := with_weights_on_the_right(products)):
        return None
    widths = {_adjacent_columns(way, each) for each in way.products}
    if len(widths) > 1 or not (width := widths.pop()):
        return None
    is_deep = any(extent_of(depth) > DEEPEST_FOR_FEW_ROWS for depth in way.by_depth)
    deepest = DEEPEST_FOR_FEW_ROWS if is_deep and ask.at_most(extent_of(way.rows), FEW_ROWS) else DEEPEST_BLOCK
    return StripSchedule(way, width, way.rows != products.rows and bool(way.rows), deepest)


def choose_decoded_strips(coded: CodedProducts) -> StripSchedule | None:
    """None unless each block is a whole number of words."""
    schedule = StripSchedule(coded.products, WIDEST, coded.is_swapped, DEEPEST_BLOCK, coded)
    return None if any(schedule.block_of(depth) % STEP for depth in coded.products.by_depth) else schedule


def _adjacent_columns(products: Products, product: Product) -> int | None:
    """How many columns at a time lie in one strip, counted from the first on. The microkernel reads whole vectors."""
    kernel, columns, ((_, weight),) = products.kernel, products.columns, product.pairs
    strip = kernel.contracts[product.ref].strip
    top = kernel.body[weight].index - flatten(product.axes) * strip
    if not kernel.along(top).isdisjoint(product.axes):
        return None
    number = divide(flatten(columns), strip, kernel.facts)
    start = top - flatten(columns) + number * strip - number * sizes.mul(extent_of(product.axes), strip)
    if kernel.along(start).isdisjoint(columns) and is_a_multiple(start, strip):
        return strip
    for inner in (columns[first:] for first in range(len(columns))):  # such as half of a head, in a rotary embedding
        if kernel.along(top - flatten(inner)).isdisjoint(inner) and extent_of(inner) in range(
            VECTOR, strip + 1, VECTOR
        ):
            return int(extent_of(inner))
    return None
