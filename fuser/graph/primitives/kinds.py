"""Pattern kinds, from the easiest to fuse to the hardest."""

from __future__ import annotations

from enum import IntEnum

from fuser.graph.primitives.elementwise import ELEMENTWISE


class Kind(IntEnum):
    ELEMENTWISE = 0
    BROADCAST = 1
    INJECTIVE = 2
    REDUCTION = 3
    OUTPUT_FUSIBLE = 4
    NON_FUSIBLE = 5


# `cast` always rounds; `narrow` is the cast back to half precision that ends a composite op, and need not.
# `checked` passes its first operand through, and fails where its second is false.
# Each op of `IN_ORDER` walks one axis of its result, `axes[0]`, from end to end.
IN_ORDER = ("scan", "user_scan", "sort", "reduce_scans")
ALONE = ("grouped_contract", "recurrence")  # These products share their kernels with no other anchor.
_KINDS = {
    Kind.ELEMENTWISE: (*ELEMENTWISE, "cast", "narrow", "checked", "full", "iota", "store", "assign"),
    Kind.BROADCAST: ("broadcast",),
    Kind.INJECTIVE: ("reshape", "permute", "slice", "window", "concat", "gather"),
    Kind.REDUCTION: ("reduce", *IN_ORDER),
    Kind.OUTPUT_FUSIBLE: ("contract", *ALONE, "scatter"),
    Kind.NON_FUSIBLE: ("call", "view", "require", "attention"),
}
KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops}
