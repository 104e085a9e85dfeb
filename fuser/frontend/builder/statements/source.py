"""A built graph as its author wrote it, and its text.

Text holds these statements, and not the primitives that they become, so it stays valid when the compiler changes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fuser.graph.primitives.dtypes import short_name
from fuser.runtime.program.records import NO_HINTS, Hints

VERSION = 1
CONSTANTS = {"true": True, "false": False, "none": None, "inf": float("inf"), "nan": float("nan")}
DTYPES = {
    spelling: dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    for spelling in (short_name(dtype), str(dtype).removeprefix("torch."))
}
KEYWORDS = ("version", "dim", "graph", "return", "if", "else", "while", "do", "yield", "int", "float")
RESERVED = {*CONSTANTS, *DTYPES, *KEYWORDS}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


@dataclass(frozen=True)
class Name:
    """The name of a dimension or a value. The names that the Builder makes up are numbers."""

    key: str | int

    def __str__(self) -> str:
        if (
            isinstance(self.key, str)
            and self.key.isascii()
            and self.key.isidentifier()
            and self.key.lower() not in RESERVED
        ):
            return self.key
        return f"%{json.dumps(self.key)}"


@dataclass(frozen=True)
class Arithmetic:
    """Arithmetic on sizes. `size(x, i)` is the size of a tensor's dimension."""

    operator: str  # "+", "-", "*", "//", "%", "min", "max", "size", a comparison, "&" or "|"
    left: Any
    right: Any


@dataclass(frozen=True)
class DeclaredDimension:
    name: Name
    min: int = 0
    max: int | None = None
    multiple_of: int = 1


@dataclass(frozen=True)
class Type:
    """The type of a value to pop. A size that is None is read from the tensor."""

    dtype: torch.dtype | type
    shape: tuple[Any, ...] = ()


@dataclass(frozen=True)
class DeclaredInput:
    name: Name
    dtype: torch.dtype | type  # `int` or `float` for a number, or `Stack`
    shape: tuple[Any, ...] = ()
    line: str = ""


@dataclass(frozen=True)
class Statement:
    results: tuple[Name, ...]
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: str = ""  # where its author wrote it
    inferred: str = ""  # its results' types, for the reader
    hints: Hints = NO_HINTS


@dataclass(frozen=True)
class StatementList:
    statements: tuple[Statement | IfStatement | WhileStatement, ...]
    outputs: tuple[Any, ...]


@dataclass(frozen=True)
class IfStatement:
    results: tuple[Name, ...]
    condition: Any
    then: StatementList
    otherwise: StatementList
    line: str = ""
    inferred: str = ""


@dataclass(frozen=True)
class Carried:
    name: Name
    initial: Any
    varying: tuple[int, ...] = ()  # the dimensions whose sizes an iteration may change

    def __str__(self) -> str:
        varying = f" varying {spell(self.varying)}" if self.varying else ""
        return f"{self.name} = {spell(self.initial)}{varying}"


@dataclass(frozen=True)
class WhileStatement:
    results: tuple[Name, ...]
    carried: tuple[Carried, ...]
    condition: StatementList
    body: StatementList
    line: str = ""
    inferred: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class SourceGraph:
    """`str(graph)` is its text, which `fuser.parse` reads back. Its attributes are not part of the public interface."""

    dimensions: tuple[DeclaredDimension, ...]
    parameters: tuple[DeclaredInput, ...]
    statements: tuple[Statement | IfStatement | WhileStatement, ...]
    outputs: tuple[Any, ...]

    def __str__(self) -> str:
        lines = [f"version {VERSION}"]
        for each in self.dimensions:
            limits = {
                key: value for key, value in vars(each).items() if value != getattr(DeclaredDimension, key, each.name)
            }
            if limits:
                lines.append(f"dim {each.name}: {_arguments((), limits)}")
        lines.append(f"graph({', '.join(f'{each.name}: {_type(each)}' for each in self.parameters)}):")
        return "\n".join([*lines, *_lines(StatementList(self.statements, self.outputs), "return"), ""])

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceGraph) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


def _lines(body: StatementList, last: str = "yield") -> Iterator[str]:
    for step in body.statements:
        results = f"{', '.join(map(str, step.results))} = " if step.results else ""
        if isinstance(step, Statement):
            hints = {key: value for key, value in vars(step.hints).items() if value}
            head, rest = f"{step.op}({_arguments(step.args, step.kwargs)})", []
            if hints:
                head += f" @ {_arguments((), hints)}"
        elif isinstance(step, IfStatement):
            head, rest = f"if {spell(step.condition)}:", [*_lines(step.then), "else:", *_lines(step.otherwise)]
        else:
            head = f"while ({', '.join(map(str, step.carried))}):"
            rest = [*_lines(step.condition), "do:", *_lines(step.body)]
        yield f"  {results}{head}  # {step.inferred}".rstrip("# ")
        yield from (f"  {line}" for line in rest)
    yield f"  {last} {_arguments(body.outputs, {})}".rstrip()


def _type(typed: DeclaredInput | Type) -> str:
    return typed.dtype.__name__.lower() if isinstance(typed.dtype, type) else spell(typed.dtype) + spell(typed.shape)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return ", ".join([*map(spell, args), *(f"{key}={spell(value)}" for key, value in kwargs.items())])


def spell(item: Any) -> str:
    match item:
        case Arithmetic("min" | "max" | "size", left, right):
            return f"{item.operator}({spell(left)}, {spell(right)})"
        case Arithmetic(operator, left, right):
            operands = (f"({spell(each)})" if _is_infix(each) else spell(each) for each in (left, right))
            return f" {operator} ".join(operands)
        case tuple():
            return f"[{_arguments(item, {})}]"
        case Type():
            return _type(item)
        case torch.dtype():
            return short_name(item)
        case str():
            return json.dumps(item)
    return str(item) if isinstance(item, Name) else repr(item).lower()


def _is_infix(item: Any) -> bool:
    return isinstance(item, Arithmetic) and not item.operator.isalpha()
