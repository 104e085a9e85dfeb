import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fuser

slow = pytest.mark.slow


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def by_groups(x, weights, ends):
    return torch.cat([x[start:end] @ w for (start, end), w in zip(itertools.pairwise([0, *ends.tolist()]), weights)])


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, False), pytest.param(torch.bfloat16, None, marks=slow)], ids=str
)
def test_uneven_and_empty_groups_forward_and_backward(target, dtype, dynamic):
    def outcome(product, ends):
        result = product(x, weights, ends)
        return result, torch.autograd.grad(result, (x, weights), given)

    x, weights, given = target.place([torch.randint(-2, 3, s).to(dtype) for s in ((150, 16), (5, 16, 24), (150, 24))])
    x.requires_grad_(), weights.requires_grad_()
    compiled = target.compile(lambda x, w, ends: F.grouped_mm(x, w, offs=ends), dynamic, products="generated")
    for ends in target.place([offsets(0, 3, 3, 140, 150), offsets(64, 128, 150, 150, 150)]):
        torch.testing.assert_close(outcome(compiled.run, ends), outcome(by_groups, ends), atol=0, rtol=0)
    assert len(compiled.report.groups) == 3 and not compiled.report.unfused


@slow
def test_no_group_sees_another_s_numbers_and_rows_in_none_are_zero(target):
    def fn(x, weights, ends):
        return F.grouped_mm(x, weights, offs=ends), F.grouped_mm(x.t(), x, offs=ends)

    x, weights = torch.ones(12, 4), torch.ones(3, 4, 4)
    x[3:5], x[9:], weights[1] = math.nan, math.nan, math.inf
    rows, squares = target.compile(fn)(x, weights, offsets(3, 5, 9))
    assert rows[:, 0].nan_to_num(-1).tolist() == [4] * 3 + [-1] * 2 + [4] * 4 + [0] * 3
    assert squares[:, 0, 0].nan_to_num(-1).tolist() == [3, -1, 4]


@slow
def test_groups_of_columns_and_plain_batches(target):
    def fn(weights, x, ends):
        return F.grouped_mm(weights, x.t(), offs=ends), F.grouped_mm(weights, weights.mT)

    target.compile(fn, products="generated").check(torch.randn(3, 8, 4), torch.randn(12, 4), offsets(4, 4, 12))


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_offsets_that_decrease_are_refused(target):
    compiled = target.compile(lambda x, w, ends: F.grouped_mm(x, w, offs=ends))
    for ends in offsets(5, 2, 8), offsets(-1, 2, 8):
        with pytest.raises(RuntimeError, match="must not be negative, nor decrease"):
            compiled(torch.randn(8, 4), torch.randn(3, 4, 4), ends)


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_that_differ_are_refused_under_plain_torch_compile(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w, ends: F.grouped_mm(x, w, offs=ends), backend="fuser", dynamic=dynamic)
    x, weights, ends = torch.randn(7, 4), torch.randn(3, 4, 8), offsets(2, 2, 7)
    torch.testing.assert_close(compiled(x, weights, ends), by_groups(x, weights, ends))
    for bad in (torch.randn(7, 12), weights, ends), (x, weights, ends[1:]):
        with pytest.raises((RuntimeError, ValueError)):
            compiled(*bad)


def test_offsets_out_of_order_fail_before_a_later_write():
    def fn(count, x, w, offsets):
        y = torch._grouped_mm(x, w, offsets)
        count.add_(1)
        return y

    count, offsets = torch.zeros(2), torch.tensor([5, 2, 12], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="offsets"):
        fuser.compile(fn)(count, torch.randn(12, 8), torch.randn(3, 8, 8), offsets)
    assert not count.any()
