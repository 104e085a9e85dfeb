"""Where oneDNN is the faster library, it takes the large products with a module's weights."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser
from fuser.runtime.python import libraries

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()), reason="PyTorch has no oneDNN"
)


@pytest.fixture(autouse=True)
def on_an_amd_processor(monkeypatch):
    monkeypatch.setattr(libraries, "prefers_onednn", lambda: True)
    torch.compiler.reset()


def by_onednn(run):
    with torch.profiler.profile() as profile:
        result = run()
    return sum(each.name == "mkldnn::_linear_pointwise" for each in profile.events()), result


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.small = nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 8)
        self.wide = nn.Parameter(torch.randn(512, 1200) / 20)

    def forward(self, x):
        h = self.second(self.first(x)).tanh()  # The first one's bias stays with its product.
        return self.small(h @ self.wide[:, 100:612] + x)


@pytest.mark.parametrize("options", [{}, {"eager_rounding": True}])
def test_linear_layers_and_their_inputs_gradients_go_to_it_and_follow_the_weights(options):
    twin = copy.deepcopy(model := Model())
    fast = fuser.compile(model, **options)

    def step(run, module, x):
        with torch.enable_grad():
            gradients = torch.autograd.grad((result := run(x)).square().mean(), [x, *module.parameters()])
        module.first.weight.data.mul_(0.5)
        return result, gradients

    for rows in (5, 9):
        x = torch.randn(rows, 512, requires_grad=True)
        count, got = by_onednn(lambda x=x: step(fast, model, x))
        assert_close(got, step(twin, twin, x))
    assert count == (0 if options else 4)


def test_a_product_of_two_arguments_is_eagers_own():
    x, y = torch.randn(2, 512, 512)
    with torch.no_grad():
        assert torch.equal(fuser.compile(torch.mm, dynamic=False)(x, y), x @ y)
