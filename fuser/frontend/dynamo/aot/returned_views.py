"""Make a returned view of a mutated input a view of that input.

Tracing makes it a view of the input's new value, which is dense. AOTAutograd then takes the view's strides and offset
and lays them over the input, which picks the wrong elements if the input has gaps or an offset.
"""

from __future__ import annotations

import torch
from torch import fx

from fuser.aten.importer.state import is_view
from fuser.graph.ir import leaves
from fuser.torch_private import aot_autograd, fakes


def reroot(module: fx.GraphModule) -> None:
    graph, (results, updates) = module.graph, aot_autograd.output_roles(module)
    outputs = list(leaves(graph.output_node().args))
    inputs = {outputs[position]: placeholder for position, placeholder in updates.items()}
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        inputs[copy.args[1]] = copy.all_input_nodes[0]

    def of_input(node: fx.Node) -> fx.Node | None:
        if node not in inputs and is_view(node) and (base := of_input(viewed := node.all_input_nodes[0])):
            with graph.inserting_after(node):
                inputs[node] = copy = graph.node_copy(node, lambda each: base if each is viewed else each)
            args, kwargs = fx.node.map_arg((copy.args, copy.kwargs), lambda each: each.meta["val"])
            copy.meta["val"] = fakes.faked(copy.target, args, kwargs)
        return inputs.get(node)

    for position in results if inputs else ():
        if isinstance(outputs[position], fx.Node) and (view := of_input(outputs[position])):
            outputs[position] = view
            graph.output_node().args = (tuple(outputs),)
