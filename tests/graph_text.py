"""Tiny graphs for the tests of passes: made from the Builder's text, and read back as lists of ops."""

import torch

import fuser
from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.graph.uses import remove_dead_nodes
from fuser.graph.verify import verify
from fuser.options import Options


def graph_of(signature, *statements, **options):
    """In primitives, with no dead nodes. With no `options`, such as products="generated", products are calls."""
    source = fuser.parse("\n".join([f"graph({signature}):", *statements]))
    graph = to_primitives(source, torch.device("cpu"), Options(**options) if options else None)
    remove_dead_nodes(graph)
    return graph


def after(graph, graph_pass, *arguments):
    graph_pass(graph, *arguments)
    verify(graph, graph_pass.__name__)
    remove_dead_nodes(graph)
    return graph


def nodes(graph, op):
    """`op` is a primitive, or the ATen op of a call."""
    return [node for node in graph.nodes if op in (node.op, node.attrs.get("op"))]


def stored(graph):
    """The op that makes each value that is stored."""
    return [node.inputs[0].op for node in nodes(graph, "store")]


def _snapshot(graph):
    return [(node.op, node.inputs, dict(node.attrs)) for node in graph.nodes]


def is_unchanged_by(graph, graph_pass, *arguments):
    before = _snapshot(graph)
    return _snapshot(after(graph, graph_pass, *arguments)) == before
