"""Tensors made from numbers. They are put on the emitter's `device`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fuser.aten.rules.pointwise import copy
from fuser.aten.rules.registry import RULES, Unfusible, lowers
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size


@lowers("full")
def full(b: Emitter, shape: Sequence[Size], value: Scalar, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return b.full(shape, value, dtype or dtypes.of_scalar(value))


@lowers("full_like")
def full_like(b: Emitter, x: Value, value: Scalar, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return b.full(x.shape, value, dtype or x.dtype)


@lowers("new_full")
def new_full(b: Emitter, x: Value, shape: Sequence[Size], value: Scalar, *, dtype: Any = None, **_: Any) -> Value:
    return b.full(shape, value, dtype or x.dtype)


def _filled(rule: Any, value: float, *args: Any, **kwargs: Any) -> Value:
    return rule(*args, value, **kwargs)


for _word, _value in (("zeros", 0.0), ("ones", 1.0)):
    for _name, _rule in ((_word, full), (f"{_word}_like", full_like), (f"new_{_word}", new_full)):
        RULES[_name] = functools.partial(_filled, _rule, _value)
RULES["zero"], RULES["_efficientzerotensor"] = RULES["zeros_like"], RULES["zeros"]


@lowers("scalar_tensor")
def scalar_tensor(b: Emitter, value: Scalar, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return b.full((), value, dtype or torch.get_default_dtype())


@lowers("fill")
def fill(b: Emitter, x: Value, value: Term) -> Value:
    return copy(b, x, value)


@lowers("eye")
def eye(b: Emitter, rows: Size, columns: Size | None = None, *, dtype: torch.dtype | None = None, **_: Any) -> Value:
    on_diagonal = b.eq(b.reshape(b.iota(rows), [rows, 1]), b.iota(rows if columns is None else columns))
    return b.cast(on_diagonal, dtype or torch.get_default_dtype())


@lowers("arange")
def arange(b: Emitter, *bounds: Scalar, dtype: torch.dtype | None = None, **_: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = dtype or dtypes.promote(map(dtypes.of_scalar, (start, end, step)))
    if not dtype.is_floating_point:
        start, end, step = (int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step))
    if all(dtypes.of_scalar(each) == torch.int64 for each in (start, end, step)):
        length = sizes.mul(sizes.floordiv(sizes.sub(start, end), step), -1)
        length = sizes.ceildiv(sizes.sub(end, start), step) if b.facts.less(0, step) else length
        b.require_at_most(0, length, "arange has a bound on the wrong side of its start: {} > {}")
        line = b.iota(length)
    elif any(map(sizes.is_symbolic, (start, end, step))) or not dtype.is_floating_point:
        raise Unfusible("its bounds are floats, and either they change or its result is not")
    else:
        line = b.cast(b.iota(math.ceil((end - start) / step)), torch.float64)
    line = line if step == 1 else b.mul(line, step)
    return b.cast(line if start == 0 else b.add(line, start), dtype)


@lowers("iota")
def iota(b: Emitter, length: Size, *, start: Size, step: Size, dtype: torch.dtype, **_: Any) -> Value:
    return arange(b, start, sizes.add(start, sizes.mul(length, step)), step, dtype=dtype)
