"""The private PyTorch names for operators, which unlike those for tracing can be had without importing Dynamo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path


def schema_of(op: Any) -> Any:
    """None for a higher-order op, and for an op's overloads taken together."""
    return getattr(op, "_schema", None)


def names_of(op: Any) -> tuple[str, str]:
    """Such as ("max", "dim")."""
    return op.overloadpacket.__name__, op._overloadname


def resolve_overload(packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def with_paths(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf of what an op returns, after the indices that lead to it."""
    found, _ = tree_flatten_with_path(tree)
    return [(tuple(getattr(key, "idx", getattr(key, "key", None)) for key in path), leaf) for path, leaf in found]
