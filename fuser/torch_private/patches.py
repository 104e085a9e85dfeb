"""Everything that fuser changes in PyTorch. Each function is one patch, and its docstring is the reason for it.

A patch lasts for one `with` block, and acts only in the thread that entered it (see `per_thread`). The exceptions are
in the last section, "Seen by other threads".
"""

from __future__ import annotations

import functools
import itertools
import logging
import operator
import os
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from traceback import StackSummary
from typing import Any, TypeAlias

import sympy
import torch
from torch import _meta_registrations, fx
from torch._C import DispatchKey
from torch._dynamo import config as dynamo_config
from torch._dynamo import pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_capture_wrappers, graph_compile
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._higher_order_ops import effects
from torch._higher_order_ops.associative_scan import AssociativeScanOp
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, SymNumberMemoDescriptor
from torch._subclasses.functional_tensor import PythonFunctionalizeAPI
from torch.fx.experimental import _config as sizes_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._device import _device_constructors
from torch.utils._sympy.functions import PythonMod

from fuser.torch_private import fake_results
from fuser.torch_private.per_thread import configured, own_kernels, wrapped

Patch: TypeAlias = AbstractContextManager[Any]


# While Dynamo traces a frame


def weak_references_dropped() -> Patch:
    """Dynamo's weak references to the tensors that it has seen would make `swap_tensors` refuse them."""
    return configured(dynamo_config, invalidate_compile_context_weakrefs=True)


def capturing_sizes_from_data() -> Patch:
    """Dynamo would break the graph at `item`, `nonzero` and the other ops whose results' sizes come from data."""
    return configured(dynamo_config, capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)


def changed_sizes_static() -> Patch:
    """Dynamo would make a size symbolic once it has seen it change, even in a frame that fails with symbolic sizes."""
    return configured(dynamo_config, automatic_dynamic_shapes=False)


def no_limit_on_compilations() -> Patch:
    """A report must compile a function even if Dynamo has compiled it too often, and would now run it uncompiled."""
    return configured(dynamo_config, recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


def default_device_seen() -> Patch:
    """In torch 2.11, Dynamo hides `rand`, `arange` and their like from `torch.device`, so they end up on the CPU."""
    if _device_constructors() <= (known := torch_variables.get_overridable_functions()):
        return nullcontext()
    functions = known | _device_constructors()
    return wrapped(torch_variables, "get_overridable_functions", lambda original: functions)


def unused_subscripts_kept() -> Patch:
    """Dynamo drops an unused `x[indices]`, though a bad index makes it fail. It keeps `x.__getitem__(indices)`."""

    def remove_unused(original: Any, output: Any) -> None:
        for node in output.graph.find_nodes(op="call_function", target=operator.getitem):
            types = [getattr(each.meta.get("example_value"), "dtype", None) for each in node.all_input_nodes]
            if not node.users and types[:1] != [None] and {torch.int64, torch.int32}.intersection(types[1:]):
                with output.graph.inserting_before(node):
                    output.graph.call_method("__getitem__", node.args).meta.update(node.meta)
        original(output)

    return wrapped(OutputGraph, "remove_unused_graphargs", remove_unused)


@contextmanager
def transformed_frames_traced(under_vmap: bool) -> Iterator[None]:
    """Dynamo would run a frame uncompiled under `vmap`, and since torch 2.14 also one that is given a dual tensor."""

    def wrap(original: Any, *args: Any) -> Any:
        with torch.autograd.forward_ad._set_fwd_grad_enabled(False):
            return original(*args)

    def check_transforms(original: Any, translator: Any) -> None:
        if not under_vmap:
            original(translator)

    with (
        wrapped(VariableBuilder, "__call__", wrap),
        wrapped(InstructionTranslator, "_throw_if_in_functorch", check_transforms),
    ):
        yield


@contextmanager
def recurrent_layers_traced(steps: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Dynamo would give up on any frame that mentions an LSTM or its kin, since their ops unroll. `steps` do not."""
    with configured(dynamo_config, allow_rnn=True), traced_as(steps):
        yield


class _ReplaceableFunction(UserFunctionVariable):
    choosers: ContextVar[Mapping[Any, Callable[..., Any]]] = ContextVar("choosers")

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        def example(variable: Any) -> Any:
            variable = variable.realize()
            if isinstance(variable, TensorVariable):
                return variable.as_proxy().node.meta["example_value"]
            if isinstance(variable, ConstantVariable):
                return variable.as_python_constant()
            if isinstance(items := getattr(variable, "items", None), list | dict):
                return list(map(example, items.values() if isinstance(items, dict) else items))
            return None

        other = self.choosers.get()[self.fn](*map(example, args), **{key: example(x) for key, x in kwargs.items()})
        if other:
            return VariableTracker.build(tx, other).call_function(tx, args, kwargs)
        return super().call_function(tx, args, kwargs)


@contextmanager
def functions_replaced(choosers: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Where Dynamo would trace into one of these functions, its chooser may give another.

    A chooser gets the call's arguments: fake tensors, plain constants, lists for containers, and None for the rest.
    """

    def made(original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        if type(variable) is UserFunctionVariable and variable.fn in choosers:
            variable.__class__ = _ReplaceableFunction

    token = _ReplaceableFunction.choosers.set(choosers)
    try:
        with wrapped(UserFunctionVariable, "__init__", made):  # A wrapper of every call would deepen the recursion.
            yield
    finally:
        _ReplaceableFunction.choosers.reset(token)


def associative_scans_traced(scan: Callable[..., Sequence[Any]]) -> Patch:
    """PyTorch's op has a backward pass that is quadratic in the length, and none if its function captures a size."""

    def call(original: Any, op: Any, combine_fn: Any, xs: Any, additional_inputs: Any) -> Any:
        return tuple(scan(combine_fn, xs, additional_inputs))

    return wrapped(AssociativeScanOp, "__call__", call)


def trees_of_scans_traced(scan: Callable[..., Any]) -> Patch:
    """The generic mode of `associative_scan` would be traced as a tree of slices, whose depth fixes the length."""
    return wrapped(sys.modules[AssociativeScanOp.__module__], "generic_associative_scan", scan)


def graph_breaks_noted(note: Callable[[BaseException], None]) -> Patch:
    """Dynamo only logs why it breaks a graph, and a report needs the exception, which has the user's stack."""

    def log(original: Any, translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            note(exc)
        original(translator, code_options, reason, exc)

    return wrapped(InstructionTranslatorBase, "log_graph_break", log)


def convolutions_unguarded() -> Patch:
    """To predict a convolution's layout the tracer asks which library would run it, and so guards on its size.

    The CPU's libraries agree on the layout, except for channels-last volumes, so the guard only causes more traces.
    """

    def library_for(original: Any, *args: Any, **kwargs: Any) -> Any:
        x, weight = args[:2] or (kwargs["input"], kwargs["weight"])
        environment = x.fake_mode.shape_env if isinstance(x, FakeTensor) and x.device.type == "cpu" else None
        if environment is None or torch.channels_last_3d in map(suggest_memory_format, (x, weight)):
            return original(*args, **kwargs)
        with environment.suppress_guards():
            return original(*args, **kwargs)

    return wrapped(torch._C, "_select_conv_backend", library_for)


def fake_results_unshared() -> Patch:
    """If a custom op's fake function returns its argument, the tracer would take the argument for the result."""

    def dispatch(original: Any, mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fake_results.unshared(mode, op, (args, kwargs), original(mode, op, types, args, kwargs or {}))

    return wrapped(FakeTensorMode, "dispatch", dispatch)


# While a graph is traced to ATen ops


def floats_left_symbolic() -> Patch:
    """AOTAutograd would rewrite a changing float as a tensor, and retrace for each value where it cannot."""
    return wrapped(graph_compile, "tensorify_python_scalars", lambda original, *args: None)


def backward_without_autocast() -> Patch:
    """AOTAutograd would trace backward under forward's autocast, and so round the gradients of a float32 region."""
    if functorch_config.backward_pass_autocast != "same_as_forward":  # The user has chosen.
        return nullcontext()
    return configured(functorch_config, backward_pass_autocast="off")


def dense_gradients() -> Patch:
    """AOTAutograd would copy a result's gradient into that result's strides, even if they overlap, as `unfold`'s do."""

    def layout(original: Any, result: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found = original(result, *args, **kwargs)
        if found.stride is None or is_non_overlapping_and_dense_or_false(result):
            return found
        return MemoryFormatMeta(memory_format=suggest_memory_format(result))

    return wrapped(MemoryFormatMeta, "from_tensor", layout)


def strides_corrected(correct: Callable[[Any, Any, Any], Sequence[Any] | None]) -> Patch:
    """The tracer mispredicts some results' strides.

    `correct` is given an op, its arguments and its fake result. It returns better strides, or None.
    """

    def dispatch(original: Any, mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = original(mode, op, types, args, kwargs or {})
        if not isinstance(result, FakeTensor) or result.constant is not None:
            return result
        if (strides := correct(op, args, result)) is None:
            return result
        with mode:
            return torch.empty_strided(result.shape, strides, dtype=result.dtype, device=result.device)

    return wrapped(FakeTensorMode, "dispatch", dispatch)


def unused_checks_kept(can_fail: Callable[[fx.Node], bool]) -> Patch:
    """Tracing would drop an op whose result is not used, though a bad index makes it fail."""

    def is_impure(original: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return original(node, *args, **kwargs) or (not node.users and can_fail(node))

    return wrapped(fx.Node, "is_impure", is_impure)


def unused_draws_kept() -> Patch:
    """Tracing would drop a random op whose result is not used, though it moves the generator on."""
    return wrapped(fx.Node, "is_impure", lambda original, node, *args, **kwargs: original(node, impure_random=True))


def backward_without_tangents() -> Patch:
    """Inside a dual level, AOTAutograd would trace the gradients' tangents too, which it drops or fails on."""

    @contextmanager
    def in_backward(original: Any) -> Iterator[None]:
        with original(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
            yield

    return wrapped(graph_capture_wrappers, "set_partitioner_tag_is_backward", in_backward)


def guarded_items_kept() -> Patch:
    """Dynamo guards on the value of a 0-d integer argument, as on a size.

    AOTAutograd would forget that, and take the argument's `.item()` for a new number from data. It could then decide a
    question about that number otherwise than Dynamo did.
    """

    def remembered(original: Any, memo: Any, tensor: Any, kind: Any = None) -> Any:
        number = getattr(tensor, "_item_memo", None) if memo._name == "item_memo" else None
        if isinstance(number, torch.SymInt) and not free_unbacked_symbols(number):
            tensor._item_memo_epoch = tensor.fake_mode.epoch
        return original(memo, tensor, kind)

    return wrapped(SymNumberMemoDescriptor, "__get__", remembered)


def autograd_function_adapted(adapt: Callable[[Any], Callable[..., Any]]) -> Patch:
    """AOTAutograd has no hook for the `autograd.Function` that it makes for a graph, which differs from eager.

    `adapt` is given that class's `apply`, and returns what to call in its place.
    """

    def post_compile(original: Any, wrapper: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        return original(wrapper, adapt(compiled) if wrapper.trace_joint else compiled, *args, **kwargs)

    return wrapped(RuntimeWrapper, "post_compile", post_compile)


@contextmanager
def traced_as(steps: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Tracing, and autograd with it, sees each op's `steps`. A table of decompositions would come after autograd."""
    with ExitStack() as stack:
        for op, function in steps.items():
            kernels = {DispatchKey.Autograd: function, DispatchKey.CompositeImplicitAutograd: function}
            stack.enter_context(own_kernels(op, kernels))
        yield


@contextmanager
def traced_whole(allocators: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """PyTorch would decompose these ops before autograd sees them. Each comes with a function that makes its result."""

    def has_own_shape_rule(original: Any, mode: FakeTensorMode, op: Any) -> bool:
        return op in allocators or original(mode, op)

    with ExitStack() as stack:
        stack.enter_context(wrapped(FakeTensorMode, "cpp_meta_supports_symint", has_own_shape_rule))
        for op, allocate in allocators.items():
            stack.enter_context(own_kernels(op, {DispatchKey.Meta: allocate}))
        yield


# While a model is exported


def sizes_may_be_one(may: bool = True) -> Patch:
    """An op would take the short cut that the example's sizes allow, and not the way that serves every size."""
    return configured(sizes_config, backed_size_oblivious=may)


def data_pointers_refused() -> Patch:
    """A fake tensor's `data_ptr` must fail, as it does in the fake mode that `torch.export` makes for itself."""
    return configured(functorch_config, fake_tensor_allow_unsafe_data_ptr_access=False)


def innermost_line_kept() -> Patch:
    """Tracing keeps only the frames of functions called `forward`, so it loses the user's line in any other."""
    ours = os.path.dirname(os.path.dirname(__file__)), *torch.__path__, sysconfig.get_path("stdlib")
    folders, packages = tuple(each + os.sep for each in ours), sysconfig.get_path("purelib")

    def is_the_users(file: str) -> bool:
        """Without a virtual environment, packages lie inside the standard library's folder."""
        return not file.startswith(("<", *folders[: -1 if file.startswith(packages) else None]))

    def filtered(original: Any, tracer: Any, frames: StackSummary) -> StackSummary:
        kept = original(tracer, frames)
        inner = itertools.takewhile(lambda frame: not kept or frame is not kept[-1], reversed(frames))
        theirs = next((frame for frame in inner if is_the_users(frame.filename)), None)
        return StackSummary.from_list([*kept, theirs]) if kept and theirs else kept

    return wrapped(fx.proxy.TracerBase, "_filter_traceback_frames", filtered)


@contextmanager
def any_size_rebuilt() -> Iterator[None]:
    """The tracer rebuilds a size that it has not seen computed. But it would pass all of a product's factors to one
    `mul`, and does not know Python's `%`."""

    def in_pairs(original: Any, tracer: Any, size: Any, out: Any = None) -> Any:
        if isinstance(size, sympy.Mul | sympy.Add) and len(size.args) > 2 and size not in tracer.sympy_expr_tracker:
            size = size.func(size.args[0], size.func(*size.args[1:]), evaluate=False)
        return original(tracer, size, out)

    with (
        wrapped(proxy_tensor, "_build_proxy_for_sym_expr", in_pairs),
        wrapped(proxy_tensor, "_sympy_handlers", lambda original: {PythonMod: operator.mod} | original()),
    ):
        yield


def effects_without_tokens() -> Patch:
    """Functionalisation would thread a token through each op with an effect, such as a print.

    Nothing in an export moves or removes such an op, and the importer keeps its place, so it stays a plain call.
    """

    def plain_call(original: Any, discovering: bool, tokens: Any, op: Any, args: Any, kwargs: Any) -> Any:
        functional = PythonFunctionalizeAPI()
        args, kwargs = functional.unwrap_tensors((args, kwargs))
        with functional.redispatch_to_next():
            return functional.wrap_tensors(op(*args, **kwargs))

    return wrapped(effects, "handle_effects", plain_call)


@contextmanager
def failing_quietly() -> Iterator[None]:
    """PyTorch logs a traceback when an op refuses its fake operands, though the error is raised too."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.exc_info or threading.get_ident() != thread

    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


# Seen by other threads
#
# The first four hold Dynamo's lock, so no `torch.compile` and no other `fuser.export` runs meanwhile. Three of them are
# PyTorch's own switches, which `torch.export` sets in the same way.


@contextmanager
def earlier_sizes_forgotten() -> Iterator[None]:
    """Dynamo makes dynamic whatever differs from a tracing that it remembers. A report must not see or add to those."""
    with compile_lock:
        remembered, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
        try:
            yield
        finally:
            pgo._CODE_STATE = remembered


@contextmanager
def composites_kept_whole(ops: Iterable[Any]) -> Iterator[None]:
    """Tracing would open an op that is defined by others, such as `lstm`, whose steps would fix its length.

    Other threads still see the ops' usual kernels. They also see a shape rule for each op, which runs its definition.
    """
    from torch._export.utils import _special_op_to_preserve_cia
    from torch.export.exported_program import _override_composite_implicit_decomp

    kept = dict.fromkeys(ops, _special_op_to_preserve_cia)
    with compile_lock, ExitStack() as stack:
        for op in kept:
            stack.enter_context(own_kernels(op))
        stack.enter_context(_override_composite_implicit_decomp(kept))
        yield


@contextmanager
def flagged_as_exporting() -> Iterator[None]:
    """A model may ask `torch.compiler.is_exporting()`, and must take the same branch whenever an export runs it."""
    from torch._export.utils import _compiling_state_context

    with compile_lock, _compiling_state_context():
        yield


@contextmanager
def libraries_switched_off() -> Iterator[None]:
    """With oneDNN, NNPACK or cuDNN switched on, tracing would pick ops that exist on only one kind of device."""
    from torch.export._trace import _ignore_backend_decomps

    with compile_lock, _ignore_backend_decomps():
        yield


@contextmanager
def with_attribute(module: torch.nn.Module, name: str, value: Any) -> Iterator[None]:
    """An attribute of the user's own module, such as its `forward`, while a report or an export has that module."""
    own = vars(module)
    was_set, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if was_set:
            own[name] = before
        else:
            del own[name]


def add_shape_rule_for_encoder_layers() -> None:
    """Before torch 2.14, Dynamo cannot tell this op's shape, and so leaves a whole layer uncompiled in inference.

    This one is permanent, since under `torch.compile` Dynamo needs the rule before it calls the backend.
    """
    name = "aten::_transformer_encoder_layer_fwd"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        torch.library.register_fake(name, lambda x, *args, **kwargs: x.new_empty(x.shape))


@functools.cache
def add_shape_rule_for_grouped_products() -> None:
    """The tracer knows `grouped_mm` only in 16 bits, though eager runs it in float32 too. It is permanent likewise."""
    original = _meta_registrations._meta_grouped_mm_common

    def result(left: Any, right: Any, *args: Any, **named: Any) -> Any:
        if args or named.get("scale_a") is not None or not left.dtype == right.dtype == torch.float32:
            return original(left, right, *args, **named)
        torch._check(left.dim() in (2, 3) and right.dim() in (2, 3), lambda: "Multiplicands must be 2D or 3D")
        return _meta_registrations._create_grouped_mm_output_tensor(left, right, named["offs"], named["out_dtype"])

    _meta_registrations._meta_grouped_mm_common = result  # type: ignore[assignment]
