"""From the backward graph of all the results, make the one that a `Request` asks for.

A request may give the gradients of only some results, as when a graph returns a loss and logits, and only the loss is
differentiated. A value is *unused* if it depends on a missing gradient and on no given one. Eager would never compute
it. So it is left out of autograd's sums, and an input whose gradient is unused gets None. Any other reader of an unused
value gets the value that it would have if the missing gradients were zeros.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuser.graph.calls import add_call
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Graph, Node, Value, map_leaves
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.uses import remove_dead_nodes
from fuser.graph.views import dense_strides
from fuser.runtime.python.autograd.gradients import Request

_SCALING = ("mul", "div", "neg", "cast", "narrow", "checked")
_COMBINING = ("add", "sub", "select", "concat", "scatter")


@dataclass(frozen=True)
class BackwardGraph:
    graph: Graph
    gradients: Sequence[Value]  # the inputs that are the results' gradients
    sums: Mapping[Value, tuple[Value, ...]]  # the sums that autograd adds for a tensor with several uses, and terms
    totals: Mapping[int, Value] = field(default_factory=dict)  # by place in `gradients`: with the uses inside added
    parts: frozenset[int] = frozenset()  # the outputs that are parts of a subclass, and so cannot be None

    @property
    def everything(self) -> Request:
        return Request((1 << len(self.gradients)) - 1)

    def sources(self) -> dict[Any, int]:
        """For each value, a bit for each of the gradients that it comes from."""
        sources = {value: 1 << bit for bit, value in enumerate(self.gradients)}
        for node in self.graph.nodes:
            reached = functools.reduce(operator.or_, (sources.get(each, 0) for each in node.inputs), 0)
            sources |= dict.fromkeys(node.outputs, reached)
        return sources

    def sources_of_parts(self) -> dict[int, int]:
        """`sources` for the outputs in `parts`, by position."""
        sources = self.sources() if self.parts else {}
        return {i: sources.get(each, 0) for i in self.parts if isinstance(each := self.graph.outputs[i], Value)}

    def levels(self) -> tuple[tuple[int, ...], ...]:
        """Positions in `gradients`, in groups. A result is in a later group than the results that it is computed from.

        It is empty if no result is computed from another.
        """
        sources = self.sources() if self.totals else {}
        heights = [0] * len(self.gradients)
        # A result has more sources than any that is computed from it, so its own height is settled first.
        for inner, total in sorted(self.totals.items(), key=lambda item: -sources.get(item[1], 0).bit_count()):
            for bit in _bits(sources.get(total, 0) & ~(1 << inner)):
                heights[bit] = max(heights[bit], heights[inner] + 1)
        found = tuple(tuple(bit for bit, h in enumerate(heights) if h == level) for level in sorted(set(heights)))
        return found if len(found) > 1 else ()

    def answering(self, request: Request) -> Graph:
        """The graph for `request`. The given gradients are its last inputs.

        With only one gradient there is only one possible request, so the graph itself is returned and not a copy.
        """
        is_whole = [each.value for each in self.graph.inputs[-1:]] == list(self.gradients)
        return self.graph if is_whole else _Pruner(self, request).run()


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def _must_run(node: Node) -> bool:
    """It writes to memory, or tells a size that no value shows the use of."""
    return node.op == "assign" or (node.op == "call" and (bool(node.attrs["writes"]) or node.attrs["binds"]))


class _Pruner:
    """Its sets hold values of the whole graph, and `copies` has what stands for each in the new one."""

    def __init__(self, whole: BackwardGraph, request: Request) -> None:
        self.whole, self.request, self.b = whole, request, Emitter(torch.device("cpu"))
        self.used = {whole.gradients[bit] for bit in _bits(request.given)}
        self.unused = set(whole.gradients) - self.used
        self.zeros = set(self.unused)  # All the unused values, but where a custom backward adds something of its own.
        self.complete = {
            whole.totals[bit]: whole.gradients[bit] for bit in _bits(request.complete) if bit in whole.totals
        }
        self.copies: dict[Value, Value] = {}

    def run(self) -> Graph:
        old, request = self.whole.graph, self.request
        given = sorted((x for x in old.inputs if x.value not in self.unused), key=lambda x: x.value in self.used)
        inputs = [replace(each, value=self.copy(each.value)) for each in given]
        constants = {self.copy(key): constant for key, constant in old.constants.items()}
        for node in old.nodes:
            self.b.origin = node.origin
            self.add(node)
            for value in node.outputs:
                self.shortcut(value)
        if request.wanted:
            outputs = [self.share(bit) for bit in _bits(request.wanted)]
        else:
            is_none = [each in self.unused and i not in self.whole.parts for i, each in enumerate(old.outputs)]
            outputs = [None if absent else self.copy(each) for each, absent in zip(old.outputs, is_none)]
        graph = Graph(inputs, constants, self.b.graph.nodes, outputs, old.facts)
        if request.wanted:
            graph.nodes = _needed_for_values(graph)
        remove_dead_nodes(graph)
        if not (request.complete or request.wanted):
            known = {n: it for n, it in old.traced.items() if not isinstance(it, Value) or it not in self.unused}
            graph.traced = {n: self.copies.get(it, it) if isinstance(it, Value) else it for n, it in known.items()}
        return graph

    def copy(self, value: Any) -> Any:
        if isinstance(value, Value) and value not in self.copies:
            self.copies[value] = self.zeros_like(value) if value in self.zeros else replace(value, node=None, base=None)
        return map_leaves(lambda each: self.copies[each] if isinstance(each, Value) else each, value)

    def zeros_like(self, value: Value) -> Value:
        if not value.is_buffer:
            return self.b.full(value.shape, 0, value.dtype, value.device)
        made = replace(value, node=None, base=None)
        placement = {"dtype": value.dtype, "device": value.device}
        if value.strides is None or value.dtype not in SPELLINGS or value.device.type not in ("cpu", "cuda"):
            add_call(
                self.b, torch.ops.aten.zeros.default, [value.shape], placement, [((), made)], "it is no kernel's type"
            )
            return made
        return self.b.store(self.b.full(value.shape, 0, value.dtype, value.device), value.strides)

    def add(self, node: Node) -> None:
        if not self.used.isdisjoint(node.inputs):
            self.used.update(node.outputs)
        elif not self.unused.isdisjoint(node.inputs) and node.op != "assign":
            self.unused.update(node.outputs)
            if not _must_run(node) and self.gives_zeros(node):
                self.zeros.update(node.outputs)
                return
        inputs = tuple(map(self.copy, node.inputs))
        memories = {old.memory: new.memory for old, new in zip(node.inputs[::-1], inputs[::-1])}
        outputs = [replace(each, base=each.base and memories[each.memory]) for each in node.outputs]
        self.b.append(node.op, inputs, outputs, **node.attrs)
        for old, new in zip(node.outputs, outputs):
            self.copies.setdefault(old, new)

    def gives_zeros(self, node: Node) -> bool:
        """Whether it is linear in its unused operands, as all of PyTorch's own derivatives are."""
        if not all(each in self.zeros for each in node.inputs if each in self.unused):
            return False
        if node.op in (*_COMBINING, "fma"):
            terms = node.inputs[2:] if node.op == "fma" else [x for x in node.inputs if x.dtype == node.output.dtype]
            is_product_zero = node.op != "fma" or not self.zeros.isdisjoint(node.inputs[:2])
            return is_product_zero and all(each in self.zeros or _is_constant_zero(each) for each in terms)
        return node.op in _SCALING or node.op not in ELEMENTWISE

    def shortcut(self, value: Value) -> None:
        """Use a gradient that the request gives complete as it is. For a sum with one unused term, use the other."""
        terms = self.whole.sums.get(value, ())
        if value in self.complete:
            self.take_for(value, self.complete[value])
        elif sum(each in self.unused for each in terms) == 1:
            self.take_for(value, next(each for each in terms if each not in self.unused))

    def take_for(self, value: Value, other: Value) -> None:
        """Let `other` stand for `value` in the new graph."""
        for kind in (self.used, self.unused, self.zeros):
            (kind.add if other in kind else kind.discard)(value)
        if other in self.zeros:
            self.copies.pop(value, None)
        elif not value.is_buffer:
            self.copies[value] = self.b.relabel(self.copy(other), value.shape)
        elif other.is_buffer and other.strides in (value.strides, None):
            self.copies[value] = self.copy(other)
        elif value in self.complete:
            made = self.copies[value] = replace(value, node=None, base=None)
            add_call(self.b, torch.ops.aten.clone.default, [self.copy(other)], {}, [((), made)], "it has other strides")

    def share(self, bit: int) -> Value | None:
        """A buffer with the part of a result's gradient that comes from the graph's own uses of that result."""
        total = self.whole.totals.get(bit)
        if total is None or total in self.unused:
            return None
        value = self.copy(total)
        return value if value.is_buffer else self.b.store(value, dense_strides(value))


def _is_constant_zero(value: Value) -> bool:
    while value.node and value.op in ("store", "cast"):
        value = value.node.inputs[0]
    return value.node is not None and value.op == "full" and value.node.attrs["value"] == 0


def _needed_for_values(graph: Graph) -> list[Node]:
    """The nodes that the outputs need. Effects are left out: they run once, in the program for inputs' gradients."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.op == "require" or (node.op == "call" and node.attrs["binds"]) or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]
