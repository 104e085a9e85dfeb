"""Round a matrix to small integers, with one float16 scale for each group of neighbours in a row."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
_GROUPS_AT_ONCE = 4096  # so that the search's temporaries stay in a core's cache
# The codes that a group's largest weight is tried at. At 4 bits, clipping it a little or leaving the last code unused
# often suits the others better. At 8 bits there is little to gain.
_PEAK_CODES = {4: (-8.0, -7.0, -7.3, -7.6, -8.3, -8.6, -8.9), 8: (-128.0, -127.0)}


def rounded(matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Signed codes as int8 [rows, groups, GROUP], and scales [rows, groups, 1]. A last group is filled with zeros."""
    rows, columns = matrix.shape
    groups = F.pad(matrix, (0, -columns % GROUP)).reshape(-1, GROUP)
    codes, scales = zip(*(_rounded_groups(part.float(), bits) for part in groups.split(_GROUPS_AT_ONCE)))
    return torch.cat(codes).view(rows, -1, GROUP), torch.cat(scales).view(rows, -1, 1)


def _rounded_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """There is one more negative code than positive, so a scale has the sign that makes the largest weight negative.

    Each trial's scale is fitted to its codes by least squares, and the trial with the least error wins. Errors in large
    weights count for more, as they do in a model's results.
    """
    peak = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    shares = (groups / peak).nan_to_num(0.0)
    importance = shares.square()
    best_scale, best_fit = torch.zeros_like(peak), torch.zeros_like(peak)
    for peak_code in _PEAK_CODES[bits]:
        codes = _nearest(shares * peak_code, bits)
        weighted = importance * codes
        along, norm = (weighted * shares).sum(1, keepdim=True), (weighted * codes).sum(1, keepdim=True)
        fit = along.square() / norm  # The squared error is a constant minus this. It is NaN for a group of zeros.
        best_scale, best_fit = torch.where(fit > best_fit, along / norm, best_scale), torch.fmax(fit, best_fit)
    scales = (best_scale * peak).half()
    return _nearest((groups / scales).nan_to_num(0.0), bits).to(torch.int8), scales


def _nearest(values: Tensor, bits: int) -> Tensor:
    return values.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
