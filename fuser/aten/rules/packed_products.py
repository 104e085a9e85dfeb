"""Eager's ops for quantised weights. Each is a plain product with a computed weight."""

from __future__ import annotations

import torch

from fuser.aten.rules.products import product
from fuser.aten.rules.registry import Unfusible, lowers
from fuser.graph.emitter import Emitter, on_host
from fuser.graph.ir import Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

_TYPES = torch.float32, torch.bfloat16, torch.float16
_GROUPS = 32, 64, 128, 256  # how many 4-bit weights may share a scale
# How many columns PyTorch packs together, by the instruction set that it runs on.
_BLOCK_COLUMNS = {"AVX512": 64, "AVX2": 32}


def _require_shape(b: Emitter, x: Value, *shape: Size) -> None:
    """Tracing checks none of these ops' sizes. If they are sure to be wrong, eager's own op says so."""
    if x.rank != len(shape) or any(b.facts.equal(*pair) is False for pair in zip(x.shape, shape)):
        raise Unfusible("its operands' sizes do not agree")
    for pair in (pair for pair in zip(x.shape, shape) if not b.facts.equal(*pair)):
        b.require(on_host("==", True, *pair), "a quantised product's operand has a size of {}, and needs {}", *pair)


@lowers("_weight_int8pack_mm")
def int8_weights(b: Emitter, x: Value, codes: Value, scales: Value) -> Value:
    """[m, k] times the transpose of [n, k] bytes, with a scale for each of the n."""
    if x.dtype not in _TYPES or (codes.dtype, scales.dtype) != (torch.int8, x.dtype):
        raise Unfusible("its operands have other types than the usual")
    (_, depth), columns = x.shape, codes.shape[0]
    _require_shape(b, codes, columns, depth)
    _require_shape(b, scales, columns)
    total = product(b, x, b.permute(b.cast(codes, x.dtype), (1, 0)), rounds_late=True)
    return b.mul(total, b.relabel(scales, (columns,)))


@lowers("_weight_int4pack_mm_for_cpu")
def int4_weights(b: Emitter, x: Value, packed: Value, group: int, scales_and_zeros: Value) -> Value:
    """Each weight is `(code - 8) * scale + zero`, in float32.

    Whatever its shape says, `packed` is laid out as [n / block, k, block / 2]. A byte's low half belongs to a column in
    the first half of its block, and its high half to the matching column of the second.
    """
    (_, depth), columns = x.shape, packed.shape[0]
    block = _BLOCK_COLUMNS.get(torch.backends.cpu.get_cpu_capability())
    if x.dtype not in _TYPES or (packed.dtype, scales_and_zeros.dtype) != (torch.uint8, x.dtype):
        raise Unfusible("its operands have other types than the usual")
    if not (b.for_c and block and isinstance(columns, int) and columns % block == 0):
        raise Unfusible("fuser does not know how PyTorch packs this weight here")
    if not isinstance(group, int) or group not in _GROUPS:
        raise Unfusible("its groups have another size than the usual")
    blocks, groups = columns // block, sizes.floordiv(depth, group)
    _require_shape(b, x, x.shape[0], sizes.mul(groups, group))
    _require_shape(b, packed, columns, sizes.mul(groups, group // 2))
    _require_shape(b, scales_and_zeros, groups, columns, 2)
    pairs = b.permute(b.reshape(packed, (blocks, groups, group, block // 2)), (1, 2, 0, 3))
    codes = b.reshape(b.concat([b.and_(pairs, 15), b.shift_right(pairs, 4)], 3), (groups, group, columns))
    scale, zero = (b.reshape(b.widen(b.slice(scales_and_zeros, 2, i, 1)), (groups, 1, columns)) for i in range(2))
    weight = b.add(b.mul(b.sub(b.cast(codes, torch.float32), 8), scale), zero)
    wide = b.relabel(b.widen(x), (x.shape[0], sizes.mul(groups, group)))
    return b.narrow(product(b, wide, b.reshape(weight, (wide.shape[1], columns))), x.dtype)
