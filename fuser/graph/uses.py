"""Which nodes use a value, and which nodes nothing uses."""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value, leaves

Users = dict[Value, list[Node]]


def users_of(graph: Graph) -> Users:
    """A value that no node reads has no entry, even if the graph returns it."""
    users: Users = {}
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            users.setdefault(value, []).append(node)
    return users


def overwritten_by(node: Node) -> tuple[Value, ...]:
    """The operands whose memory it may write."""
    if node.op == "assign":
        return node.inputs[:1]
    return node.inputs if node.op == "call" and node.attrs["barrier"] else ()


def read_operands(node: Node) -> tuple[Value, ...]:
    """All its operands but the target of an assignment."""
    return node.inputs[1:] if node.op == "assign" else node.inputs


def returned_values(graph: Graph) -> set[Value]:
    return {leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Value)}


def has_effect(node: Node) -> bool:
    """Whether the node must run even if nothing reads its results.

    A call that tells a size, as `nonzero` does, counts: no value records which later nodes use that size.
    """
    return node.op in ("assign", "require") or (node.op == "call" and (node.attrs["ordered"] or node.attrs["binds"]))


def live_nodes(graph: Graph) -> list[Node]:
    """In order, the nodes that have an effect or lead to a result."""
    needed, live = returned_values(graph), []
    for node in reversed(graph.nodes):
        if has_effect(node) or not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.inputs)
    return live[::-1]


def remove_dead_nodes(graph: Graph) -> None:
    graph.nodes, graph.viewed = live_nodes(graph), {}
