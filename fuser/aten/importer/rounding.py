"""Where a traced program can tell that a half-precision value has been rounded.

Such a value stays in float32 from one half-precision op to the next. It is rounded as in eager where it is written in
place, as compensated summation needs, and where it leaves half precision, so that an overflow is seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.rules.pointwise import rounded
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives.dtypes import HALVES
from fuser.graph.primitives.movement import MOVEMENT

_TESTS = "isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num"


def tested_for_overflow(graph: fx.Graph) -> set[fx.Node]:
    """The float16 values that lead to a forward test for NaN or infinity.

    Each is rounded, since an overflow on the way may not show in the last: `h * h - h * h` is NaN in eager.
    """
    pending = [node for node in graph.nodes if _is_a_test(node) and node.meta.get("partitioner_tag") != "is_backward"]
    found: set[fx.Node] = set()
    while pending:
        operands = set(pending.pop().all_input_nodes) - found
        found |= operands
        pending += operands
    return {node for node in found if getattr(node.meta.get("val"), "dtype", None) == torch.float16}


def _is_a_test(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in _TESTS or (
        name in ("eq", "ne") and node.args[0] is node.args[1]
    )  # `isfinite` is traced as `x == x`.


def as_in_memory(b: Emitter, value: Value) -> Value:
    return rounded(b, value) if value.dtype in HALVES and not _is_rounded(value) else value


def _is_rounded(value: Value) -> bool:
    while value.node and value.op in (*MOVEMENT, "gather"):
        value = value.node.inputs[0]
    return value.is_buffer or value.op in ("cast", "full", "scatter")


def operands_for(b: Emitter, operands: Any, results: Sequence[torch.Tensor]) -> Any:
    """The operands, with the half-precision ones rounded if the op takes them into a wider float type."""
    types = {each.dtype for each in leaves(operands) if isinstance(each, Value)}
    if types.isdisjoint(HALVES):
        return operands
    types.update(each.dtype for each in results)
    if any(each.dtype in HALVES for each in results) or types.isdisjoint([torch.float32, torch.float64]):
        return operands
    return map_leaves(lambda each: as_in_memory(b, each) if isinstance(each, Value) else each, operands)
