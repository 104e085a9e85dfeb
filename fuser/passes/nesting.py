"""Sum in two steps where a neighbour sums over some of the same axes, so that both first steps can share a kernel.

For example, a norm with a scale for each sample has two gradients: its weight's is a sum over samples and tokens, and
that scale's is a sum over tokens. The first becomes a sum over tokens, and then a small one over samples.
"""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import product, typical

NEIGHBOURS = 6  # how many reductions before and after a sum are looked at
LEAST_SHRINKING = 32  # The first step must shrink the data by this factor, so that the second costs next to nothing.


def nest_sums(graph: Graph) -> None:
    reductions = [node for node in graph.nodes if node.op == "reduce"]
    first_steps = {}
    for position, node in enumerate(reductions):
        (operand,), axes = node.inputs, node.attrs["axes"]
        if node.attrs["kind"] != "sum" or operand.rank - 1 in axes:
            continue
        near = reductions[max(position - NEIGHBOURS, 0) : position + NEIGHBOURS + 1]
        for inner in (other.attrs["axes"] for other in near if other.inputs[0].shape == operand.shape):
            if set(inner) < set(axes) and typical(product(operand.shape[axis] for axis in inner)) >= LEAST_SHRINKING:
                first_steps[node] = inner
    nodes = []
    for node in graph.nodes:
        nodes += _split(node, first_steps[node]) if node in first_steps else [node]
    graph.nodes = nodes


def _split(node: Node, inner: tuple[int, ...]) -> list[Node]:
    """A sum over the `inner` axes, and then `node` over the rest of its own."""
    (operand,) = node.inputs
    kept = [axis for axis in range(operand.rank) if axis not in inner]
    partial = Value(operand.dtype, ShapeOrData(tuple(operand.shape[axis] for axis in kept)), operand.device)
    partial.node = Node("reduce", node.inputs, {**node.attrs, "axes": inner}, (partial,), node.origin)
    rest = tuple(kept.index(axis) for axis in node.attrs["axes"] if axis not in inner)
    node.inputs, node.attrs = (partial,), {**node.attrs, "axes": rest}
    return [partial.node, node]
