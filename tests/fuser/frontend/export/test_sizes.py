"""Every size in a declared range runs as in eager, or was said at export to be left out."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import fuser
from fuser.frontend.export.tracing import cases

pytestmark = pytest.mark.filterwarnings("error:the (model|program)")
N, M = Dim("n", min=1, max=64), Dim("m", min=1, max=64)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def count(program):
    return len(program._archive.manifest.entries["forward"].cases)


@pytest.mark.parametrize(
    ("model", "traces"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x * 2, 2),
        (lambda x: x + 1 if x.shape[0] * x.shape[1] == 36 else x * 2, 2),
        (lambda x: x.squeeze(0) * 2, 2),
        (lambda x: x[-2:].sum(0) / x[-2:].shape[0], None),
        (lambda x: (x.T.reshape(-1) * 2).view(x.shape[1], -1).softmax(0) @ x, 1),
        slow(lambda x: x * 2.0001 if x.shape[0] == 1 and x.shape[1] > 10 else x * 2, None),
        slow(lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 0, 2),
        slow(lambda x: x + 1 if x.numel() > 1 else x - 1, 2),
        slow(lambda x: x + x.T if x.shape[0] == x.shape[1] else x, 2),
        slow(lambda x: (x.sum(), x) if x.shape[0] % 3 else {"rows": x.view(-1, 3, x.shape[1]) * 2}, None),
        slow(lambda x: x[:, :9] * x[:, :9].shape[1], None),
        slow(lambda x: F.pad(x, (0, -x.shape[1] % 4)) if x.shape[1] % 4 else x * 3, 2),
        slow(lambda x: sum(part.sum(0) for part in x.split(32)), None),
        slow(lambda x: x[::2].squeeze() * 2, None),
        slow(lambda x: x * (len(x) > 4), None),
        slow(lambda x: x.cos() if x.shape[0] / x.shape[1] > 1.5 else x.sin(), 2),
        slow(lambda x: torch.cond(x.sum() > 0, lambda x: x * 2 if x.shape[0] == 1 else x + 1, torch.neg, (x,)), None),
    ],
)
def test_each_way_that_a_model_goes_is_traced(shipped, model, traces):
    program = shipped(model, (torch.zeros(4, 5),), None, [{0: N, 1: M}])
    assert traces in (None, count(program))
    for shape in itertools.product((1, 2, 3, 6, 12, 33, 64), repeat=2):
        assert_close(program(x := randn(shape)), model(x), rtol=1e-5, atol=1e-5)
    for x, message in [(randn(65, 2), "size 0 of argument 'x' is 65"), ([], "is a list")]:
        with pytest.raises(fuser.UsageError, match=message):
            program(x)


def test_a_plain_dim_begins_at_zero(shipped):
    def model(x):
        return x.amax(0) if x.shape[0] else x.new_ones(3)

    program = shipped(model, (randn(4, 3),), None, [{0: Dim("n")}])
    for x in map(randn, [(0, 3), (1, 3), (5000, 3)]):
        assert_close(program(x), model(x))


@pytest.mark.parametrize("dims", [(Dim.DYNAMIC, Dim.DYNAMIC), slow((Dim.AUTO, Dim.AUTO))])
def test_sizes_that_were_equal_in_the_example_may_broadcast(shipped, dims):
    program = shipped(lambda x, y: x + y, (randn(3), randn(3)), None, [{0: each} for each in dims])
    for x, y in [map(randn, each) for each in [(5, 5), (1, 4), (4, 1), (1, 1)]]:
        assert_close(program(x, y), x + y)
    with pytest.raises(fuser.UsageError, match="size 0 of argument 'x' is 2, size 0 of argument 'y' is 3"):
        program(randn(2), randn(3))


@pytest.mark.slow
def test_a_branch_on_an_int_and_on_derived_sizes_and_state_that_one_case_writes(shipped):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x, step):
            if step == 0 or x.shape[0] == 7:
                self.total.add_(x.sum())
            return x * step + self.total

    model = Model()
    program = shipped(model, (randn(5), 3), None, [{0: 2 * N + 1}, Dim.DYNAMIC])
    for size, step in [(5, 2), (7, 1), (3, 0), (129, 9), (7, 0)]:
        assert_close(program(x := randn(size), step), model(x, step))
    with pytest.raises(fuser.UsageError, match="'x'"):
        program(randn(8), 1)


def test_sizes_that_the_model_refuses_are_told_at_export(shipped):
    with pytest.warns(UserWarning, match=r"leaves out sizes .*such as n = \d"):
        program = shipped(lambda x: x.view(-1, 4) * 2, (randn(8),), None, [{0: Dim("n", min=4, max=64)}])
    assert program(randn(4)).shape == (1, 4)
    with pytest.raises(fuser.UsageError, match="traced for sizes where"):
        program(randn(9))


@pytest.mark.slow
def test_a_model_that_is_another_graph_at_every_size_is_traced_up_to_a_limit(shipped, monkeypatch):
    def model(x):
        return sum(row * number for number, row in enumerate(x))

    monkeypatch.setattr(cases, "FEWEST_TRACES", 3)
    with pytest.warns(UserWarning, match="lets n range only from 2 to 5: .* as a Python number"):
        program = shipped(model, (randn(3, 2),), None, [{0: Dim("n", min=1)}])
    assert_close(program(x := randn(5, 2)), model(x))
    with pytest.raises(fuser.UsageError, match="n must range from 2 to 5"):
        program(randn(6, 2))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3),
        slow(nn.GRU(4, 3)),
        slow(nn.RNN(4, 3, nonlinearity="relu")),
        slow(nn.MaxPool1d(3, 2, padding=1)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layers_for_which_pytorch_would_fix_the_sizes_have_one_case(shipped, layer):
    program = shipped(layer, (randn(3, 5, 4),), None, [{0: N, 1: Dim("m", min=1)}])
    assert count(program) == 1
    for x in map(randn, [(1, 1, 4), (2, 300, 4), (9, 1, 4)]):
        assert_close(program(x), layer(x))


def test_an_exported_program_runs_at_its_least_sizes(shipped):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    program = shipped(torch.export.export(model, (randn(3, 7, 16),), dynamic_shapes=[{0: N, 1: M}]))
    for x in map(randn, [(1, 1, 16), (1, 5, 16), (4, 1, 16), (2, 3, 16)]):
        assert_close(program(x), model(x))


@pytest.mark.slow
def test_a_hole_in_an_exported_program_is_told_at_export(shipped):
    class Model(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] == 6 else x * 2

    with pytest.warns(UserWarning, match=r"x\.shape\[0\] = 6: .*give fuser.export the model itself"):
        program = shipped(torch.export.export(Model(), (randn(4),), dynamic_shapes=[{0: Dim.DYNAMIC}]))
    with pytest.raises(fuser.UsageError, match="traced for sizes where"):
        program(randn(6))


@pytest.mark.slow
def test_dinov2_runs_at_its_native_size_among_others(shipped):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518)
    model = transformers.Dinov2Model(config).eval()
    dims = {0: Dim("batch", min=1, max=8), 2: Dim("height", min=14, max=1036), 3: Dim("width", min=14, max=1036)}
    program = shipped(model, (randn(2, 3, 224, 280),), None, [dims])
    for batch, height, width in [(1, 518, 518), (2, 520, 520), (1, 518, 520), (3, 224, 224), (1, 14, 14), (2, 14, 70)]:
        assert_close(program(x := randn(batch, 3, height, width)), dict(model(x)), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_wav2vec2_exports_with_plain_dims(shipped):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[8] * 7, **sizes)).eval()
    with pytest.warns(UserWarning, match="lets samples range only from 400 to any size"):
        program = shipped(model, (randn(2, 16000),), None, [{0: Dim("batch"), 1: Dim("samples")}])
    for x in map(randn, [(1, 400), (1, 719), (3, 720), (1, 48000)]):
        assert_close(program(x), dict(model(x)), rtol=1e-4, atol=1e-4)
    with pytest.raises(fuser.UsageError):
        program(randn(1, 399))


def test_a_product_of_unbounded_sizes_does_not_overflow_the_search(shipped):
    def model(x):
        return x + 1 if x.numel() >= 3 else x * 2

    program = shipped(model, (torch.zeros(2, 3, 4),), None, [dict.fromkeys(range(3), torch.export.Dim.AUTO)])
    assert count(program) < 8
    assert [program(torch.ones(shape) * 3).max().item() for shape in ((1, 2, 1), (3, 2, 5))] == [6, 4]


def test_a_tensor_made_like_a_permuted_one_is_traced(shipped):
    def model(x):
        return torch.ones_like(x.T * 2) + x.T

    program = shipped(model, (torch.zeros(4, 5),), None, [{0: N, 1: M}])
    assert_close(program(x := torch.randn(3, 6)), model(x))
