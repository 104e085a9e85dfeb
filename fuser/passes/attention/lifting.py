"""See a library's products as `contract`s for a while, since one that turns out to be part of attention is ours."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from fuser.graph.calls import arguments_of
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.products import allows_tf32, with_addend
from fuser.graph.views import contents_of
from fuser.passes.rewriting import Rewriter

_PRODUCTS = ("aten.mm.default", "aten.bmm.default", "aten.baddbmm.default", "aten.matmul.default")


class _Lifted(NamedTuple):
    call: Node  # a copy of the node as it was
    store: Node  # the node itself, which now stores the new value
    added: list[Node]


def can_lift(node: Node) -> bool:
    """Whether it is a product that a kernel could have done."""
    is_a_product = node.op == "call" and node.attrs["op"] in _PRODUCTS and node.attrs["by_choice"]
    return is_a_product and 0 not in node.output.shape and all(each.rank > 1 for each in node.inputs[-2:])


class Lifting:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.lifted = graph, dict[Node, _Lifted]()  # by the new product
        nodes, pure = list[Node](), dict[Value, Value]()
        for node in graph.nodes:
            if can_lift(node) and node.inputs[-1].shape[-2] != 0:
                nodes += self._lift(node)
                pure[node.output] = node.inputs[0]
            elif KIND_OF[node.op] is not Kind.NON_FUSIBLE:
                _substitute(node, pure)
            nodes.append(node)
        graph.nodes = nodes

    def _lift(self, node: Node) -> list[Node]:
        b, call = Rewriter(self.graph), replace(node)
        b.origin = node.origin
        *addend, left, right = (contents_of(self.graph, each) for each in arguments_of(node))
        left, right = (b.broadcast(each, (*node.output.shape[:-2], *each.shape[-2:])) for each in (left, right))
        value = b.contract(left, right, left.dtype, allows_tf32(left.dtype))
        self.lifted[b.graph.nodes[-1]] = _Lifted(call, node, b.graph.nodes)
        value = b.relabel(
            with_addend(b, value, *addend, **node.attrs["kwargs"]) if addend else value, node.output.shape
        )
        value.eager_strides = node.output.strides
        node.op, node.inputs, node.attrs = "store", (value,), {}
        return b.graph.nodes

    def undo(self, but: Collection[Node], notes: Mapping[Node, str]) -> None:
        """Give the products back to the library, but for some. `notes` are added to the reasons that reports show."""
        dropped, buffers = set[Node](), dict[Value, Value]()
        for product, (call, store, added) in self.lifted.items():
            if product not in but:
                buffers[store.inputs[0]] = store.output
                store.op, store.inputs = call.op, call.inputs
                store.attrs = {**call.attrs, "reason": call.attrs["reason"] + notes.get(product, "")}
                store.origin = product.origin
                dropped.update(added)
        self.graph.nodes = [node for node in self.graph.nodes if node not in dropped]
        for node in self.graph.nodes:
            _substitute(node, buffers)


def _substitute(node: Node, values: Mapping[Value, Value]) -> None:
    """The target of an assignment stays the buffer that it is."""
    if values.keys().isdisjoint(node.inputs):
        return
    kept = int(node.op == "assign")
    node.inputs = (*node.inputs[:kept], *(values.get(operand, operand) for operand in node.inputs[kept:]))
