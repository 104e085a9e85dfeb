"""What may be the condition of a branch, a loop or a check."""

from __future__ import annotations

from typing import Any

import torch

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.statements.source import (
    COMPARISONS,
)
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes


def is_truth(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "spelling", None) in (*COMPARISONS, "and", "or")


def as_condition(b: BuiltEmitter, value: Any) -> Any:
    """A truth value on the host, or a buffer that holds one."""
    if is_truth(value):
        return value
    if (
        not isinstance(value, Value)
        or value.dtype != torch.bool
        or any(b.facts.equal(n, 1) is False for n in value.shape)
    ):
        raise UsageError(f"a condition must be one boolean, but this is {type_of(value)}")
    b.require_equal(value.numel, 1, "a condition has {} elements, but must be {} boolean")
    return value.sizes.data[0] if value.sizes.data else b.in_memory(value)


def type_of(value: Any) -> str:
    if isinstance(value, Value):
        return f"{dtypes.short_name(value.dtype)}{value.sizes}"
    return (
        kind_of(value)
        if sizes.is_symbolic(value) or isinstance(value, int | float)
        else f"a {type(value).__name__.lower()}"
    )


def kind_of(value: Any) -> Any:
    """What must be equal for one value to take another's place: a tensor's dtype and rank, or a number's type."""
    if isinstance(value, Value):
        return value.dtype, value.rank
    return "float" if dtypes.of_scalar(value).is_floating_point else "int"
