"""PyTorch's operators: their schemas, names and overloads. This module does not import Dynamo."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_flatten_with_path


def schema_of(op: Any) -> Any:
    """None for a higher-order op, and for an op's overloads taken together."""
    return getattr(op, "_schema", None)


def names_of(op: Any) -> tuple[str, str]:
    """Such as ("max", "dim")."""
    return op.overloadpacket.__name__, op._overloadname


def overloads_of(op: Any) -> list[Any]:
    """The overloads of an op, of a custom op, or just the one that is given. Empty for anything else."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
    return [op] if isinstance(op, torch._ops.OpOverload) else []


def has_aliases(op: Any) -> bool:
    return any(each.alias_info is not None for each in op._schema.arguments)


def is_composite(op: Any) -> bool:
    """Whether it is defined by other ops. Its schema then need not say that it returns a view."""
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
        DispatchKey.CompositeImplicitAutograd
    )


def resolve_overload(packet: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def with_paths(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each leaf of what an op returns, after the indices that lead to it."""
    found, _ = tree_flatten_with_path(tree)
    return [(tuple(getattr(key, "idx", getattr(key, "key", None)) for key in path), leaf) for path, leaf in found]


def check(condition: bool | torch.SymBool, message: str) -> None:
    """While tracing: raise now, or when the graph runs if only data can tell."""
    torch._check(condition, lambda: message)


def composite(op: Any, *args: Any) -> Any:
    """Run PyTorch's own steps for a composite op, even while tracing has other steps for it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def is_guarded_as_true(condition: Any) -> bool:
    """False where it depends on data."""
    return guard_or_false(condition)


def suggest_memory_format(x: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(x)
