"""The reductions. Everything else that reduces (means, variances, arg-extrema, norms) is written in terms of these."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from fuser.graph.primitives import dtypes


class Reduction(NamedTuple):
    combine: str  # an elementwise op
    identity: Callable[[torch.dtype], int | float]


REDUCTIONS = {
    "sum": Reduction("add", lambda dtype: 0),
    "prod": Reduction("mul", lambda dtype: 1),
    "max": Reduction("maximum", dtypes.lowest),
    "min": Reduction("minimum", dtypes.highest),
}
