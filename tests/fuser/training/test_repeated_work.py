"""What backward runs a second time, in a checkpoint, a branch or a loop, and what one op runs in turn."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: F.dropout(x, 0.5) * torch.rand_like(x), lambda x: x * 3, (x,))


def in_a_loop(x):
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, F.dropout(x, 0.5) / 2), (torch.tensor(0), x))[1]


def in_a_scan(x):
    return scan(lambda carry, row: (carry * 2, F.dropout(row, 0.5)), x.sum(), x)[1]


def in_a_map_of_branches(x):
    def row(x):
        return torch.cond(x.sum() > 0, lambda x: F.dropout1d(x[:, None], 0.5)[:, 0].clone(), lambda x: x * 3, (x,))

    return map_rows(row, x)


@pytest.mark.parametrize(
    ("fn", "kept"), [(in_a_branch, 0.5), (in_a_loop, 0.25), slow(in_a_scan, 0.5), slow(in_a_map_of_branches, 0.5)]
)
def test_dropout_in_a_block_uses_one_mask(fn, kept):
    """Each function is linear in each element, so at ones its gradient is its result."""
    x, fast = torch.ones(2, 1024, requires_grad=True), fuser.compile(fn, dynamic=False)
    y = fast(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert (y != 0).float().mean().item() == pytest.approx(kept, abs=0.05)
    assert not torch.equal(y[0], y[1])
    assert not torch.equal(y, fast(x))


def test_another_draw_in_a_block_is_refused():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x * torch.poisson(x.detach()), lambda x: x * 3, (x,))

    with pytest.raises(fuser.UnsupportedError, match=r"poisson.*Draw them outside"):
        fuser.compile(fn)(torch.ones(4, requires_grad=True))


@pytest.mark.parametrize("frozen", [slow(0), 1])
def test_a_checkpointed_batch_norm_keeps_eagers_statistics(frozen):
    def run(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU()) for _ in range(5))
    blocks[:frozen].requires_grad_(False)
    twin, fast = copy.deepcopy(blocks), fuser.compile(run, fullgraph=True)
    for x in torch.randn(2, 6, 4):
        losses = fast(blocks, x), run(twin, x)
        assert_close(blocks.state_dict(), twin.state_dict())
        torch.autograd.backward(losses)
        assert_close(blocks.state_dict(), twin.state_dict())
    assert_close(*([each.grad for each in it.parameters()] for it in (blocks, twin)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
        lambda a, b: torch._foreach_mul_([a, a, b], [2.0, 3.0, 4.0]),
        lambda a, b: torch._foreach_copy_([a[:4], b[4:]], [b[:4], a[:4]]),
        lambda a, b: torch._foreach_addcmul_([a, b], [b, a], [a, a]),
    ],
)
def test_a_foreach_op_may_read_its_own_targets(fn):
    ours, theirs = torch.randn(8), torch.randn(8)
    ours, theirs = (ours, theirs), (ours.clone(), theirs.clone())
    fuser.compile(fn, fullgraph=True)(*ours), fn(*theirs)
    assert_close(ours, theirs)


def test_one_that_dynamo_takes_apart_is_refused():
    with pytest.raises(fuser.UnsupportedError, match="_foreach_lerp_"):
        fuser.compile(lambda a, b, t: torch._foreach_lerp_([a, b], [b, a], t))(*torch.randn(2, 8), torch.tensor(0.3))


@pytest.mark.parametrize("checkpointed", [(True, True), (True, False), (False, True)], ids=str)
def test_a_batch_norm_that_is_called_twice_ends_with_eagers_statistics(checkpointed):
    def run(how):
        torch.manual_seed(0)
        tower = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3, momentum=0.5), torch.nn.Tanh())

        def twins(*images):
            pairs = zip(images, checkpointed)
            left, right = (checkpoint(tower, x, use_reentrant=False) if flag else tower(x) for x, flag in pairs)
            return (left * right).sum()

        how(twins)(torch.randn(8, 3), torch.randn(8, 3) * 3 + 2).backward()
        return dict(tower.named_buffers())

    torch.testing.assert_close(run(fuser.compile), run(lambda fn: fn))
