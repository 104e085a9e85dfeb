"""Training loops as people write them, step for step against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuser

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Tagger(nn.Module):
    """Its embedding is tied to its head, and one layer is frozen."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 16, padding_idx=0), nn.LayerNorm(16)
        self.frozen, self.head = nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        logits = self.head(self.norm(x + F.gelu(self.frozen(x))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten(), ignore_index=0)


def twins(model):
    """The model compiled, and a copy that is not."""
    eager = copy.deepcopy(model)
    model.compile(backend="fuser", fullgraph=True)
    return model, eager


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def test_tied_and_frozen_weights_accumulate_over_batches_of_several_sizes():
    models = twins(Tagger())
    for shape in [(2, 5), (3, 7), (4, 4)]:
        tokens = torch.randint(11, shape)
        for model in models:
            model(tokens).backward()
    assert_close(*map(gradients, models), **CLOSE)
    assert models[0].frozen.weight.grad is None


def test_two_forwards_before_one_backward():
    models, batches = twins(Tagger()), torch.randint(11, (2, 3, 5))
    for model in models:
        (model(batches[0]) * model(batches[1])).backward()
    assert_close(*map(gradients, models), **CLOSE)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_its_running_statistics(momentum):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(), nn.MaxPool2d(2))
    eager, fast = copy.deepcopy(model), fuser.compile(model)
    for training in (True, True, False):
        x = torch.randn(3, 2, 9, 9) + 2
        for run, owner in ((fast, model), (eager, eager)):
            owner.train(training)
            run(x).square().mean().backward()
        assert_close(model.state_dict(), eager.state_dict(), **CLOSE)
    assert_close(gradients(model), gradients(eager), **CLOSE)


def error_of(got, truth):
    return max((got[name] - each).norm() / each.norm() for name, each in truth.items() if each is not None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_is_as_accurate_as_eagers(dtype):
    (model, eager), tokens = twins(Tagger()), torch.randint(11, (6, 9))
    exact = copy.deepcopy(eager).double()
    exact(tokens).backward()
    for each in (model, eager):
        with torch.autocast("cpu", dtype):
            loss = each(tokens)
        loss.backward()
        assert loss.dtype == each.head.weight.grad.dtype == torch.float32
    ours, theirs = (error_of(gradients(each), gradients(exact)) for each in (model, eager))
    assert theirs / 10 < ours < 1.5 * theirs


def test_a_scaler_skips_the_steps_that_overflow():
    def scales(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**27, 2, 2**-4)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(tokens)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield scaler.get_scale()

    models, tokens = twins(Tagger()), torch.randint(11, (6, 9))
    ours, theirs = (list(scales(each)) for each in models)
    assert ours == theirs
    assert ours[0] > ours[-2] == ours[-1]
    assert_close(*(each.state_dict() for each in models), rtol=1e-2, atol=2e-3)


def test_a_custom_function_and_a_hook_take_part():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(context, gradient):
            return -gradient * context.saved_tensors[0]

    def fn(x):
        x.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        return Reverse.apply(x * 2).sum()

    x = torch.randn(7, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x + 0), x) for each in (fuser.compile(fn), fn)))


def test_a_gradient_may_have_any_layout_or_be_missing():
    def fn(x):
        return x.sin(), x.t().cos()

    x, fast = torch.randn(4, 4, requires_grad=True), fuser.compile(fn)
    for seed in (torch.randn(4, 4).t(), torch.randn(4).expand(4, 4), torch.randn(9, 9)[1::2, 1:5]):
        for used in (0, 1):
            assert_close(*(torch.autograd.grad(each(x)[used], x, seed) for each in (fast, fn)))


def test_a_float32_region_under_autocast_has_float32_gradients():
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).sum() * 1e-9

    x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    with torch.autocast("cpu", torch.float16):
        losses = fuser.compile(fn)(x, w), fn(x, w)
    assert_close(*(torch.autograd.grad(each, (x, w)) for each in losses), rtol=1e-5, atol=0)


def test_autocast_around_backward_alone_changes_nothing():
    x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    loss = fuser.compile(lambda x, w: (x @ w).sin().sum())(x, w)
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.autograd.grad(loss, (x, w))
    assert_close(got, torch.autograd.grad((x @ w).sin().sum(), (x, w)))


def test_what_only_an_unused_result_depends_on_gets_no_gradient():
    def heads(x, first, second):
        return (x * first).sin(), (x * second).cos()

    args = [torch.randn(3, requires_grad=True) for _ in range(3)]
    for used in (0, 1):
        pair = (each(*args)[used].sum() for each in (fuser.compile(heads), heads))
        assert_close(*(torch.autograd.grad(each, args, allow_unused=True) for each in pair))


def test_a_gradient_need_not_lie_where_its_result_did():
    x = torch.randn(300)[254:].as_strided((3, 0), (0, 2)).requires_grad_()
    result = fuser.compile(lambda x: x.chunk(2, -1)[-1], dynamic=True)(x)
    assert torch.autograd.grad(result, x, torch.ones(3, 0))[0].shape == (3, 0)


def test_a_returned_view_of_a_broadcast_input_has_eagers_gradient():
    def fn(x, y):
        return x.unflatten(1, (1, -1)), y * 2

    x, y = torch.randn(8, 5).expand(2, 8, 5).detach().requires_grad_(), torch.randn(3, requires_grad=True)
    seed = torch.randn(2, 1, 8, 5)
    assert_close(*(torch.autograd.grad(each(x, y)[0], x, seed) for each in (fuser.compile(fn, dynamic=True), fn)))
