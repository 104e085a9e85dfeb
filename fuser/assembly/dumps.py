"""The option `dump`: a folder for each graph, with a numbered file for what each stage made of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fuser.assembly.lowering import targets_of
from fuser.fusion.plan import Fused, FusionPlan
from fuser.graph.ir import Graph
from fuser.graph.printing import lines_of
from fuser.groups.group import OpLoweringGroup
from fuser.kernel.lower import lower
from fuser.kernel.verify import verify_kernel
from fuser.loops.text import text_of
from fuser.loops.verify import verify_nest
from fuser.options import Options
from fuser.runtime.errors import UsageError
from fuser.runtime.plan.listing import listing
from fuser.runtime.plan.planner import main_device, plan_program
from fuser.runtime.program.records import Program, variants_of
from fuser.targets.choice import nests_of


def _new_folder(parent: Path) -> Path:
    for number in itertools.count():
        with suppress(FileExistsError):
            (folder := parent / f"graph{number}").mkdir(parents=True)
            break
    return folder


def _loops(groups: Sequence[OpLoweringGroup], options: Options) -> Iterator[str]:
    """Each kernel and nest is verified on the way."""
    for group, target in zip(groups, targets_of(groups, options)):
        verify_kernel(lower(group))
        yield group.name
        for nest in nests_of(group, target):
            verify_nest(nest)
            yield f"{text_of(nest)}\n"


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

    def rest(self, plan: FusionPlan, program: Program, options: Options) -> None:
        if not self.folder:
            return
        distinct = (step.group.canonical() for step in plan.steps if isinstance(step, Fused))
        groups = {group.name: group for group in distinct}
        variants = (each for kernel in program.kernels.values() for each in variants_of(kernel.buckets))
        self.write("groups", (f"{name}\n{group.text}\n" for name, group in groups.items()))
        self.write("kernels", (f"{name}\n{lower(group)}\n" for name, group in groups.items()))
        self.write("loops", _loops(list(groups.values()), options))
        self.write("sources", dict.fromkeys(code.source for each in variants for code in each.codes))
        self.write("program", listing(plan_program(program, main_device(program))))
