"""The code generator for a GPU's attention kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions, decision_tree
from fuser.loops.ir import Nest
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Choice, Step, Variant
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.targets.generator import CodeGenerator
from fuser.targets.triton.attention.forms import FlashForms
from fuser.targets.triton.attention.schedule import FlashSchedule, choose_for_attention, rivals_for_attention
from fuser.targets.triton.attention.writer import nests_of
from fuser.targets.triton.chain import chain
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.printer import Dialect, print_triton


class FlashGenerator(CodeGenerator[FlashSchedule]):
    def __init__(
        self, kernel: KernelIR, device: torch.device, comment: str, dialect: Dialect, chip: Chip, autotune: bool
    ) -> None:
        super().__init__(kernel, device, comment)
        self.dialect, self.chip, self.autotune = dialect, chip, autotune
        self.forms = FlashForms(kernel)

    def buckets(self) -> Choice | Variant:
        """Where one result has no columns, the others must still be written."""
        return decision_tree(self.kernel.facts, self.variant)

    def choose(self, ask: Questions) -> Sequence[FlashSchedule]:
        return choose_for_attention(self.forms, self.chip, ask)

    def rivals(self, schedule: FlashSchedule) -> Sequence[FlashSchedule]:
        return rivals_for_attention(schedule) if self.autotune else ()

    def nests(self, schedule: FlashSchedule) -> list[Nest]:
        return nests_of(schedule)

    def steps(self, schedule: FlashSchedule, nests: Sequence[Nest]) -> list[Step]:
        first = self._step(schedule, nests[0], folded("+", self.bytes_moved(nests[0]), self._read_again(schedule)))
        if schedule.shares == 1:
            return [first]
        # It reads the operands only for a row that is wholly hidden.
        closing, operands = nests[1], set(nests[0].reads)
        touched = [each for each in (*closing.reads, *closing.writes) if each not in operands]
        moved = folded("+", 0, *map(self.footprints_in(closing).__getitem__, touched))
        counters = schedule.tiles if isinstance(schedule.tiles, int) else schedule.most_tiles
        return [chain(first, self._step(schedule, closing, moved), counters)]

    def _step(self, schedule: FlashSchedule, nest: Nest, moved: Formula) -> Step:
        code, arguments = print_triton(nest, self.kernel.name, self.comment, self.dialect, schedule.tiling.tile.warps)
        return Step(code, tuple(map(to_formula, [*nest.grid, 1][:2])), arguments, tuple(nest.failures), moved)

    def _read_again(self, schedule: FlashSchedule) -> Formula:
        """The bytes that come from memory more than once, because L2 cannot keep them until their next reader.

        Each wave of programs reads its head's keys and values, and each section of heads reads a mask that they share.
        """
        form, l2_bytes = schedule.form, self.chip.l2_bytes
        heads, of_a_head = extent_of(form.walk.batch), sizes.mul(extent_of(form.walk.walked), schedule.walked_bytes)
        waves = sizes.ceildiv(schedule.row_tiles, self.chip.multiprocessors)
        again = [(to_formula(of_a_head), to_formula(sizes.mul(heads, sizes.sub(waves, 1))))]
        for op in form.shared_by_heads:
            readers = extent_of(axis for axis in form.walk.batch if axis not in op.index.axes)
            together = 1 if form.batch[-1] in op.index.axes else schedule.heads_together
            again.append((self.footprints[op.buffer], to_formula(sizes.sub(sizes.ceildiv(readers, together), 1))))
        missed = (folded("if", folded(">", size, l2_bytes), folded("*", size, times), 0) for size, times in again)
        return folded("+", 0, *missed)
