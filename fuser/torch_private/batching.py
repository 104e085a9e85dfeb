"""The batches of `torch.vmap`, and of the older `vmap` that `is_grads_batched=True` uses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch

innermost_transform = _functorch.peek_interpreter_stack  # None outside `vmap`, `grad` and their like


def is_only_mapping() -> bool:
    """Whether this thread is inside `torch.vmap`, and inside no other transform."""
    stack = _functorch.get_interpreter_stack()
    return bool(stack) and all(each.key() == _functorch.TransformType.Vmap for each in stack)


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    return unbatched(_functorch.get_unwrapped(tensor)) if _functorch.is_batchedtensor(tensor) else tensor


def _older_mode_left() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))


@contextmanager
def transforms_left() -> Iterator[None]:
    with pyfunctorch.temporarily_clear_interpreter_stack(), _older_mode_left():
        yield


@dataclass(frozen=True)
class Batch:
    """The innermost one."""

    args: Sequence[Any]  # as they are outside it
    dims: tuple[int | None, ...]  # where each has the batch
    size: int
    level: int
    interpreter: Any = None  # None for the older `vmap`

    @property
    def randomness(self) -> str:
        return self.interpreter.randomness() if self.interpreter else "error"

    def left(self) -> AbstractContextManager[Any]:
        return pyfunctorch.temporarily_pop_interpreter_stack() if self.interpreter else _older_mode_left()

    def entered(self, result: torch.Tensor) -> torch.Tensor:
        """`result` has the batch first. If `vmap` only expanded it to that, it was never batched."""
        if self.size > 1 and result.stride(0) == 0 and not unbatched(result).requires_grad:
            return result[0]
        return (_functorch if self.interpreter else torch)._add_batch_dim(result, 0, self.level)


def innermost_batch(args: Sequence[Any]) -> Batch | None:
    if levels := {i: _older_level(each) for i, each in enumerate(args) if _is_older_batch(each)}:
        level = max(levels.values())
        dims = tuple(0 if levels.get(i) == level else None for i in range(len(args)))
        args = [each if dim is None else torch._remove_batch_dim(each, level, 1, 0) for each, dim in zip(args, dims)]
        return Batch(args, dims, len(args[dims.index(0)]), level)
    if not is_only_mapping():
        return None
    interpreter: Any = pyfunctorch.retrieve_current_functorch_interpreter()
    level = interpreter.level()
    pairs = [_functorch._unwrap_batched(each, level) if torch.is_tensor(each) else (each, None) for each in args]
    return Batch(
        [each for each, _ in pairs], tuple(dim for _, dim in pairs), interpreter.batch_size(), level, interpreter
    )


def _is_older_batch(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _functorch.is_legacy_batchedtensor(value)


def _older_level(tensor: torch.Tensor) -> int:
    """Such a tensor does not tell its levels. The innermost is the last that has to be removed."""
    for level in itertools.count(1):
        if not _is_older_batch(tensor := torch._remove_batch_dim(tensor, level, 1, 0)):
            break
    return level
