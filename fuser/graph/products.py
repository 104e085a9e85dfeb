"""What the rules for products share with the passes that make products."""

from __future__ import annotations

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic.sizes import Scalar


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def with_addend(b: Emitter, total: Value, addend: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    """`alpha * total + beta * addend`. As in BLAS, a `beta` of 0 leaves out even a NaN in the addend."""
    total = total if alpha == 1 else b.mul(total, alpha)
    addend = b.expand(addend if beta in (0, 1) else b.mul(addend, beta), total.shape)
    return total if beta == 0 else b.add(total, addend)
