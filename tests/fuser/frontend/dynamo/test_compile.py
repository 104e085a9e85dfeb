"""The ways to call `fuser.compile` and `torch.compile`, and when they compile again."""

import copy
import dataclasses
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuser
from fuser.options import MODES


def double(x):
    return x * 2 + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, scale=2):
        return self.linear(x).relu() * scale

    @fuser.compile
    def decorated(self, x):
        return self.linear(x).relu() * 2


def assert_one_graph_for_all_sizes(fast, eager, since):
    for rows in (3, 8, 17):
        assert_close(fast(x := torch.randn(rows, 4)), eager(x))
    assert since("graphs") == 1


@pytest.mark.parametrize(
    "compile_",
    [
        fuser.compile,
        lambda net: fuser.compile(net.forward),
        lambda net: fuser.compile(lambda x: net(x)),
        lambda net: fuser.compile(workers=1)(net),
        lambda net: net.decorated,
        lambda net: fuser.compile(net, fullgraph=True),
        lambda net: fuser.compile(net, dynamic=True),
        lambda net: fuser.compile(fuser.compile(net.forward)),
        lambda net: copy.deepcopy(fuser.compile(net)),
    ],
    ids=["module", "method", "function", "options", "decorated", "fullgraph", "dynamic", "twice", "copy"],
)
def test_sizes_are_dynamic_from_the_first_call(compile_, since):
    net = Net()
    assert_one_graph_for_all_sizes(compile_(net), net, since)


def test_a_module_of_pytorchs_own(since):
    norm = nn.Sequential(nn.LayerNorm(4), nn.ReLU())
    assert_one_graph_for_all_sizes(fuser.compile(norm), norm, since)


def test_tensors_in_containers_are_dynamic_too(since):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    def add(batch, *, more):
        return batch.x + more["list"][0]

    fast = fuser.compile(add)
    assert_one_graph_for_all_sizes(lambda x: fast(Batch(x), more={"list": [-x * 3]}), lambda x: x + -x * 3, since)


def test_weights_keep_their_sizes():
    weight = torch.randn(4, 6)
    (compilation,) = fuser.explain(lambda x: (x @ weight).relu(), (torch.randn(3, 4),)).compilations
    shapes = {each.label: each.expected.shape for each in compilation.program.inputs if each.expected}
    assert shapes["weight"] == (4, 6)
    assert not isinstance(shapes["x"][0], int)


def test_dynamic_false_compiles_for_each_size(since):
    fast = fuser.compile(double, dynamic=False)
    for size in (3, 4, 3):
        assert_close(fast(x := torch.randn(size)), double(x))
    assert since("graphs") == 2


def test_no_mark_is_left_on_a_tensor_and_the_users_own_is_obeyed(since):
    fast, plain, marked = fuser.compile(double), torch.randn(3, 4), torch.randn(5)
    fast(plain)
    assert vars(plain) == {}
    torch._dynamo.mark_static(marked, 0)
    marks = copy.deepcopy(vars(marked))
    fast(marked), fast(torch.randn(6))
    assert vars(marked) == marks
    assert since("graphs") == 3


def test_a_call_that_is_cached_runs_none_of_the_front_end(monkeypatch):
    fast = fuser.compile(double)
    fast(torch.randn(3))
    monkeypatch.setattr("fuser.torch_private.frames._Callback.__call__", None)
    assert_close(fast(x := torch.randn(9)), double(x))


def test_a_copy_has_its_own_weights_and_state_can_be_loaded():
    fast, other, x = fuser.compile(net := Net()), Net(), torch.randn(3, 4)
    twin = copy.deepcopy(fast)
    want = net(x)
    assert_close(fast(x), want)

    file = io.BytesIO()
    torch.save(fuser.compile(other).state_dict(), file)
    file.seek(0)
    fast.load_state_dict(torch.load(file))
    assert_close(fast(x), other(x))
    assert_close(twin(x), want)


def test_a_compiled_function_keeps_its_name_and_runs_inside_another():
    inner = fuser.compile(double)
    assert inner.__name__ == "double"
    outer = torch.compile(lambda x: inner(x).sin(), backend="fuser", fullgraph=True)
    assert_close(outer(x := torch.randn(3)), double(x).sin())


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_is_accepted(mode, since):
    x = torch.randn(3)
    assert_close(torch.compile(double, backend="fuser", mode=mode)(x), double(x))
    assert_close(fuser.compile(double, mode=mode, workers=1)(x), double(x))
    assert since("graphs") == 2


def test_the_modes_are_all_of_pytorchs():
    assert set(torch._inductor.list_mode_options()) <= set(MODES)


def test_options_reach_the_backend_from_torch_compile_and_from_the_environment(monkeypatch):
    pytest.importorskip("triton")
    import ptxsim

    x = torch.randn(3)
    with ptxsim.device(arch=90) as gpu:
        assert_close(torch.compile(double, backend="fuser", options={"target": "triton"})(x), double(x))
        monkeypatch.setenv("FUSER_TARGET", "triton")
        assert_close(torch.compile(double, backend="fuser", mode="reduce-overhead")(x), double(x))
    assert len(gpu.launches) == 2


@pytest.mark.parametrize("rank", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_convolutions_of_one_sample_are_traced_once(rank, since):
    layer = getattr(torch.nn, f"Conv{rank}d")
    model = torch.nn.Sequential(layer(1, 16, 3, 2), torch.nn.GELU(), layer(16, 16, 3, 2))
    fast = fuser.compile(model)
    for length in (40, 400, 4000, 48000):
        assert_close(fast(x := torch.randn(1, 1, length, *[15] * (rank - 1))), model(x))
    assert since("graphs") == 1
