"""Whether a product is generated or left to a library. Either way, the reason is what `explain` shows."""

from __future__ import annotations

import torch

from fuser.aten.rules.registry import LibraryIsFaster, Unfusible
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.views import unmoved
from fuser.symbolic import sizes

LEAST_WORK = 1 << 16  # multiplications. A smaller product takes a library a microsecond or two.
FEW_ROWS = 16  # Up to here, a product's time is that of reading its larger operand, on any processor.
# Past this, a GPU's time goes to arithmetic, where cuBLAS's lead outweighs writing the weight once and reading it back.
MOST_ROWS_FOR_A_COMPUTED_WEIGHT = 512
_MATRIX_UNITS = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16", torch.int8: "amx_int8"}


def reason_to_generate(b: Emitter, left: Value, right: Value) -> str:
    """Raises `Unfusible` with the reason not to, if that is the choice."""
    if b.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very sums, which only the library gives")
    if b.products == "library":
        raise Unfusible("the options ask for the library's products")
    if left.dtype != right.dtype or left.device != right.device:
        raise Unfusible("its operands differ in type or device")
    if b.products == "generated":
        return "the options ask for generated products"
    if b.likely(sizes.mul(left.numel, right.shape[-1])) < LEAST_WORK:
        raise LibraryIsFaster("it is too small to be worth a kernel")
    rows, columns = b.likely(left.shape[-2]), b.likely(right.shape[-1])
    few, weight = (rows, right) if rows <= columns else (columns, left)
    return _on_a_cpu(few, weight) if b.for_c else _on_a_gpu(few, weight)


def _on_a_cpu(few: int, weight: Value) -> str:
    unit = _MATRIX_UNITS.get(weight.dtype)
    if few > FEW_ROWS and unit and torch.cpu.get_capabilities().get(unit):
        raise LibraryIsFaster("the library has the processor's matrix units for this type")
    return "a kernel is faster than the library, and takes in the work around it"


def _on_a_gpu(few: int, weight: Value) -> str:
    if weight.dtype == torch.float64:
        raise Unfusible("the library is faster in float64")
    if _is_decoded(weight) and few <= MOST_ROWS_FOR_A_COMPUTED_WEIGHT:
        return "its weight is computed, and a kernel need not write that to memory"
    if few <= FEW_ROWS:
        return "it has few rows, so its time is that of reading its weight"
    raise LibraryIsFaster("the library is faster for a large, dense product")


def _is_decoded(weight: Value) -> bool:
    """Whether it is computed from buffers that have fewer bytes, as a dequantised weight is."""
    source = unmoved(weight)
    pending, seen = [source], {source}
    while pending:
        if not (value := pending.pop()).is_buffer and value.node:
            if value.op in ("contract", "reduce", "scan", "scatter"):
                return False
            pending += (new := set(value.node.inputs) - seen)
            seen |= new
    read = sum(sizes.typical(each.numel) * each.dtype.itemsize for each in seen if each.is_buffer)
    return read < sizes.typical(source.numel) * source.dtype.itemsize and source.dtype not in dtypes.QUARTERS
