"""Do a task's closing effects, on the totals of its rows."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.kernel.ir import Ref, Store
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Extent
from fuser.symbolic.index import Axis, extent_of
from fuser.targets.c.attention.products import each_block
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, TileStep
from fuser.targets.c.attention.totals import Totals
from fuser.targets.c.products.spans import BlockScope, Span

COLUMNS = 64  # that are transposed at a time
NO_COLUMNS = Span((), Extent(0), Extent(1), 1)


def close(build: TileBuilder, task: BlockScope, totals: Totals) -> None:
    """What is the same in every column, such as the inverse of a sum, is computed first, for all rows at once."""
    walk, kernel = totals.walk, totals.walk.kernel
    given = {ref: slot for ref, slot in totals.slots.items() if not totals.columns[ref]}
    outside, groups = {*walk.batch, *walk.rows}, {axes: refs for axes, refs in walk.closing_effects.items() if axes}
    needed = kernel.needed_for((ref for refs in groups.values() for ref in refs), totals.slots.__contains__)
    used = {used for ref in needed if not kernel.varies[ref] <= outside for used in kernel.body[ref].uses}
    of_rows = {
        ref: build.for_rows("of_row", kernel.body[ref].dtype)
        for ref in needed
        if ref in used and kernel.varies[ref] <= outside and kernel.varies[ref].intersection(totals.rows.axes)
    }
    first = TileStep(kernel, given, {slot: ref for ref, slot in of_rows.items()}, walk.closing_effects.get((), ()))
    first.write(task, Rectangle(totals.rows, NO_COLUMNS), rows_in_lanes=True)
    for columns, effects in groups.items():
        _close_columns(build, task, totals, columns, effects, given | of_rows)


def _close_columns(
    build: TileBuilder, task: BlockScope, totals: Totals, columns: tuple[Axis, ...], effects: Sequence[Ref],
    given: dict[Ref, ScratchSlot],
) -> None:  # fmt: skip
    kernel, rows = totals.walk.kernel, totals.rows
    needed = kernel.needed_for(effects, totals.slots.__contains__)
    used = {used for ref in needed for used in kernel.body[ref].uses}
    products = {ref: slot for ref, slot in totals.slots.items() if ref in used and ref not in given}
    stores = [op for ref in effects if isinstance(op := kernel.body[ref], Store)]
    along_rows = any(runs_along(op, axis) for op in stores[:1] for axis in rows.axes[-1:])
    if along_rows or not build.schedule.rows_in_lanes or any(totals.columns[ref] != columns for ref in products):
        width = extent_of(columns)
        whole = Rectangle(rows, Span(columns, Extent(0), Extent(width), COLUMNS, width))
        with build.when(Extent(0) < width):
            TileStep(kernel, given | products, effects=effects).write(task, whole, along_rows)
        return
    with each_block(build, columns, COLUMNS) as (block, _):
        turned = {}
        for ref, slot in products.items():
            turned[ref] = ScratchSlot(build.memory("turned", slot.dtype, rows.most * COLUMNS), slot.dtype, COLUMNS, 1)
            build.transpose(turned[ref], slot, block.start * slot.step, rows.length, block.length)
        TileStep(kernel, given | turned, effects=effects).write(task, Rectangle(rows, block), rows_in_lanes=False)
