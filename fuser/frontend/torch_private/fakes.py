"""What traced graphs are made of: operators, fake tensors and symbolic sizes."""

from __future__ import annotations

import math
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule

__all__ = ["FakeTensor", "HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

_ENCODER_LAYER = "aten::_transformer_encoder_layer_fwd"

# Before torch 2.14, Dynamo cannot tell this op's shape, and so leaves a whole layer uncompiled in inference.
if not torch._C._dispatch_has_kernel_for_dispatch_key(_ENCODER_LAYER, "Meta"):
    torch.library.register_fake(_ENCODER_LAYER, lambda x, *args, **kwargs: x.new_empty(x.shape))


def faked(op: Any, args: Any, kwargs: Any) -> Any:
    with detect_fake_mode(args) or FakeTensorMode(), enable_python_dispatcher():
        return op(*args, **kwargs)


def lazy_module(graph: fx.Graph, root: torch.nn.Module | None = None) -> fx.GraphModule:
    """Its Python is not generated unless it is called."""
    return _LazyGraphModule(root or torch.nn.Module(), graph)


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
