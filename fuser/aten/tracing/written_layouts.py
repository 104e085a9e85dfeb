"""Keep a permuted tensor's strides when it is written in place.

Tracing turns `x.cumsum_(1)` into `x.cumsum(1)`, whose result is contiguous, and lays out later results after that. In
eager they follow the strides of `x`. A `copy_` keeps them, and the extra copies are fused away.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from fuser.torch_private import fakes

# The writes in place whose functional forms do not lay their results out like their first operands.
_RELAYING = re.compile(
    r"(cumsum|cumprod|masked_\w+|index_\w+|scatter\w*|tri[lu]|put|renorm|add(mm|mv|r|bmm)|baddbmm|bernoulli|mvlgamma)_"
)


def loses_its_layout(name: str, target: Any) -> bool:
    return bool(_RELAYING.fullmatch(name)) and is_permuted(target)


def is_permuted(target: Any) -> bool:
    """And dense. A target with gaps is part of a larger tensor, whose strides tracing does keep."""
    if not isinstance(target, torch.Tensor) or target.layout != torch.strided or fakes.symbols_from_data(target):
        return False
    shape, strides = ([fakes.example_number(size) for size in sizes] for sizes in (target.shape, target.stride()))
    with fakes.as_in_eager():
        example = torch.empty_strided(shape, strides, device="meta")
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        return not example.is_contiguous() and example.permute(order).is_contiguous()


def write_(op: Callable[..., Any], target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The name's last underscore marks it as a write in place, as an op's does."""
    return target.copy_(op(target.clone(), *args, **kwargs))
