"""The code generator for a GPU's kernels that have products."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.graph.formulas import to_formula
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.runtime.program.records import Step
from fuser.targets.generator import CodeGenerator
from fuser.targets.triton.chain import chain
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.printer import print_triton
from fuser.targets.triton.products.forms import ProductForms
from fuser.targets.triton.products.schedule import DotSchedule, choose_for_products
from fuser.targets.triton.products.writer import nests_of
from fuser.targets.triton.schedules.tileable import Tileable


class DotGenerator(CodeGenerator[DotSchedule]):
    def __init__(
        self, kernel: KernelIR, device: torch.device, comment: str, target: str, chip: Chip, autotune: bool
    ) -> None:
        super().__init__(kernel, device, comment)
        self.target, self.autotune = target, autotune
        self.forms = ProductForms(kernel, chip)
        self.indices = Tileable(self.forms.kernel, chip)

    def choose(self, ask: Questions) -> Sequence[DotSchedule]:
        return choose_for_products(self.forms, self.indices, ask)

    def nests(self, schedule: DotSchedule) -> list[Nest]:
        return nests_of(schedule)

    def steps(self, schedule: DotSchedule, nests: Sequence[Nest]) -> list[Step]:
        first, *closing = (self._step(schedule, nest) for nest in nests)
        return [chain(first, closing[0], schedule.most_tiles) if closing else first]

    def _step(self, schedule: DotSchedule, nest: Nest) -> Step:
        code, arguments = print_triton(nest, self.kernel.name, self.comment, self.target, schedule.tiling.shape.warps)
        grid = tuple(map(to_formula, [*nest.grid, 1][:2]))
        return Step(code, grid, arguments, tuple(nest.failures), self.bytes_moved(nest))
