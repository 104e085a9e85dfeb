"""Whether a product is generated or left to a library. Either way, the reason is what `explain` shows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.aten.rules.registry import LibraryIsFaster, Unfusible
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.products import FEW_ROWS, LIBRARY_TYPES, most_rows_to_generate
from fuser.graph.views import unmoved
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

LEAST_WORK = 1 << 16  # multiplications. A smaller product takes a library a microsecond or two.
MATRIX_UNITS = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16", torch.int8: "amx_int8"}


def _refuse_unless_allowed(b: Emitter, left: Value, right: Value) -> None:
    if b.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very sums, which only the library gives")
    if b.products == "library":
        raise Unfusible("the options ask for the library's products")
    if left.dtype != right.dtype or left.device != right.device:
        raise Unfusible("its operands differ in type or device")


def reason_to_generate_groups(b: Emitter, left: Value, right: Value) -> str:
    """As `reason_to_generate`, for a grouped product."""
    _refuse_unless_allowed(b, left, right)
    if b.for_c and b.products != "generated" and has_matrix_units(left.dtype):
        raise LibraryIsFaster("the library has the processor's matrix units for this type")
    return "one kernel serves every group, and the host need not read their sizes"


def reason_to_generate(b: Emitter, left: Value, right: Value) -> str:
    """Raises `Unfusible` with the reason not to, if that is the choice."""
    _refuse_unless_allowed(b, left, right)
    if b.products == "generated":
        return "the options ask for generated products"
    if b.likely(sizes.mul(left.numel, right.shape[-1])) < LEAST_WORK:
        raise LibraryIsFaster("it is too small to be worth a kernel")
    sides = sorted([(left.shape[-2], right), (right.shape[-1], left)], key=lambda side: b.likely(side[0]))
    return _on_a_cpu(b.likely(sides[0][0]), sides[0][1]) if b.for_c else _on_a_gpu(b, sides)


def has_matrix_units(dtype: torch.dtype) -> bool:
    return dtype in MATRIX_UNITS and bool(torch.cpu.get_capabilities().get(MATRIX_UNITS[dtype]))


def _on_a_cpu(few: int, weight: Value) -> str:
    if few > FEW_ROWS and has_matrix_units(weight.dtype):
        raise LibraryIsFaster("the library has the processor's matrix units for this type")
    return "a kernel is faster than the library, and takes in the work around it"


def _on_a_gpu(b: Emitter, sides: Sequence[tuple[Size, Value]]) -> str:
    """`sides` has the result's shorter side first. With each comes the operand that is then the weight.

    Where a side is dynamic, the kernel gets a bucket that calls the library, for the calls in which it is long.
    """
    if (dtype := sides[0][1].dtype) == torch.float64:
        raise LibraryIsFaster("the library is faster in float64")
    for position, (rows, weight) in enumerate(sides):
        most = most_rows_to_generate(decoded := is_decoded(weight))
        is_short = b.facts.at_most(rows, most)
        may_be_short = is_short is None and dtype in LIBRARY_TYPES and (decoded or b.likely(rows) <= most)
        if (is_short and position == 0) or may_be_short:
            if decoded:
                return f"its weight is computed, and with up to {most} rows that is not worth writing to memory"
            return "it has few rows, so its time is that of reading its weight"
    if b.autotune and dtype in LIBRARY_TYPES:
        return "autotune times it beside the library"
    raise LibraryIsFaster("the library is faster for a large, dense product")


def is_decoded(weight: Value) -> bool:
    """Whether it is computed from buffers that have fewer bytes, as a dequantised weight is."""
    source = unmoved(weight)
    pending, seen = [source], {source}
    while pending:
        if not (value := pending.pop()).is_buffer and value.node:
            if KIND_OF[value.op] >= Kind.REDUCTION:
                return False
            pending += (new := set(value.node.inputs) - seen)
            seen |= new
    read = sum(sizes.typical(each.numel) * each.dtype.itemsize for each in seen if each.is_buffer)
    return read < sizes.typical(source.numel) * source.dtype.itemsize and source.dtype not in dtypes.QUARTERS
