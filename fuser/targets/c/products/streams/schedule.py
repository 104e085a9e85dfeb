"""Choose how a CPU walks a kernel whose products have few rows, so that their time is that of reading the weights.

The result's short side is called the rows, and the long side's operands are the weights. A weight is read once, from
where it lies, in several distant streams. If it is computed, that happens in registers. Vectors run the way in which
it is contiguous:

    parallel for each point of the batch axes, each run of columns, and each group of rows (there is usually one):
        for each block of the depth:
            stage the left operands' block, as float32
            along the depth:    for each few distant columns:
                                    for each vector of the block: for each row: update their accumulators
                                    fold the accumulators into the sums
            along the columns:  for each few distant terms of the block:
                                    for each vector of the run: for each row: add their products to the block's sums
                                add the block's sums to the sums
        do the effects, on the sums

If there would be too few tasks, each takes one block of the depth, and a second kernel adds those up and does the
effects. How a sum is divided depends on sizes alone, so results repeat with any number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fuser.kernel.body import Body
from fuser.kernel.extraction import Extraction, Workspace
from fuser.kernel.ir import Derivation, KernelIR, Load, Reduce, Ref
from fuser.kernel.products import Products, outer_effects, points
from fuser.kernel.tiling import runs_along
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, extent_of
from fuser.symbolic.sizes import ceildiv
from fuser.targets.c.products.depths import largest_source
from fuser.targets.c.vectors import MOST_LANES

FEW_ROWS = 16
GROUP_OF_ROWS, LARGEST_GROUP = 8, 12  # They leave registers for 3 streams, and for 2.
# Elements of the left operands that are staged at a time. Arithmetic on a narrow weight is fastest if those stay in L1.
# A float32 weight waits for memory instead, which is fastest if blocks do not interrupt its streams.
STAGED_IN_L1, STAGED_IN_L2 = 8 << 10, 64 << 10
# Terms in a block. An accumulator's lane takes all of them along the columns, and about a 16th along the depth.
DEEPEST_ALONG_DEPTH, DEEPEST_ALONG_COLUMNS = 8192, 1024
MOST_SUMS = 4096  # of one product in a run of columns. They stay in L1; twice as many were 15% slower.
TOO_FEW_TASKS, MOST_BLOCKS_UNSHARED = 16, 4


@dataclass(frozen=True)
class StreamSchedule:
    products: Products  # It has few rows.
    along_depth: bool
    share: Axis | None = None  # It numbers the blocks of the depth, if those are tasks.

    @property
    def label(self) -> str:
        return f"{'split_' if self.share else ''}product_along_{'depth' if self.along_depth else 'columns'}"

    @property
    def kernel(self) -> KernelIR:
        return self.products.kernel

    @property
    def most_rows(self) -> int:
        """Of a group."""
        rows = extent_of(self.products.rows)
        return ceildiv(rows, ceildiv(rows, LARGEST_GROUP)) if isinstance(rows, int) else GROUP_OF_ROWS

    @property
    def task_width(self) -> int:
        """In columns."""
        return MOST_LANES if self.along_depth else 4 * MOST_LANES

    @property
    def widest(self) -> int:
        """Of a run of columns."""
        columns, most = extent_of(self.products.columns), MOST_SUMS // self.most_rows
        most = min(most, columns + self.task_width - 1) if isinstance(columns, int) else most
        return most // self.task_width * self.task_width

    def block_of(self, depth: tuple[Axis, ...]) -> int:
        """How many terms are summed at a time. It holds whole runs of the innermost axis, if that is short."""
        alike = self.products.by_depth[depth]
        lefts, pairs = {left for each in alike for left, _ in each.pairs}, max(len(each.pairs) for each in alike)
        deepest = DEEPEST_ALONG_DEPTH if self.along_depth else DEEPEST_ALONG_COLUMNS
        is_narrow = not all(is_plain_float32(self.kernel, right) for each in alike for _, right in each.pairs)
        staged = STAGED_IN_L1 if is_narrow else STAGED_IN_L2
        most = max(min(staged // (self.most_rows * len(lefts)), deepest // pairs), MOST_LANES)
        total, innermost = extent_of(depth), depth[-1].extent
        unit = math.lcm(MOST_LANES, innermost) if len(depth) > 1 and isinstance(innermost, int) else MOST_LANES
        unit = unit if 0 < unit <= most else MOST_LANES
        if not isinstance(total, int):
            return most // unit * unit
        return ceildiv(ceildiv(total, ceildiv(total, most // unit * unit)), unit) * unit

    @property
    def partial_sums(self) -> dict[Ref, Workspace]:
        """Where each task leaves its sums, if the depth is shared out."""
        if not self.share:
            return {}
        axes = (self.share, *self.products.batch, *self.products.rows, *self.products.columns)
        return {ref: Workspace(f"partial{ref}", torch.float32, axes) for ref in self.kernel.contracts}

    def closing_kernel(self) -> KernelIR:
        """It adds up the `partial_sums`, and does the effects."""
        assert self.share
        products, shares, workspaces = self.products, frozenset([self.share]), self.partial_sums

        def total_of(partial: Workspace, body: Body) -> Ref:
            term = body.cast(partial.load(body), torch.float64)
            total = body.add(Reduce(dtype=torch.float64, args=(term,), kind="sum", axes=shares))
            return body.cast(total, torch.float32)

        totals = {ref: functools.partial(total_of, each) for ref, each in workspaces.items()}
        extraction = Extraction(self.kernel, totals)
        extraction.take(outer_effects(self.kernel))
        axes = (self.share, *products.batch, *products.rows, *products.columns)
        return extraction.finish(Derivation.REGROUPED, axes, shares, workspaces.values())


def is_plain_float32(kernel: KernelIR, operand: Ref) -> bool:
    op = kernel.body[operand]
    return isinstance(op, Load) and op.dtype == torch.float32 and not op.args


def choose_streams(products: Products, ask: Questions) -> StreamSchedule | None:
    """None unless the sums are float32, one side is short, and the weight is contiguous for at least a vector."""
    if any(op.dtype != torch.float32 for op in products.kernel.contracts.values()):
        return None
    for way in sorted((products, products.transposed()), key=lambda way: points(way.rows)):
        rows, along_depth = extent_of(way.rows), _is_contiguous(way, way.products[0].axes)
        if way.columns and (along_depth or _is_contiguous(way, way.columns)) and ask.at_most(rows, FEW_ROWS):
            return _shared_out(StreamSchedule(way, along_depth), ask)
    return None


def _is_contiguous(products: Products, axes: Sequence[Axis]) -> bool:
    """Whether the first weight is, along the last of `axes`, and for at least a vector."""
    source = largest_source(products.kernel, products.products[0].pairs[0][1])
    return source is not None and runs_along(source, axes[-1]) and sizes.typical(axes[-1].extent) >= MOST_LANES


def _shared_out(schedule: StreamSchedule, ask: Questions) -> StreamSchedule:
    products = schedule.products
    depth, *other_depths = products.by_depth
    tasks = sizes.mul(extent_of(products.batch), ceildiv(extent_of(products.columns), schedule.task_width))
    terms, block = extent_of(depth), schedule.block_of(depth)
    if other_depths or ask.facts.less(TOO_FEW_TASKS, tasks) or ask.at_most(terms, MOST_BLOCKS_UNSHARED * block):
        return schedule
    share = Axis(max(axis.number for axis in schedule.kernel.axes) + 1, ceildiv(terms, block))
    return replace(schedule, share=share) if ask.at_most(tasks, TOO_FEW_TASKS) else schedule
