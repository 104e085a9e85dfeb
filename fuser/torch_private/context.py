"""What decides a tracing besides its graph: modes, settings, and what is known of sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch.fx.experimental import _config as sizes_config
from torch.fx.experimental.symbolic_shapes import TrackedFake
from torch.utils._python_dispatch import _disable_current_modes

from fuser.torch_private.autograd_function import rewrites_backward
from fuser.torch_private.fakes import example_in


def is_plain_context() -> bool:
    """Whether Dynamo is tracing with no mode, transform or hook that could change what ops do.

    A default device is a mode too, but is allowed, since `settings` records it.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        (context := TracingContext.try_get()) is not None
        and context.fake_mode is not None
        and context.fake_mode.shape_env is not None
        and all(type(each).__name__ == "DeviceContext" for each in modes)
        and not torch._C._len_torch_dispatch_stack()
        and torch._C._functorch.peek_interpreter_stack() is None
        and torch.autograd.forward_ad._current_level < 0
        and not rewrites_backward()
    )


def convolves_in_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def settings() -> list[object]:
    """The settings of PyTorch that decide what ops a function is traced to."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()),
        [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")],
        (torch._C._is_any_autocast_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        torch._C._get_deterministic_fill_uninitialized_memory(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (torch._C._get_sdp_priority_order(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, torch.backends.mkldnn.enabled),
        # With the line above, these choose a convolution's library, and so its result's strides.
        (torch.get_num_threads() > 1, torch._C._get_nnpack_enabled(), torch.backends.cpu.get_cpu_capability()),
        (cuda.matmul.fp32_precision, convolves_in_tf32()),  # A generated product has these built in.
        (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        (functorch_config.get_hash(), sizes_config.get_hash()),  # type: ignore[attr-defined]
    ]


@contextmanager
def without_modes() -> Iterator[None]:
    """Switch off all modes, and the `__torch_function__` of tensor subclasses."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _environment() -> Any:
    fake_mode: Any = TracingContext.get().fake_mode
    return fake_mode.shape_env


def known_of_sizes() -> list[object]:
    """The ranges, equalities and guards that tracing will rely on. Some come from code that is not in the graph."""
    known = _environment()
    asserted = (each.expr for asserts in known.deferred_runtime_asserts.values() for each in asserts)
    kinds = known.var_to_range.items(), known.replacements.items(), known.divisible, asserted
    return [sorted(map(str, each)) for each in (*kinds, (guard.expr for guard in known.guards))]


@contextmanager
def new_sizes_guardable() -> Iterator[None]:
    """Tell Dynamo where to read the sizes that are first given symbols meanwhile, if a guard is about them.

    AOTAutograd makes such a symbol for the base of an argument that is a view. Dynamo knows only the symbols of the
    tensors that it has seen itself, and fails as it builds a guard on any other.
    """
    environment = _environment()
    known = set(environment.var_to_sources)
    yield
    if not (new := environment.var_to_sources.keys() - known) or environment.tracked_fakes is None:
        return
    guarded = {symbol for guard in environment.guards for symbol in environment.simplify(guard.expr).free_symbols}
    for symbol in sorted(new & guarded, key=str):
        if symbol.is_integer and (example := example_in(environment, symbol)) is not None:
            size = environment.create_symintnode(symbol, hint=int(example))
            environment.tracked_fakes.append(TrackedFake(size, environment.var_to_sources[symbol][0], None))


class SizeGuards:
    """The guards on sizes that tracing adds from now on, which Dynamo will check before each call."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.environment = _environment()
        self.sizes: list[Any] = [each for each in inputs if isinstance(each, torch.SymInt)]
        self.symbols = {symbol for each in self.sizes for symbol in each.node._expr.free_symbols}
        self.known = len(self.environment.guards)

    def added(self) -> str | None:
        """As a Python expression. None if one of them is about a float, or a size that is not an input."""
        new = self.environment.guards[self.known :]
        if not all(each.expr.free_symbols <= self.symbols for each in new):
            return None
        return (self.sizes and self.environment.produce_guards_expression(self.sizes, guards=new)) or "True"

    def adopt(self, guards: str) -> bool:
        """If guards from `added` hold for the example's sizes, add them to this tracing too and return True."""
        examples = [each.node.hint for each in self.sizes]
        return all(self.environment.evaluate_guards_expression(guards, each) for each in (examples, self.sizes))
