"""Compute a product in the pattern that reads it, where that reads several of its elements at each point.

A rotary embedding is the usual case: each result needs two elements of a projection, half a head apart. Fusion joins
two patterns only if one reads just the element that the other writes. But the reader's loop can be unrolled over the
two halves, and its kernel then has two products of half the width. That is no more work than before.
"""

from __future__ import annotations

from collections import Counter

from fuser.fusion.failures import conditions_of
from fuser.fusion.fusion_op import group_of, pattern
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import ALONE, IN_ORDER, KIND_OF, Kind
from fuser.graph.uses import overwritten_by, returned_values
from fuser.groups.group import covered_nodes
from fuser.kernel.ir import KernelIR, Load, Op
from fuser.kernel.leaves import kernel_of
from fuser.kernel.products import as_products
from fuser.passes.strips import VECTOR
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size


def steps_and_readers(graph: Graph) -> tuple[dict[Node, list[Node]], Counter[Value]]:
    """Each step with the nodes that it covers, and how many steps and results read each buffer."""
    steps = [node for node in graph.nodes if KIND_OF[node.op] is Kind.NON_FUSIBLE or node.output.is_buffer]
    covered = {node: [node] if KIND_OF[node.op] is Kind.NON_FUSIBLE else covered_nodes([node]) for node in steps}
    readers = Counter(value for nodes in covered.values() for value in buffers_read(nodes))
    readers.update(returned_values(graph))
    return covered, readers


def sink_products(graph: Graph) -> None:
    """`place_anchors` and `write_scatters_in_place` must have run."""
    if not any(node.op == "contract" for node in graph.nodes):
        return
    covered, readers = steps_and_readers(graph)
    steps = list(covered)
    products = {node.output: node for node in covered if node.op == "store" and _can_be_cut(covered[node])}
    verdicts: dict[tuple[str, str], bool] = {}
    sunk: set[Node] = set()
    for reader, nodes in covered.items():
        read = [products[value] for value in buffers_read(nodes) if value in products]
        is_plain = reader.op == "store" and not _has(nodes, "contract", *ALONE, "reduce", *IN_ORDER)
        if is_plain and _has(nodes, "concat") and len(read) == 1 and readers[read[0].output] == 1:
            (store,) = read
            between = steps[steps.index(store) + 1 : steps.index(reader)]
            if can_wait(covered[store], between) and _try_to_sink(graph, store, nodes, verdicts):
                sunk.add(store)
    graph.nodes = [node for node in graph.nodes if node not in sunk]


def buffers_read(nodes: list[Node]) -> dict[Value, None]:
    return dict.fromkeys(value for node in nodes for value in node.inputs if value.is_buffer)


def _has(nodes: list[Node], *ops: str) -> bool:
    return any(node.op in ops for node in nodes)


def _can_be_cut(nodes: list[Node]) -> bool:
    """Whether they have a product, and not one whose third operand, Winograd's weights, serves only the whole."""
    return any(node.op == "contract" and len(node.inputs) == 2 for node in nodes)


def can_wait(nodes: list[Node], steps: list[Node]) -> bool:
    """Whether a pattern may run after `steps`. It must read its operands, or fail, before they write."""
    written = {value.memory for step in steps for value in overwritten_by(step)}
    if written and conditions_of(nodes):
        return False
    return written.isdisjoint(value.memory for value in buffers_read(nodes))


def _try_to_sink(graph: Graph, store: Node, nodes: list[Node], verdicts: dict[tuple[str, str], bool]) -> bool:
    """`nodes` are the reader's pattern, which is left unchanged if the answer is no."""
    reader, operands = nodes[-1], [node.inputs for node in nodes]
    if len({read.offset for read in pattern(reader, graph.facts, {}).reads if read.buffer is store.output}) < 2:
        return False
    for node in nodes:
        node.inputs = tuple(store.inputs[0] if value is store.output else value for value in node.inputs)
    alone, joined = (group_of(anchor, graph.facts)[0] for anchor in (store, reader))
    if (key := (alone.text, joined.text)) not in verdicts:
        verdicts[key] = _work(kernel_of(alone)) == _work(sunk := kernel_of(joined)) and _keeps_to_strips(sunk)
    if not verdicts[key]:
        for node, inputs in zip(nodes, operands):
            node.inputs = inputs
    return verdicts[key]


def _work(kernel: KernelIR) -> tuple[Size, Size]:
    """How many sums its products take, and how many separate matrices they make."""
    found = as_products(kernel)
    count = sizes.product(axis.extent for axis in (*found.batch, *found.rows, *found.columns))
    return sizes.mul(count, len(found.products)), sizes.product(axis.extent for axis in found.batch)


def _keeps_to_strips(kernel: KernelIR) -> bool:
    """Whether each product whose weight is in strips still takes whole vectors of neighbouring columns."""

    def takes_vectors(op: Op) -> bool:
        lanes = (axis for axis in op.index.axes if op.index.coefficient(axis) == 1)
        return any(sizes.exact_quotient(axis.extent, VECTOR) is not None for axis in lanes)

    weights = (kernel.needed_for(op.args[1:]) for op in kernel.contracts.values() if op.strip)
    return all(takes_vectors(op) for refs in weights for ref in refs if isinstance(op := kernel.body[ref], Load))
