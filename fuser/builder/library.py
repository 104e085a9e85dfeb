"""ATen ops in a built graph: choosing the overload, and inferring an unfused op's results.

An op is tried once on stand-in tensors. That lets PyTorch refuse bad arguments, and tells each result's rank and type.
Its sizes come from a rule here or, for any other op, are new symbols that the run will bind.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser import operators
from fuser.aten import Unfusible, rule_for
from fuser.aten.registry import axis_of
from fuser.builder.emitter import BuiltEmitter
from fuser.formulas import to_formula
from fuser.graph.calls import add_call
from fuser.graph.emitter import replaced
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.ops import dtypes
from runtime import formula
from runtime.errors import UsageError
from symbolic import sizes
from symbolic.sizes import Shape

# The size that every symbol stands in with. They are tried in turn: equal sizes satisfy most ops.
TRIAL_SIZES = (24, 1, 2, 3)


def _product(b: BuiltEmitter, x: Value, y: Value) -> list[Shape]:
    b.require_equal(x.shape[-1], y.shape[-min(y.rank, 2)], "cannot multiply rows of {} by columns of {}")
    return [(*b.common_shape(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *(y.shape[-1:] if y.rank > 1 else ()))]


def _batched_product(b: BuiltEmitter, x: Value, y: Value) -> list[Shape]:
    b.require_equal(x.shape[0], y.shape[0], "cannot multiply {} matrices by {}")
    return _product(b, x, y)


def _linear(b: BuiltEmitter, x: Value, weight: Value, bias: Value | None = None) -> list[Shape]:
    b.require_equal(x.shape[-1], weight.shape[-1], "the input has {} features, but the weight takes {}")
    return [(*x.shape[:-1], *weight.shape[:-1])]


def _attention(
    b: BuiltEmitter, q: Value, k: Value, v: Value, *_: Any, enable_gqa: bool = False, **__: Any
) -> list[Shape]:
    b.require_equal(q.shape[-1], k.shape[-1], "queries of {} features cannot meet keys of {}")
    b.require_equal(k.shape[-2], v.shape[-2], "there are {} keys, but {} values")
    batch = q.shape[:-2] if enable_gqa else b.common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return [(*batch, q.shape[-2], v.shape[-1])]


def _top(b: BuiltEmitter, x: Value, k: Any, dim: int = -1, *_: Any) -> list[Shape]:
    return [replaced(x.shape, axis_of(dim, x.rank), k) if x.rank else ()] * 2


SHAPES: dict[str, Callable[..., Sequence[Shape]]] = {
    **dict.fromkeys(("mm", "mv", "dot", "matmul"), _product),
    "bmm": _batched_product,
    "addmm": lambda b, bias, x, y, **_: _product(b, x, y),
    "baddbmm": lambda b, bias, x, y, **_: _batched_product(b, x, y),
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    "topk": _top,
    "nonzero": lambda b, x: [(b.new_symbol(), x.rank)],
    **dict.fromkeys(
        (
            "cumsum",
            "cumprod",
            "cummax",
            "cummin",
            "sort",
            "argsort",
            "scatter",
            "scatter_add",
            "index_add",
            "index_put",
        ),
        lambda b, x, *_, **__: [x.shape] * 2,
    ),
}


def _stand_ins(b: BuiltEmitter, arguments: Any, guess: int, device: str) -> Any:
    def number(value: Any) -> Any:
        if not sizes.is_symbolic(value):
            return value
        names = {symbol: f"s{i}" for i, symbol in enumerate(value.free_symbols)}
        values = {name: _allowed(b, symbol, guess) for symbol, name in names.items()}
        return formula.evaluate(to_formula(value, names.__getitem__), values)

    def stand_in(item: Any) -> Any:
        if isinstance(item, Value):
            return torch.ones([number(size) for size in b.facts.simplify(item.shape)], dtype=item.dtype, device=device)
        return number(item)

    return map_leaves(stand_in, arguments)


def _allowed(b: BuiltEmitter, symbol: Any, guess: int) -> float:
    low, high = b.facts.interval(symbol)
    divisor = b.facts.divisor_of(symbol)
    return min(-(-max(guess, low) // divisor) * divisor, high) if symbol.is_integer else 0.5


def _overload(
    b: BuiltEmitter, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The op, with its arguments as its schema has them: by position wherever they can be, and lists as lists."""
    found = functools.reduce(getattr, name.split("."), torch.ops)
    if operators.schema_of(found) is None:
        trial_args, trial_kwargs = _stand_ins(b, (args, kwargs), 1, "meta")
        found = operators.resolve_overload(found, trial_args, trial_kwargs)
    schema = operators.schema_of(found)
    if schema is None or schema.is_mutable:
        raise UsageError("ops that write to their operands cannot be built; use the form that returns a new tensor")
    positional, named = list(args), dict(kwargs)
    parameters = [each for each in schema.arguments if not each.kwarg_only]
    for parameter in parameters[len(args) :]:
        positional.append(named.pop(parameter.name, parameter.default_value))
    for position, parameter in enumerate(parameters):
        if isinstance(parameter.type, torch.ListType) and not isinstance(positional[position], tuple | list):
            positional[position] = [positional[position]]
    return found, positional, named


def call_aten(b: BuiltEmitter, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op, args, kwargs = _overload(b, name, args, kwargs)
    short, overload = operators.names_of(op)
    rule = rule_for(short, overload) if op.namespace == "aten" else None
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, Value)]
    types = [
        *(each.dtype for each in operands),
        *(each for each in leaves((args, kwargs)) if isinstance(each, torch.dtype)),
    ]
    reason = "fuser has no rule for it"
    if rule is not None and all(each in dtypes.SPELLINGS for each in types):
        _check_types(b, op, args, kwargs)
        try:
            return rule(b, *args, **kwargs)
        except Unfusible as unfusible:
            reason = str(unfusible)
    return _unfused(b, op, args, kwargs, reason)


def _check_types(b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A rule trusts that eager takes its operands' types. For an elementwise op, one element of each can tell."""

    def one_element(item: Any) -> Any:
        return b.new_buffer(item.dtype, [1] * item.rank) if isinstance(item, Value) else item

    if torch.Tag.pointwise in op.tags and not any(
        str(each.type) == "List[int]" for each in operators.schema_of(op).arguments
    ):
        args, kwargs = map_leaves(one_element, (args, kwargs))
        _try(b, op, args, kwargs, devices=("cpu",))


def _try(
    b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], devices: Sequence[str] = ("meta", "cpu")
) -> Any:
    """Meta tensors cost nothing, but cannot run an op whose sizes come from data."""
    constants = {
        size
        for each in leaves((args, kwargs))
        if isinstance(each, Value)
        for size in each.shape
        if isinstance(size, int)
    }
    errors = []
    for device in devices:
        for guess in (*TRIAL_SIZES, *sorted(constants)):
            try:
                trial_args, trial_kwargs = _stand_ins(b, (args, kwargs), guess, device)
                with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                    return op(*trial_args, **trial_kwargs), device
            except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
                errors.append(error)
    raise UsageError(str(errors[len(errors) // 2]).splitlines()[0])


def _unfused(b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
    returned, device = _try(b, op, args, kwargs)
    short, known = operators.names_of(op)[0], len(b.learned)
    shapes = iter(SHAPES[short](b, *args, **kwargs)) if op.namespace == "aten" and short in SHAPES else None
    symbolic = any(sizes.symbols_of(each.shape if isinstance(each, Value) else each) for each in leaves((args, kwargs)))
    if any(each.name == "device" for each in operators.schema_of(op).arguments):
        kwargs = {**kwargs, "device": b.device}

    results = []
    for path, example in operators.with_paths(returned):
        if isinstance(example, torch.Tensor):
            fixed = device == "meta" and not symbolic
            shape = next(shapes) if shapes else [size if fixed else b.new_symbol() for size in example.shape]
            results.append((path, b.new_buffer(example.dtype, shape)))
        elif example is not None:
            results.append((path, b.new_symbol("float" if isinstance(example, float) else "int")))
    args, kwargs = map_leaves(lambda each: b.in_memory(each) if isinstance(each, Value) else each, (args, kwargs))
    add_call(b, op, args, kwargs, results, reason, from_data=len(b.learned) > known)
    return [value for _, value in results] if isinstance(returned, tuple | list) else results[0][1] if results else []
