"""Give a float from Python's `random` module the type that it is passed in.

Dynamo traces `random.random()` as an input: a 0-d tensor of the default type. But at each call it passes a float64
one, and no guard notices.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuser.torch_private import dynamo


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("example_value"), "dtype", None)


def widen(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Changes the graph in place, and returns the inputs to trace it with.

    Arithmetic on such numbers alone is then done in float64, as Python's is. Where one meets tensors of which none is
    float64, it is converted to the type that Dynamo saw, so that the result's type stays eager's.
    """
    graph, inputs = module.graph, list(inputs)
    numbers: dict[fx.Node, torch.dtype | None] = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        if dynamo.is_a_wrapped_number(node) and _dtype(node) not in (torch.float64, torch.int64, torch.bool):
            numbers[node], inputs[position] = _dtype(node), inputs[position].double()
    if not numbers:
        return inputs
    for node in list(graph.nodes):
        used = [operand for operand in node.all_input_nodes if operand in numbers]
        others = [operand for operand in node.all_input_nodes if operand not in numbers]
        if used and not others and getattr(node.target, "__module__", None) == operator.add.__module__:
            numbers[node] = _dtype(node)
        elif node.op != "output" and torch.float64 not in map(_dtype, others):
            for number in used:
                with graph.inserting_before(node):
                    narrowed = graph.call_method("to", (number, numbers[number]))
                narrowed.meta.update(node.meta, example_value=number.meta["example_value"])
                node.replace_input_with(number, narrowed)
    for node, dtype in numbers.items():
        if dtype is not None and dtype.is_floating_point:
            node.meta["example_value"] = node.meta["example_value"].double()
    module.recompile()
    return inputs
