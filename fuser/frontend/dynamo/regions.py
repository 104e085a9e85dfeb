"""Put one call in the place of some nodes of Dynamo's graph. The graph itself is left as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fuser.frontend.dynamo.nodes import example_of
from fuser.torch_private import dynamo


class Region(NamedTuple):
    """The call stands where the last of `nodes` did. It returns a sequence, with a value for each of `outputs`."""

    nodes: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    function: Callable[..., Any]
    args: tuple[Any, ...]


def replaced(module: fx.GraphModule, regions: Sequence[Region]) -> fx.GraphModule:
    """A copy of `module` with a call in place of each region. A region that overlaps an earlier one is left out."""
    if not regions:
        return module
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    ending_at, inside = dict[fx.Node, Region](), set[fx.Node]()
    for candidate in regions:
        if inside.isdisjoint(candidate.nodes):
            ending_at[candidate.nodes[-1]] = candidate
            inside.update(candidate.nodes)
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
