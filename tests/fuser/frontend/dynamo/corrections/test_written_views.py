"""Writes through views that PyTorch's tracer does not carry back as eager does."""

import functools
import math
import warnings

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
    with pytest.raises(fuser.UnsupportedError, match=r"multiple of 3, or write through slices$"):
        fuser.compile(lambda x: x.unfold(0, 2, 3).add_(1), dynamic=False)(torch.ones(8))


COMPILERS = {"ours": fuser.compile, "torch": functools.partial(torch.compile, backend="fuser")}
each_compiler = pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)


@each_compiler
def test_a_written_view_crosses_a_graph_break(compiler):
    def fn(x):
        view = x[4:-1].add_(1)
        return x[: (x > 0).sum().item()], view.half().clone().mul_(view.half())

    fast = compiler(fn)
    for shape in (4, 8, 1, 33), (12, 16, 1, 41):
        ours, theirs = (torch.ones(2 * math.prod(shape) + 1)[1::2].view(shape) for _ in range(2))
        torch.testing.assert_close((fast(ours), ours), (fn(theirs), theirs))


@each_compiler
def test_a_written_argument_overlaps_another(compiler):
    def fn(x, tail):
        return x.unflatten(0, (2, -1)), tail.zero_(), x * 2

    fast = compiler(fn)
    for length in 8, 12:
        ours, theirs = torch.arange(length), torch.arange(length)
        torch.testing.assert_close(fast(ours, ours[1:]), fn(theirs, theirs[1:]))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_returned_view_of_an_argument_that_overlaps_a_written_one(dynamic, needs_gradients):
    def fn(x, tail):
        return x[:2], x.unflatten(0, (2, -1)), x, tail.mul_(3), x * 2

    def run(fn, length):
        leaf = torch.arange(float(length), requires_grad=needs_gradients)
        with torch.enable_grad():
            base = leaf.clone()
            results = fn(base[2:], base[1:])
            if needs_gradients:
                sum(result.square().sum() for result in results).backward()
        return results, [result.storage_offset() for result in results], base, leaf.grad

    fast = fuser.compile(fn, dynamic=dynamic)
    for length in 8, 12:
        torch.testing.assert_close(run(fast, length), run(fn, length))


@pytest.mark.parametrize(("compiler", "is_fused"), [("ours", True), ("torch", False)])
def test_overlapping_arguments_of_changing_size_that_record_no_base(compiler, is_fused):
    def fn(a, b):
        return a.add_(1) * b

    fast = COMPILERS[compiler](fn)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for length in 8, 12, 14:
            ours, theirs = torch.arange(length), torch.arange(length)
            found = fast(ours[:-1].detach(), ours[1:].detach())
            torch.testing.assert_close((found, ours), (fn(theirs[:-1], theirs[1:]), theirs))
    assert any("unfused" in str(warning.message) for warning in caught) != is_fused


@pytest.mark.filterwarnings("ignore:an argument that is written shares memory")
@pytest.mark.parametrize("view", [lambda x: x, torch.Tensor.detach], ids=["views", "detached"])
def test_overlapping_arguments_in_a_base_of_another_size(view):
    def fn(a, b):
        return a.add_(1) * b

    fast = fuser.compile(fn, dynamic=False)
    for length in 12, 6, 20:
        ours, theirs = torch.arange(length), torch.arange(length)
        found = fast(view(ours[:4]), view(ours[1:5]))
        torch.testing.assert_close((found, ours), (fn(theirs[:4], theirs[1:5]), theirs))
