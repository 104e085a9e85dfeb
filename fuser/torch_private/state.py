"""The state of a thread that a graph changes by its own nodes, and that a failed tracing would leave changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import fx
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

# In PyTorch 2.11, the function that leaves them all at once fails on nested ones.
_LEAVES = {
    "Vmap": "_vmap_decrement_nesting",
    "Grad": "_grad_decrement_nesting",
    "Jvp": "_jvp_decrement_nesting",
    "Functionalize": "_func_decrement_nesting",
}


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def modes_restored(module: fx.GraphModule | None = None) -> Iterator[None]:
    """Restore grad mode and autocast, which a tracing of `module` that is given up half way would leave changed.

    The choice of attention kernels belongs to the whole process, so it is restored only if `module` changes it.
    """
    restores_attention = module is not None and chooses_attention(module)
    backends = torch.nn.attention._cur_sdpa_kernel_backends()
    depth, is_cached = _autocast_depth(), torch.is_autocast_cache_enabled()
    casts = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    }
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        if restores_attention:
            torch.nn.attention._sdpa_kernel(backends)
        torch.set_autocast_cache_enabled(is_cached)
        for device, (is_on, dtype) in casts.items():
            torch.set_autocast_enabled(device, is_on)
            torch.set_autocast_dtype(device, dtype)
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()


@contextmanager
def restored_on_failure(module: fx.GraphModule | None = None) -> Iterator[None]:
    """As `modes_restored`. After an error it also leaves any `vmap`, `grad` or dual level that was entered."""
    functorch, autograd = torch._C._functorch, torch._C._autograd
    depth = functorch.get_dynamic_layer_stack_depth()
    level, nesting = forward_ad._current_level, eager_transforms.JVP_NESTING
    no_hooks = autograd._saved_tensors_hooks_get_disabled_error_message()
    has_tangents, is_inplace_allowed = torch._C._is_fwd_grad_enabled(), functorch.get_inplace_requires_grad_allowed()
    deterministic = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with modes_restored(module):
        try:
            yield
        except BaseException:
            while functorch.get_dynamic_layer_stack_depth() > depth:
                getattr(functorch, _LEAVES[functorch.peek_interpreter_stack().key().name])()
            if level < 0:  # A graph enters the one level that there is with no record in Python.
                with suppress(RuntimeError):
                    torch._C._exit_dual_level(level=0)
            forward_ad._current_level, eager_transforms.JVP_NESTING = level, nesting
            if no_hooks is None:
                autograd._saved_tensors_hooks_enable()
            else:
                autograd._saved_tensors_hooks_disable(no_hooks)
            torch._C._set_fwd_grad_enabled(has_tangents)
            functorch.set_inplace_requires_grad_allowed(is_inplace_allowed)
            torch._C._set_deterministic_algorithms(deterministic[0], warn_only=deterministic[1])
            raise


def chooses_attention(module: fx.GraphModule) -> bool:
    """Whether it has a `with sdpa_kernel(...)`."""
    graphs = (block.graph for block in module.modules() if isinstance(block, fx.GraphModule))
    return any(graph.find_nodes(op="call_function", target=torch.nn.attention._sdpa_kernel) for graph in graphs)


def has_chosen_attention() -> bool:
    """Whether one is open now. Switching off cuDNN's kernel alone is a common precaution, and chooses no other."""
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled())
