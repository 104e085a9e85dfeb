"""Groups that differ only in where a slice starts share a kernel, unless knowing the start saves work."""

import pytest
import torch
from torch.testing import assert_close

import fuser


def steps(x, w, source=lambda x: x):
    h, source = x[0], source(x)
    for t in range(5):
        h = ((h @ w) * source[t + 1] + source[t] * (t + 0.5)).tanh()
    return h


def kernels(fn, *args, **options):
    return len({name for name, _ in fuser.explain(fn, args, dynamic=False, **options).groups})


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_each_step_reads_at_its_own_offset_with_one_kernel(target):
    args = torch.randn(6, 3, 8), torch.randn(8, 8)
    assert_close(fuser.compile(steps, dynamic=False, target=target, products="library")(*args), steps(*args))
    assert kernels(steps, *args, products="library") == 1


def test_slices_that_pick_a_piece_of_a_concatenation_keep_their_starts():
    def joined(x, w):
        return steps(x, w, lambda x: torch.cat([x[:3], -x[3:]]))

    assert kernels(joined, torch.randn(6, 3, 8), torch.randn(8, 8), products="library") == 5
