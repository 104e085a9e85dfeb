"""The memory that a group, and then its kernel, reads and writes."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: torch.dtype
    by_value: bool = False  # a 0-d CPU tensor that a GPU kernel reads
    fresh: bool = False  # allocated for this launch, and so aligned
    workspace: bool = False  # It carries values between the launches of one variant.
