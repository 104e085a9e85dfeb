"""ATen ops in a built graph: choosing the overload, and inferring an unfused op's results.

An op is tried once on stand-in tensors. That lets PyTorch refuse bad arguments, and tells each result's rank and type.
Its sizes come from a rule here or, for any other op, are new symbols that the run will bind.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser import operators
from fuser.aten import Unfusible, rule_for
from fuser.aten.registry import axis_of
from fuser.builder.composites import COMPOSITES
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
FEW_ELEMENTS = 1 << 16  # Stand-ins no larger are tried on the CPU, which unlike the meta device imports nothing.
# The weights of ops whose names start so have one element for each channel, where a rule would broadcast them.
PER_CHANNEL = ("_native_batch_norm_legit", "native_group_norm", "nll_loss", "cross_entropy_loss")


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
    b.require_at_most(k, x.shape[axis_of(dim, x.rank)] if x.rank else 1, "cannot take the top {} of {}")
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


def _stand_ins(b: BuiltEmitter, arguments: Any, guess: int, device: str, fill: int = 1) -> Any:
    def number(value: Any) -> Any:
        if not sizes.is_symbolic(value):
            return value
        names = {symbol: f"s{i}" for i, symbol in enumerate(value.free_symbols)}
        values = {name: _allowed(b, symbol, guess) for symbol, name in names.items()}
        return formula.evaluate(to_formula(value, names.__getitem__), values)

    def stand_in(item: Any) -> Any:
        if isinstance(item, Value):
            shape = [number(size) for size in b.facts.simplify(item.shape)]
            return torch.full(shape, fill, dtype=item.dtype, device=device)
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
    found: Any = functools.reduce(getattr, name.split("."), torch.ops)
    if operators.schema_of(found) is None:
        trial_args, trial_kwargs = _stand_ins(b, (args, kwargs), 1, "meta")
        try:
            found = operators.resolve_overload(found, trial_args, trial_kwargs)
        except RuntimeError:
            # Resolving refuses one number for a list of sizes, though calling takes it.
            if not {"default"} <= set(found.overloads()) <= {"default", "out"}:
                raise
            found = found.default
    schema = operators.schema_of(found)
    if schema is None or schema.is_mutable:
        raise UsageError("ops that write to their operands cannot be built; use the form that returns a new tensor")
    positional, named = list(args), dict(kwargs)
    parameters = [each for each in schema.arguments if not each.kwarg_only]
    if len(args) > len(parameters):
        raise UsageError(f"it takes {len(parameters)} arguments by position, but was given {len(args)}")
    for parameter in parameters[len(args) :]:
        if parameter.name not in named and not parameter.has_default_value():
            raise UsageError(f"the argument {parameter.name!r} is missing")
        positional.append(named.pop(parameter.name, parameter.default_value))
    for position, parameter in enumerate(parameters):
        if isinstance(parameter.type, torch.ListType) and not isinstance(positional[position], tuple | list):
            positional[position] = [positional[position]] * (parameter.N or 1)
    return found, positional, named


def call_aten(b: BuiltEmitter, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op, args, kwargs = _overload(b, name, args, kwargs)
    short, overload = operators.names_of(op)
    rule = rule_for(short, overload) or COMPOSITES.get(f"{short}.{overload or 'default'}") or COMPOSITES.get(short)
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, Value)]
    types = [
        *(each.dtype for each in operands),
        *(each for each in leaves((args, kwargs)) if isinstance(each, torch.dtype)),
    ]
    reason = "fuser has no rule for it"
    if rule is not None and op.namespace == "aten" and all(each in dtypes.SPELLINGS for each in types):
        try:
            return _fused(b, rule, op, args, kwargs)
        except Unfusible as unfusible:
            reason = str(unfusible)
    return _unfused(b, op, args, kwargs, reason)


def _fused(b: BuiltEmitter, rule: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A rule trusts that eager takes its arguments, as it has when they come from a trace. So ask eager."""

    def one_element(item: Any) -> Any:
        return b.new_buffer(item.dtype, [1] * item.rank) if isinstance(item, Value) else item

    parameters = operators.schema_of(op).arguments
    if torch.Tag.pointwise in op.tags and not any(str(each.type) == "List[int]" for each in parameters):
        small_args, small_kwargs = map_leaves(one_element, (args, kwargs))
        _try(b, op, small_args, small_kwargs, devices=("cpu",))
        return rule(b, *args, **kwargs)
    known = len(b.conditions)
    _require_sizes(b, operators.names_of(op)[0], dict(zip((each.name for each in parameters), args)))
    try:
        results = rule(b, *args, **kwargs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, StopIteration) as error:
        if not isinstance(error, UsageError):
            _try(b, op, args, kwargs)  # PyTorch says better what is wrong.
        raise
    made = [each for each in leaves(results) if isinstance(each, Value)]
    for size in (size for each in made for size in each.shape):
        b.require_at_most(0, size, "a size must be at least {}, but would be {}")
    _ask_eager(b, op, args, kwargs, made, b.conditions[known:])
    return results


def _require_sizes(b: BuiltEmitter, name: str, given: dict[str, Any]) -> None:
    """What eager checks and a rule does not, where that can depend on the sizes of a run."""
    for word in ("stride", "kernel_size", "dilation") if "pool" in name else ("step",) if name == "unfold" else ():
        for size in leaves(given.get(word, ())):
            b.require_at_most(1, size, f"the {word} must be at least {{}}, but is {{}}")
    shape = given.get("normalized_shape")
    if name.startswith(PER_CHANNEL):
        x = next(iter(given.values()))
        shape = x.shape[1:2] or x.shape
    for word in ("weight", "bias", "running_mean", "running_var") if shape else ():
        if isinstance(given.get(word), Value):
            for pair in zip(shape or (), given[word].shape):
                b.require_equal(*pair, f"a dimension of size {{}} has a {word} of size {{}}")


def _ask_eager(
    b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], made: list[Value], conditions: list[Any]
) -> None:
    """Only sizes that the rule accepts count, so that an op is never refused for an unlucky guess."""
    tensors = [*made, *(each for each in leaves((args, kwargs)) if isinstance(each, Value))]
    errors: list[Exception] = []
    # 0 is always an index, and 1 always a divisor.
    for guess, fill in itertools.product((4, *TRIAL_SIZES, 840), (0, 1)):
        try:
            holds, shapes = _stand_ins(b, (conditions, [b.facts.simplify(each.shape) for each in tensors]), guess, "")
        except ZeroDivisionError:
            continue
        if not all(holds) or min(leaves(shapes), default=1) < 1:
            continue
        is_cheap = all(math.prod(each) <= FEW_ELEMENTS for each in shapes)
        if errors and not is_cheap:  # The meta device checks less, so it does not overrule the CPU.
            continue
        device = "cpu" if is_cheap else "meta"
        try:
            trial_args, trial_kwargs = _stand_ins(b, (args, kwargs), guess, device, fill)
            with warnings.catch_warnings(action="ignore"):
                op(*trial_args, **trial_kwargs)
            return
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            if "not implemented for" in str(error) and any(each.dtype in dtypes.HALVES for each in tensors):
                return  # The CPU lacks some half-precision kernels that we have.
            errors.append(error)
    if errors:
        raise UsageError(str(errors[0]).splitlines()[0])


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
    for position, (path, example) in enumerate(pair for pair in operators.with_paths(returned) if pair[1] is not None):
        value = results[position][1]
        is_a_part = isinstance(value, Value) and value.base and value.base.dtype.is_complex != value.dtype.is_complex
        if is_a_part or (isinstance(example, torch.Tensor) and example.is_neg()):
            # It may be a lazily negated view, whose sign a kernel would not see.
            results[position] = path, b.new_buffer(value.dtype, value.shape)
            add_call(b, torch.ops.aten.clone.default, [value], {}, [((), results[position][1])], "it settles a sign")
    return [value for _, value in results] if isinstance(returned, tuple | list) else results[0][1] if results else []
