"""The private PyTorch names that running a program uses."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves
from torch.utils.hooks import RemovableHandle

Operator = torch._ops.OpOverload
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device: torch.device) -> Allocator:
    """`empty_strided` without the dispatcher, which takes most of its time. CUDA's uses the current device."""
    if device.type in ("cpu", "cuda"):
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


# `as_strided` without the dispatcher or autograd's record of a view. Its offset is from the tensor's first element.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

from_capsule = torch._C._from_dlpack  # `torch.from_dlpack` without its Python, for a capsule
is_profiled = torch._C._autograd._profiler_enabled  # by PyTorch's own profiler
profiler_span = torch._C._profiler._RecordFunctionFast


def is_recorded() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording the ops that run."""
    return torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is one of the wrappers that `vmap`, `grad` and `jvp` pass around, which have no memory."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def wraps_tensors(value: Any) -> bool:
    """Whether it is a subclass that holds other tensors, as a quantised weight does."""
    return hasattr(value, "__tensor_flatten__")


def plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that a subclass holds, with names such as "weight.scale". A plain tensor is its own one part."""
    if wraps_tensors(tensor):
        for attribute in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(f"{name}.{attribute}", getattr(tensor, attribute))
    else:
        yield name, tensor


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, in a tensor that does not keep their memory alive."""
    if tensor.layout != torch.strided or not (memory := tensor.untyped_storage()).data_ptr():
        return tensor.detach()
    loan = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(loan, tensor.storage_offset(), tensor.shape, tensor.stride())


def has_static_address(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def is_operator(value: Any) -> bool:
    """Whether it is one overload of an op, or a higher-order op such as `cond`."""
    return isinstance(value, Operator | torch._ops.HigherOrderOperator)


def without_wrapper(op: Any) -> Callable[..., Any]:
    """The C++ function behind an overload, which is quicker to call. Any other kind of op is returned as it is."""
    return op._op if type(op) is Operator else op


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return op._schema if isinstance(op, Operator) else None


def children_of(value: Any) -> list[Any] | None:
    """The parts of an object whose class is registered with PyTorch as a container."""
    registered = SUPPORTED_NODES.get(type(value))
    return registered.flatten_fn(value)[0] if registered else None


def current_raw_stream(device: torch.device) -> int:
    """`torch.cuda.current_stream` makes an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def current_gpu() -> int | None:
    """As `torch.cuda.current_device`, but None where that would start CUDA or fail."""
    return torch._C._cuda_getDevice() if torch.cuda._initialized else None


def release_failed_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> bool:
    """Returns whether the allocators were still recording for it, which they are in PyTorch 2.11.

    The device's allocator would then never give memory back.
    """
    graph.reset()
    device = torch.cuda.current_device()
    try:
        torch._C._cuda_endAllocateToPool(device, pool)
    except RuntimeError:
        return False
    torch._C._cuda_releasePool(device, pool)
    return True


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def extension_path() -> str:
    """PyTorch's extension module, which links all of its libraries."""
    return torch._C.__file__


# Calling a traced program


def as_traced(run: Callable[[list[Any]], list[Any]], args: list[Any]) -> list[Any]:
    """Run a program unseen by autograd and by autocast, which have both had their say in the tracing."""
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            return as_traced(run, args)
    if not torch.is_grad_enabled():
        return run(args)
    torch._C._set_grad_enabled(False)
    try:
        return run(args)
    finally:
        torch._C._set_grad_enabled(True)


@functools.cache
def dynamic_marker() -> Callable[[torch.Tensor, set[int]], None]:
    from torch._functorch._aot_autograd import runtime_wrappers  # Dynamo has, by the time that this is called.

    names = vars(runtime_wrappers)
    return names.get("mark_dynamo_propagated_dynamic_indices") or names["maybe_mark_dynamic_helper"]


def save(ctx: Any, tensors: list[torch.Tensor]) -> None:
    """A view of a result would keep that result, and so `ctx`, alive for ever."""
    ctx.save_for_backward(*(each.detach() if each._is_view() else each for each in tensors))
    ctx._materialize_non_diff_grads = False


def take_saved(ctx: Any) -> tuple[torch.Tensor, ...]:
    """`ctx` lets go of them, unless the graph is retained."""
    saved = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return saved


def read_saved_through(node: Any, read: Callable[[Any], tuple[Any, ...]]) -> None:
    """From now on `node.saved_tensors` is `read(node)`, for every node of its class, which serves one graph."""
    type(node).saved_tensors = property(read)


def is_batched(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)


def as_plain_gradient(gradient: Any) -> torch.Tensor | None:
    """With its values in its own memory, which an unfinished collective's and a lazy zero's are not.

    None for a subclass that cannot turn itself into a plain tensor.
    """
    if type(gradient) is not torch.Tensor and torch._C._dispatch_keys(gradient).has(torch._C.DispatchKey.Python):
        coerce = getattr(gradient, "__coerce_same_metadata_as_tangent__", None)
        return coerce and coerce(None, torch.Tensor)
    return gradient.clone() if gradient._is_zerotensor() else without_subclass(gradient)


def without_subclass(value: Any) -> Any:
    """A subclass's `__torch_function__` has had its say in the tracing, and must not see the program's own ops."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return value
    if torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
        return value
    return torch.Tensor._make_subclass(torch.Tensor, value)


autocast_off = torch._C._DisableAutocast


def gradient_end(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose gradient goes to `tensor`, but which does not keep its memory alive. Only a leaf is its own."""
    if tensor.grad_fn is None:
        return tensor
    end = _alias(tensor, tensor.shape)  # Autograd does not take it for a view, which would hold its base.
    end.data = tensor.new_empty(0)
    return end


_alias = without_wrapper(torch.ops.aten._unsafe_view.default)


def edge_behind(end: torch.Tensor) -> tuple[Any, int]:
    """For a `gradient_end`, the node that gets the gradient, and the place among that node's results."""
    with torch.enable_grad():
        return (end.grad_fn or _alias(end, end.shape).grad_fn).next_functions[0]


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


# A backward pass that is running

backward_task = torch._C._current_graph_task_id
backward_node = torch._C._current_autograd_node


def will_use(node: Any) -> bool:
    """Whether a gradient for this node leads to one that was asked for."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for the very leaves that `torch.autograd.grad` was given.
        return True


def is_hooked(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def keep_hooks_in(tensor: Any, hooks: dict[int, Any]) -> dict[int, Any] | None:
    """`register_hook` will add to this dict, which it would otherwise make for itself. It returns the dict in use."""
    if tensor._backward_hooks is None and tensor.grad_fn is not None:
        tensor._backward_hooks = hooks
        tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def hooks_made() -> int:
    """How many hooks of any kind the process has registered so far."""
    return RemovableHandle.next_id


def edges_asked_for(in_a_hook: bool = False) -> set[tuple[int, int]]:
    """The `inputs` of `torch.autograd.grad`, each as the `id` of its node and its place among that node's results.

    The engine does not tell which gradients it captures, so they are read from the call, which may be another thread's.
    """
    if not in_a_hook and torch.autograd._is_checkpoint_valid():  # A running node can tell a plain `backward()`.
        return set()
    code = inspect.unwrap(torch.autograd.grad).__code__
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    asked = tree_leaves([frame.f_locals["inputs"] for frame in frames if frame.f_code is code], _is_edge)
    return {(id(each.node if _is_edge(each) else each.grad_fn), each.output_nr) for each in asked}


def _is_edge(value: Any) -> bool:
    return isinstance(value, torch.autograd.graph.GradientEdge)
