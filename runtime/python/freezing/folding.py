"""Make some of a program's inputs constants, and run now the instructions that need nothing else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fuser.runtime.plan.accesses import access_of, written
from fuser.runtime.plan.tasks import Access
from fuser.runtime.program.records import Call, Conform, Instruction, Launch, Program, Use, View, uses_in
from fuser.runtime.python.executor import Executor
from fuser.runtime.toolchain import Toolchain

MOST_GROWTH = 1 << 20  # bytes. A result much larger than its operands, such as dequantised weights, is not kept.


def bound(program: Program, weights: Mapping[int, torch.Tensor], toolchain: Toolchain) -> Program:
    """The program with `weights` as constants, in place of the inputs at those positions."""
    inputs = tuple(each for position, each in enumerate(program.inputs) if position not in weights)
    constants = {**program.constants, **{program.inputs[position].name: each for position, each in weights.items()}}
    accesses = [access_of(each, program.kernels) for each in program.instructions]
    known = {name: t.nbytes for name, t in constants.items() if torch.is_tensor(t) and t.layout == torch.strided}
    fresh, early, late = _must_be_fresh(program, accesses), [], []
    for instruction, access in zip(program.instructions, accesses):
        made = sum(each.weight for each in {*getattr(instruction, "results", ()), *access.allocates})
        if (
            _is_pure(instruction, access)
            and all(name in known for name in access.uses)
            and fresh.isdisjoint(access.defines)
            and (access.base or made <= MOST_GROWTH + sum(known[name] for name in access.reads))
        ):
            early.append(instruction)
            known |= dict.fromkeys(access.defines, known[access.base] if access.base else made)
        else:
            late.append((instruction, access))
    needed = {*(name for _, access in late for name in access.uses), *uses_in(program.outputs)}
    kept = [name for name in known if name in needed]
    once = Program((), (), (), constants, program.kernels, tuple(early), tuple(map(Use, kept)))
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        constants |= zip(kept, Executor(once, toolchain)())
    return replace(program, inputs=inputs, constants=constants, instructions=tuple(each for each, _ in late))


def _is_pure(instruction: Instruction, access: Access) -> bool:
    if isinstance(instruction, Conform):
        return True
    is_plain = type(instruction) in (Launch, View) or (type(instruction) is Call and instruction.contained)
    return is_plain and not (access.writes or access.ordered or access.barrier)


def _must_be_fresh(program: Program, accesses: Sequence[Access]) -> set[str]:
    """The values that each call needs its own copy of: those that it writes, returns, or gives to an unknown op."""
    fresh = {*written(accesses), *uses_in(program.outputs)}
    for access in reversed(accesses):
        if access.base and not fresh.isdisjoint(access.defines):
            fresh.add(access.base)
        elif access.keeps and not access.base:
            fresh.update(access.reads)
    return fresh
