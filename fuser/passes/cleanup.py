"""Passes that keep a graph's meaning. Each changes the graph in place."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from fuser.graph.ir import Graph, Value
from fuser.graph.primitives import dtypes
from fuser.symbolic import sizes


def unify_sizes(graph: Graph) -> None:
    """Where sizes must be equal, use one expression for them, so that loops over either can fuse.

    The conditions that make them equal keep the old expressions, and so the inputs must still bind those.
    """
    if not (solved := dict(graph.facts.solved)):
        return
    tensors = [each.value for each in graph.inputs if isinstance(each.value, Value)]
    graph.inputs = [
        replace(each, declared=each.value.shape) if isinstance(each.value, Value) else each for each in graph.inputs
    ]
    for node in graph.nodes:
        tensors += node.outputs
        if node.op not in ("require", "call"):
            node.attrs = dict(zip(node.attrs, sizes.substitute(tuple(node.attrs.values()), solved)))
    for value in tensors:
        value.sizes = value.sizes.substitute(solved)
        value.strides = sizes.substitute(value.strides, solved)


def pass_floats_as_arguments(graph: Graph) -> None:
    """Dynamo takes a float for a constant until it changes, and in some ops always. One kernel serves either way.

    A number that is one op's `own` is passed too, so that layers which differ only in those share a kernel.
    """
    symbols: dict[float, Any] = {}
    for node in graph.nodes:
        if node.op == "full" and "own" in node.attrs:
            node.attrs = {"value": symbols.setdefault(node.attrs["value"], sizes.symbol(f"own {len(symbols):06}"))}
        elif node.op == "full" and isinstance(value := node.attrs["value"], float) and 0 < abs(value) < math.inf:
            given = (dtypes.convert(each, node.output.dtype) for each in node.origin.floats)
            if value in given:
                node.attrs = {"value": symbols.setdefault(value, sizes.float_symbol(f"float {len(symbols):06}"))}
    graph.floats = {symbol: value for value, symbol in symbols.items()}
