"""Results that nothing uses, results that are watched, and the derivatives that are refused."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fuser


def as_it_is(fn, **options):
    return fuser.compile(fn, **options)


def from_the_cache(fn, **options):
    """The cache gets the backward program for all of the results, and then a new compilation finds it."""

    def run(*args):
        if not compiled:
            results = fuser.compile(fn, **options)(*args)
            needs = [each for each in args if each.requires_grad]
            torch.autograd.grad([each.sum() for each in results if each.requires_grad], needs, allow_unused=True)
            torch.compiler.reset()
            before = fuser.stats().graphs_cached
            compiled.append(fuser.compile(fn, **options))
            compiled[0](*args)
            assert fuser.stats().graphs_cached > before
        return compiled[0](*args)

    compiled = []
    return run


def never_cached(fn, **options):
    """A view of an input among its results leaves the graph to PyTorch's wrappers."""
    compiled = fuser.compile(lambda *args: (*fn(*args), args[0][1:]), **options)
    return lambda *args: compiled(*args)[:-1]


every_way = pytest.mark.parametrize("how", [as_it_is, from_the_cache, never_cached])


def gradients(fn, args, used):
    results = fn(*args)
    return torch.autograd.grad(sum(results[i].sum() for i in used), args, allow_unused=True)


@every_way
def test_an_unused_result_adds_nothing_to_a_gradient(how):
    def fn(w, x, v):
        left, right = (x * w).chunk(2)
        return (x * w - 1).square().mean(), (x * w).square().mean().sqrt(), left.exp(), (right @ v).log()

    args = [each.requires_grad_() for each in (torch.zeros(4), torch.randn(4), torch.randn(2, 3))]
    fast = how(fn, dynamic=False)
    for used in [0], [2], [0, 2], [1]:
        assert_close(gradients(fast, args, used), gradients(fn, args, used), equal_nan=True)


@every_way
def test_a_result_with_several_names_is_one_tensor(how):
    def fn(x, w):
        a, b = x * x, F.linear(x[None], w, w[0])
        return a, b, a.relu_(), b.float(), a.contiguous(), a.cos()

    def seen(fn, watched):
        results, by_the_hook = fn(*args), []
        assert results[0] is results[2] is results[4] and results[1] is results[3]
        results[watched].register_hook(by_the_hook.append)
        return torch.autograd.grad(sum(i * each.sum() for i, each in enumerate(results, 1)), args), by_the_hook

    args = [torch.randn(3, 3, requires_grad=True) for _ in range(2)]
    fast = how(fn, dynamic=False)
    for watched in range(5):
        assert_close(seen(fast, watched), seen(fn, watched))


def test_two_names_of_a_tensor_that_outlive_a_graph_break():
    def fn(x):
        before = x * 1
        after = before.mul_(x)
        other = -x - after
        torch._dynamo.graph_break()
        return after + 1, x * before, other

    args = [torch.randn(3, requires_grad=True)]
    assert_close(gradients(fuser.compile(fn), args, [1]), gradients(fn, args, [1]))


def test_a_result_that_is_unused_after_a_graph_break():
    def fn(w, x):
        root = w.sqrt()
        torch._dynamo.graph_break()
        return x * 2, root * x

    args = [torch.zeros(3, requires_grad=True), torch.randn(3, requires_grad=True)]
    assert_close(gradients(fuser.compile(fn), args, [0]), gradients(fn, args, [0]))


class Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * second.exp() + 1


def test_a_custom_backward_gets_zeros_or_does_not_run():
    def fn(x):
        return x.sin(), *Penalised.apply(x)

    args, fast = [torch.randn(3, requires_grad=True)], fuser.compile(fn, fullgraph=True)
    for used in [0], [1]:
        assert_close(gradients(fast, args, used), gradients(fn, args, used))


def test_an_unused_result_of_a_subclass():
    def fn(x, w):
        return (x * w).sin(), (x * w).sqrt(), w.sqrt()

    args = [TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_(), torch.zeros(3, requires_grad=True)]
    seed = TwoTensor(torch.ones(3), torch.ones(3))
    got, want = (torch.autograd.grad(each(*args)[0], args[0], seed)[0] for each in (fuser.compile(fn), fn))
    assert_close((got.a, got.b), (want.a, want.b))
    unused, used = gradients(fuser.compile(fn), args, [2])
    assert unused is None
    assert_close(used, gradients(fn, args, [2])[1])


def features(x, w):
    low = (x @ w).tanh()
    high = (low @ w).sin() + low
    return low, high, (high * low + x).square().mean()


def retained(fn, args):
    low, high, loss = fn(*args)
    low.retain_grad(), high.retain_grad()
    return torch.autograd.grad(loss + high.sum(), args), low.grad, high.grad


def hooked_and_dropped(fn, args):
    seen = []
    low, high, loss = fn(*args)
    low.register_hook(seen.append)
    high.register_hook(lambda gradient: gradient.clamp(min=0).t().contiguous().t())
    del low, high
    return torch.autograd.grad(loss, args), seen


def retained_in_a_checkpoint(fn, args):
    return retained(lambda *args: checkpoint(fn, *args, use_reentrant=False), args)


def asked_for(fn, args):
    low, high, loss = fn(*args)
    first = torch.autograd.grad(loss, low, retain_graph=True)
    return first, torch.autograd.grad(loss, [high, *args], retain_graph=True), torch.autograd.grad(high.sum(), args)


@every_way
def test_a_result_that_is_also_used_inside_shows_its_whole_gradient(how):
    args, fast = [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (4, 4)]], how(features)
    for use in retained, retained_in_a_checkpoint, hooked_and_dropped, asked_for:
        assert_close(use(fast, args), use(features, args), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_that_is_returned_with_views_of_itself_shows_its_whole_gradient(dynamic):
    def fn(x, w):
        hidden = F.linear(x, w, w[0])
        return hidden, hidden[:, 0], (hidden.sin() * hidden[:, :1]).sum()

    def outcome(fn):
        hidden, first, loss = fn(*args)
        hidden.retain_grad()
        found = torch.autograd.grad(loss + first.sum(), args, retain_graph=True), hidden.grad
        hidden.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
        return found, first

    args = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (4, 4)]]
    assert_close(outcome(fuser.compile(fn, dynamic=dynamic)), outcome(fn), rtol=1e-4, atol=1e-4)


def test_backward_is_one_program_while_nothing_is_watched(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    args = [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (4, 4)]]
    results, before = fuser.compile(features)(*args), fuser.stats().graphs
    torch.autograd.grad([each.sum() for each in results], args)
    assert fuser.stats().graphs == before + 1


def test_a_result_from_the_middle_of_a_repeated_block():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def fn(x):
        kept = []
        for layer in layers:
            kept.append(F.gelu(layer(x)).sin().exp())
            x = (kept[-1].cos() * kept[-1] + x).tanh().neg().sigmoid()
        return x, kept

    def outcome(fn):
        y, kept = fn(torch.ones(2, 4))
        return torch.autograd.grad(y.sum(), [kept[1], kept[3], layers[0].weight])

    assert_close(outcome(fuser.compile(fn, dynamic=False)), outcome(fn))


@pytest.mark.parametrize("how", [from_the_cache, never_cached])
def test_every_kind_of_node_has_a_second_derivative(how):
    def fn(x):
        return (F.silu(x * 2),)

    def curvature(run):
        return torch.autograd.grad(torch.autograd.grad(run(x)[0].sum(), x, create_graph=True)[0].sum(), x)

    x = torch.randn(3, requires_grad=True)
    assert_close(curvature(how(fn, dynamic=False)), curvature(fn))


def test_an_inner_result_s_gradient_cannot_be_differentiated():
    h, y = fuser.compile(lambda x: (h := x.exp(), h.sin()))(torch.randn(3, requires_grad=True))
    with pytest.raises(fuser.UnsupportedError, match="result that the compiled code also uses"):
        torch.autograd.grad(y.sum(), h, create_graph=True)


def test_a_tangent_is_never_dropped():
    x, adds = torch.randn(3), fuser.compile(lambda x, y: y.add_(x))
    program, makes_one = (
        fuser.export(lambda x: x.sin(), (x,)),
        fuser.compile(lambda x: forward_ad.make_dual(x, x).sin()),
    )
    adds(x, x.clone())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert_close(adds(x, x.clone()), x * 2)
        for run, given in (adds, (dual, x.clone())), (program, (dual,)), (makes_one, (x,)):
            with pytest.raises(fuser.UnsupportedError, match="forward-mode"):
                run(*given)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("trains", [False, True])
def test_a_subclass_that_overrides_nothing_goes_through_a_product(trains):
    def outcome(fn):
        y = fn(x, w)
        assert type(y) is Tagged
        return y, trains and torch.autograd.grad(y, (x, w), y.detach())

    def fn(x, w):
        return F.linear(x @ w, w, w[0]).relu()

    x, w = torch.randn(3, 4).as_subclass(Tagged).requires_grad_(trains), torch.randn(4, 4, requires_grad=trains)
    assert_close(outcome(fuser.compile(fn)), outcome(fn), rtol=1e-4, atol=1e-4)


def test_an_unused_result_beside_a_sparse_gradient():
    def fn(table):
        rows = torch.tensor([1, 2])
        return F.embedding(rows, table, sparse=True).sin(), F.embedding(rows + 1, table, sparse=True).cos()

    args = [torch.randn(5, 3, requires_grad=True)]
    assert_close(*(gradients(each, args, [1])[0].to_dense() for each in (fuser.compile(fn), fn)))
