"""What traced graphs are made of: operators, fake tensors and symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "FakeTensor",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def faked(op: Any, args: Any, kwargs: Any) -> Any:
    """The op's result for fake operands."""
    with detect_fake_mode(args) or FakeTensorMode(), enable_python_dispatcher():
        return op(*args, **kwargs)


def method_result(example: Any, method: str, *args: Any) -> Any:
    """In the fake mode that made one of Dynamo's examples, which is not the backend's."""
    with example.fake_mode, enable_python_dispatcher():
        return getattr(example, method)(*args)


@contextmanager
def as_in_eager() -> Iterator[None]:
    """For ops on real tensors, while a graph is being traced."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def lazy_module(graph: fx.Graph, root: torch.nn.Module | None = None) -> fx.GraphModule:
    """A module for `graph`, whose Python code is generated only if it is called."""
    return _LazyGraphModule(root or torch.nn.Module(), graph)


def with_code(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo cannot trace a lazy module before its code has been generated."""
    _LazyGraphModule.force_recompile(module)
    return module


def fake_like(example: torch.Tensor) -> torch.Tensor:
    """In the fake mode that the backend is to use, which is not the one that made Dynamo's examples."""
    with detect_fake_mode() or FakeTensorMode():
        return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def fake_view(base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`like` is a view of a tensor that begins where its memory does. This is the same view of `base`."""
    with detect_fake_mode() or FakeTensorMode(), torch.no_grad():
        return base.as_strided(like.shape, like.stride(), base.storage_offset() + like.storage_offset())


def has_known_contents(example: FakeTensor) -> bool:
    """Tracing computes with such a tensor's real value, as it does for `torch.tensor(2.0)`."""
    return example.constant is not None


def example_size(size: Any) -> int:
    """The size in the traced example. This adds no guard, so it may steer a choice but must decide no result."""
    return size if isinstance(size, int) else size.node.hint or 1


def example_number(number: Any) -> Any:
    """The value in the traced example, with no guard. None for a number that comes from data."""
    return number.node.hint if isinstance(number, Symbolic) else number


def symbols_from_data(*values: Any) -> set[sympy.Symbol]:
    """The symbols in these numbers that come from data, and that no guard can therefore cover."""
    return {symbol for each in values if isinstance(each, Symbolic) for symbol in free_unbacked_symbols(each)}


def may_be_one_by_data(size: Any) -> bool:
    return bool(symbols_from_data(size)) and not statically_known_true(size != 1)


def fake_scalar() -> torch.Tensor:
    with detect_fake_mode() or FakeTensorMode():
        return torch.empty(())


def expression_of(value: Symbolic) -> tuple[sympy.Basic, Any]:
    """Its SymPy expression, and the environment that knows the expression's symbols."""
    return value.node.expr, value.node.shape_env


def guard_at_most(some: Symbolic, size: sympy.Basic, limit: int) -> bool:
    """`size` is an expression of the same trace as `some`."""
    return bool(expression_of(some)[1].evaluate_expr(sympy.Le(size, limit)))


def range_in(environment: Any, symbol: sympy.Symbol) -> tuple[float, float]:
    known = environment.var_to_range.get(symbol)
    if known is None:
        return -math.inf, math.inf
    low, high = known.lower, known.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def example_in(environment: Any, symbol: sympy.Symbol) -> sympy.Expr | None:
    """The symbol's value in the traced example. None for a symbol that comes from data."""
    values = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return values.get(symbol)
