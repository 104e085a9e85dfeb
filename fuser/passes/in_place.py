"""Give each scatter a buffer to write to: its operand's own where nothing needs that afterwards, and else a copy."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fuser.fusion.failures import Condition, conditions_of, fallible_steps
from fuser.graph.calls import is_allocation, is_contained
from fuser.graph.ir import Graph, Node, Value, leaves
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.groups.group import covered_nodes
from fuser.passes.anchors import new_store


def _memory_read(node: Node) -> set[Value]:
    """A pure op reads nothing until it is stored."""
    if KIND_OF[node.op] is Kind.NON_FUSIBLE:
        return {each.memory for each in node.inputs}
    if not node.output.is_buffer:
        return set()
    nodes = covered_nodes([node])
    return {each.memory for op in nodes for each in op.inputs[op.op == "assign" :] if each.is_buffer}


def _reads(value: Value, memory: Value) -> bool:
    if value.is_buffer or value.node is None:
        return value.memory is memory
    return any(each.is_buffer and each.memory is memory for op in covered_nodes([value.node]) for each in op.inputs)


def _is_unshared_call_result(value: Value) -> bool:
    """Whether a call has made `value` in new memory, which nothing outside the graph refers to."""
    call = value.node
    return call is not None and call.op == "call" and (is_contained(call) or is_allocation(call))


def write_scatters_in_place(graph: Graph) -> None:
    """`place_anchors` must have run. Afterwards a scatter is an assignment with a route."""
    if not any(node.op == "scatter" for node in graph.nodes):
        return
    last_read = {memory: node for node in graph.nodes for memory in _memory_read(node)}
    kept = [node.inputs for node in graph.nodes if node.op == "call" and node.attrs["keeps"]]
    returned = {each.memory for each in leaves([graph.outputs, kept]) if isinstance(each, Value)}
    operand_of = {node.output: node.inputs[0].node.inputs[0] for node in graph.nodes if _stores_a_scatter(node)}  # type: ignore[union-attr]

    # The scatters that lead from an input to the value that is written back over it.
    written_back: set[Value] = set()
    fallible = fallible_steps(graph)
    for target, result in (node.inputs for node in graph.nodes if node.op == "assign"):
        chain = [result]
        while chain[-1] in operand_of and chain[-1] not in returned:
            chain.append(operand_of[chain[-1]])
        if chain[-1] is target and all(_is_free(old, new, last_read) for new, old in itertools.pairwise(chain)):
            written_back.update(chain if _survives_a_failure(graph, chain, fallible) else ())

    nodes: list[Node] = []
    for node in graph.nodes:
        if _stores_a_scatter(node):
            result, old = node.output, operand_of[node.output]
            is_ours = (old in operand_of or old.op == "store" or _is_unshared_call_result(old)) and old not in returned
            in_place = result in written_back or (is_ours and _is_free(old, result, last_read))
            nodes += _assign(node, in_place, fallible.get(node, set()) if result in written_back else set())
        elif node.op == "assign" and node.inputs[1] in written_back and node.inputs[1] in operand_of:
            node.op, node.inputs, node.attrs = "view", node.inputs[1:], {"offset": 0}
            nodes.append(node)
        elif node.op != "scatter":
            nodes.append(node)
    graph.nodes = nodes


def _stores_a_scatter(node: Node) -> bool:
    return node.op == "store" and node.inputs[0].op == "scatter"


def _is_free(old: Value, new: Value, last_read: dict[Value, Node]) -> bool:
    return last_read.get(old) is new.node and old.strides == new.strides


def _survives_a_failure(graph: Graph, chain: list[Value], fallible: Collection[Node]) -> bool:
    """Whether the input at the end of `chain` may be written at once, and not only when nothing more can fail.

    After a failure the graph is run again, so the scatters must then do the same: overwrite, what nothing has read.
    """
    *stores, target = chain
    if not (stores and fallible) or target.device.type != "cpu":
        return True
    first: Any = stores[-1].node
    if not any(node in fallible for node in graph.nodes[graph.nodes.index(first) + 1 :]):
        return True
    scatters = [each.node.inputs[0].node for each in stores]  # type: ignore[union-attr]
    is_read = any(_reads(each, target) for each in first.inputs[0].node.inputs[1:]) or any(
        target in _memory_read(node) for node in graph.nodes if node is not first
    )
    return not is_read and not any(each and each.attrs["combine"] for each in scatters)


def _assign(store: Node, in_place: bool, unchecked: set[Condition]) -> list[Node]:
    """An operand that checks one of the `unchecked` conditions is stored first, so that it fails before any write."""
    scatter, result = store.inputs[0].node, store.output
    assert scatter is not None
    target, *operands = scatter.inputs
    before = []
    if not in_place:
        before.append(Node("store", (target,), {}, (target := replace(result),), scatter.origin))
        target.node = before[-1]
    for position, operand in enumerate(operands):
        is_pure = operand.node is not None and not operand.is_buffer
        can_fail = is_pure and unchecked and unchecked & conditions_of(covered_nodes([operand.node]))  # type: ignore[list-item]
        if can_fail or _reads(operand, target.memory):  # Or one element's write could reach another's read.
            before.append(new_store(operand, scatter))
            operands[position] = before[-1].output
    store.op, store.inputs, store.attrs, result.base = "assign", (target, *operands), scatter.attrs, target
    return [*before, store]
