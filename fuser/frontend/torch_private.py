"""The private PyTorch names that compiling uses. Everything here works on torch 2.11 to 2.14."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import OptimizedModule
from torch._functorch.partitioners import default_partition
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_flatten_with_path, tree_leaves

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

__all__ = ["HigherOrderOperator", "OpOverload", "tree_leaves"]


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    forward: GraphCompiler,
    backward: GraphCompiler,
    decomposed: Iterable[str],
) -> Callable[..., Any]:
    """The graphs are functional, but for a last `copy_` into each input that was mutated."""
    table = get_decompositions([getattr(torch.ops.aten, name) for name in decomposed if hasattr(torch.ops.aten, name)])
    return aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=default_partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )(module, inputs)


def takes_a_list(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Tell AOTAutograd to pass the arguments as one list, which the callee may empty."""

    def call(args: list[Any]) -> Any:
        return run(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def names_of(op: OpOverload) -> tuple[str, str]:
    """Such as ("max", "dim")."""
    return op.overloadpacket.__name__, op._overloadname


def with_paths(tree: Any) -> list[tuple[tuple[int | str, ...], Any]]:
    found, _ = tree_flatten_with_path(tree)
    return [(tuple(getattr(key, "idx", getattr(key, "key", None)) for key in path), leaf) for path, leaf in found]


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


_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


@contextmanager
def sizes_dynamic(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Have Dynamo trace these tensors' sizes as symbols. The marks do not outlast the call, and the user's own stay."""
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
    return fn._orig_mod if isinstance(fn, OptimizedModule) else getattr(fn, "_torchdynamo_orig_callable", fn)


def compiling_afresh() -> Any:
    """Dynamo counts each new backend as a recompilation, and past a few it would run the function uncompiled."""
    return dynamo_config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
