"""Attention that is written out, with values, strides and surroundings that a library's call would treat otherwise."""

import math

import pytest
import torch
import torch.nn.functional as F
from attending import assert_agree
from torch import randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fuser


def agree(fn, *args):
    assert_agree(fuser.compile(fn, dynamic=False), fn, args)


def attention(hide=lambda scores, mask: scores, after=lambda weights: weights):
    def fn(q, k, v, mask):
        return after(hide(q @ k.transpose(-2, -1) / math.sqrt(8), mask).softmax(-1)) @ v

    return fn


@pytest.mark.parametrize(
    "fn",
    [
        attention(),
        attention(after=lambda w: F.dropout(w, 0.1, False)),
        attention(lambda s, m: s.masked_fill(m, -math.inf)),
        attention(lambda s, m: s + torch.where(m, torch.finfo(s.dtype).min, 0.0)),
        attention(lambda s, m: s + torch.where(m, -math.inf, 0.5)),
        attention(lambda s, m: s.masked_fill(m, -1e9)),
        attention(after=lambda w: w * (w > 0.1)),
        attention(after=lambda w: w.half().float()),
        lambda q, k, v, mask: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, mask: (q @ (c := k.clone()).mT).softmax(-1) @ c.mul_(2) + v,
    ],
)
def test_a_row_that_is_wholly_hidden_and_a_query_that_is_nan(fn):
    q, k, v = randn(3, 2, 2, 5, 8)
    q[0, 0, 3, 0] = math.nan
    agree(fn, q, k, v, torch.ones(5, 5).triu().bool())


def test_gradients_with_three_dimensions():
    agree(attention(), *(randn(2, 5, 8, requires_grad=True) for _ in range(3)), None)


def test_a_row_that_an_added_mask_hides_has_eagers_gradients():
    agree(
        attention(torch.add),
        *(randn(2, 2, 5, 8, requires_grad=True) for _ in range(3)),
        torch.full((5, 5), -1e9).triu(),
    )


def test_a_wholly_hidden_row_counts_in_backward_when_its_maximum_is_not_the_last_shift():
    def fn(q, k, v):
        hidden = torch.ones(150, 150, dtype=torch.bool).triu()
        return (q @ k.mT).masked_fill(hidden, torch.finfo(q.dtype).min).log_softmax(-1).exp() @ v

    agree(fn, randn(2, 150, 8), randn(2, 150, 8), randn(2, 150, 8, requires_grad=True))


@pytest.mark.parametrize("size", [1, 8])
def test_two_attentions_that_share_a_product(size):
    agree(lambda q, k, v, w: ((q @ k.mT).softmax(-1) @ v).softmax(-1) @ w, *randn(4, 2, size, size))


def attend(q, k, v, mask=None):
    scores = q @ k.mT * 0.25
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def test_a_hidden_key_may_hold_anything():
    q, k, v = randn(1, 2, 1, 16), randn(1, 2, 8, 16), randn(1, 2, 8, 16)
    k[:, :, 5:] = math.nan
    agree(attend, q, k, v, torch.arange(8) >= 5)


@pytest.mark.parametrize("mask", [None, torch.full((3, 3), -math.inf).triu(1)], ids=["no_mask", "added_mask"])
def test_scores_that_are_not_finite(mask):
    fast = fuser.compile(attend, dynamic=False)
    for operand in range(3):
        for value in (math.nan, math.inf, -math.inf, -3e38):
            for rows in (0, 2, slice(None)):
                args = torch.rand(3, 1, 2, 3, 8) + 2
                args[operand, 0, 0, rows, 0] = value
                assert_close(fast(*args, mask).isnan(), attend(*args, mask).isnan())


@pytest.mark.parametrize("operand", range(3))
def test_rows_that_overlap_in_memory(operand):
    args = [*randn(3, 2, 2, 8, 16)]
    args[operand] = randn(2, 2, 23).unfold(2, 16, 1)
    agree(attend, *args)


def test_a_hidden_row_that_is_dropped_has_finite_gradients():
    q, k, v = randn(1, 2, 4, 16, requires_grad=True), randn(1, 2, 8, 16, requires_grad=True), randn(1, 2, 8, 16)
    hidden, fast = (torch.arange(4) == 3)[:, None].repeat(1, 8), fuser.compile(attend, dynamic=False)
    with torch.enable_grad():
        results = [each(q, k, v, hidden)[:, :, :3] for each in (fast, attend)]
        assert_close(*((each, torch.autograd.grad(each.sum(), (q, k))) for each in results))


def under_a_choice_of_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return attend(q, k, v)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: torch.func.jvp(lambda q: attend(q, k, v), (q * 2,), (k.cos(),)),
        lambda q, k, v: torch.func.grad(lambda q: attend(q, k, v).square().sum())(q),
        lambda q, k, v: torch.vmap(attend)(q, k, v),
        lambda q, k, v: attend(q[:, :, k[0, 0, :, 0] > 0], k, v),
        under_a_choice_of_kernel,
    ],
    ids=["jvp", "grad", "vmap", "size_from_data", "sdpa_kernel"],
)
def test_attention_in_other_surroundings(fn):
    agree(fn, *randn(3, 2, 3, 6, 8))
