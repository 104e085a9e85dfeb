"""Repeat in backward what a checkpointed region writes to its inputs, such as a batch norm's running statistics.

Eager runs the region again during backward, as far as the last op that saved a tensor, and so makes those writes twice.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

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
        updates = [each for each in _updates(write) if all(_maker(step) in again for step in each.steps)]
        state = target = write.all_input_nodes[0]
        with graph.inserting_before(graph.output_node()):
            for update in reversed(updates):  # as backward comes to their regions
                copies = {each: each for step in update.steps for each in step.all_input_nodes} | {update.old: state}
                for step in update.steps:
                    copies[step] = _copy_for_backward(step, copies)
                state = copies[update.new]
            if updates:
                _copy_for_backward(write, {target: target, write.all_input_nodes[-1]: state})


def _copy_for_backward(node: fx.Node, operands: dict[fx.Node, fx.Node]) -> fx.Node:
    copy = node.graph.node_copy(node, operands.__getitem__)
    copy.meta["partitioner_tag"] = "is_backward"
    return copy


class _Update(NamedTuple):
    """What one region does to an input."""

    old: fx.Node
    steps: list[fx.Node]
    new: fx.Node


def _updates(write: fx.Node) -> list[_Update]:
    """In order. A module that is called several times updates its input by the same op each time."""
    steps, (target, final) = _steps_to(write), (write.all_input_nodes[0], write.all_input_nodes[-1])
    regions = [list(each) for _, each in itertools.groupby(steps, lambda step: _maker(step).meta.get("ac_graph_id"))]
    ends = [[step for step in region if _is_like(step, final)][-1:] for region in regions]
    if not all(ends):
        return [_Update(target, steps, final)]
    return [_Update(old, region, new) for region, (old,), (new,) in zip(regions, [[target], *ends], ends)]


def _is_like(step: fx.Node, other: fx.Node) -> bool:
    return step.target is other.target and (step.target is not operator.getitem or step.args[1:] == other.args[1:])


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
