"""Autograd has one node for a compiled call, but its results behave as if each had its own."""

import copy
import os
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import fuser
from fuser.frontend.dynamo.backend import backend
from fuser.frontend.dynamo.compile import compile_with


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def two_losses(x, v, w):
    first, second = (x @ v).tanh().sum(), (x @ w).sin().sum()
    return first, second, first + second


def never_cached(fn):
    """A view of an input among its results leaves the graph to PyTorch's wrappers."""
    compiled = fuser.compile(lambda *args: (*fn(*args), args[0][1:]))
    return lambda *args: compiled(*args)[:-1]


@pytest.mark.parametrize("how", [fuser.compile, never_cached])
def test_independent_results_each_have_a_backward_pass(how):
    def outcome(fn):
        args = leaves((3, 4), (4, 5), (4, 2))
        first, second, total = fn(*args)
        first.backward()
        early = [arg.grad is None for arg in args]
        second.backward()
        for spent in (first, second, total):
            with pytest.raises(RuntimeError, match="a second time"):
                spent.backward()
        first, second, _ = fn(*args)
        first.backward()
        args[2].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            second.backward()
        return early, [arg.grad for arg in args]

    assert_close(outcome(how(two_losses)), outcome(two_losses))


def test_what_is_kept_for_a_result_is_freed_with_it():
    def note(tensor):
        if tensor.shape in [(3, 5), (3, 2)]:
            memories[tensor.shape[1]] = weakref.ref(tensor.untyped_storage())
        return tensor

    memories, fast = {}, fuser.compile(lambda *args: two_losses(*args)[:2])
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        first, second = fast(*leaves((3, 4), (4, 5), (4, 2)))
    first.backward()
    assert memories[5]() is None
    assert memories[2]() is not None
    del second
    assert memories[2]() is None


@pytest.mark.parametrize("how", [fuser.compile, never_cached])
def test_a_hook_on_an_unused_result_is_not_called(how):
    def fn(x):
        hidden = x.sin()
        return hidden.exp(), hidden.cos()

    def outcome(fn):
        seen, (used, unused) = [], fn(*leaves(3))
        used.register_hook(seen.append), unused.register_hook(seen.append)
        torch.autograd.graph.register_multi_grad_hook((used, unused), lambda gradients: seen.append(gradients[0]))
        used.sum().backward()
        return seen

    assert_close(outcome(how(fn)), outcome(fn))


def a_view_of_a_result(x):
    hidden = x.sin()
    row = hidden[0]
    return row, row.exp().sum(), hidden


def a_view_of_an_argument(x):
    row = x[0]
    return row, row.exp().sum()


def a_written_argument(x):
    return x.mul_(2), x.exp().sum()


def a_subclass(x):
    hidden = x.sin()
    return hidden, hidden.exp().sum()


@pytest.mark.parametrize("fn", [a_view_of_a_result, a_view_of_an_argument, a_written_argument, a_subclass])
def test_a_gradient_that_would_be_partial_is_refused(fn):
    def call(fn):
        return fn(x.clone())[:2]

    x = TwoTensor(torch.randn(3, 4), torch.randn(3, 4)).requires_grad_() if fn is a_subclass else leaves((3, 4))[0]
    fast = fuser.compile(fn)
    watched, loss = call(fast)
    with pytest.raises(fuser.UnsupportedError, match="whole gradient of this tensor to a hook"):
        watched.register_hook(print)
    with pytest.raises(fuser.UnsupportedError, match=r"autograd\.grad"):
        torch.autograd.grad(loss + watched.sum(), watched)
    watched.retain_grad()
    with pytest.raises(fuser.UnsupportedError, match="retain_grad"):
        loss.backward()
    got, want = (torch.autograd.grad(sum(result.sum() for result in call(run)), x)[0] for run in (fast, fn))
    assert_close(getattr(got, "a", got), getattr(want, "a", want))


def test_a_view_that_is_not_used_inside_may_be_hooked():
    def fn(x):
        hidden = x.sin()
        return hidden[0], hidden.exp().sum(), hidden

    seen, (row, loss, _) = [], fuser.compile(fn)(*leaves((3, 4)))
    row.register_hook(seen.append)
    (loss + row.sum()).backward()
    assert_close(seen, [torch.ones(4)])


def test_a_backward_pass_inside_compiled_code_does_not_trace_fuser_itself():
    def step(x, y):
        hidden = x.sin()
        row = hidden[0]
        results = row.exp().sum(), y.cos().sum(), hidden, row
        torch._dynamo.graph_break()
        results[1].register_hook(lambda gradient: -gradient)
        (results[0] + results[1]).backward()

    def note(code, arguments, trace):
        traced.add(code.co_filename)
        return trace()

    traced, got, want = set(), leaves((3, 4), (4,)), leaves((3, 4), (4,))
    compile_with(backend, step, None, False, {}, note)(*got)
    step(*want)
    assert_close([leaf.grad for leaf in got], [leaf.grad for leaf in want])
    assert __file__ in traced
    assert not [path for path in traced if path.startswith(os.path.dirname(fuser.__file__))]


def test_a_full_backward_hook_on_the_compiled_module_is_called():
    def gradient(model):
        (x,) = leaves((3, 4))
        model.register_full_backward_hook(lambda module, of_inputs, of_results: (of_inputs[0] * 2,))
        model(x).sum().backward()
        return x.grad

    assert_close(gradient(fuser.compile(torch.nn.Tanh())), gradient(torch.nn.Tanh()))
    assert_close(gradient(copy.deepcopy(fuser.compile(torch.nn.Tanh()))), gradient(torch.nn.Tanh()))


def test_a_copy_of_the_compiled_module_has_its_own_copy_of_the_hooks():
    def outcomes(model):
        model.register_forward_hook(lambda module, args, result: result * 3)
        handle = model.register_full_backward_hook(lambda module, of_inputs, of_results: (of_inputs[0] * 2,))
        twin = copy.deepcopy(copy.deepcopy(model))
        handle.remove()
        (x,) = leaves((3, 4))
        return [(result := each(x), torch.autograd.grad(result.sum(), x)) for each in (model, twin)]

    assert_close(outcomes(fuser.compile(torch.nn.Tanh())), outcomes(torch.nn.Tanh()))


@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize("view", [lambda t: t.T, lambda t: t.T[1:], lambda t: t.T[2]], ids=["turned", "slice", "row"])
def test_a_result_may_be_a_view_of_a_result_that_is_a_view(view, dynamic):
    def fn(x):
        h = view(x.T * 2)
        return h, h[1:], h[0]

    def outcomes(run):
        (x,) = leaves((4, 4))
        results = run(x)
        loss = sum((each * (i + 1)).sin().sum() for i, each in enumerate(results))
        return results, torch.autograd.grad(loss, [x, results[0]])

    assert_close(outcomes(fuser.compile(fn, dynamic=dynamic)), outcomes(fn))


@pytest.mark.parametrize("dynamic", [False, None])
def test_a_view_may_be_returned_beside_its_detached_self(dynamic):
    def fn(x):
        turned, tail, h = (x * 2).T, (x * 3)[1:], (x.T * 4).T
        return turned, turned.detach(), tail, tail.detach(), tail.detach().view(torch.int32), h, h.T, h.T.detach()

    (x,) = leaves((4, 4))
    got, want = fuser.compile(fn, dynamic=dynamic)(x), fn(x)
    assert_close(got, want, check_stride=True)
    assert [each.requires_grad for each in got] == [each.requires_grad for each in want]
    assert got[2].data_ptr() == got[3].data_ptr()
