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
_KINDS = {
    Kind.ELEMENTWISE: (*ELEMENTWISE, "cast", "narrow", "checked", "full", "iota", "store", "assign"),
    Kind.BROADCAST: ("broadcast",),
    Kind.INJECTIVE: ("reshape", "permute", "slice", "window", "concat", "gather"),
    Kind.REDUCTION: ("reduce", "scan"),
    Kind.OUTPUT_FUSIBLE: ("contract", "scatter"),
    Kind.NON_FUSIBLE: ("call", "view", "require", "attention"),
}
KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops}
