"""Trace `affine_grid` as its steps. PyTorch's own derivative of it cannot take sizes that are symbols."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fuser.torch_private import patches


def _grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    batch, _, *space = size
    wide, coordinates = torch.promote_types(theta.dtype, torch.float32), []
    for axis, count in enumerate(space):
        centred = (2 * torch.arange(count, device=theta.device) - (count - 1)).to(wide)
        steps: Any = torch.sym_max(count - 1, 1) if align_corners else count
        coordinates.append(centred.div(steps).to(theta.dtype).view(-1, *[1] * (len(space) - axis - 1)).expand(space))
    points = torch.stack([*reversed(coordinates), theta.new_ones(space)], -1).flatten(0, -2)
    return torch.bmm(points.expand(batch, -1, -1), theta.transpose(1, 2)).view(batch, *space, len(space))


def traced_as_steps() -> AbstractContextManager[None]:
    return patches.traced_as({torch.ops.aten.affine_grid_generator.default: _grid})
