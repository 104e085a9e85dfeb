"""What the rules for products share with the passes that make products."""

from __future__ import annotations

import torch

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.symbolic.sizes import Scalar

FEW_ROWS = 16  # Up to here, a product's time is that of reading its larger operand, on any processor.
# Past this, a GPU's time goes to arithmetic, where cuBLAS's lead outweighs writing the weight once and reading it back.
MOST_ROWS_FOR_A_DECODED_WEIGHT = 512
LIBRARY_TYPES = torch.float32, torch.bfloat16, torch.float16  # of the products that a GPU kernel can hand to cuBLAS


def most_rows_to_generate(is_decoded: bool) -> int:
    """On a GPU. A weight is decoded if it is computed from buffers that have fewer bytes, as a dequantised one is."""
    return MOST_ROWS_FOR_A_DECODED_WEIGHT if is_decoded else FEW_ROWS


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def with_addend(b: Emitter, total: Value, addend: Value, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    """`alpha * total + beta * addend`. As in BLAS, a `beta` of 0 leaves out even a NaN in the addend."""
    total = total if alpha == 1 else b.mul(total, alpha)
    addend = b.expand(addend if beta in (0, 1) else b.mul(addend, beta), total.shape)
    return total if beta == 0 else b.add(total, addend)
