"""A recurrence on a CPU. Threads never meet, since each takes its own part of the batch through all the steps.

parallel for each run of rows:
    pack each product's matrix into a panel
    for each step:
        for each product: multiply the rows that the last step wrote by its panel
        do the effects, on the sums
"""

from __future__ import annotations

from contextlib import ExitStack

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.products import Products
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Extent, Literal, least
from fuser.loops.ir import Microkernel, Nest
from fuser.symbolic import sizes
from fuser.targets.c.lane_loops import with_lane_loops
from fuser.targets.c.products.effects import write_effects
from fuser.targets.c.products.operands import OperandInMemory, step_in_memory
from fuser.targets.c.products.schedule import VECTOR, work_of
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.writer import PANEL_SLACK

ROWS_OF_A_TASK, MOST_ROWS = 2, 48


def nest_of_recurrence(products: Products) -> Nest:
    kernel, build = products.kernel, NestBuilder({})
    steps, row, column, k = kernel.axes
    pitch, depth = (sizes.mul(sizes.ceildiv(axis.extent, VECTOR), VECTOR) for axis in (column, k))
    pairs = {product.ref: product.pairs[0] for product in products.products}
    dtype, room = kernel.body[products.products[0].ref].dtype, sizes.add(sizes.mul(pitch, depth), PANEL_SLACK)
    with ExitStack() as scratch:

        def memory(name: str, length: sizes.Size) -> dict[int, Buffer]:
            return {ref: scratch.enter_context(build.scratch(name, dtype, length, on_stack=False)) for ref in pairs}

        def operand(ref: int, most: sizes.Size) -> OperandInMemory:
            return OperandInMemory(build, scratch, kernel, ref, step_in_memory(kernel, ref, [k]), most)

        panels, sums = memory("panel", room), memory("sums", sizes.mul(MOST_ROWS, pitch))
        left = operand(products.products[0].pairs[0][0], MOST_ROWS)
        rights = {ref: operand(right, column.extent) for ref, (_, right) in pairs.items()}
        counts = {row: ("strip", sizes.ceildiv(row.extent, ROWS_OF_A_TASK))}
        with build.each_run_of_points("task", counts, MOST_ROWS // ROWS_OF_A_TASK) as (digits, strips):
            task, first = BlockScope(kernel, build), build.let("first_row", digits[row] * ROWS_OF_A_TASK)
            rows = Span(
                (row,), first, build.let("rows", least(Extent(row.extent) - first, strips * ROWS_OF_A_TASK)), MOST_ROWS
            )
            columns, terms = (
                Span((axis,), Extent(0), Extent(axis.extent), sizes.typical(axis.extent)) for axis in (column, k)
            )
            for ref, right in rights.items():
                right.prepare(task, columns, [k])
                packed = build.address(panels[ref], Extent(0))
                build.add(Microkernel("pack", dtype, (packed, *right.block(task, columns, terms), terms.length)))
            with build.loop("step", 0, steps.extent) as step:
                (scope := task.inner()).bind(steps, step)
                with build.when(Extent(0) < step):
                    left.prepare(scope, rows, [k])
                    for ref, panel in panels.items():
                        target = build.address(sums[ref], Extent(0), is_written=True), Extent(pitch)
                        factors = *left.block(scope, rows, terms), build.address(panel, Extent(0)), columns.length
                        build.add(
                            Microkernel("dot", dtype, (*target, *factors, terms.length, Literal(False, torch.bool)))
                        )
                write_effects(scope, rows, columns, sums, pitch)
    nest = build.finish("recurrence", work=work_of(products))
    nest.body = with_lane_loops(nest.body)
    return nest
