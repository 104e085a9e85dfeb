"""`fuserc bench`."""

from __future__ import annotations

import statistics
import time
from argparse import Namespace
from typing import Any

import torch

from fuser.runtime.archive.manifest import Operand
from fuser.runtime.python.loading.instance import Instance, entry_of
from fuser.runtime.python.support.conversions import to_torch
from fuser.tools.cli.run import in_one_line, loaded, operands_in


def run(arguments: Namespace) -> None:
    start = time.perf_counter()
    program = loaded(arguments)
    where = f"{torch.get_num_threads()} threads" if program.device.type == "cpu" else program.device
    print(f"{arguments.file}: loaded in {(time.perf_counter() - start) * 1e3:.0f} ms for {program.target}, on {where}")
    for name in [arguments.entry] if arguments.entry or arguments.inputs else program.entries:
        entry, _ = entry_of(program, name)
        if arguments.inputs:
            operands = operands_in(arguments.inputs, entry, program.device)
        else:
            operands = [_like_the_example(each, program.device) for each in entry.operands]
        with in_one_line(arguments.inputs or f"{arguments.file}: on made-up inputs (give others with --inputs)"):
            first, *times = (_milliseconds(program, name, operands) for _ in range(1 + arguments.repeats))
        shown = (f"{each.label}{list(getattr(value, 'shape', ()))}" for each, value in zip(entry.operands, operands))
        print(
            f"{name or 'call'}({', '.join(shown)}): median {statistics.median(times):.3f} ms, "
            f"least {min(times):.3f} ms, first {first:.3f} ms"
        )


def _like_the_example(operand: Operand, device: torch.device) -> Any:
    """A made-up input. Integers are 1, which is the likeliest to be valid as an index, a mask or a divisor."""
    if isinstance(operand.dtype, str) or not isinstance(operand.example, tuple):
        return operand.example
    dtype = to_torch(operand.dtype)
    make = torch.rand if dtype.is_floating_point or dtype.is_complex else torch.ones
    return make(operand.example).to(device, dtype)


def _milliseconds(program: Instance, name: str | None, operands: list[Any]) -> float:
    """Each call starts from the exported state, since a key-value cache would otherwise fill up."""
    entry, call = entry_of(program.instance(), name)
    written = {i for case in entry.cases for i, each in enumerate(case.operands) if each.is_written}
    operands = [value.clone() if i in written else value for i, value in enumerate(operands)]
    wait = getattr(torch, program.device.type).synchronize
    wait(program.device)
    start = time.perf_counter()
    call(operands)
    wait(program.device)
    return (time.perf_counter() - start) * 1e3
