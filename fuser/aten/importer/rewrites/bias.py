"""Add a product's bias in the kernel that reads the product, if only kernels do.

On the CPU, `addmm` takes an extra pass to fill its result with the bias. It is left alone on a GPU, where cuBLAS adds
the bias at no cost, and in half precision, where the result would be rounded twice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import FOR_A_LIBRARY, unfused
from fuser.aten.rules import rule_for
from fuser.graph.calls import returns_a_view
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload


def _only_kernels_read(node: fx.Node) -> bool:
    def is_a_kernels(user: fx.Node) -> bool:
        op = user.target
        if not isinstance(op, OpOverload):  # a piece of a split, or else the graph's end
            return getattr(op, "__name__", "") == "getitem" and _only_kernels_read(user)
        if returns_a_view(op):
            return _only_kernels_read(user)
        name, overload = operators.names_of(op)
        return name.startswith("sym_") or bool(rule_for(name, overload))

    return all(map(is_a_kernels, node.users))


def added_later(state: ImportState, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b, example, (bias, *factors) = state.b, node.meta["val"], args
    fits = (
        example.is_cpu
        and state.options.target in ("auto", "cpu")
        and example.dtype in (torch.float32, torch.float64)
        and (bias.pure.rank, len(factors), kwargs) == (1, 2, {})
        and all(state.buffers.can_fuse(each.example) and each.example.dtype == example.dtype for each in args)
        and _only_kernels_read(node)
    )
    if not fits:
        return None
    product = unfused(state, node, torch.ops.aten.mm.default, tuple(factors), {}, FOR_A_LIBRARY)
    return Traced(example, state.as_traced(b.add(product.pure, bias.pure), example), origin=b.origin)
