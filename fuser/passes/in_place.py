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
from fuser.graph.uses import read_operands
from fuser.groups.group import covered_nodes
from fuser.passes.anchors import new_store


def _memory_read(node: Node) -> set[Value]:
    """The memory that is read when `node` runs. A pure op does not run by itself: the store that uses it reads."""
    if KIND_OF[node.op] is Kind.NON_FUSIBLE:
        return {operand.memory for operand in node.inputs}
    if not node.output.is_buffer:
        return set()
    return {value.memory for covered in covered_nodes([node]) for value in read_operands(covered) if value.is_buffer}


def _reads(value: Value, memory: Value) -> bool:
    if value.is_buffer or value.node is None:
        return value.memory is memory
    operands = (operand for node in covered_nodes([value.node]) for operand in node.inputs)
    return any(operand.is_buffer and operand.memory is memory for operand in operands)


def _is_unshared_call_result(value: Value) -> bool:
    """Whether a call has made `value` in new memory, which nothing outside the graph refers to."""
    call = value.node
    return call is not None and call.op == "call" and (is_contained(call) or is_allocation(call))


def write_scatters_in_place(graph: Graph) -> None:
    """`place_anchors` must have run. Afterwards each `store(scatter(...))` is an `assign` with a route."""
    if not any(node.op == "scatter" for node in graph.nodes):
        return
    last_read = {memory: node for node in graph.nodes for memory in _memory_read(node)}
    kept = [node.inputs for node in graph.nodes if node.op == "call" and node.attrs["keeps"]]
    held = {leaf.memory for leaf in leaves([graph.outputs, kept]) if isinstance(leaf, Value)}  # after the graph's end
    table_of = {node.output: scatter.inputs[0] for node in graph.nodes if (scatter := _stored_scatter(node))}

    # Tracing spells `x.index_add_(...)` as a scatter, and then an assignment of its result to `x`. Find each chain of
    # scatters that leads from an input back to such an assignment. Those can all write to the input itself.
    written_back: set[Value] = set()
    fallible = fallible_steps(graph)
    for target, result in (node.inputs for node in graph.nodes if node.op == "assign"):
        chain = [result]
        while chain[-1] in table_of and chain[-1] not in held:
            chain.append(table_of[chain[-1]])
        is_free = all(_may_overwrite(old, new, last_read) for new, old in itertools.pairwise(chain))
        if chain[-1] is target and is_free and _survives_a_failure(graph, chain, fallible):
            written_back.update(chain)

    nodes: list[Node] = []
    for node in graph.nodes:
        if scatter := _stored_scatter(node):
            result, old = node.output, table_of[node.output]
            if result in written_back:
                nodes += _as_assignment(node, scatter, in_place=True, unchecked=fallible.get(node, set()))
            else:
                is_ours = (old in table_of or old.op == "store" or _is_unshared_call_result(old)) and old not in held
                in_place = is_ours and _may_overwrite(old, result, last_read)
                nodes += _as_assignment(node, scatter, in_place, unchecked=set())
        elif node.op == "assign" and node.inputs[1] in written_back and node.inputs[1] in table_of:
            node.op, node.inputs, node.attrs = "view", node.inputs[1:], {"offset": 0}  # Nothing is left to copy.
            nodes.append(node)
        elif node.op != "scatter":
            nodes.append(node)
    graph.nodes = nodes


def _stored_scatter(node: Node | None) -> Node | None:
    return node.inputs[0].node if node and node.op == "store" and node.inputs[0].op == "scatter" else None


def _may_overwrite(old: Value, new: Value, last_read: dict[Value, Node]) -> bool:
    """Whether `new` can have the memory of `old`: the op that makes it is the last to read `old`."""
    return last_read.get(old) is new.node and old.strides == new.strides


def _survives_a_failure(graph: Graph, chain: list[Value], fallible: Collection[Node]) -> bool:
    """Whether the input at the end of `chain` may be written at once, though a later step can still fail.

    After a failure on the CPU the graph is run again, on the input as it then is. That gives the same result only if
    the scatters replace elements, without adding to them, and nothing else reads the input.
    """
    *stores, target = chain
    if not (stores and fallible) or target.device.type != "cpu":
        return True
    first: Any = stores[-1].node
    if not any(node in fallible for node in graph.nodes[graph.nodes.index(first) + 1 :]):
        return True
    scatters = [scatter for stored in stores if (scatter := _stored_scatter(stored.node))]
    feeds_first_scatter = any(_reads(operand, target) for operand in scatters[-1].inputs[1:])
    has_other_reader = any(target in _memory_read(node) for node in graph.nodes if node is not first)
    return not (feeds_first_scatter or has_other_reader or any(scatter.attrs["combine"] for scatter in scatters))


def _as_assignment(store: Node, scatter: Node, in_place: bool, unchecked: set[Condition]) -> list[Node]:
    """Turn `store` into an assignment, and return it after the stores that it needs.

    An operand is stored first if it checks one of the `unchecked` conditions, so that it fails before any write. It is
    also stored first if it reads the target, since one element's write could otherwise reach another's read.
    """
    result, (target, *operands) = store.output, scatter.inputs
    before = []
    if not in_place:
        copy = replace(result)
        copy.node = Node("store", (target,), {}, (copy,), scatter.origin)
        before.append(copy.node)
        target = copy
    for position, operand in enumerate(operands):
        computed_by = covered_nodes([operand.node]) if unchecked and operand.node and not operand.is_buffer else []
        if unchecked & conditions_of(computed_by) or _reads(operand, target.memory):
            before.append(new_store(operand, scatter))
            operands[position] = before[-1].output
    store.op, store.inputs, store.attrs, result.base = "assign", (target, *operands), scatter.attrs, target
    return [*before, store]
