"""Make the forward and the backward graph, once it is known what passes between them.

Forward keeps the joint graph's own nodes. Backward has copies, with each recomputed node just before its first use.
An input that may change is never saved, nor recomputed from: a copy of it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, GraphInput, Node, Opaque, Origin, Value, leaves, map_leaves
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.uses import remove_dead_nodes
from fuser.graph.views import dense_strides
from fuser.passes.partition.cut import choose_saved
from fuser.passes.partition.joint import Joint
from fuser.passes.prices import Prices
from fuser.symbolic import sizes


@dataclass(frozen=True)
class Halves:
    """Forward returns its results, then `tensors`, `objects` and `symbols`.

    Backward takes `symbols`, `tensors` and `objects`, and then the results' gradients. That is AOTAutograd's order.
    """

    forward: Graph
    backward: Graph
    tensors: list[Value]
    objects: list[Opaque]
    symbols: list[sympy.Symbol]
    sums: dict[Value, tuple[Value, ...]]  # These two are as in `Joint`, but hold backward's copies of the values.
    totals: dict[int, Value]
    given: dict[Value, Value]  # for each of forward's values that is saved, backward's input

    @property
    def results(self) -> int:
        return len(self.forward.outputs) - len(self.tensors) - len(self.objects) - len(self.symbols)


def partition(joint: Joint, prices: Prices) -> Halves:
    """The joint graph cannot be used afterwards, since forward takes over its nodes."""
    graph, saver = joint.graph, _Saver(joint)
    buffers = {value: saver.buffer_for(value) for value in choose_saved(joint, prices)}
    targets = [node.inputs[0].memory for node in joint.backward if node.op == "assign"]
    tensors = list(dict.fromkeys([*buffers.values(), *targets, *joint.watched]))

    given = {buffer: replace(buffer, node=None, base=None) for buffer in tensors}
    copier = Copier(graph, {**given, **{value: given[buffer] for value, buffer in buffers.items()}}, given)
    tangents = [replace(each, value=copier.value(each.value), offset=0) for each in graph.inputs[joint.primals :]]
    for node in joint.backward:
        copier.add(node)
    gradients = map_leaves(copier.value, graph.outputs[joint.results :])

    primals, results = graph.inputs[: joint.primals], graph.outputs[: joint.results]
    forward = replace(graph, inputs=primals, nodes=saver.graph.nodes, outputs=[*results, *tensors])
    remove_dead_nodes(forward)
    made = [each for node in forward.nodes if node.op == "call" for each in (*node.outputs, *node.attrs["others"])]
    known = mentioned([[(each.value, each.offset) for each in primals], made])
    taken = [*given.values(), *(each.value for each in tangents), *gradients]
    shared = known.keys() & mentioned([taken, [(node.attrs, node.outputs) for node in copier.nodes]])
    objects = [each for each in known if each in shared and isinstance(each, Opaque)]
    symbols = sorted(shared.difference(objects), key=sizes.show)
    forward.outputs += [*objects, *symbols]

    inputs = [GraphInput("a saved value", each) for each in (*symbols, *given.values(), *objects)]
    backward = Graph([*inputs, *tangents], copier.constants, copier.nodes, gradients, graph.facts)
    kept = {node: it for node, it in graph.traced.items() if not isinstance(it, Value) or it in copier.copies}
    backward.traced = {node: copier.copies[it] if isinstance(it, Value) else it for node, it in kept.items()}
    copies = copier.copies
    sums = {copies[it]: tuple(copies.get(t, t) for t in terms) for it, terms in joint.sums.items() if it in copies}
    totals = {position: copies[it] for position, it in joint.totals.items() if it in copies}
    saved = {it: copy for it, copy in given.items() if it.memory not in joint.changing}
    saved |= {value: given[buffer] for value, buffer in buffers.items()}
    return Halves(forward, backward, tensors, objects, symbols, sums, totals, saved)


def mentioned(tree: Any) -> dict[Any, None]:
    """The symbols and opaque values that occur in `tree`."""
    items = list(leaves(tree))
    layouts = {(each.shape, each.strides) for each in items if isinstance(each, Value)}
    symbols = sizes.symbols_of([*layouts, *set(filter(sizes.is_symbolic, items))])
    return dict.fromkeys([*(each for each in items if isinstance(each, Opaque)), *symbols])


class _Saver(Emitter):
    """Adds to forward the stores that saving takes."""

    def __init__(self, joint: Joint) -> None:
        super().__init__(torch.device("cpu"))
        self.changing = joint.changing
        self.graph.nodes = [node for node in joint.graph.nodes if node not in joint.late]
        # Of two stores of a value the earlier is saved. The later may be a result, which the caller can overwrite.
        stores = (node for node in reversed(self.graph.nodes) if node.op == "store" and node in joint.forward)
        self.stored = {node.inputs[0]: node.output for node in stores}

    def buffer_for(self, value: Value) -> Value:
        self.origin = value.node.origin if value.node else Origin()
        if not value.is_buffer:
            return self.stored.get(value) or self.store(value, dense_strides(value))
        if value.memory not in self.changing:
            return value
        if value.dtype in SPELLINGS and value.strides is not None and value.device.type in ("cpu", "cuda"):
            return self.store(value, value.strides)
        copy = replace(value, node=None, base=None)
        add_call(self, torch.ops.aten.clone.default, [value], {}, [((), copy)], "it saves an input that may change")
        return copy


class Copier:
    """Makes backward's copies of nodes. A value that was not saved is recomputed when it is first needed."""

    def __init__(self, graph: Graph, saved: dict[Value, Value], targets: dict[Value, Value]) -> None:
        self.copies, self.targets = saved, targets
        self.nodes: list[Node] = []
        self.constants = {self._copy(key) if isinstance(key, Value) else key: it for key, it in graph.constants.items()}

    def _copy(self, value: Value) -> Value:
        self.copies[value] = replace(value, node=None, base=None)
        return self.copies[value]

    def value(self, value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        self._recompute([value])
        return self.copies.get(value) or self._copy(value)

    def _recompute(self, values: Iterable[Value]) -> None:
        pending = list(values)[::-1]
        while pending:
            node = pending[-1].node
            if node is None or pending[-1] in self.copies:
                pending.pop()
            elif missing := [each for each in node.inputs if each.node and each not in self.copies]:
                pending += missing[::-1]
            else:
                self.add(node)

    def add(self, node: Node) -> None:
        target: Sequence[Value] = [self.targets[node.inputs[0].memory]] if node.op == "assign" else []
        inputs = (*target, *map(self.value, node.inputs[len(target) :]))
        memories = {old.memory: new.memory for old, new in zip(node.inputs[::-1], inputs[::-1])}
        outputs = tuple(replace(each, base=each.base and memories[each.memory]) for each in node.outputs)
        self.nodes.append(copy := Node(node.op, inputs, node.attrs, outputs, node.origin))
        for old, new in zip(node.outputs, outputs):
            new.node = copy
            self.copies.setdefault(old, new)
