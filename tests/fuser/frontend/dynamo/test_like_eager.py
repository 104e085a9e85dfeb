"""Inputs, outputs and modes of PyTorch that a compiled function must treat as eager does."""

import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import fuser
from fuser.frontend.dynamo import backend
from fuser.runtime.program.records import variants_of


def shifted(x, y):
    return (x + y).relu() * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(5, 3).T, torch.randn(3, 5)),
        lambda: (torch.randn(7, 11)[1::2, 3:8], torch.randn(5)),
        lambda: (torch.randn(1, 5).expand(3, 5), torch.randn(3, 1)),
        lambda: (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(3, 1, 1)),
        lambda: (torch.tensor(2.0), torch.tensor(3)),
        lambda: (torch.randn(0, 5), torch.randn(5)),
        lambda: (torch.arange(5), 0.5),
        lambda: (torch.randn(5), True),
    ],
    ids=["transposed", "sliced", "expanded", "channels_last", "0-d", "empty", "float", "bool"],
)
def test_inputs_of_any_layout(make):
    args = make()
    assert_close(fuser.compile(shifted)(*args), shifted(*args), check_stride=True)


def test_a_mutated_input_is_returned_as_itself_and_its_version_rises():
    def step(x, y):
        x[1:].mul_(2)
        return x.add_(y), x.sum()

    x, y = torch.randn(4, 3), torch.randn(3)
    theirs, version = x.clone(), x._version
    got = fuser.compile(step)(x, y)
    assert_close(got, step(theirs, y))
    assert got[0] is x
    assert x._version > version


def test_mutated_inputs_that_overlap():
    def step(a, b):
        a.add_(1)
        return b * 2

    ours = torch.randn(8)
    theirs = ours.clone()
    assert_close(fuser.compile(step, dynamic=False)(ours[:5], ours[3:]), step(theirs[:5], theirs[3:]))
    assert_close(ours, theirs)


def test_outputs_alias_as_in_eager():
    def views(x):
        y = x * 2
        return y, y[1:], x.T, x.clone(), y + 0, 3, None

    def sharing(x, outputs):
        addresses = [each.untyped_storage().data_ptr() for each in (x, *outputs[:5])]
        return [addresses.index(each) for each in addresses]

    x = torch.randn(3, 4)
    got, want = fuser.compile(views)(x), views(x)
    assert_close(got, want)
    assert sharing(x, got) == sharing(x, want)


def test_buffers_are_updated():
    ours, theirs, x = nn.BatchNorm1d(4), nn.BatchNorm1d(4), torch.randn(6, 4)
    assert_close(fuser.compile(ours)(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_sizes_stay_dynamic_across_a_graph_break(since, capsys):
    def noisy(x):
        y = x.sin() * 2
        print("halfway")
        return (y + x).cos()

    fast = fuser.compile(noisy)
    for size in (3, 7):
        assert_close(fast(x := torch.randn(size)), noisy(x))
    assert capsys.readouterr().out == "halfway\n" * 4
    assert since("graphs") == 2


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3), nn.Softmax(-1))


def test_inference_mode():
    model = mlp()
    with torch.inference_mode():
        got = fuser.compile(model)(x := torch.randn(5, 4))
        assert_close(got, model(x))
    assert got.is_inference()


def test_with_gradients_on_the_backward_pass_works():
    model, x = mlp(), torch.randn(5, 4, requires_grad=True)
    with torch.enable_grad():
        got, want = fuser.compile(model)(x), model(x)
    seed, wrt = torch.randn(5, 3), [x, *model.parameters()]
    assert_close(got, want)
    assert_close(torch.autograd.grad(got, wrt, seed), torch.autograd.grad(want, wrt, seed))


def test_autocast():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(5, 4)
    fast = fuser.compile(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))


def test_autocast_that_is_switched_off_inside_stays_off():
    def product(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact + 1, x @ x

    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fuser.compile(product)(x := torch.randn(4, 4)), product(x))


def test_tensors_on_another_device_run_unfused_with_one_warning(since):
    backend._warn_unfused.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fn in (shifted, lambda x, y: (x - y).sum(0)):
            assert_close(fuser.compile(fn)(x := torch.empty(3, 4, device="meta"), x), fn(x, x))
    assert [str(each.message) for each in caught if "fuser" in str(each.message)] == [
        "fuser has no kernels for meta tensors, so their ops run unfused"
    ]
    assert since("groups") == 0


def test_a_0d_cpu_operand_of_a_gpu_kernel_is_passed_by_value():
    """Its address would work under ptxsim, and fault on a GPU."""
    pytest.importorskip("triton")
    with FakeTensorMode():
        args = torch.empty(8, 16, device="cuda:0"), torch.empty((), dtype=torch.float64)
        (compilation,) = fuser.explain(shifted, args, target="sm_90").compilations
    (kernel,) = compilation.program.kernels.values()
    for variant in variants_of(kernel.buckets):
        (step,) = variant.steps
        assert [each.type for each in step.code.parameters if each.type.startswith("*")] == ["*fp32", "*fp32"]


@pytest.mark.filterwarnings("ignore:an argument that is written")
def test_overlapping_arguments_may_move():
    def fn(a, b):
        return a.add_(1) * b

    fast = fuser.compile(fn)
    for shift in (1, 2):
        x, y = torch.arange(10.0), torch.arange(10.0)
        assert_close(fast(x[:4], x[shift : shift + 4]), fn(y[:4], y[shift : shift + 4]))
