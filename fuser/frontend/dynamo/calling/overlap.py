"""Guard a graph that writes to its inputs against inputs that share memory.

Tracing takes account of the sharing that it sees, but Dynamo does not check that a later call has no more.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.python.autograd.gradients import Runner

_can_retrace = ContextVar("can_retrace", default=False)


def _sharing(inputs: Sequence[Any], tensors: Sequence[int], written: Collection[int]) -> list[list[int]]:
    """The groups of inputs that share a storage, and in which some input is written. All are given by position."""
    storages = [inputs[position].untyped_storage() for position in tensors]
    if len(set(storages)) == len(storages):
        return []
    sharers: dict[torch.UntypedStorage, list[int]] = {}
    for position, storage in zip(tensors, storages):
        sharers.setdefault(storage, []).append(position)
    return [each for each in sharers.values() if len(each) > 1 and any(position in written for position in each)]


def guarded(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    written: Collection[int],
    at_offsets: bool = False,
) -> Callable[..., Any]:
    """Call `compiled`, or `eager` if a written input shares memory with others in a way that the examples did not.

    With `at_offsets`, inputs that share memory must also begin at the same offsets as the examples did.
    """
    plain = torch.Tensor, torch.nn.Parameter
    tensors = [i for i, each in enumerate(examples) if type(each) in plain and each.layout == torch.strided]
    if not written or len(tensors) < 2:
        return compiled

    def sharing(inputs: Sequence[Any]) -> list[Any]:
        found = _sharing(inputs, tensors, written)
        return [[(i, inputs[i].storage_offset()) for i in each] for each in found] if at_offsets else found

    traced = sharing(examples)

    def call(*inputs: Any) -> Any:
        if not (now := sharing(inputs)) or now == traced:
            try:
                return compiled(*inputs)
            except _OtherBase:
                pass
        message = "an argument that is written shares memory with another, and not as in the first call"
        warnings.warn(f"{message}, so fuser runs this call unfused", stacklevel=2)
        return eager(*inputs)

    return call


class _OtherBase(UnsupportedError):
    """Raised before a program starts, so that `guarded` can run the call unfused instead."""


def checking_bases(run: Runner, examples: Mapping[int, torch.Tensor]) -> Runner:
    """AOTAutograd passes overlapping arguments as their common base, whose constant sizes and strides nothing guards.

    `examples` are the bases that were traced, by their positions among the program's inputs.
    """
    layouts = {position: _layout(example) for position, example in examples.items()}

    def checked(args: list[Any]) -> list[Any]:
        for position, traced in layouts.items():
            given = _layout(args[position])
            if len(given) != len(traced) or any(old not in (None, new) for old, new in zip(traced, given)):
                raise _OtherBase("arguments that overlap lie in memory of another size than in the first call")
        return run(args)

    return checked


def _layout(tensor: torch.Tensor) -> list[int | None]:
    """Its sizes, strides and offset, with None for any that is symbolic."""
    return [each if type(each) is int else None for each in (*tensor.shape, *tensor.stride(), tensor.storage_offset())]


@contextmanager
def retrace_allowed(is_allowed: bool) -> Iterator[None]:
    """Says whether the caller will trace the frame again with constant sizes if overlapping arguments make it fail."""
    token = _can_retrace.set(is_allowed)
    try:
        yield
    finally:
        _can_retrace.reset(token)


def can_retrace() -> bool:
    return _can_retrace.get()


def unfused(eager: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that PyTorch cannot trace, since its arguments overlap and their sizes are symbolic."""
    warnings.warn(
        "an argument that is written shares memory with another, and their sizes are dynamic, so fuser runs this graph "
        "unfused. Compile with dynamic=False, or with fuser.compile's default",
        stacklevel=2,
    )
    return eager
