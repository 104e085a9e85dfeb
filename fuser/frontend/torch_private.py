"""The private PyTorch names that compiling uses. Everything here works on torch 2.11 to 2.14."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from unittest import mock

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import compiled_autograd, optimize, pgo
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule, innermost_fn
from torch._dynamo.exc import BackendCompilerFailed, UncapturedHigherOrderOpError
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd import utils as aot_utils
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, InputMutationAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, OutputType
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental._backward_state import BackwardState

from fuser.frontend import attention_layers, eager_layouts, transfers, whole_interpolation
from runtime.errors import FuserError
from runtime.wrapping import Gradients, Wrapping

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
# Given a joint graph, its number of forward outputs, and which inputs are mutated and which need a gradient.
Partitioner = Callable[[fx.GraphModule, int, Sequence[int], Sequence[int]], tuple[fx.GraphModule, fx.GraphModule]]
GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

__all__ = ["FakeTensor", "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "UncapturedHigherOrderOpError"]


def decompositions(decomposed: Iterable[str]) -> dict[Any, Any]:
    aten = torch.ops.aten
    table: Any = get_decompositions([getattr(aten, name) for name in decomposed if hasattr(aten, name)])
    eager_layouts.add_to(table)
    table[aten.copy.default] = transfers.copy
    table[torch.ops.aten._native_multi_head_attention.default] = attention_layers.multi_head_attention
    table[torch.ops.aten._transformer_encoder_layer_fwd.default] = attention_layers.encoder_layer
    return table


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

    trace = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partition_fn,
        decompositions=decompositions(decomposed),
        keep_inference_input_mutations=True,
    )
    with _floats_left_symbolic(), _dense_tangents(), _backward_without_autocast(), whole_interpolation.kept_whole():
        return trace(module, inputs)


def _needs_real_graphs(joint: fx.GraphModule, examples: Any) -> bool:
    """A nested region's two halves are called as ATen graphs, and compiled autograd and traced hooks rewrite them."""
    inputs = (node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder"))
    return not examples or rewrites_backward() or any(isinstance(each, BackwardState) for each in inputs)


def rewrites_backward() -> bool:
    return bool(
        dynamo_config.compiled_autograd
        or compiled_autograd.compiled_autograd_enabled
        or aot_utils.saved_tensors_hooks_are_inlineable(aot_utils.top_saved_tensors_hooks())
    )


def _inputs_behind(joint: fx.GraphModule, kind: type, field: str) -> list[int]:
    """The inputs for which the graph returns a new value, or a gradient. A subclass's parts count as one."""

    def whole(description: Any) -> Any:
        return whole(description.base) if hasattr(description, "base") else description

    outputs = map(whole, joint.graph.output_node().meta["desc"])
    found = {whole(getattr(each, field)) for each in outputs if isinstance(each, kind)}
    return [i for i, node in enumerate(joint.graph.find_nodes(op="placeholder")) if whole(node.meta["desc"]) in found]


def output_roles(module: fx.GraphModule) -> tuple[list[int], dict[int, fx.Node]]:
    """The positions of the outputs that the user gets, and of those that are inputs' new values, with the inputs."""
    inputs = {node.meta.get("desc"): node for node in module.graph.find_nodes(op="placeholder")}
    outputs = list(enumerate(module.graph.output_node().meta.get("desc", ())))
    updates = ((i, each.mutated_input) for i, each in outputs if isinstance(each, InputMutationAOTOutput))
    results = [i for i, each in outputs if isinstance(each, PlainAOTOutput)]
    return results, {i: inputs[each] for i, each in updates if each in inputs}


def faked(op: Any, args: Any, kwargs: Any) -> Any:
    with detect_fake_mode(args) or FakeTensorMode(), enable_python_dispatcher():
        return op(*args, **kwargs)


def lazy_module(graph: fx.Graph, root: torch.nn.Module | None = None) -> fx.GraphModule:
    """Its Python is not generated unless it is called."""
    return _LazyGraphModule(root or torch.nn.Module(), graph)


def in_place_of(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """`graph` has the same inputs as Dynamo's `module`, and AOTAutograd is to know as much about them."""
    made = lazy_module(graph, module)
    made.meta |= module.meta
    vars(made).update((name, value) for name, value in vars(module).items() if "source" in name)
    for new, old in zip(graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder"), strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    return made


def fake_like(example: torch.Tensor) -> torch.Tensor:
    """In the fake mode that the backend is to use, which is not the one that made Dynamo's examples."""
    with detect_fake_mode() or FakeTensorMode():
        return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def has_fused_attention(query: torch.Tensor, key: torch.Tensor, has_mask: bool, **how: Any) -> bool:
    """Whether PyTorch would pick a fused kernel for operands of such types, heads and widths."""
    if query.is_cuda and not torch.cuda.is_available():
        return False
    like: dict[str, Any] = {"dtype": query.dtype, "device": query.device}
    with unset_fake_temporarily():
        q, k = (torch.empty(1, example_size(x.shape[-3]), 16, example_size(x.shape[-1]), **like) for x in (query, key))
        mask = torch.empty(16, 16, **like) if has_mask else None
        choice = torch._fused_sdp_choice(q.requires_grad_(query.requires_grad), k, k, mask, **how)
    return choice != torch.nn.attention.SDPBackend.MATH.value


def example_size(size: Any) -> int:
    """With no guard. It may steer a choice, and must decide no result."""
    return size if isinstance(size, int) else size.node.hint or 1


def fake_scalar() -> torch.Tensor:
    with detect_fake_mode() or FakeTensorMode():
        return torch.empty(())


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


def plain_wrapping() -> tuple[Wrapping, Gradients] | None:
    """For the forward graph that is being compiled, less what its partition decides.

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
    wrapping = Wrapping(
        written=tuple(mutated_inputs()),
        versioned=tuple(metadata.mutated_graph_handled_indices_seen_by_autograd),
        dynamic=tuple((i, tuple(sorted(each.dynamic_dims))) for i, each in tensors.items() if each.dynamic_dims),
    )
    return wrapping, Gradients(
        results=len(metadata.output_info),
        saved=0,
        of_inputs=(),
        of_results=tuple(i for i, o in tensors.items() if getattr(o, "requires_grad_for_backward", o.requires_grad)),
        constant=tuple(i for i, each in tensors.items() if not each.requires_grad),
        sources=(),
        is_deterministic=torch.are_deterministic_algorithms_enabled(),
    )


def takes_a_list(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Tell AOTAutograd to pass the arguments as one list, which the callee may empty."""

    def call(args: list[Any]) -> Any:
        return run(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


STATE_CHANGES = (
    torch._C._set_grad_enabled, torch._C._log_api_usage_once, torch.amp._enter_autocast, torch.amp._exit_autocast,
    torch.nn.attention._sdpa_kernel, torch.nn.attention._backend_from_string,
)  # fmt: skip


def expression_of(value: Symbolic) -> tuple[sympy.Basic, Any]:
    """With the environment that knows its symbols."""
    return value.node.expr, value.node.shape_env


def range_in(environment: Any, symbol: sympy.Symbol) -> tuple[float, float]:
    known = environment.var_to_range.get(symbol)
    if known is None:
        return -math.inf, math.inf
    low, high = known.lower, known.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def example_in(environment: Any, symbol: sympy.Symbol) -> sympy.Expr | None:
    """None for a symbol that comes from data."""
    values = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return values.get(symbol)


def source_name(placeholder: fx.Node) -> str | None:
    """What the user calls an input of the graph that Dynamo made, such as `L['x']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None) or getattr(placeholder, "_dynamo_source", None)
    return source and (source.name() if callable(source.name) else source.name)


# Dynamo's tracing of one Python frame

# Given the frame's arguments and a function that traces it, returns that function's result.
AroundTracing = Callable[[list[Any], Callable[[], Any]], Any]


class _Callback:
    """What Dynamo calls when no guards match a frame. A call that hits the cache never gets here, so pays nothing."""

    def __init__(self, convert: Callable[..., Any], around: AroundTracing) -> None:
        self._torchdynamo_orig_backend = convert  # Dynamo follows this to the backend, which keys its cache.
        self.around = around

    def __call__(self, frame: Any, *rest: Any) -> Any:
        arguments = [value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars]
        with compile_lock:  # On torch 2.11 a setting is shared by all threads.
            return self.around(arguments, lambda: self.trace(frame, *rest))

    def trace(self, *args: Any) -> Any:
        """Our own errors come out as themselves, so that a caller can catch them by type."""
        try:
            return self._torchdynamo_orig_backend(*args)
        except BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, FuserError):
                raise
            ours = error.inner_exception
        raise ours


def compile_frames(
    model: Any,
    backend: Callable[..., Any],
    options: dict[str, Any],
    dynamic: bool | None,
    fullgraph: bool,
    around: AroundTracing,
) -> Any:
    """`torch.compile`, with each tracing done by `around`. A copy of a compiled module keeps it."""
    wrapped = torch._TorchCompileWrapper(backend, None, options, dynamic)
    context = optimize(wrapped, nopython=fullgraph, dynamic=dynamic)
    if isinstance(context, OptimizeContext):  # It is not if the user has switched Dynamo off.
        context.callback = cast(Any, _Callback(cast(Any, context.callback), around))
    return context(model)


def has_compiled(traced: Any) -> bool:
    """False if Dynamo gave up on the frame, or found nothing in it to compile."""
    return traced.guarded_code is not None


def capturing_sizes_from_data() -> Any:
    return dynamo_config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)


_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


@contextmanager
def sizes_dynamic(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Have Dynamo trace these tensors' sizes as symbols. The marks do not outlast the tracing; the user's own stay."""
    unmarked = [each for each in tensors if not any(name.startswith("_dynamo_") for name in vars(each))]
    for tensor in unmarked:
        vars(tensor).update(zip(_MARKS, (set(range(tensor.dim())), True)))
    try:
        yield
    finally:
        for tensor in unmarked:
            for name in _MARKS:
                vars(tensor).pop(name, None)


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given, if `fn` is its result."""
    return fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)


def trace_aside(trace: Callable[[], Any]) -> Any:
    """Trace a frame with no regard to its earlier compilations, and with no effect on its later ones.

    Dynamo makes dynamic whatever differs from a tracing that it remembers, and past a few compilations of a function it
    runs the function uncompiled.
    """
    remembered, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    try:
        with dynamo_config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
            traced = trace()
    finally:
        pgo._CODE_STATE = remembered
    if has_compiled(traced):
        # Only compilations for the same objects count toward the limit, and no frame has this one.
        traced.guarded_code.guard_manager.id_matched_objs["<aside>"] = weakref.ref(trace_aside)
    return traced
