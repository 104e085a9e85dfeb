"""Hold a custom op's fake results to its schema, which says whether they are new tensors.

A fake function such as `lambda x: x` has the right shape. But the tracer tells tensors apart by identity, so it would
take every later use of `x` for a use of the op's result.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

from fuser.torch_private import operators


@functools.cache
def _promises_new_results(op: Any) -> bool:
    """PyTorch's own ops are left alone: their fake results are right, though some schemas do not declare a view."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("aten", "prim", "prims"):
        return False
    return all(each.alias_info is None for each in op._schema.returns) and not operators.is_composite(op)


def _has_memory(leaf: Any) -> bool:
    return isinstance(leaf, FakeTensor) and leaf.layout == torch.strided


def unshared(mode: FakeTensorMode, op: Any, operands: Any, results: Any) -> Any:
    """`results`, with a new tensor in place of each that shares memory with an operand or with an earlier result."""
    if not _promises_new_results(op):
        return results
    taken = {each.untyped_storage() for each in pytree.tree_leaves(operands) if _has_memory(each)}

    def own(result: FakeTensor) -> torch.Tensor:
        if result.untyped_storage() not in taken:
            taken.add(result.untyped_storage())
            return result
        with mode:
            return torch.empty_like(result)

    return pytree.tree_map_only(_has_memory, own, results)
