"""The stack of the Builder's `push` and `pop`. One program can return it, for another to pop from."""

from __future__ import annotations

from typing import Any

import torch

from fuser.runtime.errors import EmptyStackError, UsageError


def _form(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return value.dim() if isinstance(value, torch.Tensor) else "float" if isinstance(value, float) else "int"


def _spell(form: Any) -> str:
    if isinstance(form, tuple):
        return f"[{', '.join(map(_spell, form))}]"
    return f"{form}-d tensor" if isinstance(form, int) else form


class ProgramStack:
    """`len(stack)` is its number of entries. Its other attributes are not part of the public interface."""

    def __init__(self) -> None:
        self.entries: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<stack of {len(self)} entries>"

    def pop(self, form: tuple[Any, ...]) -> tuple[Any, ...]:
        """Raises, and leaves the stack as it is, if the top entry is not of this form."""
        if not self.entries:
            raise EmptyStackError("cannot pop from an empty stack")
        if (found := _form(self.entries[-1])) != form:
            raise UsageError(f"the top of the stack is {_spell(found)}; expected {_spell(form)}")
        return self.entries.pop()
