"""Run a variant's `LibraryProduct`."""

from __future__ import annotations

import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, result: Tensor, bias: Tensor | None = None) -> None:
    """Matrices, or batches of them. `result` may be float32 where the factors are in half precision."""
    product = torch.mm if left.dim() == 2 else torch.bmm
    if bias is not None:
        torch.addmm(bias, left, right, out=result)
    elif result.dtype == left.dtype:
        product(left, right, out=result)
    elif result.is_cuda:
        product(left, right, result.dtype, out=result)
    else:  # Triton's interpreter runs on the CPU, whose library has no such product.
        product(left.to(result.dtype), right.to(result.dtype), out=result)
