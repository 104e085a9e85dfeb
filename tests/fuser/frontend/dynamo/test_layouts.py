"""A result's strides decide whether a later `reshape` or `contiguous` is a view, and so what a write reaches."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser

OPS = {
    "rsub": torch.rsub,
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a, b, b, reduction="none"),
    "huber_loss": lambda a, b: F.huber_loss(a, b, reduction="none"),
    "ldexp": lambda a, b: torch.ldexp(b, a),
    "normal": lambda a, b: torch.normal(a, a * 0),
    "channel_shuffle": lambda a, b: F.channel_shuffle(a, 2),
    "nll_loss": lambda a, b: F.nll_loss(a, (b[:, 0] * 4).long().mT.contiguous().mT, reduction="none"),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_write_through_a_reshape_reaches_what_it_does_in_eager(op):
    def fn(a, b):
        result = op(a, b)
        result.reshape(-1).add_(1)
        return result

    a, b = torch.rand(2, 4, 3, 5).contiguous(memory_format=torch.channels_last), torch.rand(2, 4, 3, 5)
    assert_close(fuser.compile(fn, dynamic=False)(a, b), fn(a, b), check_stride=True)


@torch.enable_grad()
def test_a_channels_last_group_norms_gradient_is_channels_last_and_is_not_copied():
    x = torch.randn(2, 8, 3, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight, seed = torch.randn(8, requires_grad=True), torch.randn_like(x)

    def fn(x):
        return torch.nn.functional.group_norm(x, 2, weight).sin()

    result, (want,) = fuser.compile(fn, dynamic=False)(x), torch.autograd.grad(fn(x), x, seed)
    torch.autograd.grad(result, x, seed, retain_graph=True)
    with torch.profiler.profile() as profile:
        (got,) = torch.autograd.grad(result, x, seed)
    torch.testing.assert_close(got, want, check_stride=True)
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)], ids=["of images", "of weights"])
def test_a_channels_last_group_norm_has_gradients_under_vmap(in_dims):
    x, weight = torch.randn(3, 2, 3, 5, 4).movedim(-1, 2), torch.randn(3, 4)
    args = [tensor if dim == 0 else tensor[0] for tensor, dim in zip((x, weight), in_dims)]
    fn = torch.vmap(torch.func.grad(lambda x, weight: F.group_norm(x, 2, weight).sin().sum()), in_dims)
    assert_close(fuser.compile(fn, dynamic=False)(*args), fn(*args))
