"""Dynamo, which traces a Python frame to a graph."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary, walk_tb
from types import CodeType, MethodType
from typing import Any, cast
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dynamo import config as dynamo_config
from torch._dynamo import optimize, pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule, innermost_fn
from torch._dynamo.exc import (
    BackendCompilerFailed,
    TorchDynamoException,
    TorchRuntimeError,
    UncapturedHigherOrderOpError,
)
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import guard_failures
from torch._dynamo.variables import torch as torch_variables
from torch._guards import TracingContext
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._device import _device_constructors

from fuser.runtime.errors import FuserError
from fuser.runtime.interrupts import interrupted_safely
from fuser.torch_private.fakes import convolutions_unguarded, lazy_module
from fuser.torch_private.state import restored_on_failure

__all__ = ["TorchDynamoException", "TorchRuntimeError", "UncapturedHigherOrderOpError"]


def in_place_of(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """`graph` has the same inputs as Dynamo's `module`, and AOTAutograd is to know as much about them."""
    made = lazy_module(graph, module)
    made.meta |= module.meta
    vars(made).update((name, value) for name, value in vars(module).items() if "source" in name)
    for new, old in zip(graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder"), strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    return made


STATE_CHANGES = (
    torch._C._set_grad_enabled, torch._C._log_api_usage_once, torch.amp._enter_autocast, torch.amp._exit_autocast,
    torch.nn.attention._sdpa_kernel, torch.nn.attention._backend_from_string,
)  # fmt: skip


def source_name(placeholder: fx.Node) -> str | None:
    """What the user calls an input of the graph that Dynamo made, such as `L['x']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None) or getattr(placeholder, "_dynamo_source", None)
    return source and (source.name() if callable(source.name) else source.name)


def has_read(source: str) -> bool:
    """Whether the code that is being traced has looked at what has this name."""
    return any(guard.name == source for guard in TracingContext.get().guards_context.dynamo_guards)


def value_of(source: str) -> Any:
    """Dynamo's names are Python, in terms of the locals and globals of the frame that is being traced."""
    output = InstructionTranslator.current_tx().output
    return eval(source, {"L": output.local_scope, "G": output.global_scope})


ENCODER_LAYER = torch._transformer_encoder_layer_fwd

# Given the frame's code, its arguments and a function that traces it, returns that function's result.
AroundTracing = Callable[[CodeType, list[Any], Callable[[], Any]], Any]


class _Callback:
    """What Dynamo calls when no guards match a frame. A call that hits the cache never gets here, so pays nothing."""

    def __init__(self, convert: Callable[..., Any], around: AroundTracing) -> None:
        self._torchdynamo_orig_backend = convert  # Dynamo follows this to the backend, which keys its cache.
        self.around = around

    def __call__(self, frame: Any, *rest: Any) -> Any:
        arguments = [value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars]
        # Dynamo's weak references to the tensors that it has seen would make `swap_tensors` refuse them.
        forgetting = dynamo_config.patch(invalidate_compile_context_weakrefs=True)
        with interrupted_safely(), compile_lock, forgetting:  # On torch 2.11 a setting is shared by all threads.
            return self.around(frame.f_code, arguments, lambda: self.trace(frame, *rest))

    def trace(self, *args: Any) -> Any:
        """Our own errors come out as themselves, so that a caller can catch them by type."""
        try:
            with restored_on_failure(), convolutions_unguarded(), _default_device_seen(), _keeping_subscripts():
                return self._torchdynamo_orig_backend(*args)
        except BackendCompilerFailed as error:
            if not isinstance(error.inner_exception, FuserError):
                raise
            ours = error.inner_exception
        raise ours


def _default_device_seen() -> Any:
    """In PyTorch 2.11, Dynamo hides `rand`, `arange` and their like from `torch.device`, so they end up on the CPU."""
    functions = torch_variables.get_overridable_functions() | _device_constructors()
    return mock.patch.object(torch_variables, "get_overridable_functions", lambda: functions)


def _keeping_subscripts() -> Any:
    """Dynamo drops an unused `x[indices]`, though a bad index makes it fail. It keeps a method's call."""
    theirs = OutputGraph.remove_unused_graphargs

    def remove_unused(output: Any) -> None:
        for node in output.graph.find_nodes(op="call_function", target=operator.getitem):
            types = [getattr(each.meta.get("example_value"), "dtype", None) for each in node.all_input_nodes]
            if not node.users and types[:1] != [None] and {torch.int64, torch.int32}.intersection(types[1:]):
                with output.graph.inserting_before(node):
                    output.graph.call_method("__getitem__", node.args).meta.update(node.meta)
        theirs(output)

    return mock.patch.object(OutputGraph, "remove_unused_graphargs", remove_unused)


@interrupted_safely()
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


def changed_sizes_static() -> Any:
    return dynamo_config.patch(automatic_dynamic_shapes=False)


def capturing_sizes_from_data() -> Any:
    return dynamo_config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)


def _environment() -> Any:
    """What is known of the sizes of the frame that is being traced, if one is."""
    context = TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def has_read_data() -> bool:
    """Whether some size or number of the frame that is being traced comes from data."""
    return bool((environment := _environment()) and any(map(free_unbacked_symbols, environment.var_to_range)))


def has_assumed_of_data() -> bool:
    """Whether the graph asserts more about a number from data than that it lies between two bounds.

    The tracer asserts that two such sizes are equal where they broadcast, though one may be 1.
    """
    environment = _environment()
    asserted = (each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts)
    is_replaced = any(map(free_unbacked_symbols, environment.replacements))
    return is_replaced or any(each.has(sympy.Eq, sympy.Ne) for each in asserted)


def all_nodes_made(graph: fx.Graph) -> list[fx.Node]:
    """In the order that they were made. Dynamo erases those whose results it has folded into its own decisions."""
    return [each for each in graph._graph_namespace._obj_to_name if isinstance(each, fx.Node)]


def is_erased(node: fx.Node) -> bool:
    return node._erased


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


@contextmanager
def sizes_unmarked(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Hide the marks by which the graph before a break makes its results' sizes dynamic in the next."""
    marks = [(vars(each), name) for each in tensors for name in vars(each) if name.startswith("_dynamo_")]
    hidden = [(own, name, own.pop(name)) for own, name in marks]
    try:
        yield
    finally:
        for own, name, mark in hidden:
            own[name] = mark


def needs_static_views(error: Exception) -> bool:
    """Dynamo cannot guard a size of a view's base, or AOTAutograd cannot make one base for arguments that overlap."""
    in_guards = any(frame.f_code.co_name == "produce_guards_verbose" for frame, _ in walk_tb(error.__traceback__))
    return in_guards or "size_bytes_is_heap_allocated_" in str(error)


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given, if `fn` is its result."""
    if isinstance(fn, MethodType) and (inner := innermost_fn(fn.__func__)) is not fn.__func__:
        return MethodType(inner, fn.__self__)
    return fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)


@contextmanager
def parts_uncompiled(fn: Any) -> Iterator[None]:
    """A module that has been compiled in place, or whose `forward` has, would go to its own backend."""
    owner = getattr(fn, "__self__", fn)
    with ExitStack() as patches:
        for module in owner.modules() if isinstance(owner, torch.nn.Module) else ():
            if (plain := uncompiled(forward := module.forward)) is not forward:
                patches.enter_context(_with_attribute(module, "forward", plain))
            if module._compiled_call_impl:
                patches.enter_context(_with_attribute(module, "_compiled_call_impl", None))
        yield


@contextmanager
def _with_attribute(module: torch.nn.Module, name: str, value: Any) -> Iterator[None]:
    own = vars(module)
    old, own[name] = own.get(name), value
    try:
        yield
    finally:
        own.pop(name) if old is None else own.update({name: old})


def is_a_launch(node: fx.Node) -> bool:
    return node.target is triton_kernel_wrapper_mutation


def is_foreign(node: fx.Node) -> bool:
    """Whether it calls an op that is not PyTorch's own arithmetic."""
    op: Any = node.target
    if isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(op).startswith(("aten.", "prims."))
    is_a_print = isinstance(op, torch._ops.HigherOrderOperator) and op.name() == "print"
    return is_a_print or is_a_launch(node) or isinstance(op, torch.library.CustomOpDef)


def launched_by(node: fx.Node) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A user's Triton kernel and its constant arguments, which a node holds by number, and the other operands."""
    rest: dict[str, Any] = dict(node.kwargs)
    kernel = kernel_side_table.get_kernel(rest.pop("kernel_idx"))
    return kernel, kernel_side_table.get_constant_args(rest.pop("constant_args_idx")), rest


def failed_guards(code: CodeType) -> list[str]:
    """Why Dynamo has traced it again in this process."""
    return list(guard_failures.get(code, ()))


def has_hit_the_limit(failures: Iterable[str]) -> bool:
    """Each failure begins with the number of the compilation whose guard it is."""
    return len({each.partition(":")[0] for each in failures}) >= dynamo_config.recompile_limit


def reopen(codes: Iterable[CodeType] | None = None) -> None:
    """Have Dynamo look again at functions that it has given up on: by default, those that have hit its limit."""
    frames = torch._C._dynamo.eval_frame
    usual = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    for code in (
        [each for each, failures in guard_failures.items() if has_hit_the_limit(failures)] if codes is None else codes
    ):
        frames.set_code_exec_strategy(code, usual)


def users_stack(error: BaseException) -> list[FrameSummary]:
    return list(getattr(error, "real_stack", None) or ())


def noting_breaks(note: Callable[[BaseException], None]) -> Any:
    theirs = InstructionTranslatorBase.log_graph_break

    def noted(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            note(exc)
        theirs(translator, code_options, reason, exc)

    return mock.patch.object(InstructionTranslatorBase, "log_graph_break", noted)


def trace_aside(code: CodeType, trace: Callable[[], Any], on_failure: Callable[[str], None]) -> Any:
    """Trace a frame with no regard to its earlier compilations, and with no effect on its later ones.

    Dynamo makes dynamic whatever differs from a tracing that it remembers, and past a few compilations of a function it
    runs the function uncompiled. `on_failure` is told whenever a guard of this tracing causes another.
    """
    remembered, pgo._CODE_STATE, failed = pgo._CODE_STATE, defaultdict(pgo.CodeState), failed_guards(code)
    try:
        with dynamo_config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
            traced = trace()
    finally:
        pgo._CODE_STATE, guard_failures[code] = remembered, failed
    if has_compiled(traced):
        # Only compilations for the same objects count toward the limit, and no frame has this one.
        guards = traced.guarded_code.guard_manager
        guards.id_matched_objs["<aside>"] = weakref.ref(trace_aside)
        guards.guard_fail_fn = lambda failure: on_failure(guard_failures[failure.orig_code].pop())
    return traced
