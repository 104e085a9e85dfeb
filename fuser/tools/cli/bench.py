"""`fuserc bench`."""

from __future__ import annotations

import statistics
import time
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

from fuser.runtime.archive.manifest import Operand
from fuser.runtime.loading import arrays, optional_torch
from fuser.runtime.loading.instance import Instance, entry_of
from fuser.tools.cli.run import in_one_line, loaded, operands_in


def run(arguments: Namespace) -> None:
    start = time.perf_counter()
    program = loaded(arguments)
    milliseconds = (time.perf_counter() - start) * 1e3
    print(f"{arguments.file}: loaded in {milliseconds:.0f} ms for {program.target}, {_where(program)}")
    for name in [arguments.entry] if arguments.entry or arguments.inputs else program.entries:
        entry, _ = entry_of(program, name)
        if arguments.inputs:
            operands = operands_in(arguments.inputs, entry)
        else:
            operands = list(map(_like_the_example, entry.operands))
        with in_one_line(arguments.inputs or f"{arguments.file}: on made-up inputs (give others with --inputs)"):
            first, *times = (_milliseconds(program, name, operands) for _ in range(1 + arguments.repeats))
        shown = (f"{each.label}{list(getattr(value, 'shape', ()))}" for each, value in zip(entry.operands, operands))
        print(
            f"{name or 'call'}({', '.join(shown)}): median {statistics.median(times):.3f} ms, "
            f"least {min(times):.3f} ms, first {first:.3f} ms"
        )


def _where(program: Instance) -> str:
    if not (torch := optional_torch.imported()):
        return "with no PyTorch"
    return f"on {torch.get_num_threads()} threads" if program.device.type == "cpu" else f"on {program.device}"


def _like_the_example(operand: Operand) -> Any:
    """A made-up input. Integers are 1, which is the likeliest to be valid as an index, a mask or a divisor."""
    if isinstance(operand.dtype, str) or not isinstance(operand.example, tuple):
        return operand.example
    dtype, uniform = arrays.numpy_dtype(operand.dtype), np.random.default_rng(0).random(operand.example, np.float32)
    if operand.dtype.name == "bfloat16":  # NumPy may be unable to convert to it.
        return np.asarray(uniform.view(np.uint32) >> 16, np.uint16).view(dtype)
    return uniform.astype(dtype) if dtype.kind in "fc" else np.ones(operand.example, dtype)


def _milliseconds(program: Instance, name: str | None, operands: list[Any]) -> float:
    """Each call starts from the exported state, since a key-value cache would otherwise fill up."""
    entry, call = entry_of(program.instance(), name)
    operands = [value.copy() if i in entry.written else value for i, value in enumerate(operands)]
    if torch := optional_torch.imported():  # so that no copy to a GPU is timed
        tensor_of = optional_torch.tensor_calls().tensor_of
        operands = [tensor_of(each).to(program.device) if isinstance(each, np.ndarray) else each for each in operands]
    wait = partial(getattr(torch, program.device.type).synchronize, program.device) if torch else lambda: None
    wait()
    start = time.perf_counter()
    call(operands)
    wait()
    return (time.perf_counter() - start) * 1e3
