"""The option `dump`: a folder for each graph, with a numbered file for what each stage made of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fuser.fusion.plan import Fused, FusionPlan
from fuser.graph.ir import Graph
from fuser.graph.printing import lines_of
from fuser.kernel.lower import lower
from fuser.runtime.errors import UsageError
from fuser.runtime.plan.listing import listing
from fuser.runtime.plan.planner import main_device, plan_program
from fuser.runtime.program.records import Program, variants_of


def _new_folder(parent: Path) -> Path:
    for number in itertools.count():
        with suppress(FileExistsError):
            (folder := parent / f"graph{number}").mkdir(parents=True)
            break
    return folder


class Dump:
    """Writes the files of one graph. If `folder` is empty, it does nothing."""

    def __init__(self, folder: str) -> None:
        self.numbers = itertools.count()
        try:
            self.folder = _new_folder(Path(folder).expanduser()) if folder else None
        except OSError as error:
            raise UsageError(f"the option 'dump' is {folder!r}, which cannot be written: {error.strerror}") from None

    def write(self, name: str, parts: Iterable[str]) -> None:
        if self.folder:
            path = self.folder / f"{next(self.numbers):02}_{name}.txt"
            path.write_text("\n".join(parts) + "\n", encoding="utf-8", errors="replace")

    def graph(self, stage: str, graph: Graph) -> None:
        self.write(stage, lines_of(graph))

    def rest(self, plan: FusionPlan, program: Program) -> None:
        if not self.folder:
            return
        distinct = (step.group.canonical() for step in plan.steps if isinstance(step, Fused))
        groups = {group.name: group for group in distinct}
        variants = (each for kernel in program.kernels.values() for each in variants_of(kernel.buckets))
        self.write("groups", (f"{name}\n{group.text}\n" for name, group in groups.items()))
        self.write("kernels", (f"{name}\n{lower(group)}\n" for name, group in groups.items()))
        self.write("sources", dict.fromkeys(code.source for each in variants for code in each.codes))
        self.write("program", listing(plan_program(program, main_device(program))))
