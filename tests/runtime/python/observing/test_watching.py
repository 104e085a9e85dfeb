"""The option `check_values`."""

import pytest
import torch
from torch.testing import assert_close

import fuser


def test_the_first_bad_value_stops_the_program_at_the_users_line(fresh_dynamo):
    def fn(x, w):
        y = (x @ w).log()
        return (y @ w).nan_to_num()

    w, zero = torch.eye(2), torch.tensor([[1.0, 0.0]])
    with pytest.raises(
        FloatingPointError, match=r"1 of .* are NaN, the first at \[0, 1\], after .*: y = \(x @ w\).log"
    ):
        fuser.compile(fn, check_values="nan")(torch.tensor([[1.0, -1.0]]), w)
    with pytest.raises(FloatingPointError, match=r"are infinite, the first at \[0, 1\], after .*\.log\(\)"):
        fuser.compile(fn, check_values="finite")(zero, w)
    assert_close(fuser.compile(fn, check_values="finite")(zero + 1, w), fn(zero + 1, w))


def test_a_bad_value_names_each_line_of_its_kernel(fresh_dynamo):
    def fn(x):
        y = x.log()
        return y + 1

    with pytest.raises(FloatingPointError):  # This leaves the same graph in the cache, with both ops on one line.
        fuser.compile(lambda x: x.log() + 1, check_values="nan")(-torch.ones(2))
    with pytest.raises(FloatingPointError, match=r"y = x.log\(\)\n +or .*return y \+ 1"):
        fuser.compile(fn, check_values="nan")(-torch.ones(2))
