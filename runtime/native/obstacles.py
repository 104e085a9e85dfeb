"""What in a program only the executor in Python can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fuser.runtime.archive.manifest import Obstacle
from fuser.runtime.native.printing.blocks import is_printable
from fuser.runtime.native.printing.kernels import LIBRARY_PRODUCT
from fuser.runtime.program.records import (
    Call,
    Depth,
    Launch,
    NewStack,
    Pop,
    Print,
    Program,
    Push,
    While,
    variants_of,
    walk,
)


def obstacles_in(programs: Iterable[Program]) -> tuple[Obstacle, ...]:
    """Each once. A few rarer ones, such as a result that is a string, are found only by printing the programs."""
    return tuple(dict.fromkeys(each for program in programs for each in _obstacles(program)))


def _obstacles(program: Program) -> Iterator[Obstacle]:
    if program.settings.log:
        yield Obstacle("the option 'log'")
    if program.settings.check_values != "off":
        yield Obstacle("the option 'check_values'")
    for instruction in walk(program.instructions):
        match instruction:
            case Call(op, line=line) if not is_printable(instruction):
                yield Obstacle(op, line)
            case Launch(kernel, line=line) if any(
                each.products for each in variants_of(program.kernels[kernel].buckets)
            ):
                yield Obstacle(LIBRARY_PRODUCT, line)
            case Print(line=line):
                yield Obstacle("printing", line)
            case NewStack() | Push() | Pop() | Depth():
                yield Obstacle("a stack", getattr(instruction, "line", ""))
            case While(history=True, line=line):
                yield Obstacle("a loop that keeps the values of every round", line)
