"""Put one call in the place of some nodes of Dynamo's graph. The graph itself is left as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.torch_private import dynamo, fakes


class Region(NamedTuple):
    """The call stands where the last of `nodes` did. It returns a sequence, with a value for each of `outputs`."""

    nodes: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    function: Callable[..., Any]
    args: tuple[Any, ...]


def example_of(item: Any) -> Any:
    return item.meta.get("example_value") if isinstance(item, fx.Node) else item


def changes_state(node: fx.Node) -> bool:
    """Such as the grad mode or autocast: a call that takes and gives neither tensors nor sizes."""
    values = map(example_of, (node, *node.all_input_nodes))
    kinds = torch.Tensor | fakes.Symbolic | int | float | tuple
    return node.op == "call_function" and not any(isinstance(each, kinds) for each in values)


def replaced(module: fx.GraphModule, regions: Sequence[Region]) -> fx.GraphModule:
    """Of two that overlap, the first."""
    if not regions:
        return module
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    ending_at, inside = dict[fx.Node, Region](), set[fx.Node]()
    for each in (each for each in regions if inside.isdisjoint(each.nodes)):
        ending_at[each.nodes[-1]] = each
        inside.update(each.nodes)
    for node in module.graph.nodes:
        if node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif region := ending_at.get(node):
            call = graph.call_function(region.function, fx.node.map_arg(region.args, copies.__getitem__))
            call.meta["example_value"] = tuple(map(example_of, region.outputs))
            call.stack_trace = next((each.stack_trace for each in reversed(region.nodes) if each.stack_trace), "")
            for position, output in enumerate(region.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, position))
                copies[output].meta |= output.meta
    return dynamo.in_place_of(module, graph)
