"""Reductions along rows and across them, in one read."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fuser.runtime.python.gpu import counters
from fuser.targets.triton.chips import CHIPS

aten = torch.ops.aten


def labels(target):
    return " ".join(each.name for each in target.gpu.launches)


def layer_norm_gradients(grad, x, weight):
    mean, rstd = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0).rsqrt()
    return aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, weight, [True] * 3)


@pytest.mark.parametrize(
    ("shape", "label"),
    [
        ((70, 24), "strips8x4"),
        ((3, 11, 1000), "strips256x4"),
        ((9, 384), "strips"),
        ((21, 501), "strips512x1"),
        ((4, 40_000), "long_rows4"),
    ],
)
@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_a_layer_norms_three_gradients(target, shape, label, dynamic):
    grad, x, weight = torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])
    report = target.check(layer_norm_gradients, grad, x, weight, dynamic=dynamic)
    assert len(report.groups) == 1
    if target.gpu:
        assert label in labels(target)
        assert label == "long_rows4" or target.gpu.launches[0].bytes_read < 1.4 * 2 * x.nbytes


@pytest.mark.parametrize("shape", [(3, 8, 6, 4), (2, 12, 50, 48), (2, 6, 7, 3), (1, 4, 130, 130), (5, 2, 9, 4)])
@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_a_group_norms_and_an_instance_norms(target, shape, dynamic):
    def gradients(grad, x, weight):
        sizes = x.shape[0], shape[1], x[0, 0].numel(), 2
        x = x.view(-1, shape[1], *x.shape[2:])
        _, mean, rstd = aten.native_group_norm(x, None, None, *sizes, 1e-5)
        return aten.native_group_norm_backward(grad, x, mean, rstd, weight, *sizes, [True] * 3)

    grad, x, weight = torch.randn(shape) / math.sqrt(shape[2]), torch.randn(shape), torch.randn(shape[1])
    assert len(target.check(gradients, grad, x, weight, dynamic=dynamic).groups) == 1


def test_a_reduction_may_keep_some_of_the_rows_axes(target):
    """As the gradient of a scale that each sample has its own of."""

    def fn(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred, centred.amax(1) * 2, (x > 0).sum(1)

    compiled = target.compile(fn, None)
    for shape in [(3, 50, 16), (2, 7, 200)]:
        assert len(compiled.check(torch.randn(shape)).groups) == 1


def test_lanes_past_the_end_reach_no_partial_result(target):
    x = torch.rand(13, 20) + 1
    x[5, 3] = math.nan
    target.check(lambda x: (x.softmax(1), (1 / x).sum(0), (-x).amax(0), x.prod(0)), x)


def test_an_input_is_overwritten_beside_them(target):
    def fn(x, total):
        total.add_(x.sum(0))
        x.sub_(x.amax(1, keepdim=True))

    for shape in [(40, 64), (3, 40_000)]:
        target.check(fn, torch.randn(shape), torch.randn(shape[1]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x - x.mean(0)).sum(1),
        lambda x: (x - x.mean(0), x - x.mean(1, keepdim=True)),
        lambda x: (x.cumsum(1), x.sum(0)),
    ],
)
def test_what_waits_for_the_columns_stays_apart(target, fn):
    assert len(target.check(fn, torch.randn(30, 64)).groups) == 2


def test_an_activations_gradient_and_its_bias_gradient(target):
    def fn(grad, x):
        inner = aten.gelu_backward(grad, x)
        return inner, inner.sum(0)

    target.check(fn, torch.randn(1100, 32), x := torch.randn(1100, 32))
    assert target.gpu is None or [each.bytes_read < 2.1 * x.nbytes for each in target.gpu.launches] == [True]


def test_a_loss_is_summed_by_the_last_of_its_rows(target):
    compiled = target.compile(F.cross_entropy, None)
    for rows, classes in [(50, 300), (42, 300), (3, 70_000)]:
        compiled.check(torch.randn(rows, classes), torch.randint(classes, (rows,)))
    assert target.gpu is None or len(target.gpu.launches) == 1 + 1 + 2


@pytest.mark.parametrize("target", ["ptxsim", "interpreter"], indirect=True)
def test_a_split_is_one_launch_whose_counters_end_at_zero(target):
    compiled, x = target.compile(lambda x, y: (x.sum(1), y.amax())), torch.randn(3, 40_000)
    for _ in range(2):
        compiled.check(x, x[0] * 2)
        assert not counters.current(x.device, 1).any()
    assert target.gpu is None or [each.grid[1] > 1 for each in target.gpu.launches] == [True] * 4


@pytest.mark.parametrize("target", ["ptxsim"], indirect=True)
def test_a_program_walks_many_rows_once_the_chip_is_full(target, monkeypatch):
    monkeypatch.setitem(CHIPS, "sm_90", CHIPS["sm_90"].__class__(2, 1 << 20, 64, 227 << 10))
    compiled = target.compile(layer_norm_gradients, None, target="sm_90")
    compiled.check(torch.randn(301, 1024) / 4, torch.randn(301, 1024), torch.randn(1024))
    assert target.gpu.launches[0].grid[0] <= 16


def test_counters_are_a_threads_own():
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(counters.current, cpu := torch.device("cpu"), 1).result()
    assert counters.current(cpu, 1) is counters.current(cpu, 1) is not theirs


@pytest.mark.parametrize("dynamic", [False, None])
def test_a_total_over_short_rows_and_beside_columns(target, dynamic):
    x, y = torch.randn(2, 700, 3)
    report = target.check(lambda x, y: F.mse_loss(F.normalize(x, dim=-1), y), x, y, dynamic=dynamic)
    assert len(report.groups) == 1
    assert target.gpu is None or target.gpu.launches[0].grid[0] < 30
    assert len(target.check(lambda x: (x.sum(0), x.square().sum()), torch.randn(300, 40)).groups) == 1


def test_a_conditioned_norms_gradients_read_their_operands_once(target):
    def fn(grad, x):
        return grad - (grad * x).mean(-1, True), (grad * x).sum((0, 1)), grad.sum(1)

    report = target.check(fn, *torch.randn(2, 3, 40, 16))
    assert sorted(len(fused.buffers) for _, fused in report.groups) == [2, 5]


def test_a_statistic_that_is_read_and_then_overwritten_does_not_stop_a_split(target):
    def delayed(x, scale):
        result = x * scale
        scale.copy_(448 / x.abs().amax())
        return result

    target.check(delayed, torch.randn(70_000), torch.tensor(0.5))
    target.check(lambda x, mean: x - mean.lerp_(x.mean(0), 0.1), torch.randn(9000, 8), torch.randn(8))
    assert target.gpu is None or all(each.grid[1] > 1 for each in target.gpu.launches)
