"""Trace a `copy_` between the host and a GPU as a transfer and then a write, so that the transfer gets its stream."""

from __future__ import annotations

from typing import Any

import torch


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor) or {target.device.type, source.device.type} != {"cpu", "cuda"}:
        return NotImplemented
    return torch.ops.aten.copy.default(target, source.to(target.device, non_blocking=non_blocking))
