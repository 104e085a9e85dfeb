"""Find a PyTorch op by the name that a program has for it, such as "aten.mm.default"."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fuser.runtime.errors import UnsupportedError
from fuser.torch_private import running


def find_operator(name: str) -> Any:
    """The overload itself, or a higher-order op."""
    try:
        op = functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        op = None
    if not running.is_operator(op):
        raise UnsupportedError(f"the program calls torch.ops.{name}; import the library that defines it")
    return op


def schema_text(name: str) -> str:
    """Empty for a higher-order op."""
    return str(running.schema_of(find_operator(name)) or "")
