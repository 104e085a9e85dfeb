"""Take a sink's column back out of the scores.

A sink is a learned score that is joined to each row before the softmax, and sliced off after it:

    weights = cat([scores, sink], -1).softmax(-1)[..., :-1]

The ops between are done for each piece apart, and a row's maximum or sum combines those of its pieces. The scores then
keep their own shape all the way, and the sink is just a number for each row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

from fuser.graph.emitter import replaced
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.passes.attention.places import is_pointwise
from fuser.passes.rewriting import Rewriter
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape, Size

MOST_COLUMNS = 16  # of a piece that is not the scores


def split_off_sinks(graph: Graph, scores: Collection[Value]) -> bool:
    """Returns whether there were any. The ops on whole rows stay, for any other reader, and are otherwise dead."""
    if not any(_joins_a_sink(node, scores) for node in graph.nodes):
        return False
    splitter = _Splitter(graph)
    for node in graph.nodes:
        splitter.origin = node.origin
        if _joins_a_sink(node, scores):
            splitter.pieces[node.output] = node.inputs
        elif source := next((operand for operand in node.inputs if operand in splitter.pieces), None):
            splitter.split(node, splitter.pieces[source])
        splitter.keep(node)
    graph.nodes = splitter.graph.nodes
    return True


def _joins_a_sink(node: Node, scores: Collection[Value]) -> bool:
    """In backward, the same joins zeros to the weights' gradient."""
    if node.op != "concat" or node.attrs["axis"] != node.output.rank - 1:
        return False
    others = [piece.shape[-1] for piece in node.inputs if piece not in scores]
    return len(others) == len(node.inputs) - 1 and all(isinstance(n, int) and n <= MOST_COLUMNS for n in others)


def _starts(pieces: Sequence[Value]) -> list[Size]:
    return list(itertools.accumulate((piece.shape[-1] for piece in pieces), sizes.add, initial=0))


class _Splitter(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.pieces: dict[Value, Sequence[Value]] = {}

    def split(self, node: Node, like: Sequence[Value]) -> None:
        last = like[0].rank - 1
        if is_pointwise(node):
            operands = zip(*(self.pieces_of(operand, like) for operand in node.inputs))
            dtype = node.output.dtype
            self.pieces[node.output] = [self.pure(node.op, its, its[0].shape, dtype, **node.attrs) for its in operands]
        elif node.op == "reshape" and node.output.shape == node.inputs[0].shape:
            self.pieces[node.output] = like
        elif node.op == "reduce" and node.attrs["axes"] == (last,):
            results = [self.reduce(node.attrs["kind"], piece, [last]) for piece in like]
            combine = functools.partial(self.apply, REDUCTIONS[node.attrs["kind"]].combine)
            node.op, node.inputs, node.attrs = "reshape", (functools.reduce(combine, results),), {}
        elif node.op == "slice" and (node.attrs["axis"], node.attrs["step"]) == (last, 1):
            for start, piece in zip(_starts(like), like):
                if self.facts.equal(start, node.attrs["start"]) and self.facts.equal(
                    piece.shape[-1], node.output.shape[-1]
                ):
                    node.op, node.inputs, node.attrs = "reshape", (self.relabel(piece, node.output.shape),), {}
                    return

    def pieces_of(self, value: Value, like: Sequence[Value]) -> Sequence[Value]:
        if value in self.pieces and _starts(self.pieces[value]) == _starts(like):
            return [self.relabel(piece, other.shape) for piece, other in zip(self.pieces[value], like)]
        return [self.piece_of(value, start, piece.shape) for start, piece in zip(_starts(like), like)]

    def piece_of(self, value: Value, start: Size, shape: Shape) -> Value:
        """What is the same along a row stays plainly so."""
        if value.node and value.op == "broadcast" and value.node.attrs["steps"][-1] == 0:
            source, steps = value.node.inputs[0], value.node.attrs["steps"]
            return self.pure("broadcast", [source], shape, steps=replaced(steps, len(steps) - 1, int(shape[-1] == 1)))
        return self.relabel(self.slice(value, value.rank - 1, start, shape[-1]), shape)
