"""A compiled program, as plain data: kernels, and a list of instructions over named values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula, names_in, substitute

HOST = torch.device("cpu")
OR_LINE = "\n    or "  # joins the lines of an instruction that names several
COUNTERS = "counters0"  # among a step's arguments; see `fuser.runtime.python.gpu.counters`


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: torch.dtype
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None  # None where nothing depends on them
    device: torch.device
    weight: int = 0  # a guess at its bytes, which steers the order and decides no result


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
    bytes: Formula = 0  # that it moves to and from memory, by the cost model
    counters: int = 0  # how many it uses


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
    rivals: tuple[
        Variant, ...
    ] = ()  # They do the same work, and the fastest is taken. See `fuser.runtime.python.gpu.tuning`.

    @property
    def codes(self) -> list[Code]:
        return [step.code for each in (self, *self.rivals) for step in each.steps]

    def substituted(self, values: Mapping[str, Any]) -> Variant:
        """With other names for its tensors, and other names or formulas for its scalars."""

        def moved(formulas: Iterable[Formula]) -> tuple[Formula, ...]:
            return tuple(substitute(each, values) for each in formulas)

        return Variant(
            tuple(
                replace(s, grid=moved(s.grid), arguments=moved(s.arguments), bytes=substitute(s.bytes, values))
                for s in self.steps
            ),
            tuple(replace(w, name=values.get(w.name, w.name), shape=moved(w.shape)) for w in self.workspaces),
            tuple(replace(each, arguments=moved(each.arguments)) for each in self.delegates),
            tuple(each.substituted(values) for each in self.rivals),
        )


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
class Hints:
    """Where and how soon the author wants an op to run."""

    stream: str = ""  # "compute" is the caller's
    stream_priority: int = 0  # as CUDA has it: a lower number is more urgent
    priority: int = 0  # Of the instructions that are ready, the highest goes first.


NO_HINTS = Hints()


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[Formula, ...]
    results: tuple[Tensor, ...]  # allocated first, and named among the arguments
    line: str
    writes: tuple[str, ...] = ()  # the operands that it changes
    in_place: tuple[tuple[str, str], ...] = ()  # a result, and an operand whose memory it could have
    hints: Hints = NO_HINTS


@dataclass(frozen=True)
class Allocate:
    """Memory that several instructions will fill."""

    result: Tensor


@dataclass(frozen=True)
class View:
    result: Tensor
    base: str
    offset: Formula  # from the base's first element


@dataclass(frozen=True)
class Conform:
    """Give a tensor the layout that later instructions rely on. A library does not always return the predicted one."""

    tensor: Tensor
    label: str


@dataclass(frozen=True)
class Feed(Conform):
    """The same for a tensor from outside the program, whose type is checked, and which may be on another device."""


@dataclass(frozen=True)
class Result:
    path: tuple[int | str, ...]  # where it lies in what the op returns
    name: str
    weight: int = 0


@dataclass(frozen=True)
class Call:
    """An unfused op, with what its schema says of it."""

    op: str  # as in `torch.ops`: "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Result, ...]
    line: str
    device: torch.device = HOST
    writes: tuple[str, ...] = ()
    base: str = ""  # the operand whose memory its results share
    out: Tensor | None = None  # allocated first, and named among the arguments
    ordered: bool = True  # It is random or has a side effect, so it keeps its place among such instructions.
    barrier: bool = False  # It asserts something, which all that follows may rely on.
    synchronises: bool = False  # It waits for the device, to read data back.
    contained: bool = False  # It is known to keep no operand, and its results are memory that nothing else has.
    hints: Hints = NO_HINTS


@dataclass(frozen=True)
class Copy(Call):
    """Between the host and `device`."""

    to_host: bool = False


@dataclass(frozen=True)
class Collective(Call):
    """It only starts. Until its `Wait`, its process group's own stream reads its operands and writes its results."""

    group: str = ""


@dataclass(frozen=True)
class Wait(Call):
    """For the collective that made `base`."""

    holds: tuple[str, ...] = ()  # that collective's operands


@dataclass(frozen=True)
class Print:
    template: str  # for `str.format`
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    line: str
    device: torch.device = HOST


@dataclass(frozen=True)
class NewStack:
    name: str


@dataclass(frozen=True)
class Push:
    """Nothing writes to what has been pushed, under this name or under the one that a pop gives it."""

    stack: str
    values: tuple[Any, ...]  # tensors, numbers and lists of them
    line: str
    device: torch.device = HOST


@dataclass(frozen=True)
class Pop:
    stack: str
    form: tuple[Any, ...]  # of what was pushed: "int", "float" or a tensor's rank for each value, and a list for a list
    results: tuple[Result, ...]
    line: str
    device: torch.device = HOST


@dataclass(frozen=True)
class Depth:
    """How many entries a stack has."""

    stack: str
    name: str


@dataclass(frozen=True)
class Block:
    """Instructions with names of their own, which die with it. It sees nothing outside but what it is given."""

    parameters: tuple[str, ...]  # a loop's carried values, and then one for each of `captured`
    captured: tuple[Any, ...]  # in the names of the block around it
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]  # Each tensor is new memory, or else the carried value in the same place.


@dataclass(frozen=True)
class If:
    condition: Formula  # a truth value, or the name of a tensor that holds one
    then: Block
    otherwise: Block
    results: tuple[Result, ...]
    line: str
    device: torch.device = HOST
    synchronises: bool = False  # The condition is on the device.

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class While:
    initial: tuple[Any, ...]
    condition: Block
    body: Block
    results: tuple[Result, ...]
    line: str
    device: torch.device = HOST
    synchronises: bool = False
    owns: tuple[int, ...] = ()  # the carried tensors that were made for it, and that its body changes in place
    history: bool = False  # Each result has a row for each iteration, or for its initial value if there was none.

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.condition, self.body


Instruction: TypeAlias = (
    Compute | Require | Launch | Allocate | View | Conform | Call | Print | NewStack | Push | Pop | Depth | If | While
)


def walk(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Each instruction, and then those of its blocks."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, If | While):
            for block in instruction.blocks:
                yield from walk(block.instructions)


@dataclass(frozen=True)
class Input:
    name: str
    label: str  # what the user calls it
    expected: Tensor | None  # for a dense tensor
    number: str = ""  # "int" or "float", for a number that is no constant
    is_stack: bool = False
    is_frozen: bool = False  # a weight that is expected to stay as it is


@dataclass(frozen=True)
class Settings:
    """The options that decide how a program runs, and not what it holds."""

    order: str = "dependency"  # or "trace"
    cuda_graphs: bool = False
    log: bool = False
    check_values: str = "off"  # or "nan" or "finite"
    freeze: bool = False
    eager_rounding: bool = False


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    symbols: tuple[Compute, ...]  # what the inputs' sizes bind
    ranges: tuple[Require, ...]  # what those symbols must meet, and the other sizes that they decide
    constants: Mapping[str, Any]
    kernels: Mapping[str, Kernel]  # of its blocks too
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]
    settings: Settings = Settings()
