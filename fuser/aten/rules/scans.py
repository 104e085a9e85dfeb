"""Running sums, products and extrema."""

from __future__ import annotations

import functools

import torch

from fuser.aten.rules.pointwise import isnan
from fuser.aten.rules.registry import RULES, axes_of
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value


def _accumulate(kind: str, b: Emitter, x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    x = b.cast(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return b.scan(kind, x, *axes) if (axes := axes_of(x, dim)) else x


def _extremum(kind: str, b: Emitter, x: Value, dim: int) -> tuple[Value, Value]:
    """Each position is the latest one so far that holds the running extremum or a NaN."""
    if not (axes := axes_of(x, dim)):
        return x, b.full((), 0, torch.int64, x.device)
    best = b.scan(kind, x, *axes)
    places = b.where(b.or_(b.eq(x, best), isnan(b, x)), b.positions(x, *axes), 0)
    return best, b.scan("max", places, *axes)


RULES.update({f"cum{kind}": functools.partial(_accumulate, kind) for kind in ("sum", "prod")})
RULES.update({f"cum{kind}": functools.partial(_extremum, kind) for kind in ("max", "min")})
