"""Sum the gradient of something that the scores read, such as a bias, without writing the scores' own gradient.

Autograd sums that gradient over whatever the bias was broadcast along. If the bias came from a table, it then adds up
the layers that share it, and scatters the total to the table. A kernel can do two things as it walks: sum along its
side, and add each element to some place. So each such sum becomes one of those.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from fuser.graph.ir import Graph, Node, Phase, Value
from fuser.graph.routes import Step
from fuser.graph.uses import Users
from fuser.passes.attention.places import keeps_elements
from fuser.passes.attention.reductions import dimensions_along, side_first
from fuser.passes.attention.scores import Exit, Scores, Side
from fuser.passes.rewriting import Examples, Rewriter, likely

# A sum over so many matrices, of at most so many elements, is worth keeping before a table's scatter. It is small, as a
# vision model's windows are, and adding to it is cheaper than a scatter.
MANY_MATRICES, SMALL_MATRIX = 8, 1 << 16


class _Term(NamedTuple):
    scores: Value
    steps: tuple[Step, ...]  # from one of its elements to where that is added


class BiasGradients:
    """`before` and `after` collect the new nodes, by the node that they are to stand beside."""

    def __init__(self, graph: Graph, users: Users, examples: Examples) -> None:
        self.graph, self.users, self.examples = graph, users, examples
        self.before: dict[Node, list[Node]] = {}
        self.after: dict[Node, list[Node]] = {}

    def rewrite(self, nodes: Collection[Node], found: Mapping[Value, Scores]) -> None:
        """`found` has each value that is among some attention's scores."""
        late = [node for node in nodes if node.origin.phase is Phase.BACKWARD]
        for node in (node for node in late if node.op == "scatter" and node.attrs["combine"] == "sum"):
            self.scatter_each_term(node, found)
        for node in (node for node in late if node.op == "reduce" and node.inputs[0] in found):
            scores = found[node.inputs[0]]
            if (
                node.attrs["kind"] == "sum"
                and Exit(node, 0, None) in scores.exits
                and node.output.dtype.is_floating_point
            ):
                self.sum_in_the_walk(node, scores)

    def rewriter(self, node: Node) -> Rewriter:
        b = Rewriter(self.graph)
        b.origin = node.origin
        return b

    def become(self, node: Node, value: Value, b: Rewriter) -> None:
        self.before[node], node.op, node.inputs, node.attrs = b.graph.nodes, "reshape", (value,), {}

    def scatter_each_term(self, scatter: Node, found: Collection[Value]) -> None:
        """Each term gets a table of its own, right where it is computed, so that no layer waits for another."""
        table, *indices, source = scatter.inputs
        terms = list(self.terms_of(source, (), found))
        if source in found or not all(term.scores in found for term in terms):
            return
        tables = []
        for scores, steps in terms:
            b, route = self.rewriter(scatter), steps + scatter.attrs["route"]
            operands = b.full(table.shape, 0, table.dtype, table.device), *indices, b.cast(scores, table.dtype)
            tables.append(b.pure("scatter", operands, table.shape, route=route, combine="sum"))
            assert scores.node is not None
            self.after.setdefault(scores.node, []).extend(b.graph.nodes)
        b, is_empty = self.rewriter(scatter), table.node and table.op == "full" and table.node.attrs["value"] == 0
        self.become(scatter, functools.reduce(b.add, tables if is_empty else [table, *tables]), b)

    def terms_of(self, value: Value, steps: tuple[Step, ...], found: Collection[Value]) -> Iterator[_Term]:
        pending = [_Term(value, steps)]
        while pending:
            value, steps = term = pending.pop()
            node = value.node
            if node is None or value in found or len(self.users.get(value, ())) != 1:
                yield term
            elif node.op in ("add", "cast", "narrow") and all(each.dtype.is_floating_point for each in node.inputs):
                pending += (_Term(operand, steps) for operand in node.inputs)
            elif keeps_elements(node):
                pending.append(_Term(node.inputs[0], (_backwards(node), *steps)))
            elif node.op == "reduce" and node.attrs["kind"] == "sum" and not self.is_worth_keeping(node):
                pending.append(_Term(node.inputs[0], (*_steps_of_sum(node), *steps)))
            else:
                yield term

    def is_worth_keeping(self, total: Node) -> bool:
        terms, results = (likely(each.numel, self.examples) for each in (total.inputs[0], total.output))
        return terms >= MANY_MATRICES * results and results <= SMALL_MATRIX

    def sum_in_the_walk(self, node: Node, scores: Scores) -> None:
        (operand,), b = node.inputs, self.rewriter(node)
        if dims := dimensions_along(Side.COLUMNS, node, scores) or dimensions_along(Side.ROWS, node, scores):
            return self.become(node, side_first(b, node, dims), b)
        if operand.device.type == "cpu" or not torch.are_deterministic_algorithms_enabled():  # A GPU adds in any order.
            zeros = b.full(node.output.shape, 0, operand.dtype, operand.device)
            self.become(
                node, b.pure("scatter", [zeros, operand], zeros.shape, route=_steps_of_sum(node), combine="sum"), b
            )


def _backwards(node: Node) -> Step:
    """The step from an element of a movement's operand to its place in the result."""
    attrs = dict(node.attrs)
    if node.op == "permute":
        attrs["axes"] = tuple(map(attrs["axes"].index, range(node.output.rank)))
    return node.op, node.inputs[0].shape, node.output.shape, tuple(attrs.items())


def _steps_of_sum(node: Node) -> tuple[Step, ...]:
    shape, dims = node.inputs[0].shape, node.attrs["axes"]
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    steps = tuple(int(dim not in dims) for dim in range(len(shape)))
    return ("broadcast", shape, kept, (("steps", steps),)), ("reshape", kept, node.output.shape, ())
