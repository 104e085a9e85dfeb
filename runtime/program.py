"""A compiled program, as plain data: kernels, and a list of instructions over named values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from runtime.code import Code
from runtime.formula import Formula, names_in


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: torch.dtype
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None  # None where nothing depends on them
    device: torch.device


@dataclass(frozen=True)
class Use:
    """A value of the program, standing among constants in an op's arguments or in the results."""

    formula: Formula


def uses_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, Use):
        yield from names_in(argument.formula)
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from uses_in(item)


# Kernels. Their formulas are over the kernel's own parameters.


@dataclass(frozen=True)
class Failure:
    """What a kernel raises when it meets a bad index or divisor."""

    exception: str  # "IndexError" or "RuntimeError", whichever eager raises
    message: str


@dataclass(frozen=True)
class Step:
    """One launch. On the CPU the grid is empty: the function shares out its own work."""

    code: Code
    grid: tuple[Formula, ...]
    arguments: tuple[Formula, ...]
    failures: tuple[Failure, ...] = ()  # a C function returns bit i set for failure i


@dataclass(frozen=True)
class Delegate:
    """A call of another of the program's kernels."""

    kernel: str
    arguments: tuple[Formula, ...]


@dataclass(frozen=True)
class Variant:
    steps: tuple[Step, ...]
    workspaces: tuple[Tensor, ...] = ()
    delegates: tuple[Delegate, ...] = ()


@dataclass(frozen=True)
class Choice:
    """A decision tree: every input reaches exactly one variant."""

    condition: Formula
    then: Choice | Variant
    otherwise: Choice | Variant


def variants_of(tree: Choice | Variant) -> Iterator[Variant]:
    if isinstance(tree, Variant):
        yield tree
    else:
        yield from variants_of(tree.then)
        yield from variants_of(tree.otherwise)


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[str, ...]  # tensors, then scalars
    device: torch.device
    buckets: Choice | Variant


# Instructions


@dataclass(frozen=True)
class Compute:
    """Size arithmetic."""

    name: str
    formula: Formula


@dataclass(frozen=True)
class Require:
    """A condition on sizes. The message has a `{}` for each formula of `shown`."""

    condition: Formula
    message: str
    shown: tuple[Formula, ...]
    sources: tuple[tuple[str, Formula], ...]  # where the sizes came from: "size 0 of argument 'x'"
    line: str


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[Formula, ...]
    results: tuple[Tensor, ...]  # allocated first, and named among the arguments
    line: str


@dataclass(frozen=True)
class View:
    result: Tensor
    base: str
    offset: Formula  # from the base's first element


@dataclass(frozen=True)
class Result:
    path: tuple[int | str, ...]  # where it lies in what the op returns
    name: str


@dataclass(frozen=True)
class Call:
    """An unfused op."""

    op: str  # as in `torch.ops`: "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Result, ...]
    line: str


@dataclass(frozen=True)
class Conform:
    """Give a tensor the layout that later instructions rely on. A library does not always return the predicted one."""

    tensor: Tensor
    label: str


Instruction: TypeAlias = Compute | Require | Launch | View | Call | Conform


def reads(instruction: Instruction) -> Iterator[str]:
    """The tensors and scalars that an instruction is given. Sizes in its layouts are left out."""
    match instruction:
        case Compute(_, formula) | Require(formula):
            yield from names_in(formula)
        case Launch(_, arguments):
            yield from (name for argument in arguments for name in names_in(argument))
        case View(_, name) | Conform(Tensor(name)):
            yield name
        case Call(_, args, kwargs):
            yield from uses_in((args, kwargs))


def defines(instruction: Instruction) -> list[str]:
    """The tensors that an instruction makes."""
    if isinstance(instruction, Launch | Call):
        return [result.name for result in instruction.results]
    return [instruction.result.name] if isinstance(instruction, View) else []


@dataclass(frozen=True)
class Input:
    name: str
    label: str  # what the user calls it
    expected: Tensor | None  # for a dense tensor
    number: str = ""  # "int" or "float", for a number that is no constant


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    symbols: tuple[Compute, ...]  # what the inputs' sizes bind
    ranges: tuple[Require, ...]  # what those symbols must meet, and the other sizes that they decide
    constants: Mapping[str, Any]
    kernels: Mapping[str, Kernel]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]
