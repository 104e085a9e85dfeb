"""Attention's kernels together with the rest of training, the cache and the tools."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from attending import assert_agree, scores_in_memory, walks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.graph.primitives.elementwise import ELEMENTWISE

LENGTH = 37
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def written_out(q, k, v):
    hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v


def library(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


either = pytest.mark.parametrize("attend", [written_out, library])


def operands():
    return [torch.randn(2, 3, LENGTH, 16, requires_grad=True) for _ in range(3)]


def compiled(fn):
    return fuser.compile(fn, dynamic=False, fullgraph=True)


@either
def test_a_checkpoint_walks_once_more_and_stores_no_scores(attend):
    def fn(q, k, v):
        return checkpoint(lambda q: attend(q.sin(), k, v).tanh(), q, use_reentrant=False)

    assert_agree(compiled(fn), fn, operands())
    report = fuser.explain(fn, operands(), dynamic=False)
    assert walks(report) == [1, 3]
    assert not scores_in_memory(report, LENGTH, LENGTH)


@pytest.mark.slow
@either
def test_repeated_blocks_share_their_kernels(attend):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(48, 144)

        def forward(self, x):
            return x + attend(*self.qkv(x).view(2, LENGTH, 3, 3, 16).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)

    model, x = torch.nn.Sequential(*(Block() for _ in range(4))), torch.randn(2, LENGTH, 48, requires_grad=True)
    assert_agree(compiled(model), model, [x])
    report = fuser.explain(model, (x,), dynamic=False)
    assert walks(report) == [4, 8]
    names = [name for name, fused in report.groups if fused.group.is_attention]
    assert names[1] == names[2] and len(set(names[4:])) == 2
    assert len(report.compilations[0].kernels) == 8  # Nothing is copied for backward.


@pytest.mark.slow
@either
def test_gradients_of_some_results_for_some_inputs(attend):
    def fn(q, k, v):
        return attend(q, k, v), attend(k, q, v * 2)

    args = operands()
    for result, wanted in (0, args[2:]), (1, args[:1]):
        assert_close(*(torch.autograd.grad(each(*args)[result].square().sum(), wanted) for each in (compiled(fn), fn)))


def test_the_result_may_change_before_backward_since_eager_does_not_save_it():
    args = operands()
    ours, theirs = (each(*args).mul_(3).square().sum() for each in (compiled(written_out), written_out))
    assert_close(torch.autograd.grad(ours, args), torch.autograd.grad(theirs, args), rtol=1e-4, atol=1e-4)


def test_the_librarys_result_may_not_change_before_backward_as_in_eager():
    for fn in library, compiled(library):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fn(*operands()).mul_(3).sum().backward()


@either
def test_the_cache_gives_both_programs_back(attend):
    assert_agree(compiled(attend), attend, operands())
    torch.compiler.reset()
    before = fuser.stats()
    assert_agree(compiled(attend), attend, operands())
    assert fuser.stats().graphs_cached > before.graphs_cached


@either
def test_verify_raises_no_alarm(attend):
    assert (verdict := fuser.verify(attend, operands(), dynamic=False)), verdict


@pytest.mark.slow
def test_verify_raises_no_alarm_in_half_precision_nor_over_the_kernels_that_follow():
    def fn(q, k, v):
        return (library(q, k, v) + written_out(k, q, v)).transpose(1, 2).flatten(2).softmax(-1)

    args = [each.detach().bfloat16().requires_grad_() for each in operands()]
    assert (verdict := fuser.verify(fn, args, dynamic=False, products="generated")), verdict


@either
def test_verify_finds_a_wrong_walk(attend, monkeypatch):
    wrong = replace(ELEMENTWISE["exp_nonpositive"], c="fz_exp_nonpositive_f32({0} * 1.01f)")
    monkeypatch.setitem(ELEMENTWISE, "exp_nonpositive", wrong)
    with torch.no_grad():
        assert "Wrong: the kernel" in str(fuser.verify(attend, operands(), dynamic=False))


@either
def test_a_profile_has_the_three_walks(attend):
    fast, args = compiled(attend), operands()
    fast(*args).sum().backward()
    with fuser.profile() as profile:
        fast(*args).sum().backward()
    assert "attention" in str(profile)
