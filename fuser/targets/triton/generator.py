"""The code generator for a GPU: its schedules' nests, printed as Triton and made into launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from fuser.graph.formulas import folded, to_formula
from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps, traffic
from fuser.kernel.ir import KernelIR, Load
from fuser.kernel.sweeps import SplitPhase
from fuser.loops.buckets import Questions
from fuser.loops.ir import Nest
from fuser.loops.writer import nests_of_sweeps
from fuser.passes.prices import LAUNCH_BYTES
from fuser.runtime.program.records import Step
from fuser.targets.generator import CodeGenerator
from fuser.targets.triton.chain import chain, pays
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.printer import Dialect, print_triton
from fuser.targets.triton.schedule import TileSchedule
from fuser.targets.triton.schedules.choose import choose, choose_crossing
from fuser.targets.triton.schedules.rivals import rivals_of
from fuser.targets.triton.schedules.split import for_closing
from fuser.targets.triton.schedules.strips import CrossingKernel
from fuser.targets.triton.schedules.tileable import Tileable
from fuser.targets.triton.writer import TileWriter


class TritonGenerator(CodeGenerator[TileSchedule]):
    def __init__(
        self, kernel: KernelIR, device: torch.device, comment: str, dialect: Dialect, chip: Chip, autotune: bool
    ) -> None:
        super().__init__(kernel, device, comment)
        self.dialect, self.autotune = dialect, autotune
        self.work = CrossingKernel(kernel, chip) if kernel.crossed else Tileable(kernel, chip)

    def choose(self, ask: Questions) -> Sequence[TileSchedule]:
        return choose(self.work, ask) if isinstance(self.work, Tileable) else choose_crossing(self.work, ask)

    def rivals(self, schedule: TileSchedule) -> Sequence[TileSchedule]:
        return rivals_of(schedule) if self.autotune else ()

    def nests(self, schedule: TileSchedule) -> list[Nest]:
        def writer(phase: SplitPhase | None) -> TileWriter:
            return TileWriter(for_closing(schedule) if phase and not phase.running else schedule)

        return nests_of_sweeps(schedule.kernel, schedule.label, schedule.shares, writer)

    def steps(self, schedule: TileSchedule, nests: Sequence[Nest]) -> list[Step]:
        """The last program to finish its share does a split's closing launch, if that has little to read."""
        steps = [self._step(schedule, nest) for nest in nests]
        if schedule.shares == 1 or sweeps.phases_of(schedule.kernel)[-1].running:
            return steps
        partials = (buffer for buffer in nests[-1].reads if buffer.workspace and buffer not in schedule.kernel.elements)
        combined = sum(buffer.dtype.itemsize for buffer in partials) * schedule.most_shares * schedule.columns
        if combined > LAUNCH_BYTES or for_closing(schedule) != schedule:
            return steps
        return [*steps[:-2], chain(steps[-2], steps[-1], schedule.most_rows)]

    def joined(self, first: Step, second: Step, ask: Questions) -> list[Step]:
        return [chain(first, second)] if not second.counters and ask.holds(pays(first, second)) else [first, second]

    def _step(self, schedule: TileSchedule, nest: Nest) -> Step:
        code, arguments = print_triton(nest, self.kernel.name, self.comment, self.dialect, schedule.warps)
        grid, chip = tuple(map(to_formula, [*nest.grid, 1][:2])), schedule.chip
        again = traffic.total(_read_again(schedule), self.footprints_in(nest))
        resident = chip.resident_programs(schedule.warps, schedule.registers)
        missed = traffic.missed(again, folded("*", *grid), resident, chip.l2_bytes)
        return Step(code, grid, arguments, tuple(nest.failures), folded("+", self.bytes_moved(nest), missed))


def _read_again(schedule: TileSchedule) -> list[Buffer]:
    """The buffers that several sweeps of one launch read."""
    if not schedule.looped or schedule.shares != 1:
        return []
    kernel = schedule.kernel
    counts = Counter(kernel.body[ref] for sweep in sweeps.sweeps_of(kernel) for ref in sweeps.loop_body(kernel, sweep))
    return list(dict.fromkeys(op.buffer for op, count in counts.items() if isinstance(op, Load) and count > 1))
