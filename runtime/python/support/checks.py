"""The slow paths of a running program: what it does when a tensor is not as it expected."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from fuser.runtime.errors import SizeError, UsageError
from fuser.runtime.program.records import Conform, Failure, Feed, Input, Require
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.python.support.stack import ProgramStack
from fuser.runtime.toolchain import DeviceAssertError


def check_count(inputs: Sequence[Input], args: Sequence[Any]) -> None:
    if len(args) != len(inputs):
        labels = ", ".join(each.label for each in inputs)
        raise UsageError(f"the program takes {len(inputs)} arguments ({labels}), but was given {len(args)}")


def check_number(given: Any, parameter: Input) -> int | float:
    if parameter.number == "float" and isinstance(given, numbers.Real):
        return float(given)
    if isinstance(given, numbers.Integral) and -(1 << 63) <= int(given) < 1 << 63:
        return int(given)
    expected = "a float" if parameter.number == "float" else "an int of 64 bits"
    raise UsageError(f"argument {parameter.label!r} is this {type(given).__name__}; expected {expected}")


def check_stack(given: Any, parameter: Input) -> ProgramStack:
    if not isinstance(given, ProgramStack):
        raise UsageError(f"argument {parameter.label!r} is a {type(given).__name__}; expected a stack from a program")
    return given


def refuse_tensor(given: Any, parameter: Input) -> NoReturn:
    assert parameter.expected is not None
    if not isinstance(given, torch.Tensor):
        problem = f"is a {type(given).__name__}; expected a tensor"
    elif given.layout != torch.strided:
        problem = f"has layout {given.layout}; expected a dense tensor"
    else:
        problem = f"has shape {list(given.shape)}; expected {len(parameter.expected.shape)} dimensions"
    raise UsageError(f"argument {parameter.label!r} {problem}")


def feed(given: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], wanted: Feed) -> torch.Tensor:
    device = to_torch(wanted.tensor.device)
    if given.is_meta and given.device != device:
        raise UsageError(f"{wanted.label} is on {given.device}; expected {device}")
    # A kernel reads raw memory, so it would miss a lazy negation.
    return conform(given.detach().resolve_neg().to(device), shape, strides, wanted)


def conform(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], wanted: Conform) -> torch.Tensor:
    """`tensor` with the given strides, copied only if some element lies elsewhere."""
    if tensor.dtype != (dtype := to_torch(wanted.tensor.dtype)):
        raise UsageError(f"{wanted.label} has dtype {tensor.dtype}; expected {dtype}")
    if tensor.shape != shape:
        raise SizeError(f"{wanted.label} has shape {list(tensor.shape)}; expected {list(shape)}")
    if not tensor.numel() or all(size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides)):
        return tensor
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy[distinct] = tensor[distinct]
    return copy


def copy_back(given: torch.Tensor, fed: torch.Tensor) -> None:
    """Give the caller the writes to an input, if the program worked on a copy of it."""
    if (fed.device, fed.data_ptr()) != (given.device, given.data_ptr()):
        given.detach().copy_(fed)


def apart(carried: Sequence[Any], initial: Sequence[Any], owned: Sequence[int]) -> list[Any]:
    """A loop's results. One that is still the caller's initial tensor is cloned, so that every result is new memory."""
    return [
        last.detach().clone() if last is first and isinstance(last, torch.Tensor) and place not in owned else last
        for place, (last, first) in enumerate(zip(carried, initial))
    ]


def stacked(history: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    return [torch.stack(rows) for rows in zip(*history)]


def refuse(broken: Require, shown: Sequence[Any], found: Sequence[Any]) -> NoReturn:
    sources = ", ".join(f"{source} is {value}" for (source, _), value in zip(broken.sources, found))
    message = broken.message.format(*shown)
    if sources:
        message += f" ({sources})"
    raise SizeError(f"{message}, at {broken.line}" if broken.line else message)


def fail(failures: Sequence[Failure], status: int) -> NoReturn:
    """Raise the failure that a C kernel reported in its status."""
    if status < 0:
        raise MemoryError("a kernel could not allocate its scratch memory")
    raise _exception(failures[(status & -status).bit_length() - 1])


@contextmanager
def as_in_eager(failures: Sequence[Failure]) -> Iterator[None]:
    """Turn a device assert in Triton's interpreter into the exception that eager raises on the CPU."""
    try:
        yield
    except DeviceAssertError as error:
        raise _exception(next(each for each in failures if each.message in str(error))) from error


def _exception(failure: Failure) -> Exception:
    return (IndexError if failure.exception == "IndexError" else RuntimeError)(failure.message)
