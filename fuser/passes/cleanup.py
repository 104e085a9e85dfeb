"""Spell sizes and numbers so that more loops can fuse, and more kernels can be shared."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from fuser.graph.ir import Graph, Value
from fuser.graph.primitives import dtypes
from fuser.kernel.attention.hiding import HIGHEST_FILL
from fuser.symbolic import sizes


def unify_sizes(graph: Graph) -> None:
    """Where sizes must be equal, use one expression for them, so that loops over either can fuse.

    The run-time checks that they are equal keep the old expressions. So each input also keeps its declared shape,
    from which the program learns the old symbols.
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
    """Make the user's float constants, such as the 0.1 in `x * 0.1`, arguments of their kernels.

    Dynamo compiles again when such a float changes, and the new graph then finds its kernels already built.
    A `full` with the attribute `own` holds a number that differs from layer to layer, such as a random op's offset.
    It becomes an argument too, so that those layers share a kernel.
    """
    symbols: dict[float, Any] = {}
    for node in graph.nodes:
        if node.op == "full" and "own" in node.attrs:
            node.attrs = {"value": symbols.setdefault(node.attrs["value"], sizes.symbol(f"own {len(symbols):06}"))}
        elif node.op == "full" and isinstance(value := node.attrs["value"], float) and 0 < abs(value) < math.inf:
            if value <= HIGHEST_FILL:  # Attention must see that this hides a score.
                continue
            given = (dtypes.convert(each, node.output.dtype) for each in node.origin.floats)
            if value in given:
                node.attrs = {"value": symbols.setdefault(value, sizes.float_symbol(f"float {len(symbols):06}"))}
    graph.floats = {symbol: value for value, symbol in symbols.items()}
