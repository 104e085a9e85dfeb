"""Sum in two steps where a neighbour sums over some of the same axes, so that both first steps can share a kernel.

A conditioned norm's gradients are such: its weight's is over the batch and the tokens, and its scale's over the tokens.
"""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import product, typical

NEIGHBOURS = 6  # reductions, on either side
LEAST_SHRINKING = 32  # by the first step, so that the second is next to nothing


def nest_sums(graph: Graph) -> None:
    reductions = [node for node in graph.nodes if node.op == "reduce"]
    first_steps = {}
    for position, node in enumerate(reductions):
        (operand,), axes = node.inputs, node.attrs["axes"]
        if node.attrs["kind"] != "sum" or operand.rank - 1 in axes:
            continue
        near = reductions[max(position - NEIGHBOURS, 0) : position + NEIGHBOURS + 1]
        for some in (each.attrs["axes"] for each in near if each.inputs[0].shape == operand.shape):
            if set(some) < set(axes) and typical(product(operand.shape[each] for each in some)) >= LEAST_SHRINKING:
                first_steps[node] = some
    graph.nodes = [
        each for node in graph.nodes for each in (_split(node, first_steps[node]) if node in first_steps else [node])
    ]


def _split(node: Node, some: tuple[int, ...]) -> list[Node]:
    (operand,) = node.inputs
    kept = [axis for axis in range(operand.rank) if axis not in some]
    partial = Value(operand.dtype, ShapeOrData(tuple(operand.shape[axis] for axis in kept)), operand.device)
    partial.node = Node("reduce", node.inputs, {**node.attrs, "axes": some}, (partial,), node.origin)
    rest = tuple(kept.index(axis) for axis in node.attrs["axes"] if axis not in some)
    node.inputs, node.attrs = (partial,), {**node.attrs, "axes": rest}
    return [partial.node, node]
