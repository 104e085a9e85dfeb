"""Each rewrite's pattern, with values, strides, types and surroundings that its library call would treat otherwise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.testing import assert_close

import fuser
from fuser.aten.importer import losses


def agree(fn, *args, dynamic=False):
    assert_close(fuser.compile(fn, dynamic=dynamic)(*args), fn(*args), rtol=1e-4, atol=1e-4, equal_nan=True)


def with_gradients(fn):
    def run(*args):
        with torch.enable_grad():
            result = fn(*args)
            return result, torch.autograd.grad(result.sum(), [each for each in args if each.requires_grad])

    return run


def head_loss(x, weight, targets, bias=None):
    return F.cross_entropy(F.linear(x, weight, bias), targets)


@pytest.fixture
def small_heads_are_chunked(monkeypatch):
    monkeypatch.setattr(losses, "LEAST_LOGITS", 100)
    monkeypatch.setattr(losses, "LEAST_ROWS", 8)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.mark.usefixtures("small_heads_are_chunked")
class TestChunkedLoss:
    def test_under_a_transform(self):
        args = randn(32, 4), randn(11, 4), torch.randint(11, (32,))
        agree(lambda x, w, t: torch.func.grad(lambda w: head_loss(x, w, t))(w), *args)

    def test_with_a_bias_of_two_dimensions(self):
        args = randn(32, 4), randn(11, 4), torch.randint(11, (32,)), randn(1, 11, requires_grad=True)
        assert_close(*(with_gradients(each)(*args) for each in (fuser.compile(head_loss, dynamic=False), head_loss)))

    @pytest.mark.slow
    def test_with_nan_in_a_row_that_is_dropped(self):
        def fn(x, weight, bias, targets):
            return F.cross_entropy(F.linear(x, weight, bias)[:-1, :], targets)

        x, weight, bias = randn(33, 4), randn(11, 4), randn(11)
        x[-1, 0] = math.nan
        args = *(each.requires_grad_() for each in (x, weight, bias)), torch.randint(11, (32,))
        assert_close(*(with_gradients(each)(*args) for each in (fuser.compile(fn, dynamic=False), fn)), equal_nan=True)

    def test_with_mixed_types(self):
        with pytest.raises(RuntimeError, match="dtype"):
            fuser.compile(head_loss, dynamic=False)(randn(32, 4), randn(11, 4).bfloat16(), torch.randint(11, (32,)))


@pytest.mark.parametrize("how", [fuser.compile, lambda fn: torch.compile(fn, backend="fuser")], ids=["ours", "torch"])
def test_a_compilation_that_fails_inside_a_transform_leaves_no_trace(how):
    @torch.compiler.allow_in_graph
    def fails_in_the_backend(x):
        if get_proxy_mode():
            raise RuntimeError("the second tracing fails")
        return x * 2

    def fn(x):
        return torch.func.jvp(torch.func.grad(lambda x: fails_in_the_backend(x).sum()), (x,), (x,))

    with pytest.raises(RuntimeError, match="the second tracing fails"):
        how(fn)(x := randn(3))
    assert torch._C._functorch.peek_interpreter_stack() is None
    assert not torch.is_grad_enabled()
    with forward_ad.dual_level(), torch.autograd.graph.save_on_cpu():
        assert_close(forward_ad.unpack_dual(forward_ad.make_dual(x, x) * 2).tangent, x * 2)
    assert_close(torch.func.jvp(torch.sin, (x,), (x,))[1], x.cos() * x)


def test_a_library_gets_eagers_strides_for_a_dimension_of_one():
    weight = torch.randint(-128, 128, (256, 512), dtype=torch.int8)
    agree(lambda c, w: torch._int_mm(c.to(torch.int8).T.view(1, 512), w.T), randn(512, 1) * 20, weight)
