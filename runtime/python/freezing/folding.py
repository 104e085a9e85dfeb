"""Make some of a program's inputs constants, and run now the instructions that need nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from fuser.runtime.plan.folding import Known, split
from fuser.runtime.program.records import Program, Use
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.support.conversions import to_plain
from fuser.runtime.toolchain import Toolchain


def bound(program: Program, weights: Mapping[int, torch.Tensor], toolchain: Toolchain) -> Program:
    """The program with `weights` as constants, in place of the inputs at those positions."""
    inputs = tuple(each for position, each in enumerate(program.inputs) if position not in weights)
    constants = {**program.constants, **{program.inputs[position].name: each for position, each in weights.items()}}
    dense = {name: each for name, each in constants.items() if torch.is_tensor(each) and each.layout == torch.strided}
    known = {name: Known(each.nbytes, to_plain(each.dtype)) for name, each in dense.items()}
    early, late, kept = split(program, known, can_run=lambda instruction: True)
    once = Program((), (), (), constants, program.kernels, early, tuple(map(Use, kept)))
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        constants |= zip(kept, Executor(once, toolchain)())
    return replace(program, inputs=inputs, constants=constants, instructions=late)
