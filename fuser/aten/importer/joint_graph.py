"""Import AOTAutograd's joint graph, with what its tags say about saving."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fuser.aten.importer.buffers import Traced
from fuser.aten.importer.checkpointed_writes import repeat_in_backward
from fuser.aten.importer.importer import LIVE, Importer
from fuser.aten.importer.state import is_view
from fuser.graph.ir import Phase, Value, leaves
from fuser.passes.partition.joint import Joint
from fuser.torch_private.totals import TOTALS, is_autograds_sum

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _tags(node: fx.Node) -> dict[str, object]:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node.meta


def phase_of(node: fx.Node) -> Phase:
    is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
    if is_tangent or _tags(node).get("partitioner_tag") in ("is_backward", "must_be_in_backward"):
        return Phase.BACKWARD
    return Phase.CHECKPOINTED if _tags(node).get("recompute") in _RECOMPUTE else Phase.FORWARD


def _is_kept(node: fx.Node) -> bool:
    """Whether it must not be recomputed: a checkpoint's policy saves it, or it is a checkpointed region's result."""
    if phase_of(node) is not Phase.CHECKPOINTED:
        return _tags(node).get("recompute") is not None
    users = (user for user in node.users if phase_of(user) is not Phase.BACKWARD and user.op != "output")
    return any(_tags(user).get("ac_graph_id") != _tags(node).get("ac_graph_id") for user in users)


def _viewed(node: fx.Node) -> fx.Node:
    while (
        is_view(node)
        and LIVE not in node.meta
        and (node.target is not operator.getitem or is_view(node.all_input_nodes[0]))
    ):
        node = node.all_input_nodes[0]
    return node


def _saved_by_eager(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The forward tensors that backward or a checkpointed region reads. Asking for a size is not reading."""
    readers = (node for node in nodes if phase_of(node) is not Phase.FORWARD and not is_view(node))
    return {
        _viewed(operand)
        for node in readers
        if any(hasattr(each, "shape") for each in leaves(node.meta.get("val")))
        for operand in node.all_input_nodes
        if phase_of(_viewed(operand)) is Phase.FORWARD
    }


def _begins_backward(node: fx.Node) -> bool:
    return any(phase_of(each) is Phase.BACKWARD for each in (node, *node.all_input_nodes))


def _pass_state_live(graph: fx.Graph) -> None:
    """Have backward read some inputs as they are when it runs, and not as forward saw them.

    In eager, a custom backward does so for a tensor that it writes, and for one that it keeps as an attribute of `ctx`.
    """
    inputs, copy = graph.find_nodes(op="placeholder"), torch.ops.aten.copy_.default
    # A custom backward's ops have no tag. They come after all of forward's, except for its final writes to inputs.
    rest = itertools.dropwhile(lambda node: not _begins_backward(node), list(graph.nodes)[len(inputs) :])
    late = {
        each for each in rest if each.op != "output" and (each.target is not copy or phase_of(each) is Phase.BACKWARD)
    }
    late = {each for each in late if phase_of(each) is not Phase.CHECKPOINTED}
    written = {each.args[0] for each in late if each.target is copy}
    for node in (each for each in inputs if phase_of(each) is not Phase.BACKWARD):
        example, readers = node.meta.get("val"), [each for each in node.users if each in late]
        is_state = node in written or node.meta.get("saved_tensor_with_no_vc_check")
        if is_state and readers and isinstance(example, torch.Tensor) and example.layout == torch.strided:
            with graph.inserting_after(inputs[-1]):
                live = graph.call_function(torch.ops.aten._unsafe_view.default, (node, ()))
            live.meta |= {"val": example, LIVE: True}
            for reader in readers:
                reader.replace_input_with(node, live)
                reader.meta["partitioner_tag"] = "is_backward"


def sums_of_gradients(importer: Importer) -> dict[Value, tuple[Value, ...]]:
    """The sums that autograd adds for a tensor with several uses, each with its terms."""
    sums = filter(is_autograds_sum, importer.module.graph.nodes)
    return {importer.values[node].pure: tuple(importer.values[each].pure for each in node.args) for node in sums}


def import_joint(importer: Importer, results: int, mutated: Collection[int], differentiable: Collection[int]) -> Joint:
    """`mutated` and `differentiable` are positions of inputs."""
    module = importer.module
    repeat_in_backward(module.graph, phase_of, differentiable)
    _pass_state_live(module.graph)
    importer.run(phase_of)
    nodes = list(module.graph.nodes)
    primals = [node for node in module.graph.find_nodes(op="placeholder") if phase_of(node) is not Phase.BACKWARD]
    joint, saved = Joint(importer.graph, len(primals), results), _saved_by_eager(nodes)
    traced = {node: each for node in nodes if isinstance(each := importer.values[node], Traced)}

    joint.sums = sums_of_gradients(importer)
    joint.totals = {position: each.pure for node, each in traced.items() for position in node.meta.get(TOTALS, ())}
    joint.kept = {each.pure for node, each in traced.items() if _is_kept(node)}
    joint.changing = {node.inputs[0].memory for node in importer.graph.nodes if node.op == "assign"}
    joint.changing -= {each.pure for node, each in traced.items() if LIVE in node.meta}
    for position, node in enumerate(primals):
        if node not in traced:
            continue
        # A caller is free to reuse a buffer that eager does not save.
        if position in mutated or (node not in saved and position not in differentiable):
            joint.changing.add(traced[node].pure)
        elif node in saved and not node.meta.get("saved_tensor_with_no_vc_check"):
            joint.watched.append(traced[node].pure)
    returned = (_viewed(each) for each in list(leaves(nodes[-1].args))[:results] if each in traced)
    buffers = (traced[node].buffer for node in returned if node in saved and node.op != "placeholder")
    joint.watched = [
        each for each in (*joint.watched, *buffers) if isinstance(each, Value) and each not in joint.changing
    ]
    return joint
