"""The code generator for a GPU's kernels that have products."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Step
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import Size
from fuser.targets.generator import CodeGenerator
from fuser.targets.triton.chain import chain
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.printer import Dialect, print_triton
from fuser.targets.triton.products.forms import ProductForms
from fuser.targets.triton.products.grouped import RaggedDepthDotWriter, RaggedRowsDotWriter, choose_for_groups
from fuser.targets.triton.products.recurrent import RecurrenceWriter, choose_for_recurrence
from fuser.targets.triton.products.schedule import DotSchedule, choose_for_products, rivals_of
from fuser.targets.triton.products.writer import nests_of
from fuser.targets.triton.schedules.tileable import Tileable


class DotGenerator(CodeGenerator[DotSchedule]):
    def __init__(
        self, kernel: KernelIR, device: torch.device, comment: str, dialect: Dialect, chip: Chip, autotune: bool
    ) -> None:
        super().__init__(kernel, device, comment)
        self.dialect, self.autotune = dialect, autotune
        self.forms = ProductForms(kernel, chip)
        self.indices = Tileable(self.forms.kernel, chip)

    def choose(self, ask: Questions) -> Sequence[DotSchedule]:
        if self.kernel.is_recurrent:
            return choose_for_recurrence(self.forms, self.indices, ask)
        return (choose_for_groups if self.kernel.groups else choose_for_products)(self.forms, self.indices, ask)

    def rivals(self, schedule: DotSchedule) -> Sequence[DotSchedule]:
        return rivals_of(schedule) if self.autotune and not self.kernel.is_alone else ()

    def nests(self, schedule: DotSchedule) -> list[Nest]:
        if self.kernel.is_recurrent:
            return [RecurrenceWriter(schedule).whole()]
        if groups := self.kernel.groups:
            return [(RaggedRowsDotWriter if groups.ragged == "rows" else RaggedDepthDotWriter)(schedule).whole()]
        return nests_of(schedule)

    def steps(self, schedule: DotSchedule, nests: Sequence[Nest]) -> list[Step]:
        first, *closing = (self._step(schedule, nest) for nest in nests)
        most_tiles = schedule.tiles if isinstance(schedule.tiles, int) else schedule.full_chip // 2
        return [chain(first, closing[0], most_tiles) if closing else first]

    def _step(self, schedule: DotSchedule, nest: Nest) -> Step:
        code, arguments = print_triton(nest, self.kernel.name, self.comment, self.dialect, schedule.tiling.shape.warps)
        grid = tuple(map(to_formula, [*nest.grid, 1][:2]))
        again = _read_again(schedule) if schedule.shares == 1 and not self.kernel.is_alone else 0
        return Step(code, grid, arguments, tuple(nest.failures), folded("+", self.bytes_moved(nest), again))


def _read_again(schedule: DotSchedule) -> Formula:
    """The operands' bytes that are read from memory again, because they do not stay in L2 from one wave to the next.

    A wave is the programs that run at once, as all of a split's do. Each band of tiles takes all of the right operands,
    and each wave within a band takes that band's part of the left ones.
    """
    form, wave, l2_bytes = schedule.form, schedule.full_chip, schedule.chip.l2_bytes
    left, right = (sizes.total(form.operand_bytes(n, side) for n in range(len(form.loops))) for side in (0, 1))
    height = sizes.maximum(sizes.floordiv(wave, schedule.column_tiles), schedule.band)
    bands = sizes.ceildiv(schedule.row_tiles, height)
    waves = sizes.ceildiv(sizes.mul(schedule.band, schedule.column_tiles), wave)

    def missed(total: Size, parts: Size, times: Size) -> Formula:
        is_too_large = folded(">", to_formula(total), folded("*", to_formula(parts), l2_bytes))
        return folded("if", is_too_large, folded("*", to_formula(total), to_formula(sizes.sub(times, 1))), 0)

    batches = extent_of(form.batch)
    return folded("+", missed(right, batches, bands), missed(left, sizes.mul(batches, bands), waves))
