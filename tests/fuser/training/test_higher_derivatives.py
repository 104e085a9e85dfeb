"""Derivatives of compiled backward passes, batched gradients, `vmap` and dual tensors."""

import gc
import warnings
import weakref

import comparison
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_runs_unfused():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fuser runs")
        yield


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def derivatives(fn, args, order=2, weights=()):
    """Each order's gradients, of the sum of the cubes of the order before."""
    found, results = [], fn(*args)
    results = results if isinstance(results, tuple) else (results,)
    wanted = [each for each in (*args, *weights) if each.requires_grad]
    for level in range(order):
        total = sum(each.pow(3).mean() for each in results if each is not None and each.requires_grad)
        found.append(results := grad(total, wanted, create_graph=level < order - 1, allow_unused=True))
    return [[torch.zeros_like(x) if each is None else each for each, x in zip(level, wanted)] for level in found]


def check(fn, args, order=2, weights=(), **options):
    fast = fuser.compile(fn, **{"dynamic": False, **options})
    assert_close(derivatives(fast, args, order, weights), derivatives(fn, args, order, weights))
    return fast


@slow
def test_a_third_derivative():
    check(lambda x, w: (x @ w).tanh(), leaves((3, 4), (4, 2)), order=3)


def attend(q, k):
    return (q @ k.mT * 0.5).softmax(-1) @ k


def written(x, y):
    z = x * y
    z[0].mul_(y[1])
    return z.sigmoid_()


CASES = {
    "a backward op with no derivative": (lambda x, y: F.silu(x) * F.mish(y), (5,), (5,)),
    "a decomposition that overflows": (lambda x, y: F.softplus(x * 800) * y, (5,), (5,)),
    "a constant factor": (lambda x, y: x.sin() * (x * y).detach(), (5,), (5,)),
    "norms": (lambda x, w: F.layer_norm(x * 2 + x.cos(), (4,), w, w).norm(dim=1), (3, 4), (4,)),
    "attention": (attend, (2, 5, 4), (2, 6, 4)),
    "a convolution": (lambda x, w: F.max_pool2d(F.conv2d(x, w).tanh(), 2), (2, 2, 5, 5), (3, 2, 2, 2)),
    "a loss": (lambda x, w: F.cross_entropy(x @ w, torch.arange(3)), (3, 4), (4, 5)),
    "writes": (written, (2, 3), (2, 3)),
    "a checkpoint": (lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False).exp(), (3, 4), (4, 2)),
    "several results": (lambda x, y: (h := x.exp(), h * y, y.sin()), (5,), (5,)),
    "views of one another": (lambda x, y: (x * y).sin().chunk(2), (4,), (4,)),
    "repeated layers": (lambda x, w: [x := F.gelu(x @ w * 0.3) + x for _ in range(4)][-1], (3, 4), (4, 4)),
    "a size from data": (lambda x, y: (x * y)[x > 0].sin(), (8,), (8,)),
}


@slow
@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name, dynamic):
    fn, *shapes = CASES[name]
    check(fn, leaves(*shapes), dynamic=dynamic)


@slow
def test_gradgradcheck():
    fast, args = fuser.compile(lambda x, y: (x * y).tanh().sum(0), dynamic=False), leaves((2, 3), (3,))
    assert torch.autograd.gradcheck(fast, args, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fast, args, check_batched_grad=True)


@pytest.mark.parametrize("name", ["a constant factor", pytest.param("attention", marks=slow)])
def test_a_second_derivative_as_gpu_code(name):
    fn, *shapes = CASES[name]
    with comparison.on_target(simulated=True) as gpu:
        check(fn, leaves(*shapes), target="triton")
        assert len(gpu.launches) > 3


def test_new_sizes_compile_nothing():
    def fn(x):
        return x.sin().mean(0).exp()

    fast = check(fn, leaves((3, 4)), dynamic=None)
    graphs, args = fuser.stats().graphs, leaves((7, 5))
    assert_close(derivatives(fast, args), derivatives(fn, args))
    assert fuser.stats().graphs == graphs


def test_an_input_is_not_kept_alive_and_is_not_needed():
    (x,) = leaves((5,))

    def slopes(fn):
        reference = weakref.ref((h := x * 2).untyped_storage())
        y = fn(h)
        del h
        gc.collect()
        assert reference() is None
        (slope,) = grad(y.sum(), x, create_graph=True)
        return slope, grad(slope.square().sum(), x)

    assert_close(slopes(fuser.compile(lambda h: h.tanh(), dynamic=False)), slopes(torch.tanh))


def test_dropout_keeps_its_mask():
    (x,) = leaves((64,))
    y = fuser.compile(lambda x: F.dropout(x * x * x), dynamic=False)(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert_close((slope, grad(slope.sum(), x)[0]), (3 * y / x, 6 * y / x / x))


@slow
def test_a_gradient_penalty_leaves_batch_norm_s_statistics_alone():
    def outcome(how):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.LeakyReLU(inplace=True), nn.Flatten()).double()
        return derivatives(how(critic), leaves((3, 2, 4, 4)), weights=critic.parameters()), critic.state_dict()

    assert_close(outcome(fuser.compile), outcome(lambda critic: critic))


@slow
def test_a_written_argument_passes_on_its_second_derivative():
    def outcome(fn):
        return derivatives(lambda x, y: (fn(h := x * 2, y), h), args)

    def fn(h, y):
        return h.add_(y.sin()).clone().exp()

    args = leaves((4,), (4,))
    assert_close(outcome(fuser.compile(fn)), outcome(fn))


@slow
def test_a_cached_graph_has_a_second_derivative():
    def fn(x):
        return F.dropout(x.cos(), 0.0).square() * 1.375

    args = leaves((5,))
    grad(fuser.compile(fn)(*args).sum(), args)
    torch.compiler.reset()
    cached, fast = fuser.stats().graphs_cached, fuser.compile(fn)
    fast(*args)
    assert fuser.stats().graphs_cached > cached
    assert_close(derivatives(fast, args), derivatives(fn, args))


@slow
def test_autocast_and_changing_numbers():
    def fn(x, w, scale):
        return (x @ w * scale).float().sin()

    fast, args = fuser.compile(fn), [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    for scale in 0.1, 0.2, 0.3:

        def outcome(run, scale=scale):
            return derivatives(torch.autocast("cpu", torch.bfloat16)(lambda *args: run(*args, scale)), args)

        assert_close(outcome(fast), outcome(fn), rtol=0.05, atol=1e-3)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x**3)
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * (y + x.detach() * x)  # not the true derivative, which eager does not mind


class Once(Cube):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class PartlyConstant(Cube):
    @staticmethod
    def backward(ctx, gradient):
        with torch.no_grad():
            slope = 3 * ctx.saved_tensors[0] ** 2
        return gradient * slope


frozen = torch.no_grad


class UnderAnAlias(Cube):
    @staticmethod
    def backward(ctx, gradient):
        with frozen():
            slope = 3 * ctx.saved_tensors[0] ** 2
        return gradient * slope


@pytest.mark.parametrize("more", [0, pytest.param(1, marks=slow)])
def test_a_result_s_own_gradient_has_its_part_of_a_second_derivative(more):
    def fn(x):
        return (x * 2).tanh(), *[x.exp()] * more

    def seen_through(run):
        y, hooked = run(x)[0], []
        (slope,) = grad(y.sum(), x, create_graph=True)
        y.register_hook(lambda gradient: hooked.append(gradient) or gradient.clamp(-0.5, 0.5))
        loss = slope.square().sum() + y.sum()
        return grad(loss, y, retain_graph=True), grad(loss, x), hooked

    (x,) = leaves((5,))
    torch.testing.assert_close(seen_through(fuser.compile(fn, dynamic=False)), seen_through(fn))


@slow
def test_a_hook_on_a_freed_result_is_refused():
    (x,) = leaves((5,))
    y = fuser.compile(lambda x: (x.sin() * 2).exp(), dynamic=False)(x)
    y.register_hook(lambda gradient: gradient)
    total = y.sum()
    del y
    with pytest.raises(RuntimeError, match="Keep a reference to the result"):
        grad(total, x, create_graph=True)


def test_a_custom_function_s_own_backward_is_differentiated():
    check(lambda x: Cube.apply(x * 0.5), leaves((5,)))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: Once.apply(x), "once_differentiable"),
        (lambda x: PartlyConstant.apply(x), "backward uses no_grad"),
        pytest.param(lambda x: UnderAnAlias.apply(x), "backward uses frozen", marks=slow),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "derivative for .* is not implemented"),
        pytest.param(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "the op cond", marks=slow),
    ],
)
def test_what_has_no_second_derivative_says_so(fn, message):
    with pytest.raises(RuntimeError, match=message):
        derivatives(fuser.compile(fn, dynamic=False), leaves((1, 1, 4, 8)))


def test_only_the_gradients_that_are_asked_for_are_computed():
    x, w = leaves((6, 3), (3, 5))
    y = fuser.compile(lambda x, w: (x @ w).sin(), dynamic=False, products="library")(x, w).sum()
    grad(y, x, create_graph=True)
    with torch.profiler.profile() as profile:
        grad(y, x, create_graph=True)
    assert sum(event.name == "aten::mm" for event in profile.events()) == 1


@slow
def test_a_vectorized_jacobian():
    def fn(x):
        return x.sin().cumsum(0)

    (x,) = leaves((4,))
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(fuser.compile(fn, dynamic=False), x, vectorize=True), jacobian(fn, x))


@slow
def test_a_vectorized_hessian_and_vmap_over_backward():
    def fn(x):
        return (x.sin() * x.sum()).square().sum()

    fast, (x,), hessian = fuser.compile(fn), leaves((4,)), torch.autograd.functional.hessian
    assert_close(hessian(fast, x, vectorize=True), hessian(fn, x))
    scales, y = torch.randn(2, 3, dtype=x.dtype), fast(x)
    found = torch.vmap(torch.vmap(lambda scale: grad(y, x, scale, retain_graph=True)[0]))(scales)
    assert_close(found, scales[..., None] * grad(fn(x), x)[0])


def test_vmap_over_a_compiled_function_is_compiled():
    def fn(x, w):
        return (x * w).softmax(0), w.sum()

    args, groups = [torch.randn(3, 4), torch.randn(3)], fuser.stats().groups
    assert_close(torch.vmap(fuser.compile(fn), (1, None))(*args), torch.vmap(fn, (1, None))(*args))
    assert fuser.stats().groups > groups


@slow
def test_vmap_nests_draws_and_has_gradients():
    def fn(x, w):
        y = (x @ w).tanh()
        torch._dynamo.graph_break()
        return y * x.shape[0]

    def mapped(run):
        return torch.vmap(torch.vmap(run, (0, None)), (None, 0))

    args = leaves((2, 3), (4, 3, 5))
    assert_close(derivatives(mapped(fuser.compile(fn)), args), derivatives(mapped(fn), args))
    noise = fuser.compile(lambda x: x + torch.rand(3))
    same, different = (torch.vmap(noise, randomness=how)(torch.zeros(2, 3)) for how in ("same", "different"))
    assert same[0].equal(same[1]) and not different[0].equal(different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(noise)(torch.zeros(2, 3))


@pytest.mark.parametrize("is_warm", [False, pytest.param(True, marks=slow)])
def test_dual_tensors_pass_through_compiled_code(is_warm):
    def fn(x, y):
        return (x * y).tanh(), y + 1

    def outcome(run):
        with forward_ad.dual_level():
            return [tuple(forward_ad.unpack_dual(each)) for each in run(forward_ad.make_dual(x, tangent), y)]

    fast, (x, y, tangent) = fuser.compile(fn, dynamic=False), torch.randn(3, 5).unbind()
    if is_warm:
        fast(x, y)
    groups = fuser.stats().groups
    assert_close(outcome(fast), outcome(fn))
    assert fuser.stats().groups > groups


@slow
def test_a_tangent_has_gradients_and_a_gradient_has_tangents():
    def fn(x, w):
        return (x * w).tanh()

    def outcome(run):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, v), w)).tangent
            (dual,) = grad(run(x, w), w, forward_ad.make_dual(v, v * 2))
            of_gradient = forward_ad.unpack_dual(dual).tangent
        return grad(tangent.square().sum(), (x, w)), of_gradient

    fast, (x, w), v = fuser.compile(fn), leaves((4,), (4,)), torch.randn(4, dtype=torch.float64)
    assert_close(outcome(fast), outcome(fn))
    with forward_ad.dual_level(), pytest.raises(fuser.UnsupportedError, match="tangents to the gradients"):
        grad(fast(forward_ad.make_dual(x, v), w).sum(), w)


@pytest.mark.parametrize("first, second", [(torch.exp, torch.tanh), (torch.square, torch.sigmoid)])
def test_a_higher_derivative_after_another_result_s_backward_pass(first, second):
    def fn(x):
        return first(x), second(x)

    def derivatives(fn):
        x = torch.linspace(-1, 1, 4, requires_grad=True)
        y, z = fn(x)
        y.sum().backward()
        (gradient,) = torch.autograd.grad(z.sum(), x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(derivatives(fuser.compile(fn)), derivatives(fn))


def test_a_result_that_is_detached_in_place_keeps_its_part_of_a_second_derivative():
    def fn(x):
        return (x * 2).tanh()

    def second(fn):
        x = torch.linspace(-1, 1, 4, requires_grad=True)
        loss = (y := fn(x)).sum()
        y.detach_()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad((gradient * x).sum(), x)

    torch.testing.assert_close(second(fuser.compile(fn)), second(fn))


def test_a_second_derivative_through_a_real_fft():
    x = torch.randn(3, 10, dtype=torch.float64, requires_grad=True)
    compiled = fuser.compile(lambda x: torch.fft.rfft(x.sin()).abs(), dynamic=False)
    assert torch.autograd.gradgradcheck(compiled, (x,), fast_mode=True)


def test_a_higher_derivative_through_torch_func_grad_is_refused_by_name():
    x = torch.randn(4, requires_grad=True)
    y = fuser.compile(lambda x: torch.func.grad(lambda x: x.sin().sum())(x), dynamic=False)(x)
    with pytest.raises(fuser.UnsupportedError, match=r"it calls torch\.func\.grad"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
