"""`grouped_mm`, the product of a mixture of experts. Its groups' sizes are data, which only its kernel reads."""

from __future__ import annotations

import torch

from fuser.aten.rules.product_choice import reason_to_generate_groups
from fuser.aten.rules.products import product
from fuser.aten.rules.registry import Unfusible, lowers
from fuser.graph.emitter import Emitter, on_host
from fuser.graph.ir import Value
from fuser.graph.products import allows_tf32
from fuser.graph.views import dense_strides
from fuser.runtime.program.records import Failure

# Eager's groups would overlap, and what it gives then differs between devices.
OUT_OF_ORDER = Failure("RuntimeError", "the offsets of grouped_mm must not be negative, nor decrease")


@lowers("_grouped_mm")
def grouped_mm(
    b: Emitter, left: Value, right: Value, offs: Value | None = None, bias: Value | None = None,
    out_dtype: torch.dtype | None = None,
) -> Value:  # fmt: skip
    """`offs` cuts up the rows of a 2-d `left`, the columns of a 2-d `right`, or the depth if both are 2-d."""
    has_groups = 2 in (left.rank, right.rank)
    is_plain = bias is None and out_dtype in (None, left.dtype) and (offs is not None) == has_groups
    if not is_plain or (offs and (offs.dtype, offs.rank, offs.device) != (torch.int32, 1, left.device)):
        raise Unfusible("eager refuses its arguments, or has them only on some GPUs")
    if b.facts.equal(left.shape[-1], right.shape[-2]) is not True:  # The tracer does not always check it.
        holds = on_host("==", True, left.shape[-1], right.shape[-2])
        if holds is False:
            raise Unfusible("eager refuses its sizes")
        b.require(holds, "cannot multiply rows of {} by columns of {}", left.shape[-1], right.shape[-2])
    if offs is None:
        return product(b, left, right)
    if left.rank == 3:
        return b.permute(grouped_mm(b, b.permute(right, (1, 0)), b.permute(left, (0, 2, 1)), offs), (1, 0))
    (rows, depth), columns, groups = left.shape, right.shape[-1], offs.shape[0]
    if not {0, 1}.isdisjoint((groups, rows, depth, columns)):
        raise Unfusible("one of its sizes is 0 or 1")
    b.origin = b.origin._replace(reason=reason_to_generate_groups(b, left, right))
    if right.rank == 3:
        b.require_equal(groups, right.shape[0], "there are {} offsets for {} matrices")
    ends = offs if offs.is_buffer and offs.strides == (1,) else b.store(offs)
    right = b.relabel(right, (groups, depth, columns)[-right.rank :])
    ragged, shape = ("rows", (rows, columns)) if right.rank == 3 else ("depth", (groups, rows, columns))
    operands = [in_memory(b, left), in_memory(b, right), ends]
    return b.pure(
        "grouped_contract", operands, shape, ragged=ragged, tf32=allows_tf32(left.dtype), failure=OUT_OF_ORDER
    )


def in_memory(b: Emitter, x: Value) -> Value:
    """A buffer, or a transpose of one. It is for an operand that a kernel reads again and again."""
    if x.node and x.op == "permute":
        return b.permute(in_memory(b, x.node.inputs[0]), x.node.attrs["axes"])
    if x.node and x.op == "broadcast" and set(x.node.attrs["steps"]) == {1}:
        return b.relabel(in_memory(b, x.node.inputs[0]), x.shape)
    is_as_wanted = x.is_buffer and 0 not in (x.strides or ())
    return x if is_as_wanted else b.store(x, dense_strides(x))
