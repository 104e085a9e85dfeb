"""Round a matrix to small integers, with one float16 scale for each group of neighbours in a row."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
_ELEMENTS_AT_ONCE = 1 << 17  # so that the temporaries stay in a core's cache


def rounded(matrix: Tensor, bits: int, is_a_table: bool) -> tuple[Tensor, Tensor]:
    """Signed codes as int8 [rows, groups, GROUP], and scales [rows, groups, 1]. A last group is filled with zeros.

    An embedding table's large columns are the model's large features, which a tied last layer multiplies them by. So
    errors there count for more. That helped SmolLM2's table, and harmed its other weights.
    """
    padded = F.pad(matrix, (0, -matrix.shape[1] % GROUP))
    parts = padded.unflatten(1, (-1, GROUP)).split(max(_ELEMENTS_AT_ONCE // padded.shape[1], 1))
    importance = torch.stack([part.float().square().sum(0) for part in parts]).sum(0) if is_a_table else None
    importance = None if importance is None else (importance / importance.max()).square()
    codes, scales = zip(*(_rounded_groups(part.float(), bits, importance) for part in parts))
    return torch.cat(codes), torch.cat(scales)


def _rounded_groups(groups: Tensor, bits: int, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """A group's largest weight gets the most negative code or the next, whichever suits the others better.

    Either way it is kept exactly. Scales that are fitted by least squares, and so clip it, give the weights less error,
    but gave SmolLM2 a higher perplexity.
    """
    peak, lowest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)), -(2 ** (bits - 1))

    def trial(peak_code: int) -> tuple[Tensor, Tensor, Tensor]:
        scales = (peak / peak_code).half()
        codes = (groups / scales).nan_to_num_(0.0, 0.0, 0.0).round_().clamp_(lowest, -lowest - 1)
        errors = (codes * scales - groups).square_()
        return codes, scales, (errors if importance is None else errors * importance).sum(-1, keepdim=True)

    (codes, scales, error), (other_codes, other_scales, other_error) = trial(lowest), trial(lowest + 1)
    is_better = other_error < error
    return torch.where(is_better, other_codes, codes).to(torch.int8), torch.where(is_better, other_scales, scales)
