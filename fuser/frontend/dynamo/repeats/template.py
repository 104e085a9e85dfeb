"""A repeated block as ATen nodes, forward and backward, which AOTAutograd has traced once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx

from fuser.aten.importer.joint_graph import phase_of
from fuser.frontend.dynamo.describing.graphs import fetched
from fuser.frontend.dynamo.nodes import example_of
from fuser.frontend.dynamo.repeats import numbers
from fuser.frontend.dynamo.repeats.finding import Occurrence
from fuser.frontend.dynamo.repeats.layouts import memory_of
from fuser.frontend.dynamo.to_aten import trace_to_aten
from fuser.graph.ir import Phase, leaves
from fuser.torch_private import fakes


@dataclass(frozen=True)
class Half:
    inputs: Sequence[fx.Node]
    nodes: Sequence[fx.Node]  # Backward's may use forward's.
    outputs: Sequence[fx.Node]


@dataclass(frozen=True)
class Template:
    """Forward gives the block's results, and then a new value for each input that it writes."""

    module: fx.GraphModule
    forward: Half
    backward: Half
    requires_grad: Sequence[bool]  # of each input
    written: Sequence[int]
    of_results: Sequence[int]  # the positions of the results whose gradients backward takes
    of_inputs: Sequence[int]  # the positions of the inputs whose gradients it gives
    marked: Mapping[fx.Node, int]  # the nodes that take one of an occurrence's numbers, with its position
    views: Mapping[fx.Node, fx.Node]  # the nodes whose results lie in an input's memory, with that input
    minds_offsets: bool  # It is right only for inputs that begin where their memory does.


class _Done(Exception):
    """Stops AOTAutograd once it has traced the block, since nothing is to be compiled."""

    def __init__(self, module: fx.GraphModule, results: int | None) -> None:
        self.module, self.results = module, results


def trace_template(module: fx.GraphModule, instance: Occurrence) -> Template | None:
    """None if the block cannot be traced alone. Tracing the whole graph then handles it, or reports its error."""
    graph = fx.Graph()
    copies = {each: graph.placeholder(each.name) for each in instance.inputs}
    for node in instance.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for position, node in enumerate(instance.with_numbers):
        numbers.put_marker(copies[node], position)
    graph.output(tuple(copies[each] for each in instance.outputs))
    examples = [
        fakes.fake_like(each).requires_grad_(each.requires_grad) if isinstance(each, torch.Tensor) else each
        for each in map(example_of, instance.inputs)
    ]

    def stop(aten: fx.GraphModule, results: Any, *_: Any) -> NoReturn:
        raise _Done(aten, results if isinstance(results, int) else None)

    try:
        trace_to_aten(fakes.lazy_module(graph, module), examples, stop, stop, stop)
    except _Done as done:
        return _template(done.module, done.results, instance)
    except RuntimeError:  # Such as a write to an input that needs a gradient, which here is a leaf.
        pass
    return None


def _template(aten: fx.GraphModule, results: int | None, instance: Occurrence) -> Template | None:
    """Split a traced block into its halves. `results` counts forward's outputs, and is None with no backward."""
    given, outputs = aten.graph.find_nodes(op="placeholder"), list(leaves(aten.graph.output_node().args))
    late: set[fx.Node] = set()
    for node in aten.graph.nodes if results else ():
        if phase_of(node) is Phase.BACKWARD or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    primals, tangents = ([each for each in given if (each in late) == is_late] for is_late in (False, True))
    writes = aten.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    made, gradients = outputs[:results], outputs[results:] if results else []
    of_results = [i for i, each in enumerate(instance.outputs) if example_of(each).requires_grad]
    of_inputs = [i for i, each in enumerate(gradients) if each is not None]
    examples = list(map(example_of, instance.inputs))
    memory = [each.untyped_storage() if torch.is_tensor(each) else None for each in examples]
    if (
        (len(primals), len(made), len(tangents)) != (len(examples), len(instance.outputs), len(of_results))
        or bool(of_results) != bool(of_inputs)
        or any(each in late or each.users or memory.count(memory[primals.index(each.args[0])]) > 1 for each in writes)
        or any(each.meta.get("saved_tensor_with_no_vc_check") for each in primals)
        or any(gradients[each].meta["val"].layout != torch.strided for each in of_inputs)
    ):
        return None
    body = [node for node in aten.graph.nodes if node.op not in ("placeholder", "output") and node not in writes]
    if (marked := numbers.marked(body, len(instance.with_numbers))) is None:
        return None
    owners = {memory_of(each.meta.get("val")): each for each in primals}
    held = ((node, memory_of(each)) for node in body for each in leaves(node.meta.get("val")))
    views = {node: owners[memory] for node, memory in held if memory is not None and memory in owners}
    return Template(
        aten,
        Half(primals, [each for each in body if each not in late], [*made, *(each.args[1] for each in writes)]),
        Half(tangents, [each for each in body if each in late], [gradients[each] for each in of_inputs]),
        [getattr(each, "requires_grad", False) for each in examples],
        [primals.index(each.args[0]) for each in writes],
        of_results,
        of_inputs,
        marked,
        views,
        any(_minds_offsets(node, views.get(node)) for node in (*instance.nodes, *body)),
    )


def _minds_offsets(node: fx.Node, viewed: fx.Node | None = None) -> bool:
    """Whether it counts from the start of a tensor's memory, or gives anything but plain views of `viewed`."""
    if node.op == "get_attr":
        return isinstance(block := fetched(node), fx.GraphModule) and any(map(_minds_offsets, block.graph.nodes))
    if (
        viewed
        and len({(memory_of(it), it.dtype) for it in leaves([node.meta["val"], viewed.meta["val"]]) if it is not None})
        > 1
    ):
        return True
    return any(name in str(node.target) for name in ("as_strided", "storage_offset"))
