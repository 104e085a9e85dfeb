"""Control how Dynamo traces a Python frame."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_tb
from types import CodeType
from typing import Any, cast

import torch
from torch._dynamo import optimize
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule
from torch._dynamo.exc import (
    BackendCompilerFailed,
    TorchDynamoException,
    TorchRuntimeError,
    UncapturedHigherOrderOpError,
)

from fuser.torch_private import patches
from fuser.torch_private.aot_autograd import has_no_common_base
from fuser.torch_private.state import restored_on_failure

__all__ = ["BackendCompilerFailed", "TorchDynamoException", "TorchRuntimeError", "UncapturedHigherOrderOpError"]

# It is given a frame's code, its arguments and a function that traces the frame, and returns that function's result.
AroundTracing = Callable[[CodeType, list[Any], Callable[[], Any]], Any]


class _Callback:
    """What Dynamo calls when no guards match a frame. A call that hits the cache never gets here, so pays nothing."""

    def __init__(self, convert: Callable[..., Any], around: AroundTracing) -> None:
        self._torchdynamo_orig_backend = convert  # Dynamo follows this to the backend, which keys its cache.
        self.around = around

    def __call__(self, frame: Any, *rest: Any) -> Any:
        arguments = [value for name, value in frame.f_locals.items() if name not in frame.f_code.co_freevars]
        with compile_lock:  # `around` marks the arguments, which another thread's tracing must not see.
            return self.around(frame.f_code, arguments, lambda: self.trace(frame, *rest))

    def trace(self, *args: Any) -> Any:
        with (
            restored_on_failure(),
            patches.weak_references_dropped(),
            patches.convolutions_unguarded(),
            patches.fake_results_unshared(),
            patches.default_device_seen(),
            patches.unused_subscripts_kept(),
        ):
            return self._torchdynamo_orig_backend(*args)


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
    compiled = context(model)
    if isinstance(compiled, OptimizedModule) and _is_given_up_by_others(model):
        compiled.forward = context(_in_a_frame_of_its_own(model))
    return _with_working_hooks(compiled) if isinstance(compiled, OptimizedModule) else compiled


def _is_given_up_by_others(model: torch.nn.Module) -> bool:
    """Plain `torch.compile` marks a function that uses an LSTM or its kin, so that no backend is offered it again."""
    modules = list(model.modules())
    is_lazy = any(isinstance(each, torch.nn.modules.lazy.LazyModuleMixin) for each in modules)
    return not is_lazy and any(isinstance(each, torch.nn.RNNBase) for each in modules)


def _in_a_frame_of_its_own(model: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # Dynamo counts compilations by the code object.
    return forward


def _with_working_hooks(wrapper: OptimizedModule) -> OptimizedModule:
    """A subclass could do this, but Dynamo recognises a wrapper by its exact type."""
    # `register_full_backward_hook` keeps a hook in the wrapper, but sets the flag on the model inside it. The wrapper
    # calls its hooks only if it sees that flag, which it does once it has none of its own.
    vars(wrapper).pop("_is_full_backward_hook", None)
    vars(wrapper)["__deepcopy__"] = functools.partial(_copy_with_hooks, weakref.ref(wrapper))
    return wrapper


def _copy_with_hooks(reference: Callable[[], Any], memo: dict[int, Any]) -> OptimizedModule:
    """PyTorch would copy the model into a new wrapper, and lose the hooks that the old wrapper holds."""
    wrapper = reference()
    make, arguments = wrapper.__reduce__()
    made = memo[id(wrapper)] = _with_working_hooks(make(*copy.deepcopy(arguments, memo)))
    vars(made).update({name: copy.deepcopy(value, memo) for name, value in vars(wrapper).items() if "_hooks" in name})
    if methods_of := vars(wrapper).get("_methods_of"):
        add_methods(made, methods_of)
    return made


def add_methods(wrapper: Any, methods_of: Callable[[Any], Mapping[str, Any]]) -> None:
    """The wrapper finds these before it asks its model. A copy of it gets them anew, for the copy of the model."""
    if isinstance(wrapper, OptimizedModule):
        methods = {
            name: each for name, each in methods_of(wrapper._orig_mod).items() if not hasattr(OptimizedModule, name)
        }
        vars(wrapper).update(methods, _methods_of=methods_of)


def in_place_of_compiled(compiled: Any, function: Callable[..., Any]) -> Any:
    """`function`, with the signature of `compiled`, and the marks by which PyTorch finds what that was made from."""

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(call)["_torchdynamo_wrapper_id"] = id(call)
    return call


def has_compiled(traced: Any) -> bool:
    """Of a tracing's result. False if Dynamo gave up on the frame, or found nothing in it to compile."""
    return traced.guarded_code is not None


def needs_static_views(error: Exception) -> bool:
    """Dynamo cannot guard a size of a view's base, or AOTAutograd cannot make one base for arguments that overlap."""
    in_guards = any(frame.f_code.co_name == "produce_guards_verbose" for frame, _ in walk_tb(error.__traceback__))
    return in_guards or has_no_common_base(error)


def _marks_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes by which `mark_dynamic` and its like tell Dynamo how to trace a tensor."""
    return {name: value for name, value in vars(tensor).items() if name.startswith("_dynamo_")}


def sizes_dynamic(tensors: Sequence[torch.Tensor]) -> AbstractContextManager[None]:
    return dimensions_dynamic([(tensor, range(tensor.dim())) for tensor in tensors])


@contextmanager
def dimensions_dynamic(tensors: Sequence[tuple[torch.Tensor, Iterable[int]]]) -> Iterator[None]:
    """Have Dynamo trace these sizes as symbols. The marks do not outlast the tracing; the user's own stay."""
    unmarked = [(tensor, dims) for tensor, dims in tensors if not _marks_of(tensor)]
    for tensor, dims in unmarked:
        vars(tensor).update(_dynamo_weak_dynamic_indices=set(dims), _has_dynamo_dim_marking=True)
    try:
        yield
    finally:
        for tensor, _ in unmarked:
            vars(tensor).pop("_dynamo_weak_dynamic_indices", None)
            vars(tensor).pop("_has_dynamo_dim_marking", None)


@contextmanager
def sizes_unmarked(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Hide the marks by which the graph before a break makes its results' sizes dynamic in the next."""
    hidden = [(tensor, _marks_of(tensor)) for tensor in tensors]
    for tensor, marks in hidden:
        for name in marks:
            vars(tensor).pop(name, None)
    try:
        yield
    finally:
        for tensor, marks in hidden:
            vars(tensor).update(marks)
