"""Describe as plain data how a traced graph must be called, so that its programs can run without AOTAutograd."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.graph.ir import Graph, Value
from fuser.passes.partition.halves import Halves
from fuser.runtime.python.autograd.gradients import Gradients
from fuser.runtime.python.autograd.wrapping import Wrapping
from fuser.torch_private import forward_metadata


def plain_wrapping() -> Wrapping | None:
    """For the forward graph that is being compiled, less its gradients. None if it needs AOTAutograd's wrappers."""
    if forward_metadata.needs_wrappers():
        return None
    return Wrapping(
        written=tuple(forward_metadata.mutated_inputs()),
        versioned=tuple(forward_metadata.versioned_inputs()),
        dynamic=tuple(forward_metadata.dynamic_dimensions().items()),
    )


def gradients_plan() -> tuple[Gradients, int]:
    """For that graph, less what its partition decides; and the number of outputs before the user's results."""
    outputs, is_deterministic = forward_metadata.outputs(), torch.are_deterministic_algorithms_enabled()
    return Gradients(outputs.total, 0, (), outputs.differentiable, outputs.constant, is_deterministic), outputs.updates


def sole_views(forward: Graph, results: Sequence[int]) -> tuple[int, ...]:
    """The `results` that are views of memory which no input and no other of the `results` shares."""
    values = {i: each for i, each in enumerate(forward.outputs) if i in results and isinstance(each, Value)}
    sharers = Counter(each.memory for each in values.values())
    return tuple(i for i, each in values.items() if each.base and each.memory.node and sharers[each.memory] == 1)


def detached_views(forward: Graph, plan: Gradients) -> tuple[int, ...]:
    """The results with no gradient that share memory with one that has. As its views, they would need one too."""
    memories = {i: each.memory for i, each in enumerate(forward.outputs) if isinstance(each, Value)}
    differentiable = {memories.get(position) for position in plan.of_results}
    return tuple(i for i in plan.constant if i in memories and memories[i] in differentiable)


def completed(wrapping: Wrapping, plan: Gradients, forward: Graph, halves: Halves | None) -> Wrapping | None:
    """Add what the partition has decided. None if the graphs have inputs or outputs that `plan` does not count."""
    if halves is None:
        return wrapping if not plan.of_results and len(forward.outputs) == plan.results else None
    passed, backward = len(halves.tensors) + len(halves.symbols), halves.backward
    counts = len(forward.outputs) - passed, len(backward.inputs) - passed, len(backward.outputs)
    of_inputs = tuple(position for position, each in enumerate(backward.outputs) if each is not None)
    if counts != (plan.results, len(plan.of_results), len(forward.inputs)) or not of_inputs:
        return None
    return replace(wrapping, gradients=replace(plan, saved=len(halves.tensors), of_inputs=of_inputs))
