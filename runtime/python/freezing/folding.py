"""Make some of a program's inputs constants, and run now the instructions that need nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fuser.runtime.plan.folding import Identities, Known, needed_for, split
from fuser.runtime.program.records import Program, Use
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.support.conversions import to_plain
from fuser.runtime.toolchain import Toolchain


class Folder:
    """The programs that it binds share each value that they compute alike from the same weights."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain, self.identities, self.values = toolchain, Identities(), dict[int, Any]()

    def bound(self, program: Program, weights: Mapping[int, torch.Tensor]) -> Program:
        """The program with `weights` as constants, in place of the inputs at those positions."""
        inputs = tuple(each for position, each in enumerate(program.inputs) if position not in weights)
        constants = {**program.constants, **{program.inputs[position].name: each for position, each in weights.items()}}
        dense = {name: t for name, t in constants.items() if torch.is_tensor(t) and t.layout == torch.strided}
        known = {name: Known(each.nbytes, to_plain(each.dtype)) for name, each in dense.items()}
        early, late, kept = split(program, known, can_run=lambda instruction: True)
        identities = self.identities.within(early, {name: id(each) for name, each in dense.items()}, program)
        self.values |= {self.identities.of(id(each)): each for each in dense.values()}  # So no `id` is used again.
        new = [name for name in kept if identities[name] not in self.values]
        work = needed_for(new, early, program)
        once = Program((), (), (), constants, program.kernels, work, tuple(map(Use, new)))
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.values |= zip(map(identities.__getitem__, new), Executor(once, self.toolchain)())
        constants |= {name: self.values[identities[name]] for name in kept}
        return replace(program, inputs=inputs, constants=constants, instructions=late)
