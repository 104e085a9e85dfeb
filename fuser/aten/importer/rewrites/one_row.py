"""A product with one row, as in decoding, is limited by reading its weight. So a kernel can do it, as a sum.

That kernel takes in what follows it, and a weight that is dequantised or cast is never written out. A weight that is in
memory already is taken only on the CPU, and only if its rows are contiguous: there, the kernel is the faster.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.state import ImportState
from fuser.graph.primitives import dtypes
from fuser.graph.views import strided_layout

LEAST_WEIGHT = 1 << 16  # elements. A smaller product is not worth building a kernel for.


def as_a_sum(state: ImportState, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b, example, (*biases, x, weight) = state.b, node.meta["val"], args
    fits = (
        op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        and x.pure.shape[0] == 1
        and not (kwargs or state.has_gradients)
        and example.dtype in (torch.float32, *dtypes.HALVES)
        and all(state.buffers.can_fuse(each.example) and each.example.dtype == example.dtype for each in args)
        and isinstance(weight.pure.numel, int)
        and weight.pure.numel >= LEAST_WEIGHT
    )
    if not fits:
        return None
    is_native = example.is_cpu and state.options.target in ("auto", "cpu")
    if (layout := strided_layout(weight.pure, b.facts)) and not (is_native and layout[1][0] == 1):
        return None
    # Each row of the weight would compute the vector again.
    vector = x.pure if strided_layout(x.pure, b.facts) else state.buffers.in_memory(x)
    products = b.mul(b.widen(b.permute(weight.pure, (1, 0))), b.widen(vector))
    total = b.reshape(b.reduce("sum", products, [1]), (1, weight.pure.shape[1]))
    total = b.add(total, b.widen(biases[0].pure)) if biases else total
    result = state.as_traced(b.narrow(total, example.dtype), example)
    return Traced(example, result, escapes=node in state.escaping, origin=b.origin)
