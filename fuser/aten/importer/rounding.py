"""Where a traced program can tell that a half-precision value has been rounded.

Such a value stays in float32 from one half-precision op to the next. It is rounded as in eager where it is written in
place, as compensated summation needs, and where it leaves half precision, so that an overflow is seen.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.aten.rules.pointwise import rounded
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives.dtypes import HALVES
from fuser.graph.primitives.movement import MOVEMENT

_WRITES = "fuser_writes"  # a key in a node's "custom" metadata, which tracing copies to the nodes that it becomes
_ASSIGNMENTS = (
    operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv, operator.imod,
    operator.ipow,
)  # fmt: skip


def mark_writes(module: fx.GraphModule) -> None:
    """Call this before functionalisation, which turns a write in place into an op like any other."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if writes(node)):
        node.meta["custom"] = {**node.meta.get("custom", {}), _WRITES: True}


def writes(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    by_name = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    by_keyword = node.kwargs.get("out") is not None or node.kwargs.get("inplace") is True
    return by_name or by_keyword or node.target in _ASSIGNMENTS


def is_a_write(node: fx.Node) -> bool:
    return _WRITES in node.meta.get("custom", ())


def as_in_memory(b: Emitter, value: Value) -> Value:
    return rounded(b, value) if value.dtype in HALVES and not _is_rounded(value) else value


def _is_rounded(value: Value) -> bool:
    while value.node and value.op in (*MOVEMENT, "gather"):
        value = value.node.inputs[0]
    return value.is_buffer or value.op in ("cast", "full", "scatter")


def operands_for(b: Emitter, operands: Any, results: Sequence[torch.Tensor]) -> Any:
    """Rounded, if the op takes them into a wider float type."""
    types = {each.dtype for each in (*results, *leaves(operands)) if isinstance(each, torch.Tensor | Value)}
    if any(each.dtype in HALVES for each in results) or types.isdisjoint([torch.float32, torch.float64]):
        return operands
    return map_leaves(lambda each: as_in_memory(b, each) if isinstance(each, Value) else each, operands)
