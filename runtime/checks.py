"""The slow paths of a running program: what it does when a tensor is not as it expected."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from runtime.errors import SizeError, UsageError
from runtime.program import Failure, Input


def check_count(inputs: Sequence[Input], args: Sequence[Any]) -> None:
    if len(args) != len(inputs):
        labels = ", ".join(each.label for each in inputs)
        raise UsageError(f"the program takes {len(inputs)} arguments ({labels}), but was given {len(args)}")


def check_kind(given: Any, parameter: Input) -> None:
    expected = parameter.expected
    assert expected is not None
    if not isinstance(given, torch.Tensor):
        problem = f"is a {type(given).__name__}; expected a tensor"
    elif given.dtype != expected.dtype:
        problem = f"has dtype {given.dtype}; expected {expected.dtype}"
    elif given.device != expected.device:
        problem = f"is on {given.device}; expected {expected.device}"
    elif given.layout != torch.strided:
        problem = f"has layout {given.layout}; expected a dense tensor"
    elif given.dim() != len(expected.shape):
        problem = f"has shape {list(given.shape)}; expected {len(expected.shape)} dimensions"
    else:
        return
    raise UsageError(f"argument {parameter.label!r} {problem}")


def conform(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], what: str) -> torch.Tensor:
    """`tensor` with the given strides, copied only if some element lies elsewhere."""
    if tensor.shape != shape:
        raise SizeError(f"{what} has shape {list(tensor.shape)}; expected {list(shape)}")
    if not tensor.numel() or all(size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides)):
        return tensor
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy[distinct] = tensor[distinct]
    return copy


def refuse(message: str, *shown: Any) -> NoReturn:
    raise SizeError(message.format(*shown))


def fail(failures: Sequence[Failure], status: int) -> NoReturn:
    """Raise what a C kernel reported."""
    if status < 0:
        raise MemoryError("a kernel could not allocate its scratch memory")
    failure = failures[(status & -status).bit_length() - 1]
    raise getattr(builtins, failure.exception)(failure.message)
