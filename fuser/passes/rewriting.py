"""What the passes that add nodes share."""

from __future__ import annotations

from collections.abc import Mapping

import sympy
import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, Node, Value
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

Examples = Mapping[sympy.Symbol, Scalar]


class Rewriter(Emitter):
    """Builds a new list of nodes for a graph. A pass goes through the old list, and keeps or replaces each node."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(torch.device("cpu"))
        self.graph.facts = graph.facts

    def keep(self, node: Node) -> None:
        self.graph.nodes.append(node)

    def redefine(self, old: Value, new: Value) -> None:
        """Let the node that has just made `new` make `old` instead, so that the users of `old` need no change."""
        node = self.graph.nodes[-1]
        assert node is new.node
        node.outputs, old.node = (old,), node
        self._existing = {key: old if value is new else value for key, value in self._existing.items()}


def likely(size: Size, examples: Examples) -> int:
    """A guess at a size, to choose between two ways that are both right: its value in the traced call, if any."""
    return sizes.typical(sizes.substitute(size, examples))
