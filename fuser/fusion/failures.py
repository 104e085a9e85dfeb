"""Which steps of a graph can fail on their data, on the CPU, where a caller can catch the error and carry on.

No write to an input runs before such a step that precedes it, nor in the same kernel. A failure then finds the inputs
as they were, but for scatters that the program does earlier. On a GPU a failure ends the process's use of the device.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from fuser.graph.calls import is_contained
from fuser.graph.checks import checks_of
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.groups.group import covered_nodes
from fuser.symbolic.sizes import Size

Condition: TypeAlias = "tuple[Value, Size | None]"


def conditions_of(nodes: Iterable[Node]) -> set[Condition]:
    return {(each.value, each.size) for node in nodes for each in checks_of(node)}


def writes_an_input(node: Node) -> bool:
    return node.op == "assign" and node.output.memory.node is None and node.output.device.type == "cpu"


def fallible_steps(graph: Graph) -> dict[Node, set[Condition]]:
    """Each with the conditions that it is the first to check. There are none unless the graph writes an input."""
    found: dict[Node, set[Condition]] = {}
    passed: set[Condition] = set()
    for node in graph.nodes if any(map(writes_an_input, graph.nodes)) else ():
        if KIND_OF[node.op] is Kind.NON_FUSIBLE:
            found |= {node: set()} if _call_can_fail(node) else {}
        elif node.output.is_buffer and (new := conditions_of(covered_nodes([node])) - passed):
            found[node] = new
            passed |= new
    return found


def _call_can_fail(node: Node) -> bool:
    if node.op != "call":
        return node.op == "require"
    is_a_plain_product = is_contained(node) and len({each.dtype for each in node.inputs}) == 1
    return node.attrs["barrier"] or bool(node.attrs["blocks"]) or bool(node.attrs["reason"] and not is_a_plain_product)


def may_fail_after_writing(anchors: Sequence[Node], fallible: dict[Node, set[Condition]]) -> bool:
    """If they were one kernel. A scatter skips an element whose own index is bad."""
    conditions = set().union(*(fallible.get(each, ()) for each in anchors))
    return bool(conditions) and any(
        not conditions <= conditions_of([each]) for each in anchors if writes_an_input(each)
    )
