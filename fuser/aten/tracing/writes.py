"""Find the writes in place in a graph, and mark them so that they are still known after functionalisation."""

from __future__ import annotations

import operator

import torch
from torch import fx

from fuser.runtime.errors import SizeError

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
    """Before functionalisation: whether the node is spelled as a write, like `x.add_(y)`, `x += y` or `out=x`."""
    if node.op not in ("call_function", "call_method"):
        return False
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    by_name = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    by_keyword = node.kwargs.get("out") is not None or node.kwargs.get("inplace") is True
    return by_name or by_keyword or node.target in _ASSIGNMENTS


def refuse_boolean_scan(name: str, target: object, line: str) -> None:
    """Tracing would scan in int64, and convert the result back. Eager takes only a 0-d or an empty tensor."""
    if name not in ("cumsum_", "cumprod_") or not isinstance(target, torch.Tensor) or target.dtype != torch.bool:
        return
    if target.dim() and not any(isinstance(size, int) and size == 0 for size in target.shape):
        raise SizeError(f"{name} is not implemented for a tensor of torch.bool, at {line or 'an unknown line'}")


def is_a_write(node: fx.Node) -> bool:
    """After functionalisation: whether the node came from one that `mark_writes` marked."""
    return _WRITES in node.meta.get("custom", ())
