"""What a traced graph's own structure adds to AOTAutograd's account of how it must be called."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fuser.graph.ir import Graph, Value
from fuser.partition.halves import Halves
from runtime.wrapping import Gradients, Wrapping


def sole_views(forward: Graph, results: Sequence[int]) -> tuple[int, ...]:
    """Those of these outputs that are views of memory which no input and no other of them has."""
    values = {i: each for i, each in enumerate(forward.outputs) if i in results and isinstance(each, Value)}
    sharers = Counter(each.memory for each in values.values())
    return tuple(i for i, each in values.items() if each.base and each.memory.node and sharers[each.memory] == 1)


def completed(wrapping: Wrapping, plan: Gradients, forward: Graph, halves: Halves | None) -> Wrapping | None:
    """With what the partition has decided. None if the graphs take or give anything that it does not describe."""
    if halves is None:
        return wrapping if not plan.of_results and len(forward.outputs) == plan.results else None
    passed, backward = len(halves.tensors) + len(halves.symbols), halves.backward
    counts = len(forward.outputs) - passed, len(backward.inputs) - passed, len(backward.outputs)
    of_inputs = tuple(position for position, each in enumerate(backward.outputs) if each is not None)
    if counts != (plan.results, len(plan.of_results), len(forward.inputs)) or not of_inputs:
        return None
    bits: dict[Any, int] = {each.value: 1 << bit for bit, each in enumerate(backward.inputs[passed:])}
    from_data = 0  # A number that is read back reaches its users with no value to show it.
    for node in backward.nodes:
        reached = functools.reduce(operator.or_, (bits.get(each, 0) for each in node.inputs), from_data)
        bits |= dict.fromkeys(node.outputs, reached)
        from_data = reached if node.op == "call" and node.attrs["binds"] else from_data
    sources = tuple(bits.get(backward.outputs[position], 0) for position in of_inputs)
    return replace(wrapping, gradients=replace(plan, saved=len(halves.tensors), of_inputs=of_inputs, sources=sources))
