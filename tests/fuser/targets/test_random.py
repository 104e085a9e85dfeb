import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

COUNT = 20_000


def draws(x):
    return (
        torch.rand_like(x),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.empty_like(x).exponential_(2),
        torch.randint(3, 9, x.shape, device=x.device).float(),
        torch.bernoulli(x * 0.3),
        F.dropout(x, 0.25),
    )


def seeded(fn, *args, seed=0):
    torch.manual_seed(seed)
    return fn(*args)


def rarer_draws(x):
    """Correlations are tested too, so long tails are cut."""
    return (
        torch.empty_like(x).cauchy_(1, 0.5).atan(),
        torch.empty_like(x).log_normal_(0.5, 0.25),
        torch.empty_like(x).geometric_(0.3),
        torch.empty_like(x, dtype=torch.int64).geometric_(1e-4).float(),
        torch.normal(2.0, 3.0, x.shape, device=x.device),
        F.rrelu(-x, training=True),
    )


@pytest.mark.needs_values
@pytest.mark.parametrize("draws", [draws, pytest.param(rarer_draws, marks=pytest.mark.slow)])
def test_distributions_are_eagers_and_independent(target, draws):
    x = torch.ones(COUNT)
    compiled = target.compile(draws)
    ours = torch.stack(compiled(x)).cpu()
    assert not compiled.report.unfused
    # Kolmogorov and Smirnov's distance, and correlations, both at about five standard errors.
    for got, want in zip(ours.sort().values, torch.stack(draws(x)).sort().values):
        gap = torch.searchsorted(got, want, right=True) - torch.searchsorted(want, want, right=True)
        assert gap.abs().max() / COUNT < 2.7 * math.sqrt(2 / COUNT)
    assert (torch.cat([ours, ours.roll(1, 1)]).corrcoef() - torch.eye(2 * len(ours))).abs().max() < 5 / COUNT**0.5


@pytest.mark.needs_values
def test_the_seed_decides_and_each_call_differs(target):
    compiled, x = target.compile(torch.rand_like), torch.ones(99)
    first, second = seeded(compiled, x), compiled(x)
    assert torch.equal(first, seeded(compiled, x))
    assert not torch.equal(first, second)
    assert not torch.equal(first, seeded(compiled, x, seed=1))


@pytest.mark.needs_values
def test_numbers_depend_on_neither_bucket_nor_layout(target):
    def noisy(x):
        return x + torch.rand_like(x)

    compiled = target.compile(noisy, dynamic=None)
    layouts = torch.zeros(6, 64), torch.zeros(385)[1:].view(6, 64), torch.zeros(64, 6).t(), torch.zeros(7, 63)
    first, *others = (seeded(compiled, x).flatten()[:384] for x in layouts)
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.needs_values
def test_backward_computes_forwards_mask_again(target, checkpointed):
    def drop(x):
        return checkpoint(F.dropout, x, 0.5, use_reentrant=False) if checkpointed else F.dropout(x, 0.5)

    compiled, x = target.compile(drop), torch.ones(500, device=target.device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled.run(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert [t.numel() for t in saved if t is not x] == [1]


def test_layers_that_differ_only_in_their_numbers_share_a_kernel(target):
    def layers(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.1)
        return x

    compiled = target.compile(layers)
    compiled(torch.ones(4, 8), torch.ones(8, 8))
    assert len({name for name, _ in compiled.report.groups}) == 1


@pytest.mark.needs_values
def test_eager_random_draws_eagers_very_numbers(target):
    def with_an_unused_draw(x):
        torch.rand_like(x)
        return draws(x)

    x = torch.ones(50, device=target.device)
    got = seeded(target.compile(with_an_unused_draw, eager_random=True), x)
    assert all(map(torch.equal, got, seeded(with_an_unused_draw, x)))


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(x, -x)])
def test_a_parameter_out_of_range_raises(target, draw):
    with pytest.raises(RuntimeError):
        target.compile(draw)(torch.tensor([0.5, 1.5]))
