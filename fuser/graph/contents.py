"""The symbolic contents of small integer tensors, so that arithmetic on shapes resolves at compile time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.movement import MOVEMENT
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Index, dot
from fuser.symbolic.shape_or_data import MOST_ELEMENTS
from fuser.symbolic.sizes import Shape, Size

_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": sizes.add,
    "sub": sizes.sub,
    "mul": sizes.mul,
    "neg": lambda a: sizes.mul(a, -1),
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
}
_FOLDS: dict[str, Callable[..., Size]] = {"sum": sizes.total, "prod": sizes.product}


def infer_contents(
    op: str, inputs: Sequence[Value], attrs: Mapping[str, Any], shape: Shape, dtype: torch.dtype
) -> tuple[Size, ...] | None:
    if dtype != torch.int64 or not all(isinstance(size, int) for size in shape):
        return None
    if (count := sizes.product(shape)) > MOST_ELEMENTS:
        return None
    known = [each.sizes.data for each in inputs if each.sizes.data is not None]
    if len(known) < len(inputs):
        return None
    data: list[Size] | None = None
    if op == "full" and dtypes.of_scalar(attrs["value"]) == torch.int64:
        data = [attrs["value"]] * count
    elif op == "iota":
        data = list(range(count))
    elif op in _ARITHMETIC:
        data = list(map(_ARITHMETIC[op], *known))
    elif op == "concat" and attrs["axis"] == 0:
        data = list(itertools.chain(*known))
    elif op == "reduce" and count == 1 and attrs["kind"] in _FOLDS:
        data = [_FOLDS[attrs["kind"]](known[0])]
    elif op in MOVEMENT:
        source = inputs[0].shape
        points = (tuple(Index((), i) for i in point) for point in itertools.product(*map(range, shape)))
        found = [MOVEMENT[op](point, attrs, shape, source, Facts()) for point in points]
        places = [dot(point, sizes.contiguous_strides(source)).constant for point in found]
        data = [known[0][place] for place in places] if all(isinstance(place, int) for place in places) else None
    # Past 64 bits a tensor wraps and a size does not.
    fits = data is not None and all(sizes.is_symbolic(each) or abs(each) < 1 << 63 for each in data)
    return tuple(data) if data is not None and fits else None
