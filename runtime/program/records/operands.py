"""The records by which kernels and instructions refer to the program's values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fuser.runtime.program.formula import Formula, names_in
from fuser.runtime.program.values import Device, DType


@dataclass(frozen=True)
class Tensor:
    """The name and layout of a tensor. It holds no data."""

    name: str
    dtype: DType
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None  # None where nothing depends on them
    device: Device
    weight: int = 0  # An estimate of its size in bytes. It affects the order of instructions, and never a result.


@dataclass(frozen=True)
class Use:
    """Marks a value of the program among an op's arguments or the outputs, where anything else is a constant.

    So `Use("t3")` is the tensor t3, while "t3" alone would be a string.
    """

    formula: Formula


@dataclass(frozen=True)
class Result:
    """A name for one part of what an op returns."""

    path: tuple[int | str, ...]  # the indices that select it: () for the whole, and (1,) for the second item of a tuple
    name: str
    weight: int = 0  # as `Tensor.weight`


def uses_in(argument: Any) -> Iterator[str]:
    """The names of the values in a nested argument."""
    if isinstance(argument, Use):
        yield from names_in(argument.formula)
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from uses_in(item)
