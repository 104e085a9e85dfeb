"""A whole program: its inputs, kernels, instructions and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fuser.runtime.program.records.instructions import Compute, Instruction, Require
from fuser.runtime.program.records.kernels import Kernel
from fuser.runtime.program.records.operands import Tensor


@dataclass(frozen=True)
class Input:
    name: str
    label: str  # what the user calls it
    expected: Tensor | None  # the layout that a dense tensor must have
    number: str = ""  # "int" or "float", for a number that can differ between calls
    is_stack: bool = False
    is_frozen: bool = False  # a weight that is expected not to change between calls


@dataclass(frozen=True)
class Settings:
    """The options that the executor reads."""

    order: str = "dependency"  # or "trace"
    cuda_graphs: bool = False
    log: bool = False
    check_values: str = "off"  # or "nan" or "finite"
    freeze: bool = False
    eager_rounding: bool = False


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    symbols: tuple[Compute, ...]  # read each symbolic size from the inputs
    ranges: tuple[Require, ...]  # check each symbol's range, and the inputs' other sizes against the symbols
    constants: Mapping[str, Any]  # A tensor here is of the executor's own kind, or else a `TensorBytes`.
    kernels: Mapping[str, Kernel]  # including those that its blocks launch
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]
    settings: Settings = Settings()
