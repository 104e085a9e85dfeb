"""AOTAutograd, which traces Dynamo's graph to ATen ops, with their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, InputMutationAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, OutputType
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.aten.importer import early_checks
from fuser.aten.tracing import attention_layers, eager_layouts, refusals, transfers, whole_interpolation
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.aten.tracing.writes import mark_writes
from fuser.runtime.python.autograd.gradients import Gradients
from fuser.runtime.python.autograd.wrapping import Wrapping
from fuser.torch_private import fakes, totals
from fuser.torch_private.autograd_function import rewrites_backward, whole_of

# Given a joint graph, its number of forward outputs, and which inputs are mutated and which need a gradient.
Partitioner = Callable[[fx.GraphModule, int, Sequence[int], Sequence[int]], tuple[fx.GraphModule, fx.GraphModule]]
GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def decompositions(decomposed: Iterable[str]) -> dict[Any, Any]:
    aten = torch.ops.aten
    table: Any = get_decompositions([getattr(aten, name) for name in decomposed if hasattr(aten, name)])
    table = {op: functools.partial(refusals.unless_refused, op, steps) for op, steps in table.items()}
    eager_layouts.add_to(table)
    table[aten.copy.default] = transfers.copy
    table[torch.ops.aten._native_multi_head_attention.default] = attention_layers.multi_head_attention
    table[torch.ops.aten._transformer_encoder_layer_fwd.default] = attention_layers.encoder_layer
    return {op: steps for op, steps in table.items() if op not in REGISTERED}


def trace_steps(function: Callable[..., Any], examples: Sequence[Any], decomposed: Iterable[str]) -> fx.GraphModule:
    """While a graph is being compiled: a function of some of its values, as functional ATen ops."""
    with torch.no_grad(), torch._C._DisableAutocast(), whole_interpolation.kept_whole():
        trace = make_fx(torch.func.functionalize(function), decompositions(decomposed), tracing_mode="symbolic")
        return trace(*examples)


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    partition: Partitioner,
    decomposed: Iterable[str],
) -> Callable[..., Any]:
    """The graphs are functional, but for a last `copy_` into each input that was mutated."""

    def partition_fn(joint: fx.GraphModule, examples: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        if not _needs_real_graphs(joint, examples):
            mutated = _inputs_behind(joint, InputMutationAOTOutput, "mutated_input")
            return partition(joint, num_fwd_outputs, mutated, _inputs_behind(joint, GradAOTOutput, "grad_of"))
        for node in joint.graph.nodes:  # With a checkpoint, PyTorch may recompute from a mutated input.
            node.meta.pop("recompute", None)
        return default_partition(joint, examples, num_fwd_outputs=num_fwd_outputs, **more)

    mark_writes(module)
    trace = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partition_fn,
        decompositions=decompositions(decomposed),
        keep_inference_input_mutations=True,
    )
    with (
        _floats_left_symbolic(),
        _dense_tangents(),
        _backward_without_autocast(),
        whole_interpolation.kept_whole(),
        _keeping_checks(),
        fakes.convolutions_unguarded(),
        fakes.guarded_items_kept(),
    ):
        return trace(totals.tagging(module), inputs)


def _needs_real_graphs(joint: fx.GraphModule, examples: Any) -> bool:
    """A nested region's two halves are called as ATen graphs, and compiled autograd and traced hooks rewrite them."""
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


@contextmanager
def _floats_left_symbolic() -> Iterator[None]:
    """AOTAutograd would rewrite a changing float as a tensor, and retrace for each value where it cannot."""
    with compile_lock, mock.patch.object(graph_compile, "tensorify_python_scalars"):
        yield


def _backward_without_autocast() -> Any:
    """AOTAutograd would trace backward under forward's autocast, and so round the gradients of a float32 region."""
    config: Any = functorch_config
    chosen = config.backward_pass_autocast
    return config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


def _dense_tangents() -> Any:
    """AOTAutograd would copy a result's gradient into that result's strides, even if they overlap, as `unfold`'s do."""
    theirs = MemoryFormatMeta.from_tensor

    def layout(result: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found: Any = theirs(result, *args, **kwargs)
        if found.stride is None or is_non_overlapping_and_dense_or_false(result):
            return found
        return MemoryFormatMeta(memory_format=suggest_memory_format(result))

    return mock.patch.object(MemoryFormatMeta, "from_tensor", staticmethod(layout))


def _keeping_checks() -> Any:
    """Tracing would drop an op whose result is not used, though a bad index makes it fail."""
    theirs = fx.Node.is_impure

    def is_impure(node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return theirs(node, *args, **kwargs) or (not node.users and early_checks.can_fail(node))

    return mock.patch.object(fx.Node, "is_impure", is_impure)


@contextmanager
def keeping_unused_draws() -> Iterator[None]:
    """Tracing would drop a random op whose result is not used, though it moves the generator on."""
    is_impure = fx.Node.is_impure
    with compile_lock, mock.patch.object(fx.Node, "is_impure", lambda node, *_, **__: is_impure(node, True)):
        yield


def mutated_inputs() -> list[int]:
    """Of the forward graph that is being compiled."""
    metadata: Any = TracingContext.get().fw_metadata
    return [position for position, each in enumerate(metadata.input_info) if each.mutates_data]


def take_over_sole_views() -> list[int]:
    """Of the forward graph that is being compiled: the outputs that are memory of their own as far as the caller knows.

    AOTAutograd would give those that are views a new version counter, which hides a write to memory that is saved.
    """
    metadata: Any = TracingContext.get().fw_metadata
    metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = OutputType.non_alias, OutputType.unsafe_view_alias
    return [i for i, each in enumerate(metadata.output_info, first) if each.output_type in kinds]


def plain_wrapping() -> Wrapping | None:
    """For the forward graph that is being compiled, less its gradients.

    None if AOTAutograd's wrappers have more to do: to write an input or rebuild a view outside the graph, for instance.
    """
    context = TracingContext.get()
    metadata: Any = context.fw_metadata
    if (
        metadata.mutated_inp_runtime_indices
        or metadata.aliased_out_indices
        or metadata.tokens
        or metadata.grad_enabled_mutation is not None
        or metadata.is_rng_op_functionalized
        or context.guards_context.aotautograd_guards
    ):
        return None
    tensors = {i: each for i, each in enumerate(metadata.output_info) if issubclass(each.raw_type, torch.Tensor)}
    return Wrapping(
        written=tuple(mutated_inputs()),
        versioned=tuple(metadata.mutated_graph_handled_indices_seen_by_autograd),
        dynamic=tuple((i, tuple(sorted(each.dynamic_dims))) for i, each in tensors.items() if each.dynamic_dims),
    )


def gradients_plan() -> tuple[Gradients, int]:
    """For the forward graph that is being compiled, less what its partition decides.

    Its results are the new values of some inputs, whose number comes too, then the user's, then some views' bases.
    """
    metadata: Any = TracingContext.get().fw_metadata
    updates = [metadata.input_info[position] for position in metadata.mutated_inp_runtime_indices]
    outputs = list(enumerate(metadata.output_info, len(updates)))
    tensors = {i: each for i, each in outputs if issubclass(each.raw_type, torch.Tensor)}
    kinds = OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view
    own = {i: each for i, each in tensors.items() if each.output_type in kinds}
    bases = range(first := len(updates) + len(outputs), first + metadata.num_intermediate_bases)
    of_results = (
        *(i for i, each in enumerate(updates) if each.mutates_data and each.requires_grad),
        *(i for i, each in own.items() if getattr(each, "requires_grad_for_backward", each.requires_grad)),
        *bases,
    )
    constant = tuple(i for i, each in tensors.items() if not each.requires_grad)
    return Gradients(bases.stop, 0, (), of_results, constant, torch.are_deterministic_algorithms_enabled()), len(
        updates
    )


def recording_views(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """With no backward graph, AOTAutograd would remake a returned view of an input with `as_strided`.

    That has another gradient if the input's elements overlap.
    """
    metadata: Any = TracingContext.get().fw_metadata
    if not any(each.requires_grad and each.base_idx is not None for each in metadata.output_info):
        return run

    def recorded(args: list[Any]) -> Any:
        with torch.autograd._force_original_view_tracking(True):
            return run(args)

    return recorded


def takes_a_list(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Tell AOTAutograd to pass the arguments as one list, which the callee may empty."""

    def call(args: list[Any]) -> Any:
        return run(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
