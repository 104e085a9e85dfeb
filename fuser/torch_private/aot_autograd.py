"""AOTAutograd, which traces Dynamo's graph to ATen ops, with their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import (
    ForwardTokenAOTInput,
    GradAOTOutput,
    InputMutationAOTOutput,
    PlainAOTOutput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch.partitioners import default_partition
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.torch_private import patches, totals
from fuser.torch_private.autograd_function import rewrites_backward, whole_of

# Given a joint graph, its number of forward outputs, and which inputs are mutated and which need a gradient.
Partitioner = Callable[[fx.GraphModule, int, Sequence[int], Sequence[int]], tuple[fx.GraphModule, fx.GraphModule]]
GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def decompositions_of(names: Iterable[str]) -> dict[Any, Any]:
    """PyTorch's own, by overload. An op that this version lacks is passed over."""
    aten = torch.ops.aten
    return dict(get_decompositions([getattr(aten, name) for name in names if hasattr(aten, name)]))


def trace_function(function: Callable[..., Any], examples: Sequence[Any], decompositions: Any) -> fx.GraphModule:
    """As functional ATen ops, with no gradients and no autocast."""
    with torch.no_grad(), torch._C._DisableAutocast():
        return make_fx(torch.func.functionalize(function), decompositions, tracing_mode="symbolic")(*examples)


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Partitioner,
    decompositions: Any,
) -> Callable[..., Any]:
    """PyTorch splits the joint graph itself, without calling `partition`, where it goes on to use the halves."""

    def partition_fn(joint: fx.GraphModule, examples: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        if not _needs_real_graphs(joint, examples):
            mutated = _inputs_behind(joint, InputMutationAOTOutput, "mutated_input")
            return partition(joint, num_fwd_outputs, mutated, _inputs_behind(joint, GradAOTOutput, "grad_of"))
        for node in joint.graph.nodes:  # With a checkpoint, PyTorch may recompute from a mutated input.
            node.meta.pop("recompute", None)
        return default_partition(joint, examples, num_fwd_outputs=num_fwd_outputs, **more)

    compile_graph = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partition_fn,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    with (
        patches.floats_left_symbolic(),
        patches.dense_gradients(),
        patches.backward_without_autocast(),
        patches.convolutions_unguarded(),
        patches.fake_results_unshared(),
        patches.guarded_items_kept(),
        patches.any_size_rebuilt(),
        patches.backward_without_tangents(),
    ):
        return compile_graph(totals.tagging(module), inputs)


def _needs_real_graphs(joint: fx.GraphModule, examples: Any) -> bool:
    """Whether PyTorch will use the forward and backward graphs itself, so that stand-ins for them would not do.

    It calls those of a nested region (which has no `examples`), and rewrites them for compiled autograd and for hooks.
    """
    inputs = (node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder"))
    return not examples or rewrites_backward() or any(isinstance(each, BackwardState) for each in inputs)


def _inputs_behind(joint: fx.GraphModule, kind: type, field: str) -> list[int]:
    """The inputs for which the graph returns a new value, or a gradient. A subclass's parts count as one."""
    outputs = map(whole_of, joint.graph.output_node().meta["desc"])
    found = {whole_of(getattr(each, field)) for each in outputs if isinstance(each, kind)}
    inputs = joint.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if whole_of(node.meta["desc"]) in found]


def output_roles(module: fx.GraphModule) -> tuple[list[int], dict[int, fx.Node]]:
    """The positions of the outputs that the user gets, and of those that are inputs' new values, with the inputs."""
    inputs = {node.meta.get("desc"): node for node in module.graph.find_nodes(op="placeholder")}
    outputs = list(enumerate(module.graph.output_node().meta.get("desc", ())))
    updates = ((i, each.mutated_input) for i, each in outputs if isinstance(each, InputMutationAOTOutput))
    results = [i for i, each in outputs if isinstance(each, PlainAOTOutput)]
    return results, {i: inputs[each] for i, each in updates if each in inputs}


def is_a_token(node: fx.Node) -> bool:
    """Whether it is one of the inputs that order the ops with effects. They come before all others."""
    return isinstance(node.meta.get("desc"), ForwardTokenAOTInput) and node.op == "placeholder"


def common_bases(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that each stand for several overlapping arguments, which are views of it."""
    descriptions = enumerate(node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder"))
    return [position for position, each in descriptions if isinstance(each, SyntheticBaseAOTInput | ViewBaseAOTInput)]


def has_no_common_base(error: BaseException) -> bool:
    """Whether tracing failed to make such an input, as it does for symbolic sizes if no argument records a base."""
    return "size_bytes_is_heap_allocated_" in str(error)


def takes_a_list(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Tell AOTAutograd to pass the arguments as one list, which the callee may empty."""

    def call(args: list[Any]) -> Any:
        return run(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
