"""The workloads of `products.py`, and one plain dense product, on which eager is a single call of cuBLAS."""

from __future__ import annotations

import products
import torch.nn.functional as F
from spec import Args, Maker, Workload
from torch import Tensor


def dense_product(x: Tensor, w: Tensor) -> Tensor:
    return F.linear(x, w)


def dense_product_inputs(m: Maker, b: int, d: int, f: int) -> Args:
    return m.act(b, d), products.weight(m, f, d)


WORKLOADS = [
    Workload(
        dense_product,
        dense_product_inputs,
        sim=((256, 128, 256), (200, 128, 256)),
        cpu=((512, 1024, 1024), (300, 1024, 1024)),
        gpu=((8192, 4096, 4096), (5000, 4096, 4096)),
    ),
    *products.WORKLOADS,
]
