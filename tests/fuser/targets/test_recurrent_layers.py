"""LSTM, GRU and RNN layers."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.aten.recurrent import loops

slow = pytest.mark.slow
on_the_cpu = pytest.mark.parametrize("target", ["native", pytest.param("ptxsim", marks=slow)], indirect=True)


def outcome(run, layer, *args):
    results = tree_leaves(run(*args))
    wanted = [*(each for each in tree_leaves(args) if each.requires_grad), *layer.parameters()]
    gradients = torch.autograd.grad(sum(each.sin().sum() for each in results), wanted)
    return results, [each.stride() for each in results], gradients


@on_the_cpu
def test_a_model_with_a_gru_is_one_graph_for_every_length(target):
    layer = nn.GRU(3, 4).double()

    def model(x):
        return layer(x.tanh())[0] * 2

    compiled = target.compile(model, dynamic=None)
    for length in 5, 2, 9:
        x = torch.randn(length, 2, 3, dtype=torch.float64, requires_grad=True)
        assert_close(outcome(compiled.run, layer, x), outcome(model, layer, x))
    assert len(compiled.report.compilations) == 2
    assert {node.attrs["op"] for node in compiled.report.unfused} <= {"aten.mm.default", "aten.addmm.default"}


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "lstm with no bias": lambda: nn.LSTM(3, 4, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@slow
@on_the_cpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("most_bytes", [loops.MOST_BYTES, 0], ids=["one kernel", "a loop"])
def test_layers_with_a_given_state(target, name, most_bytes, monkeypatch):
    monkeypatch.setattr(loops, "MOST_BYTES", most_bytes)
    layer, x = LAYERS[name]().double(), torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)
    state = tree_map(lambda each: torch.randn_like(each).requires_grad_(), layer(x)[1])
    compiled = target.compile(lambda x, state: layer(x, state), products="generated")
    assert_close(outcome(compiled.run, layer, x, state), outcome(layer, layer, x, state))
    assert not compiled.report.unfused


@slow
def test_one_step_with_no_batch_and_no_gradient(fresh_dynamo):
    layer, x = nn.LSTM(3, 4, 2, dropout=0.5).eval(), torch.randn(1, 3)
    with torch.no_grad():
        assert_close(fuser.compile(layer, fullgraph=True)(x), layer(x))
        dropped = fuser.compile(layer.train(), fullgraph=True)(torch.ones(1, 50, 3))[0][0]
    assert not torch.allclose(dropped[0], dropped[1:])


@slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", ["packed", "projected", "faster"])
def test_the_model_around_a_library_call_is_compiled(fresh_dynamo, kind):
    layer = nn.LSTM(3, 300 if kind == "faster" else 4, proj_size=2 * (kind == "projected"))

    def model(x):
        x = x.tanh()
        given = nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if kind == "packed" else x
        return layer(given)[1][0].exp()

    x, groups = torch.randn(5, 2, 3), fuser.stats().groups
    assert_close(outcome(fuser.compile(model), layer, x), outcome(model, layer, x))
    assert fuser.stats().groups >= groups + 2


@slow
def test_a_gradient_penalty(fresh_dynamo):
    def penalty(run):
        (slope,) = torch.autograd.grad(run(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.parameters())

    layer, x = nn.GRU(2, 2).double(), torch.randn(2, 2, 2, dtype=torch.float64, requires_grad=True)
    assert_close(penalty(fuser.compile(layer, dynamic=False)), penalty(layer))


@slow
@pytest.mark.parametrize(("shape", "message"), [((0, 2, 3), "larger than 0"), ((4, 2, 5), "input_size")])
def test_bad_input_gives_eager_s_error(fresh_dynamo, shape, message):
    with pytest.raises(RuntimeError, match=message):
        fuser.compile(nn.GRU(3, 4))(torch.randn(shape))


@slow
def test_a_checkpointed_layer_and_a_repeated_one(fresh_dynamo):
    layer = nn.GRU(3, 3).double()

    def model(x):
        x = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False)
        for _ in range(3):
            x = layer(x)[0].sin() + x
        return x

    x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    assert_close(outcome(fuser.compile(model, fullgraph=True, dynamic=False), layer, x), outcome(model, layer, x))


@slow
@pytest.mark.parametrize(("batch", "width"), [(1, 70), (53, 16)])
def test_batches_and_widths_that_take_several_tiles(target, batch, width):
    layer, x = nn.LSTM(3, width).to(target.device), torch.randn(3, batch, 3, device=target.device)
    compiled = target.compile(lambda x: layer(x))
    assert_close(outcome(compiled.run, layer, x)[::2], outcome(layer, layer, x)[::2], atol=1e-4, rtol=1e-4)


@slow
def test_an_exported_layer_needs_no_pytorch_at_any_length():
    layer, free = nn.LSTM(3, 4, 2, bidirectional=True).eval(), {0: Dim("length", min=1), 1: Dim("batch", min=1)}
    program = fuser.export(layer, (torch.randn(5, 2, 3),), dynamic_shapes=[free], standalone=True)
    for x in torch.randn(1, 1, 3), torch.randn(40, 7, 3):
        assert_close(program(x), layer(x))


def test_a_state_for_another_batch_is_refused_as_in_eager(fresh_dynamo):
    weights = list(torch.nn.GRU(4, 5).parameters())
    compiled = fuser.compile(lambda x, h: torch.gru(x, h, weights, True, 1, 0.0, False, False, False))
    with pytest.raises(RuntimeError, match="size"):
        compiled(torch.randn(3, 6, 4), torch.randn(1, 2, 5))


def test_a_model_that_plain_torch_compile_has_given_up_on_is_compiled(fresh_dynamo):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(4, 5)

        def forward(self, x):
            return self.lstm(x)[0].sin()

    model, x = Model(), torch.randn(3, 2, 4)
    compiled, want = fuser.compile(model), torch.compile(model, backend="eager")(x)
    torch.testing.assert_close(got := compiled(x), want)
    assert got.grad_fn.name() != want.grad_fn.name()
