"""Reduce a product's result as it is computed, as in `(x @ w).amax(-1)`: attention with no second product."""

from __future__ import annotations

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, Value
from fuser.passes.attention.places import axes_of
from fuser.passes.attention.scores import Scores, Side


def dimensions_along(side: Side, node: Node, scores: Scores) -> list[int]:
    """Those of a reduction's dimensions that make up the side. There are none unless it takes all of that."""
    at = scores.at(node.inputs[0])
    own = [dim for dim in node.attrs["axes"] if at[dim].axes and at[dim].axes <= scores.axes(side)]
    return own if set(axes_of(at[dim] for dim in own)) == scores.axes(side) else []


def side_first(b: Emitter, node: Node, dims: list[int]) -> Value:
    """The same reduction in two steps, of which a walk can do the first, over `dims`. A walk keeps no minimum."""
    (operand,), kind = node.inputs, node.attrs["kind"]
    first = b.neg(b.reduce("max", b.neg(operand), dims, True)) if kind == "min" else b.reduce(kind, operand, dims, True)
    return b.reshape(b.reduce(kind, first, node.attrs["axes"]), node.output.shape)


def side_that_serves_all(scores: Scores, nodes: list[Node]) -> Side | None:
    """If the scores are only reduced, and one walk can do all of that. `nodes` are those from the product on."""
    exits = {each.node for each in scores.exits}
    if not all(n.op == "reduce" and n.attrs["kind"] != "prod" and n.output.dtype.is_floating_point for n in exits):
        return None
    extremes = [node for node in exits if node.attrs["kind"] != "sum"]
    is_a_softmax = len(exits) == 2 and any(
        each.side and each.node.attrs["kind"] == "sum" and _is_an_exponential(each.operand) for each in scores.exits
    )
    waiting: set[Value] = set()
    for node in nodes:
        if node in exits and not waiting.isdisjoint(node.inputs) and not (is_a_softmax and extremes):
            return None
        waiting.update(node.outputs if node in exits or not waiting.isdisjoint(node.inputs) else ())
    serving = (side for side in (Side.COLUMNS, Side.ROWS) if all(dimensions_along(side, n, scores) for n in exits))
    return next(serving, None) if len(extremes) < 2 else None


def _is_an_exponential(value: Value) -> bool:
    while value.node and value.op in ("cast", "narrow"):
        value = value.node.inputs[0]
    return value.op in ("exp", "exp_nonpositive")
