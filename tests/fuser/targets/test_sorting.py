import math

import pytest
import torch

import fuser

natively = pytest.mark.parametrize("target", ["native"], indirect=True)
slow = pytest.mark.slow


def tied(*shape, dtype=torch.float32, spread=6):
    """With many equal values, both zeros, infinities and NaN."""
    x = torch.randint(-spread, spread, shape).to(dtype)
    if not dtype.is_floating_point:
        return x
    odd = torch.tensor([math.nan, math.inf, -math.inf, -0.0], dtype=dtype)
    return torch.where(torch.rand(shape) < 0.5 / spread, odd[torch.randint(4, shape)], x)


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    assert all(torch.equal(a.nan_to_num().signbit(), b.nan_to_num().signbit()) for a, b in zip(got, want))


OTHER_TYPES = torch.float64, torch.int64, torch.bfloat16, torch.uint8, torch.bool


@pytest.mark.parametrize("dtype", [torch.float32, *(pytest.param(each, marks=slow) for each in OTHER_TYPES)], ids=str)
def test_a_sort_is_stable(target, dtype):
    def fn(x):
        return *x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True)

    compiled, x = target.compile(fn), tied(5, 13, dtype=dtype)
    assert_same(compiled(x), fn(*target.place([x])))
    assert len(compiled.report.groups) <= 2 + 2 * (dtype.itemsize < 4) and not compiled.report.unfused


@natively
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_cpu_orders_ties_as_eager_does_at_every_size(target, dtype):
    def fn(x, k):
        return *x.topk(len(k)), *x.topk(len(k), largest=False, sorted=False), *x.sort(descending=True)

    compiled = target.compile(fn, dynamic=None)
    for length, k in (5, 2), (16, 3), (40, 8), (40, 40), (97, 30), (300, 4), (300, 5), (700, 200), (5000, 50):
        for spread in 2, length, 1 << 20:
            x, k_long = tied(4, length, dtype=dtype, spread=spread), torch.empty(k)
            assert_same(compiled(x, k_long), fn(x, k_long))
    assert not compiled.report.unfused


def test_a_router_is_one_kernel(target):
    def route(logits):
        shares, chosen = logits.softmax(-1).topk(3)
        return shares / shares.sum(-1, keepdim=True), chosen * 2

    assert len(target.check(route, torch.randn(37, 24)).groups) == 1


def test_nucleus_sampling_sorts_and_scans_in_one_kernel(target):
    def kept(logits):
        ordered, tokens = (logits / 0.7).sort(descending=True)
        return ordered.softmax(-1).cumsum(-1), tokens

    assert len(target.check(kept, torch.randn(3, 50)).groups) == 1


@slow
@pytest.mark.parametrize("dynamic", [False, None])
def test_the_top_of_a_vocabulary(target, dynamic):
    compiled = target.compile(lambda x: (x * 2).topk(5), dynamic)
    for length in 4500, 4100:
        compiled.check(torch.randperm(length)[None].float())
    values, places = compiled(torch.full((1, 4100), -math.inf))
    assert values.isneginf().all() and places.max() < 4100 and len(places.unique()) == 5


@slow
def test_a_row_that_outgrows_a_gpu_s_tile_is_still_sorted(target):
    compiled = target.compile(lambda x: x.sort(stable=True), dynamic=None)
    compiled.check(torch.randn(2, 9), exact=True)
    compiled.check(torch.randn(2, 5000), exact=True, unfused=None)


@slow
def test_nothing_one_and_all(target):
    def fn(x):
        return *x.topk(0), *x.topk(1), *x.topk(6), *x[:, :0].sort(), *x[:0].topk(2), *x[:, :1].sort(), *x[0, 0].sort()

    target.check(fn, torch.randn(3, 6), exact=True)


@slow
def test_a_top_is_not_read_past_its_end(target):
    def fn(x, y):
        top = x.topk(2).values
        return top * y, top.amin(1), x - top[:, 1:], top.flatten().unfold(0, 4, 2).sum(1), top.sum(0), top.t() + 1

    target.check(fn, torch.randn(8, 16), torch.randn(8, 2))


@slow
def test_a_sweep_over_a_top_leaves_no_half_kept_row(target):
    def fn(x):
        weights = (x.sin() * x.cos()).tanh().exp().log1p()
        return weights / (x.topk(3).values.abs() * weights[:, :3]).sum(1, keepdim=True)

    target.check(fn, torch.randn(4, 70))


def test_too_many_is_eager_s_error():
    with pytest.raises(RuntimeError, match=r"out of range|not in range"):
        fuser.compile(lambda x: x.topk(5))(torch.randn(3, 4))


def test_tied_integers_keep_eager_s_order_when_a_row_grows_long(fresh_dynamo):
    compiled = fuser.compile(lambda x: x.argsort())
    for length in (100, 40_000, 200):
        x = torch.randint(5, (length,))
        assert torch.equal(compiled(x), x.argsort())


def test_a_search_in_a_sequence_of_dynamic_length_fuses(fresh_dynamo):
    def fn(sequence, x):
        return torch.searchsorted(sequence, x) + 1

    compiled, x = fuser.compile(fn), torch.rand(50)
    for length in (5, 127, 128, 3000):
        sequence = torch.rand(length).sort().values
        assert torch.equal(compiled(sequence, x), fn(sequence, x))
    assert not fuser.explain(fn, (sequence, x)).unfused
