"""Recompute forward's values from those that it saved, for higher derivatives to start from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.uses import has_effect
from fuser.graph.views import dense_strides
from fuser.passes.partition.halves import Copier, Halves, mentioned


@dataclass(frozen=True)
class Recall:
    graph: Graph  # It takes what forward saved, and has an output for each name.
    names: Sequence[str]

    def answering(self, names: Iterable[str]) -> Graph:
        """A new graph, which returns these values as buffers."""
        by_name, b = dict(zip(self.names, self.graph.outputs)), Emitter(torch.device("cpu"))
        b.graph = graph = _copied(self.graph, {}, [by_name[name] for name in names])
        for position, value in enumerate(graph.outputs):
            if value.node and not value.is_buffer:
                b.origin = value.node.origin
                graph.outputs[position] = b.store(value, dense_strides(value))
        return graph

    def computed_from(self, positions: Iterable[int]) -> set[str]:
        """The names of the values that need any of these saved ones."""
        found: set[Any] = {getattr(self.graph.inputs[position], "value", None) for position in positions}
        for node in self.graph.nodes:
            found.update(() if found.isdisjoint(node.inputs) else node.outputs)
        return {name for name, value in zip(self.names, self.graph.outputs) if value in found}


def recall_of(halves: Halves, named: Iterable[tuple[str, Value, bool]]) -> Recall:
    """`named` are forward's values, each with whether eager's backward reads it.

    It keeps those that are saved, and those that eager reads and that kernels can compute from the saved ones.
    """
    inputs = halves.backward.inputs[: len(halves.symbols) + len(halves.tensors) + len(halves.objects)]
    known, found = _Computable(halves), dict[str, Value]()
    for name, value, is_read in named:
        if value in halves.given or (is_read and name not in found and value in known):
            found[name] = value
    graph = replace(halves.backward, inputs=inputs, constants=halves.forward.constants)
    return Recall(_copied(graph, halves.given, list(found.values())), list(found))


class _Computable:
    def __init__(self, halves: Halves) -> None:
        self.symbols = set(halves.symbols)
        self.answers: dict[object, bool] = dict.fromkeys((*halves.given, *halves.forward.constants), True)

    def __contains__(self, value: Value) -> bool:
        pending = [value]
        while pending:
            if (last := pending[-1]) in self.answers:
                pending.pop()
            elif not (node := last.node) or node.op == "call" or has_effect(node):
                self.answers[last] = False
            elif open_ := [each for each in node.inputs if each not in self.answers]:
                pending += open_
            else:
                self.answers[last] = all(self.answers[each] for each in node.inputs) and self.knows_sizes(node)
        return self.answers[value]

    def knows_sizes(self, node: Node) -> bool:
        return mentioned([node.attrs, node.outputs]).keys() <= self.symbols


def _copied(graph: Graph, standing_for: Mapping[Value, Value], outputs: Sequence[Value]) -> Graph:
    """What `outputs` need, back to the values that the graph's inputs stand for. Passes change a graph in place."""
    tensors: dict[Any, Any] = {key: constant for key, constant in graph.constants.items() if isinstance(key, Value)}
    copier = Copier(replace(graph, constants=tensors), {}, {})
    inputs = [replace(each, value=copier.value(each.value)) for each in graph.inputs]
    copier.copies |= {value: copier.copies[given] for value, given in standing_for.items()}
    made = [copier.value(value) for value in outputs]
    return Graph(inputs, copier.constants, copier.nodes, made, graph.facts)
