"""A graph that computes results and their gradients together, and which half each of its nodes may lie in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from fuser.graph.ir import Graph, Node, Phase, Value, leaves
from fuser.graph.uses import has_effect, read_operands


@dataclass
class Joint:
    graph: Graph
    primals: int  # The inputs after these are the results' gradients.
    results: int  # The outputs after these are the primals' gradients.
    changing: set[Value] = field(default_factory=set)  # inputs that may be overwritten before backward runs
    kept: set[Value] = field(default_factory=set)  # values that the user asked not to recompute
    watched: list[Value] = field(default_factory=list)  # inputs and results that eager saves, and so checks for changes
    sums: dict[Value, tuple[Value, ...]] = field(default_factory=dict)  # autograd's sums of gradients, and terms
    totals: dict[int, Value] = field(default_factory=dict)  # by a result's position: its gradient from all of its uses

    @contextmanager
    def keeping_sums(self) -> Iterator[None]:
        """Around a pass that may give a sum other terms, or find that one of them is 0."""
        added = [total for total, terms in self.sums.items() if total.node and total.node.inputs == terms]
        yield
        for total in added:
            del self.sums[total]
            self.sums |= {total: total.node.inputs} if total.node and total.op == "add" else {}

    def _needed(self, outputs: Iterable[object], backward: bool) -> set[Node]:
        """The nodes that lead to `outputs`, or to an effect that belongs to this half."""
        needed = {leaf.node for leaf in leaves(outputs) if isinstance(leaf, Value) and leaf.node}
        for node in reversed(self.graph.nodes):
            if node in needed or (has_effect(node) and (node in self.late) == backward):
                needed.update([node], (value.node for value in node.inputs if value.node))
        return needed

    @cached_property
    def late(self) -> set[Node]:
        """The nodes that only backward can run."""
        tangents = {each.value for each in self.graph.inputs[self.primals :]}
        late: set[Node] = set()
        for node in self.graph.nodes:
            if node.origin.phase is Phase.BACKWARD or any(
                each in tangents or each.node in late for each in node.inputs
            ):
                late.add(node)
        # Forward's writes to its inputs are traced after backward, so they may use a pure op that backward made first.
        pending = [node for node in self.graph.nodes if node.op == "assign" and node.origin.phase is not Phase.BACKWARD]
        while pending:
            late.discard(node := pending.pop())
            pending += (value.node for value in node.inputs if value.node in late)
        return late

    @cached_property
    def forward(self) -> set[Node]:
        """The nodes that forward runs whatever is saved."""
        return self._needed(self.graph.outputs[: self.results], backward=False)

    @cached_property
    def backward(self) -> list[Node]:
        """The nodes that backward runs whatever is saved, in order."""
        needed = self._needed(self.graph.outputs[self.results :], backward=True)
        return [node for node in self.graph.nodes if node in needed and node in self.late]

    @cached_property
    def wanted(self) -> list[Value]:
        """What backward takes from forward, whether saved or computed again."""
        operands = (value for node in self.backward for value in read_operands(node))
        given = {each.value for each in self.graph.inputs[self.primals :]}
        found = dict.fromkeys([*operands, *leaves(self.graph.outputs[self.results :])])
        return [each for each in found if isinstance(each, Value) and each.node not in self.late and each not in given]
