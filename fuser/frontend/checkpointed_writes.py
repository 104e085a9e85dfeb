"""Repeat in backward what a checkpointed region writes to its inputs, such as a batch norm's running statistics.

Eager runs the region again during backward, as far as the last op that saved a tensor, and so makes those writes twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection

import torch
from torch import fx

from fuser.graph.ir import Phase

_COPY = torch.ops.aten.copy_.default


def repeat_in_backward(graph: fx.Graph, phase_of: Callable[[fx.Node], Phase], differentiable: Collection[int]) -> None:
    """`differentiable` are positions of the joint graph's inputs."""
    writes = [
        each for each in graph.find_nodes(op="call_function", target=_COPY) if phase_of(each) is not Phase.BACKWARD
    ]
    if not (writes and any(phase_of(node) is Phase.CHECKPOINTED for node in graph.nodes)):
        return
    again = _run_again(graph, phase_of, differentiable)
    for write in writes:
        steps = _steps_to(write)
        if steps and all(_maker(step) in again for step in steps):
            copies = {each: each for step in (*steps, write) for each in step.all_input_nodes}
            with graph.inserting_before(graph.output_node()):
                for step in (*steps, write):
                    copies[step] = copy = graph.node_copy(step, copies.__getitem__)
                    copy.meta["partitioner_tag"] = "is_backward"


def _maker(node: fx.Node) -> fx.Node:
    return _maker(node.all_input_nodes[0]) if node.target is operator.getitem else node


def _steps_to(write: fx.Node) -> list[fx.Node]:
    """The nodes that lead from an input's old value to its new one, in order."""
    reached, pending = set[fx.Node](), list(write.all_input_nodes[:1])
    while pending:
        pending += (new := [user for user in pending.pop().users if user not in reached])
        reached.update(new)
    steps, pending = set[fx.Node](), write.all_input_nodes[1:]
    while pending:
        if (node := pending.pop()) in reached and node not in steps:
            steps.add(node)
            pending += node.all_input_nodes
    return sorted(steps)


def _run_again(graph: fx.Graph, phase_of: Callable[[fx.Node], Phase], differentiable: Collection[int]) -> set[fx.Node]:
    """An op is taken to save a tensor if it needs a gradient, and backward reads its result or one of its operands."""
    inputs = graph.find_nodes(op="placeholder")
    needs_gradient = {inputs[position] for position in differentiable}
    read = {_maker(each) for node in graph.nodes if phase_of(node) is Phase.BACKWARD for each in node.all_input_nodes}
    again: set[fx.Node] = set()
    waiting: dict[object, list[fx.Node]] = {}  # by region, since the last op that saved
    for node in graph.nodes:
        if not needs_gradient.isdisjoint(node.all_input_nodes):
            needs_gradient.add(node)
        if phase_of(node) is Phase.CHECKPOINTED and node.target is not operator.getitem:
            waiting.setdefault(region := node.meta.get("ac_graph_id"), []).append(node)
            if node in needs_gradient and not read.isdisjoint([node, *map(_maker, node.all_input_nodes)]):
                again.update(waiting.pop(region))
    return again
