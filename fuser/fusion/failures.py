"""Which steps of a graph can fail on their data, on the CPU, where a caller can catch the error and carry on.

A write to an input waits for every earlier step that can fail, and shares no kernel with one. So a failure finds the
inputs unchanged, apart from scatters that come earlier in the program. On a GPU there is nothing to protect, since a
failed check ends the process's use of the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fuser.graph.calls import is_contained
from fuser.graph.checks import checks_of
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.groups.group import covered_nodes
from fuser.symbolic.sizes import Size

Condition: TypeAlias = "tuple[Value, Size | None]"


def conditions_of(nodes: Sequence[Node]) -> set[Condition]:
    of_groups = {(node.inputs[2], None) for node in nodes if node.op == "grouped_contract"}  # that they are in order
    return {(each.value, each.size) for node in nodes for each in checks_of(node)} | of_groups


def writes_an_input(node: Node) -> bool:
    return node.op == "assign" and node.output.memory.node is None and node.output.device.type == "cpu"


def fallible_steps(graph: Graph) -> dict[Node, set[Condition]]:
    """The steps that can fail, each with the conditions that it is the first to check.

    It is empty unless the graph writes an input.
    """
    if not any(map(writes_an_input, graph.nodes)):
        return {}
    found: dict[Node, set[Condition]] = {}
    passed: set[Condition] = set()
    for node in graph.nodes:
        if KIND_OF[node.op] is Kind.NON_FUSIBLE:
            if _call_can_fail(node):
                found[node] = set()
        elif node.output.is_buffer and (new := conditions_of(covered_nodes([node])) - passed):
            found[node] = new
            passed |= new
    return found


def _call_can_fail(node: Node) -> bool:
    if node.op != "call":
        return node.op == "require" or node.attrs.get("can_fail", False)
    is_a_plain_product = is_contained(node) and len({each.dtype for each in node.inputs}) == 1
    return node.attrs["barrier"] or bool(node.attrs["blocks"]) or bool(node.attrs["reason"] and not is_a_plain_product)


def may_fail_after_writing(anchors: Sequence[Node], fallible: dict[Node, set[Condition]]) -> bool:
    """Whether a kernel with these anchors could write an input and then fail.

    A scatter's own check does not count, since it skips the element whose index is bad.
    """
    conditions = set().union(*(fallible.get(each, ()) for each in anchors))
    return bool(conditions) and any(
        not conditions <= conditions_of([each]) for each in anchors if writes_an_input(each)
    )
