"""Decide which products make attention's scores, and mark them. A marked product is never stored, nor saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from fuser.graph.ir import Graph, Node, Phase, Value
from fuser.graph.primitives.movement import MOVEMENT
from fuser.graph.uses import Users, live_nodes, users_of
from fuser.kernel.axes import MOST_PRODUCTS
from fuser.passes.attention.biases import BiasGradients
from fuser.passes.attention.lifting import Lifting, can_lift
from fuser.passes.attention.places import is_pointwise, keeps_elements
from fuser.passes.attention.reductions import dimensions_along, side_first, side_that_serves_all
from fuser.passes.attention.roundings import drop_roundings
from fuser.passes.attention.scores import Exit, Misplaced, Scores, computed_from, is_marked
from fuser.passes.attention.shifts import drop_gradients_of_shifts
from fuser.passes.attention.sinks import split_off_sinks
from fuser.passes.attention.softmax import SoftmaxRewriter
from fuser.passes.rewriting import Examples, Rewriter, likely

# Of a head. Each tile of the result's columns computes the scores again, so wider ones would cost more than they save.
WIDEST = 512
# With no softmax, two products in a row may as well be a network's layers, which are better left as they are.
WIDEST_WITHOUT_SOFTMAX = 128
MOST_VALUES = 400  # among one attention's scores, forward and backward
LEAST_REDUCED = 32  # rows and columns of a product that is reduced as it is computed
STORED = "; attention's scores are stored, since "
REASON = "it is part of attention, whose scores then need no memory"


def derive_attention(graph: Graph, examples: Examples) -> None:
    """It must run before dead nodes are removed, and on a joint graph before that is split."""
    if not any(can_lift(node) or (node.op == "contract" and not is_marked(node)) for node in graph.nodes):
        return
    drop_gradients_of_shifts(graph)
    lifting, deriver = Lifting(graph), _Deriver(graph, examples)
    if split_off_sinks(graph, deriver.candidates):
        deriver = _Deriver(graph, examples)
    for first in [node for node in deriver.nodes if node in deriver.products and not _is_late(node)]:
        if first in deriver.products and deriver.looks_like_attention(first):
            deriver.derive(first)
        elif first in deriver.products and first not in lifting.lifted and deriver.is_only_reduced(first):
            deriver.derive_reductions(first)
    biases = BiasGradients(graph, deriver.users, examples)
    biases.rewrite(deriver.nodes, deriver.found)
    before, after = deriver.before | biases.before, biases.after
    graph.nodes = [each for node in graph.nodes for each in (*before.get(node, ()), node, *after.get(node, ()))]
    graph.nodes = _in_order(graph.nodes) if after else graph.nodes
    lifting.undo(deriver.taken, deriver.notes)


def _in_order(nodes: list[Node]) -> list[Node]:
    """Each node after those that make its operands, which are brought forward where they must be."""
    placed: dict[Node | None, None] = {None: None}
    for pending in ([node] for node in nodes):
        while pending:
            if missing := [each.node for each in pending[-1].inputs if each.node and each.node not in placed]:
                pending += missing
            else:
                placed[pending.pop()] = None
    return list(filter(None, placed))


def _is_late(node: Node) -> bool:
    return node.origin.phase is Phase.BACKWARD


class _Deriver:
    def __init__(self, graph: Graph, examples: Examples) -> None:
        self.graph, self.examples, self.nodes = graph, examples, live_nodes(graph)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.users = users_of(replace(graph, nodes=self.nodes))
        self.forward_users = users_of(replace(graph, nodes=[node for node in self.nodes if not _is_late(node)]))
        self.products = set(filter(self.may_make_scores, self.nodes))  # that are not yet part of any attention
        self.candidates = computed_from(self.products, self.nodes)
        self.found: dict[Value, Scores] = {}
        self.taken: set[Node] = set()
        self.before: dict[Node, list[Node]] = {}
        self.notes: dict[Node, str] = {}

    def may_make_scores(self, node: Node) -> bool:
        if node.op != "contract" or is_marked(node):
            return False
        left = node.inputs[0]
        is_float = left.dtype.is_floating_point and left.dtype.itemsize > 1
        return is_float and left.shape[-1] != 1 and likely(left.shape[-1], self.examples) <= WIDEST

    def looks_like_attention(self, first: Node) -> bool:
        """A quick look at what forward does with the product."""
        uses = dict.fromkeys(_uses_of(first.output, self.forward_users))
        seconds = [node for node in uses if node.op == "contract"]
        if not seconds:
            return False
        widths = (node.output.shape[-1 if node.inputs[0].node in (first, *uses) else -2] for node in seconds)
        depth, width = likely(first.inputs[0].shape[-1], self.examples), min(likely(w, self.examples) for w in widths)
        if {"exp", "exp_nonpositive"} & {node.op for node in uses} and any(node.op == "reduce" for node in uses):
            return width <= WIDEST
        *batch, rows, columns = first.output.shape
        is_long = likely(columns, self.examples) >= max(depth, width)
        return bool(batch or rows == columns) and is_long and max(depth, width) <= WIDEST_WITHOUT_SOFTMAX

    def scores_of(self, first: Node) -> Scores | None:
        """A further product that does not fit the tiles is left out, and is then read from memory like a bias."""
        while True:
            try:
                return Scores(first, self.candidates, self.users, self.graph.facts)
            except Misplaced as misplaced:
                if misplaced.node is first or misplaced.node not in self.products:
                    return None
                self.products.remove(misplaced.node)
                self.candidates = computed_from(self.products, self.nodes)

    def derive(self, first: Node) -> None:
        if (scores := self.scores_of(first)) is None:
            return self.note(first, "they are needed in two arrangements at once")
        forward = [each for each in scores.exits if not _is_late(each.node)]
        if other := next((each.node for each in forward if each.side is None), None):
            return self.note(first, _described(other))
        if _meet_their_maximum(scores):
            return self.note(first, "they are compared with their maximum, as for its gradient")
        if len(scores.products) > MOST_PRODUCTS or len(scores.values) > MOST_VALUES:
            return self.note(first, "the kernel would be too large")
        if not self.taken.isdisjoint(scores.products) or any(each.node in scores.products for each in scores.exits):
            return self.note(first, "one of their products also multiplies scores")
        seconds: list[Exit] = [each for each in scores.exits if each.node.op == "contract" and each.side]
        self.take(scores, [each.node for each in seconds])
        drop_roundings(scores)
        for node in (*scores.products, *(each.node for each in seconds)):
            if "attention" not in node.origin.op:  # The rule for such an op has given a reason of its own.
                node.origin = node.origin._replace(reason=REASON)
        side = min((each for each in seconds if each in forward), key=lambda each: self.position[each.node]).side
        assert side is not None
        late = {each.node for each in scores.exits if _is_late(each.node)}
        self.before |= SoftmaxRewriter(self.graph, scores, side, self.forward_users).rewrite(late, self.position)

    def is_only_reduced(self, first: Node) -> bool:
        """With gradients it is left alone, since backward would compute it twice more to save writing it once."""
        uses = (node for node in _uses_of(first.output, self.users) if not (is_pointwise(node) or keeps_elements(node)))
        is_large = min(likely(size, self.examples) for size in first.output.shape[-2:]) >= LEAST_REDUCED
        return is_large and all(node.op == "reduce" and not _is_late(node) for node in uses)

    def derive_reductions(self, first: Node) -> None:
        if (scores := self.scores_of(first)) is None or scores.products != [first]:
            return
        span = self.nodes[self.position[first] : max(self.position[each.node] for each in scores.exits) + 1]
        if (side := side_that_serves_all(scores, span)) is None:
            return
        self.take(scores, [])
        self.before |= SoftmaxRewriter(self.graph, scores, side, self.forward_users).rewrite(set(), self.position)
        for node in (each.node for each in scores.exits if each.side is None):
            (b := Rewriter(self.graph)).origin = node.origin
            value = side_first(b, node, dimensions_along(side, node, scores))
            self.before[node], node.op, node.inputs, node.attrs = b.graph.nodes, "reshape", (value,), {}

    def take(self, scores: Scores, seconds: list[Node]) -> None:
        self.taken.update(scores.products, seconds)
        self.products -= self.taken
        self.found |= dict.fromkeys(scores.values, scores)
        for node in scores.products:
            node.attrs = {**node.attrs, "scores": True}

    def note(self, first: Node, reason: str) -> None:
        """A joint graph's forward half comes here a second time."""
        if STORED not in first.origin.reason:
            self.notes[first] = f"{STORED}{reason}"
            first.origin = first.origin._replace(reason=first.origin.reason + self.notes[first])


def _meet_their_maximum(scores: Scores) -> bool:
    """`scores == scores.amax()` could be false everywhere, if two kernels summed the product in different orders."""
    maxima = {each.node.output for each in scores.exits if each.side and each.node.attrs.get("kind") == "max"}
    for truth in (value for value in scores.values if value.dtype == torch.bool):
        for operand in truth.node.inputs if truth.node else ():
            while operand.node and operand.op in (*MOVEMENT, "cast", "narrow"):
                operand = operand.node.inputs[0]
            if operand in maxima:
                return True
    return False


def _described(reader: Node) -> str:
    what = (
        "they are a result, or an unfused op reads them" if reader.op == "store" else f"{reader.origin.op} reads them"
    )
    return f"{what}, at {reader.origin.line}" if reader.origin.line else what


def _uses_of(value: Value, users: Users) -> Iterator[Node]:
    """The nodes that compute from it element by element, and those that read what they compute."""
    found: set[Node] = set()
    pending = [value]
    while pending and len(found) < MOST_VALUES:
        for user in (user for user in users.get(pending.pop(), ()) if user not in found):
            found.add(user)
            yield user
            pending += [user.output] if is_pointwise(user) or keeps_elements(user) else []
