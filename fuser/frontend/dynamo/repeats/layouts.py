"""How traced values lie in memory, as expressions, so that comparing two adds no guard."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from fuser.torch_private import fakes


def layout_of(value: Any) -> Hashable:
    """A value's type, sizes and strides. It leaves out where a tensor begins, so `x[0]` and `x[1]` have one layout."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return value.dtype, value.device, layout_of(value.shape), layout_of(value.stride())
    if isinstance(value, tuple | list):
        return tuple(each if type(each) is int else layout_of(each) for each in value)
    if isinstance(value, fakes.Symbolic):
        return int(found) if (found := fakes.expression_of(value)[0]).is_Integer else found
    return value if type(value) is int else type(value).__name__


def offset_of(tensor: torch.Tensor) -> Hashable:
    return layout_of(tensor.storage_offset())


def memory_of(value: Any) -> torch.UntypedStorage | None:
    """None for anything but an ordinary tensor."""
    is_plain = type(value) is fakes.FakeTensor and value.layout == torch.strided and not value.is_nested
    return value.untyped_storage() if is_plain and not (value.is_conj() or value.is_neg()) else None
