"""The Builder's own ops: those on shapes, and those that ATen only has as compositions of others.

Any other name is an ATen op, with that op's own arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.aten.rules import rule_for
from fuser.aten.rules.registry import axis_of
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.operations.library import call_aten
from fuser.graph.emitter import Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

OPS: dict[str, Callable[..., Any]] = {}
Dims = int | Sequence[int] | None


def op(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPS.update(dict.fromkeys(names, function))
        return function

    return register


def aten(b: BuiltEmitter, name: str, *args: Any, **kwargs: Any) -> Any:
    rule = rule_for(*name.split("."))
    assert rule is not None
    return rule(b, *args, **kwargs)


# Shapes as data


@op("shape")
def shape(b: BuiltEmitter, x: Value) -> Value:
    return b.tensor_of(x.shape)


@op("item")
def item(b: BuiltEmitter, x: Value) -> Scalar:
    return b.item(x)


@op("tensor")
def tensor(b: BuiltEmitter, values: Scalar | Sequence[Scalar], dtype: torch.dtype | None = None) -> Value:
    items = values if isinstance(values, tuple | list) else [values]
    dtype = dtype or dtypes.promote(map(dtypes.of_scalar, items or [0.0]))
    line = b.concat([b.full([1], each, dtype) for each in items] or [b.full([0], 0, dtype)], 0)
    return line if items is values else b.reshape(line, ())


@op("reshape", "view")
def reshape(b: BuiltEmitter, x: Value, shape: Any) -> Value:
    found = b.checked_shape(shape, least=-1)
    if found.count(-1) > 1:
        raise UsageError("only one size can be inferred")
    return aten(b, "reshape", x, found)


@op("expand", "broadcast_to")
def expand(b: BuiltEmitter, x: Value, shape: Any) -> Value:
    found = b.checked_shape(shape, least=-1)
    if -1 in found[: max(len(found) - x.rank, 0)]:
        raise UsageError("a new dimension needs a size, not -1")
    return aten(b, "expand", x, found)


@op("flatten")
def flatten(b: BuiltEmitter, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, after = axis_of(start_dim, x.rank), axis_of(end_dim, x.rank) + 1
    if first >= after:
        raise UsageError(f"dimension {start_dim} comes after dimension {end_dim}")
    return b.reshape(x, (*x.shape[:first], sizes.product(x.shape[first:after]), *x.shape[after:]))


@op("full")
def full(b: BuiltEmitter, shape: Any, fill_value: Scalar, dtype: torch.dtype | None = None) -> Value:
    return b.full(b.checked_shape(shape), fill_value, dtype or dtypes.of_scalar(fill_value))


OPS["zeros"] = lambda b, shape, dtype=None: full(b, shape, 0.0, dtype)
OPS["ones"] = lambda b, shape, dtype=None: full(b, shape, 1.0, dtype)


@op("arange")
def arange(
    b: BuiltEmitter, start: Term, end: Term | None = None, step: Term = 1, dtype: torch.dtype | None = None
) -> Value:
    bounds = (0, start, step) if end is None else (start, end, step)
    if step == 0:
        raise UsageError("the step is 0")
    return aten(b, "arange", *map(b.item, bounds), dtype=dtype)


@op("slice")
def slice_(b: BuiltEmitter, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    return aten(b, "slice", x, dim, *map(b.item, (start, end, step)))


def _divide(name: str, on_sizes: Callable[[Size, Size], Size], b: BuiltEmitter, x: Term, other: Term) -> Value:
    """A tensor whose contents are known, such as a shape, is divided at compile time, so that they stay known."""
    if isinstance(x, Value) and x.sizes.data and type(other) is int and other:
        return b.reshape(b.tensor_of([on_sizes(each, other) for each in x.sizes.data]), x.shape)
    return aten(b, name, x, other)


OPS["floor_divide"] = functools.partial(_divide, "floor_divide", sizes.floordiv)
OPS["remainder"] = functools.partial(_divide, "remainder", sizes.mod)

# Compositions


@op("cast", "to")
def cast(b: BuiltEmitter, x: Value, dtype: torch.dtype) -> Value:
    if dtype not in dtypes.SPELLINGS:
        raise UsageError(f"cannot cast to {dtype}")
    return b.cast(x, dtype)


@op("square")
def square(b: BuiltEmitter, x: Value) -> Value:
    return aten(b, "pow", x, 2)


@op("concat")
def concat(b: BuiltEmitter, tensors: Sequence[Value], dim: int = 0) -> Value:
    """However many pieces there are: a few at a time, since one op takes only so many."""
    while len(tensors) > 8:
        tensors = [b.store(concat(b, tensors[start : start + 8], dim)) for start in range(0, len(tensors), 8)]
    return aten(b, "cat", tensors, dim)


@op("chunk")
def chunk(b: BuiltEmitter, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    """Always `chunks` pieces, and equal ones: their number cannot depend on a size."""
    if type(chunks) is not int or chunks < 1:
        raise UsageError("the number of chunks must be a constant, at least 1")
    return aten(b, "split_with_sizes", x, [sizes.floordiv(x.shape[axis_of(dim, x.rank)], chunks)] * chunks, dim)


@op("split")
def split(b: BuiltEmitter, x: Value, sizes: Size | Sequence[Size], dim: int = 0) -> list[Value]:
    return aten(b, "split_with_sizes" if isinstance(sizes, tuple | list) else "split.Tensor", x, sizes, dim)


@op("pad")
def pad(b: BuiltEmitter, x: Value, pad: Sequence[Size], value: Any = 0, *, mode: str = "constant") -> Value:
    if isinstance(value, str):  # where `torch` has the mode
        value, mode = 0, value
    if len(pad) % 2 or len(pad) > 2 * x.rank:
        raise UsageError(
            f"expected a pair of widths for each of at most {x.rank} dimensions, but found {len(pad)} widths"
        )
    if mode == "constant":
        return aten(b, "constant_pad_nd", x, pad, value)
    kind = {"reflect": "reflection", "replicate": "replication"}.get(mode)
    if kind and 2 <= len(pad) <= 6:
        return call_aten(b, f"aten.{kind}_pad{len(pad) // 2}d", [x, pad], {})
    return call_aten(b, "aten.pad", [x, pad, mode], {})


def _softmax(name: str, b: BuiltEmitter, x: Value, dim: int = -1, dtype: torch.dtype | None = None) -> Value:
    x = cast(b, x, dtype) if dtype else x
    return aten(b, name, b.cast(x, b.float_type(x)), dim, False)


def _accumulate(
    name: str, b: BuiltEmitter, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """ATen's own take `keepdim` only with dimensions, and `prod` only one of those."""
    if not {x.dtype, dtype or x.dtype} <= dtypes.SPELLINGS.keys():
        return call_aten(b, f"aten.{name}", [x] if dim is None else [x, dim, keepdim], {"dtype": dtype})
    return aten(b, name, x, dim, keepdim, dtype=dtype)


def _spread(
    name: str, b: BuiltEmitter, x: Value, dim: Dims = None, keepdim: bool = False, correction: Scalar = 1
) -> Any:
    return aten(b, f"{name}.correction", b.cast(x, b.float_type(x)), dim, correction=correction, keepdim=keepdim)


for _name in ("sum", "prod"):
    OPS[_name] = functools.partial(_accumulate, _name)
for _name in ("softmax", "log_softmax"):
    OPS[_name] = functools.partial(_softmax, f"_{_name}")
for _name in ("var", "std", "var_mean", "std_mean"):
    OPS[_name] = functools.partial(_spread, _name)


def _fits(b: BuiltEmitter, shape: Sequence[Size], *tensors: Value | None) -> list[Any]:
    """Weights, which unlike other operands do not broadcast."""
    for each in filter(None, tensors):
        if each.rank != len(shape):
            raise UsageError(f"expected a weight of {len(shape)} dimensions, but found {each.rank}")
        for pair in zip(shape, each.shape):
            b.require_equal(*pair, "a dimension of size {} has weights of size {}")
    return [each and b.relabel(each, shape) for each in tensors]


def _require_floats(x: Value) -> None:
    if not x.dtype.is_floating_point or x.dtype not in dtypes.SPELLINGS:
        raise UsageError(f"a norm takes floats of 16 to 64 bits, not {x.dtype}")


def _normalised(b: BuiltEmitter, x: Value, shape: Sequence[Size] | None) -> Sequence[Size]:
    _require_floats(x)
    shape = x.shape[-1:] if shape is None else b.shape_from(shape)
    if not 1 <= len(shape) <= x.rank:
        raise UsageError(f"cannot normalise {len(shape)} dimensions of {x.rank}")
    return shape


@op("layer_norm")
def layer_norm(
    b: BuiltEmitter,
    x: Value,
    normalized_shape: Any = None,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Scalar = 1e-5,
) -> Value:
    shape = _normalised(b, x, normalized_shape)
    return aten(b, "native_layer_norm", x, shape, *_fits(b, x.shape[-len(shape) :], weight, bias), eps)[0]


@op("rms_norm")
def rms_norm(
    b: BuiltEmitter, x: Value, normalized_shape: Any = None, weight: Value | None = None, eps: Scalar | None = None
) -> Value:
    shape = _normalised(b, x, normalized_shape)
    return aten(b, "_fused_rms_norm", x, shape, *_fits(b, x.shape[-len(shape) :], weight), eps)[0]


@op("group_norm")
def group_norm(
    b: BuiltEmitter,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Scalar = 1e-5,
) -> Value:
    _require_floats(x)
    b.require_at_most(1, num_groups, "there must be at least {} group, not {}")
    weights = _fits(b, x.shape[1:2], weight, bias)
    return aten(b, "native_group_norm", x, *weights, *x.shape[:2], sizes.product(x.shape[2:]), num_groups, eps)[0]


@op("batch_norm")
def batch_norm(
    b: BuiltEmitter, x: Value, running_mean: Value | None = None, running_var: Value | None = None,
    weight: Value | None = None, bias: Value | None = None, eps: Scalar = 1e-5,
) -> Value:  # fmt: skip
    """By the given statistics, or else by the batch's own."""
    if (running_mean is None) != (running_var is None):
        raise UsageError("give both running_mean and running_var, or neither")
    _require_floats(x)
    given = _fits(b, x.shape[1:2], weight, bias, running_mean, running_var)
    return aten(b, "_native_batch_norm_legit_functional", x, *given, running_mean is None, 0.1, eps)[0]


def _max_pool(
    spatial: int,
    b: BuiltEmitter,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    settings = map(b.shape_from, (kernel_size, () if stride is None else stride, padding, dilation))
    return call_aten(b, f"aten.max_pool{spatial}d_with_indices", [x, *settings, ceil_mode], {})[0]


OPS["cross_entropy"] = lambda b, *args, **kwargs: call_aten(b, "aten.cross_entropy_loss", args, kwargs)
for _n in (2, 3):
    OPS[f"max_pool{_n}d"] = functools.partial(_max_pool, _n)
