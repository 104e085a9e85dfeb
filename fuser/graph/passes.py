"""Passes that keep a graph's meaning. Each changes the graph in place."""

from __future__ import annotations

from fuser.graph.ir import Graph, Node, Value, leaves


def has_effect(node: Node) -> bool:
    """Beyond making its outputs. Binding a symbol counts, since no value records who uses one."""
    return node.op in ("assign", "require") or (node.op == "call" and (node.attrs["ordered"] or node.attrs["binds"]))


def remove_dead_nodes(graph: Graph) -> None:
    live = {leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Value)}
    kept = []
    for node in reversed(graph.nodes):
        if has_effect(node) or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
    graph.nodes = kept[::-1]


def users_of(graph: Graph) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            users.setdefault(value, []).append(node)
    return users
