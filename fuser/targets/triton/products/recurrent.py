"""A recurrence on a GPU. Programs never meet, since each takes its own part of the batch through all the steps.

    parallel for each few of the batch:
        for each step:
            for each tile of a piece's width: multiply and do the effects, as for any product
            wait for the program's threads, whose writes the next step reads

The batch is on the column side of a tile, which may be narrow.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuser.loops.buckets import Questions
from fuser.loops.expressions import Expr, Extent, where
from fuser.loops.ir import Barrier
from fuser.targets.triton.products.forms import ProductForms
from fuser.targets.triton.products.room import DotBlock
from fuser.targets.triton.products.schedule import DotSchedule
from fuser.targets.triton.products.sums import DepthLoop
from fuser.targets.triton.products.tiles import tilings
from fuser.targets.triton.products.writer import DotWriter
from fuser.targets.triton.schedules.tileable import Tileable

OF_THE_BATCH = 8  # for one program: the fewest that a product's tile takes


def choose_for_recurrence(forms: ProductForms, indices: Tileable, ask: Questions) -> list[DotSchedule]:
    if ask.at_most(forms.kernel.axes[1].extent, 0):
        return []
    is_aligned = ask.aligned(forms.buffers)
    form = forms.form(is_aligned and ask.divisible(forms.to_divide, forms.lanes), True)
    tiling, aligned = (
        tilings(form, OF_THE_BATCH, forms.chip, is_aligned)[0],
        forms.buffers if is_aligned else frozenset(),
    )
    return [DotSchedule(form, tiling, aligned, forms.chip, wide=not indices.is_narrow(ask, form.kernel))]


class RecurrenceWriter(DotWriter):
    @contextmanager
    def each_tile(self) -> Iterator[Expr]:
        build, (steps,), (height, width) = self.build, self.form.batch, (each.width for each in self.lanes)
        with (
            build.parallel("program", self.schedule.column_tiles) as number,
            build.loop("step", 0, steps.extent) as step,
        ):
            with build.loop("first_row", 0, self.form.rows.extent, height) as first_row:
                self.batch, self.starts = {steps: step}, (first_row, build.let("first_column", number * width))
                yield number
            build.add(Barrier())

    def terms(self, loop: DepthLoop, block: DotBlock, share: Expr | None) -> tuple[Expr, Expr]:
        start, end = super().terms(loop, block, share)
        return start, where(Extent(0) < self.batch[self.form.batch[0]], end, start)
