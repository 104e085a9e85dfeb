"""Unfused ops. What one reads, writes and aliases is taken from its schema, once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, Operand, Value, map_leaves
from fuser.operators import schema_of
from symbolic import sizes
from symbolic.shape_or_data import ShapeOrData

Path = tuple[int | str, ...]
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")


def returns_a_view(op: Any) -> bool:
    schema = schema_of(op)
    return schema is not None and (
        schema.name in _UNDECLARED_VIEWS or any(each.alias_info is not None for each in schema.returns)
    )


def add_call(
    b: Emitter,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[tuple[Path, Any]],
    reason: str,
    from_data: bool = False,
) -> Node:
    """`results` are buffers, scalars or opaque values, each with its place in what the op returns.

    `reason` says why the op is unfused; it is empty for one that moves no data. `from_data`: only running the op tells
    its results' sizes.
    """
    inputs: list[Value] = []

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        inputs.append(leaf)
        return Operand(len(inputs) - 1)

    args, kwargs = map_leaves(operand, (tuple(args), kwargs))
    tensors = [(path, each) for path, each in results if isinstance(each, Value)]
    others = tuple((path, each) for path, each in results if not isinstance(each, Value))
    if returns_a_view(op):
        for _, value in tensors:
            value.base = inputs[0].memory
    schema = schema_of(op)
    barrier = not results or bool(schema and schema.is_mutable)  # It writes its operands, or asserts something.
    is_pure = op.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in op.tags
    return b.append(
        "call",
        inputs,
        [value for _, value in tensors],
        op=str(op) if schema else f"{op.namespace}.{op.name()}",
        args=args,
        kwargs=kwargs,
        paths=tuple(path for path, _ in tensors),
        others=others,
        binds=from_data or bool(others),
        barrier=barrier,
        ordered=barrier or not is_pure,
        reason="" if returns_a_view(op) or not (inputs or results) else reason,
    )


def add_transfer(b: Emitter, x: Value, device: torch.device) -> Value:
    """A contiguous copy of `x` on `device`."""
    result = Value(x.dtype, ShapeOrData(x.shape), device, sizes.contiguous_strides(x.shape))
    source, placement = x if x.is_buffer else b.store(x), {"device": device, "memory_format": torch.contiguous_format}
    add_call(b, torch.ops.aten._to_copy.default, [source], placement, [((), result)], "it copies between devices")
    return result
