"""The instructions of a program. A `line` is the user's source line that an instruction came from, for messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records.operands import Result, Tensor
from fuser.runtime.program.values import HOST, Device

OR_LINE = "\n    or "  # separates the source lines of an instruction that came from several


# Sizes


@dataclass(frozen=True)
class Compute:
    """Size arithmetic."""

    name: str
    formula: Formula


@dataclass(frozen=True)
class Require:
    """Raises unless a condition on sizes holds. The message has a `{}` for each formula of `shown`."""

    condition: Formula
    message: str
    shown: tuple[Formula, ...]
    sources: tuple[tuple[str, Formula], ...]  # where the sizes came from: "size 0 of argument 'x'"
    line: str


# Kernels and memory


@dataclass(frozen=True)
class Hints:
    """Where and how soon the graph's author wants an op to run."""

    stream: str = ""  # "compute" is the caller's stream
    stream_priority: int = 0  # as in CUDA: a lower number is more urgent
    priority: int = 0  # Of the instructions that are ready to run, the one with the highest goes first.


NO_HINTS = Hints()


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[Formula, ...]
    results: tuple[Tensor, ...]  # allocated before the launch, and passed among the arguments
    line: str
    writes: tuple[str, ...] = ()  # the operands that it changes
    in_place: tuple[tuple[str, str], ...] = ()  # (result, operand): the result may overwrite a dead operand
    hints: Hints = NO_HINTS
    flops: Formula = 0  # the multiplications and additions of its matrix products, over the names in `arguments`


@dataclass(frozen=True)
class Allocate:
    """Memory that later instructions will fill."""

    result: Tensor


@dataclass(frozen=True)
class View:
    result: Tensor
    base: str
    offset: Formula  # from the base's first element


@dataclass(frozen=True)
class AfterCheck:
    """Does nothing, but no later instruction may run before the kernel that makes `after`, which checks indices."""

    after: str


@dataclass(frozen=True)
class Conform:
    """Copy a tensor if it lacks the strides that later instructions rely on.

    A library does not always return the strides that tracing predicted.
    """

    tensor: Tensor
    label: str


@dataclass(frozen=True)
class Feed(Conform):
    """`Conform` for a tensor from outside the program, which is also moved if it is on another device."""


# Unfused ops


@dataclass(frozen=True)
class Call:
    """An unfused op, with what its schema says of it."""

    op: str  # as in `torch.ops`: "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Result, ...]
    line: str
    device: Device = HOST
    writes: tuple[str, ...] = ()  # the operands that it changes
    base: str = ""  # the operand whose memory its results share
    out: Tensor | None = None  # allocated before the call, and passed among the arguments
    ordered: bool = True  # It is random or has a side effect, so it keeps its place among such instructions.
    barrier: bool = False  # It asserts something, so no later instruction may run before it.
    synchronises: bool = False  # It waits for the device, to read data back.
    contained: bool = False  # It keeps no reference to an operand, and returns memory that nothing else refers to.
    hints: Hints = NO_HINTS


@dataclass(frozen=True)
class Copy(Call):
    """A copy between the host and `device`."""

    to_host: bool = False


@dataclass(frozen=True)
class Collective(Call):
    """Starts a collective. Until its `Wait`, the process group's stream reads its operands and writes its results."""

    group: str = ""


@dataclass(frozen=True)
class Wait(Call):
    """Waits for the collective whose result is `base`."""

    holds: tuple[str, ...] = ()  # that collective's operands, which must stay alive until now


@dataclass(frozen=True)
class Print:
    template: str  # for `str.format`
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    line: str
    device: Device = HOST


# Stacks


@dataclass(frozen=True)
class NewStack:
    name: str


@dataclass(frozen=True)
class Push:
    """Pushes references, and not copies. So nothing may write to a value once it is pushed, nor after it is popped."""

    stack: str
    values: tuple[Any, ...]  # tensors, numbers and lists of them
    line: str
    device: Device = HOST


@dataclass(frozen=True)
class Pop:
    stack: str
    form: tuple[Any, ...]  # what it expects: ("int", 2, (1, 1)) is an int, a matrix and a list of two vectors
    results: tuple[Result, ...]
    line: str
    device: Device = HOST


@dataclass(frozen=True)
class Depth:
    """How many entries a stack has."""

    stack: str
    name: str


# Control flow


@dataclass(frozen=True)
class Block:
    """The body of a branch or a loop. Like a function, it has local names, and sees only its parameters."""

    parameters: tuple[str, ...]  # a loop's carried values, and then one for each of `captured`
    captured: tuple[Any, ...]  # the arguments for those, in the names of the enclosing block
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]  # Tensor i is either new memory, or carried value i updated in place.


@dataclass(frozen=True)
class If:
    condition: Formula  # a truth value, or the name of a tensor that holds one
    then: Block
    otherwise: Block
    results: tuple[Result, ...]
    line: str
    device: Device = HOST
    synchronises: bool = False  # The condition must be read back from the device.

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
    device: Device = HOST
    synchronises: bool = False
    owns: tuple[int, ...] = ()  # the positions of the initial tensors that are private copies, changed in place
    history: bool = False  # Each result stacks the values of all iterations, or the initial value if there were none.

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.condition, self.body


Instruction: TypeAlias = (
    Compute | Require | Launch | Allocate | View | AfterCheck | Conform | Call | Print
    | NewStack | Push | Pop | Depth | If | While
)  # fmt: skip


def walk(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Each instruction, followed by those of its blocks."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, If | While):
            for block in instruction.blocks:
                yield from walk(block.instructions)
