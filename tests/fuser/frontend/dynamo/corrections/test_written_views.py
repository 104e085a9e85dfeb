"""Writes through views that PyTorch's tracer does not carry back as eager does."""

import math

import pytest
import torch

import fuser

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def windows(x, y):
    x.unfold(1, 4, 4).mul_(2)
    (z := y * 3).unfold(0, 1, 2)[1:, 0].add_(1)
    return z + x.unfold(1, 2, 3).sum()


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_a_write_to_windows_keeps_the_elements_between_them(way):
    x, y = torch.arange(20.0).view(2, 10), torch.arange(12.0).view(6, 2)
    fast = fuser.compile(windows) if way == "compiled" else fuser.export(windows, (x.clone(), y), targets=["cpu"])
    ours = x.clone()
    torch.testing.assert_close((fast(ours, y), ours), (windows(x, y), x))


def test_a_write_to_windows_that_no_slices_give_is_refused():
    with pytest.raises(fuser.UnsupportedError, match="multiple of 3"):
        fuser.compile(lambda x: x.unfold(0, 2, 3).add_(1), dynamic=False)(torch.ones(8))


def test_a_written_view_crosses_a_graph_break():
    def fn(x):
        view = x[4:-1].add_(1)
        return x[: (x > 0).sum().item()], view.half().clone().mul_(view.half())

    fast = fuser.compile(fn)
    for shape in (4, 8, 1, 33), (12, 16, 1, 41):
        ours, theirs = (torch.ones(2 * math.prod(shape) + 1)[1::2].view(shape) for _ in range(2))
        torch.testing.assert_close((fast(ours), ours), (fn(theirs), theirs))


def test_a_written_argument_overlaps_another():
    def fn(x, tail):
        return x.unflatten(0, (2, -1)), tail.zero_(), x * 2

    fast = fuser.compile(fn)
    for length in 8, 12:
        ours, theirs = torch.arange(length), torch.arange(length)
        torch.testing.assert_close(fast(ours, ours[1:]), fn(theirs, theirs[1:]))
