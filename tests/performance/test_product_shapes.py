"""The sweep's own C kernels, which must follow the microkernels' source and the way that tasks are called."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent))

import product_shapes


def test_the_kernels_that_measure_the_processors_limits_run():
    multiply = product_shapes.limit_kernel("multiply", torch.float32, steps="i64")
    assert multiply(2, 10) == 2 * multiply(1, 10) > 0
    read = product_shapes.limit_kernel("read_pages", torch.float32, 4, memory="*u8", pages="i64")
    memory = torch.zeros(8, 4096, dtype=torch.uint8)
    assert read(2, memory.data_ptr(), len(memory)) == 0
