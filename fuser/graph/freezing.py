"""Weights that are the same at every call. `fuser.runtime.python.freezing` computes once what depends on them alone."""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value
from fuser.symbolic import sizes


def is_frozen(graph: Graph, value: Value) -> bool:
    """Whether kernels compute it from frozen inputs alone. `graph.frozen` starts with those, and keeps the answers."""
    known, pending = graph.frozen, [value]
    if not known:
        return False
    while pending:
        node = pending[-1].node
        if pending[-1] in known or node is None or node.op in ("call", "assign") or _has_symbols(graph, node):
            known.setdefault(pending.pop(), False)
        elif missing := [each for each in node.inputs if each not in known]:
            pending += missing
        else:
            known[pending.pop()] = all(known[each] for each in node.inputs)
    return known.get(value, False)


def _has_symbols(graph: Graph, node: Node) -> bool:
    """Other than those that stand for constants."""
    numbers = filter(sizes.is_symbolic, (*(size for each in node.outputs for size in each.shape), *node.attrs.values()))
    return any(number not in graph.floats for number in numbers)
