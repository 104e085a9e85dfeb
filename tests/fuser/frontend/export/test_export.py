"""What a model does in eager, its file does too."""

import collections
import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fuser

N = Dim("n", min=1, max=64)
Pair = collections.namedtuple("Pair", ["low", "high"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


torch.export.register_dataclass(Batch)


@torch.library.custom_op("fuser_tests::halve", mutates_args=())
def halve(x: torch.Tensor, times: int) -> torch.Tensor:
    return x / 2**times


halve.register_fake(lambda x, times: torch.empty_like(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x.sum(0) if x.shape[0] > 1 else x[0])
        return self.total * self.scale

    def reset(self, to):
        self.total.copy_(to * self.scale)


def test_an_exported_program_and_a_built_graph_are_sources_too(shipped):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU()), torch.randn(5, 4)
    exported = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: N}])
    for source in (exported, exported.run_decompositions()):
        program = shipped(source)
        assert_close([program(x), program(x[:1])], [model(x), model(x[:1])])
    g = fuser.Builder()
    total = g.add(g.input("x", ["m", "n"], torch.float32), g.input("y", ["p", "q"], torch.float32))
    program = shipped(g.finish(g.sum(total, axes=[1])))
    for y in (torch.randn(5, 4), torch.randn(1, 4), torch.randn(5, 1)):
        assert_close([program(x, y=y), program(y, x)], [(x + y).sum(1)] * 2)


def test_built_entry_points_pass_a_stack(shipped):
    writer, reader = fuser.Builder(), fuser.Builder()
    writer.push(stack := writer.new_stack(), writer.exp(writer.input("x", ["n"])))
    (top,) = reader.pop(reader.stack_input("saved"), reader.tensor_type([None]))
    program, x = shipped({"write": writer.finish(stack), "read": reader.finish(reader.sum(top))}), torch.randn(5)
    assert_close(program.read(saved=program.write(x)), x.exp().sum())


def test_nested_arguments_and_results(shipped):
    def model(batch, pair, *, extra, power=2, nothing=None):
        total = (batch.x + batch.y) ** power + extra["terms"][0] * extra["terms"][1]
        return {
            "pair": Pair(total.amin(), pair.high),
            "rest": [None, 3, (total, total.shape[0])],
            "same": Batch(total, total),
        }

    def arguments(n):
        x, y, a, b = torch.randn(4, n)
        return (Batch(x, y), Pair(torch.ones(2), torch.randn(3))), {"extra": {"terms": [a, b]}, "power": 3}

    shapes = {"batch": [{0: N}, {0: N}], "pair": Pair(None, None), "extra": {"terms": [{0: N}, {0: N}]}, "power": None}
    program = shipped(model, *arguments(3), shapes)
    (batch, pair), kwargs = arguments(7)
    want = model(batch, pair, **kwargs)
    for given in (batch, vars(batch)):
        got = program(given, pair=pair, **kwargs)
        assert got["pair"]._fields == Pair._fields
        assert got["rest"].pop(0) is None
        assert_close(got, want | {"same": vars(want["same"]), "rest": want["rest"][1:]})
    with pytest.raises(fuser.UsageError, match="'power' is 2, but was fixed at 3"):
        program(batch, pair, **kwargs | {"power": 2})
    with pytest.raises(fuser.UsageError, match=r"'extra\.terms' is a list of 1; expected a list of 2"):
        program(batch, pair, **kwargs | {"extra": {"terms": [batch.x]}})


def test_entry_points_share_weights_and_each_instance_has_its_own_state(shipped):
    model, x = Counter(), torch.randn(3, 4)
    first = shipped({"add": (model, (x,), None, [{0: N}]), "reset": (model.reset, (x[0],))})
    assert not model.total.any()
    second = first.instance()
    assert_close([first.add(x), first["add"](x[:1])], [model(x), model(x[:1])])
    assert_close(second.add(x), x.sum(0) * model.scale)
    assert first.reset(x[1]) is model.reset(x[1])
    assert_close(first.add(x), model(x))
    assert [each.names for each in first._archive.manifest.weights] == [("scale",), ("total",)]
    with pytest.raises(fuser.UsageError, match="choose an entry point; it has add, reset"):
        first(x)


def test_instances_run_side_by_side(shipped):
    model = Counter()
    program, results = shipped(model, (torch.ones(2, 4),)), {}

    def count(step):
        own = program.instance()
        results[step] = [own(torch.full((2, 4), step)) for _ in range(100)][-1]

    threads = [threading.Thread(target=count, args=(step,)) for step in (1.0, 2.0, 3.0)]
    for action in (threading.Thread.start, threading.Thread.join):
        [action(each) for each in threads]
    assert_close(results, {step: 200 * step * model.scale for step in (1.0, 2.0, 3.0)})


def test_an_argument_is_written_whatever_its_layout(shipped):
    program = shipped(lambda x, y: x.add_(y).sum(), (torch.randn(3, 4), torch.randn(3, 4)))
    for x in (torch.randn(3, 4), torch.randn(4, 3).T, torch.randn(3, 8)[:, ::2]):
        want = x + (y := torch.randn(3, 4))
        assert_close((program(x, y), x), (want.sum(), want))
    with pytest.raises(fuser.UsageError, match="'x' is written, so it cannot share memory with 'y'"):
        program(x, x)


def test_branches_loops_and_sizes_from_data(shipped):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x, steps):
            x = torch.cond(x.sum() > 0, lambda x: self.linear(x).sin(), lambda x: x.cos(), (x,))
            start = torch.zeros((), dtype=torch.int64), x
            _, x = torch.while_loop(lambda i, x: i < steps, lambda i, x: (i + 1, x * 0.5), start)
            return x[x > 0.1] * 2

    model = Model()
    program = shipped(model, (torch.randn(3, 4), torch.tensor(2)), None, [{0: N}, None])
    for x, steps in [(torch.rand(5, 4), 1), (-torch.rand(1, 4), 0), (-torch.rand(64, 4), 2)]:
        want = model.linear(x).sin() if x.sum() > 0 else x.cos()
        want *= 0.5**steps
        assert_close(program(x, torch.tensor(steps)), want[want > 0.1] * 2)


def test_a_custom_op_is_called_by_name(shipped):
    x = torch.randn(6)
    assert_close(shipped(lambda x: halve(x + 1, 2).relu(), (x,))(x), ((x + 1) / 4).relu())


def test_an_input_outside_what_was_declared_is_refused_by_name_before_any_launch(shipped):
    model = Counter()
    program = shipped(model, (torch.ones(3, 4),), None, [{0: Dim("rows", min=2, max=8)}])
    for x, message in [
        (torch.ones(9, 4), "size 0 of argument 'x' is 9"),
        (torch.ones(1, 4), "size 0 of argument 'x' is 1"),
        (torch.ones(3, 5), r"argument 'x' has shape \[3, 5\]; expected \[3, 4\]"),
        (torch.ones(3, 4).double(), "argument 'x' has dtype torch.float64"),
        (torch.ones(4), "argument 'x' has shape .4.; expected 2 dimensions"),
        ([1.0], "argument 'x' is a list"),
    ]:
        with pytest.raises(fuser.UsageError, match=message):
            program(x)
    assert_close(program(torch.ones(8, 4)), 8 * model.scale)


def test_ops_with_effects_keep_them(shipped):
    class Model(nn.Module):
        def forward(self, x):
            torch._assert_async(x[0, 0] >= 0, "a negative corner")
            return torch.linalg.inv(x)

    exported = torch.export.export(Model(), (torch.eye(2),))
    for source in (exported, exported.run_decompositions({})):
        program = shipped(source)
        assert_close(program(torch.eye(2) * 2), torch.eye(2) / 2)
        for x, message in [(torch.zeros(2, 2), "singular"), (-torch.eye(2), "a negative corner")]:
            with pytest.raises(RuntimeError, match=message):
                program(x)


def test_an_example_of_size_one_and_derived_sizes_and_a_changing_int(shipped):
    def model(x, y, shift):
        return x + y.view(-1, 2).sum(1) + shift

    program = shipped(model, (torch.randn(2), torch.randn(4), 5), None, [{0: N}, {0: 2 * N}, Dim.DYNAMIC])
    x, y = torch.randn(7), torch.randn(14)
    assert_close([program(x, y, 9), program(x[:1], y[:2], 0)], [model(x, y, 9), model(x[:1], y[:2], 0)])
    with pytest.raises(fuser.UsageError, match="'y'"):
        program(x, y[:13], 9)
    assert_close(shipped(lambda x: x.sin(), (x[:1],), None, [{0: N}])(x), x.sin())


def test_convolutions_run_channels_last_but_the_model_sees_eagers_strides(shipped):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding="same", groups=2)

        def forward(self, x):
            x = self.a(x).relu_()
            x.view(-1)[:5] = 7
            return self.b(x) + x

    model = Model()
    program = shipped(model, (torch.randn(2, 3, 6, 6),), None, [{0: N, 3: Dim("width", min=1, max=32)}])
    assert {each.order for each in program._archive.manifest.weights} >= {(0, 2, 3, 1)}
    for x in (torch.randn(3, 3, 6, 9), torch.randn(1, 3, 6, 1)):
        assert_close(program(x), model(x))
    x = torch.randn(3, 3, 6, 9)
    assert program(x).stride() == model(x).stride()


def test_a_model_traced_on_the_cpu_names_no_op_or_device_of_the_cpu(shipped):
    def model(x):
        mask = torch.ones(5, 5, dtype=torch.bool, device="cpu").tril()
        return F.scaled_dot_product_attention(x, x, x, mask) + torch.eye(5, 8) + torch.tensor([1.0, 2, 3, 4] * 2)

    x = torch.randn(1, 2, 5, 8)
    decomposed = torch.export.export(type("M", (nn.Module,), {"forward": lambda self, x: model(x)})(), (x,))
    for source in ((model, (x,)), (decomposed.run_decompositions({}),)):
        program = shipped(*source, products="library")
        assert_close(program(x), model(x))
        assert "aten.scaled_dot_product_attention.default" in program._archive.manifest.targets["cpu"].operators


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch itself may refuse it")
def test_a_branch_that_writes_to_its_input_is_refused_with_advice():
    def model(test, x):
        return torch.cond(test, lambda x: x.add_(1) * 2, lambda x: x * 2, (x,))

    with torch.no_grad(), pytest.raises(fuser.UnsupportedError, match=r"cond.*cannot be saved.*return the new values"):
        fuser.export(model, (torch.tensor(True), torch.ones(2)), targets="cpu")


def test_a_result_that_is_no_container_is_refused_with_advice():
    with pytest.raises(fuser.UnsupportedError, match=r"returns a .*Event, which cannot be saved"):
        fuser.export(lambda x: (x + 1, threading.Event()), (torch.ones(2),))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": ["sm_75"]}, "unknown target 'sm_75'"),
        ({"targets": []}, "no target was named"),
        ({"target": "cpu"}, "export takes a list"),
        ({"args": torch.ones(2)}, "expected a tuple and a dict"),
        ({"args": ()}, "do not fit the model"),
        ({"dynamic_shapes": [{0: N}]}, "torch.export refused"),
        ({"model": 3}, "cannot export a int"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(fuser.UsageError, match=message):
        fuser.export(**{"model": lambda x: x.view(2, 3), "args": (torch.ones(6),)} | arguments)


def test_the_loaders_default_type_changes_nothing(shipped):
    program = shipped(lambda x: x + torch.hann_window(8), (x := torch.ones(8),))
    torch.set_default_dtype(torch.bfloat16)
    try:
        result = program(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(result, x + torch.hann_window(8))


def test_a_program_keeps_the_weights_that_it_was_exported_with():
    model, x = (
        nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 2)),
        torch.randn(1, 2, 3),
    )
    program, want = fuser.export(model.eval(), (x,), targets="cpu"), model(x)
    program(x)
    for each in model.parameters():
        each.add_(1)
    assert_close(program(x), want)


def test_an_op_is_a_function_too(shipped):
    assert_close(shipped(torch.tanh, (x := torch.randn(3),), None, [{0: N}])(x[:2]), x[:2].tanh())


def test_a_fixed_argument_must_have_its_type_too(shipped):
    program, x = shipped(lambda x, a, b, c: (x * a, b, c), (torch.arange(3), 2, 0.0, True)), torch.arange(3)
    assert_close(program(x, 2, 0.0, True)[0], x * 2)
    for others in [(2.0, 0.0, True), (2, 0, True), (2, -0.0, True), (2, 0.0, 1), (2, False, True)]:
        with pytest.raises(fuser.UsageError, match="but was fixed at"):
            program(x, *others)


def test_autograd_notices_that_a_program_wrote_its_argument():
    program, x = fuser.export(lambda x: x.mul_(2) + 1, (torch.randn(3),), targets="cpu"), torch.ones(3)
    with torch.enable_grad():
        loss = ((weight := torch.ones(3, requires_grad=True)) * x).sum()
        program(x)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        with pytest.raises(fuser.UsageError, match="'x' requires a gradient, but the program writes it"):
            program(weight * 2)
    with torch.inference_mode():
        assert_close(program(torch.ones(3)), torch.full((3,), 3.0))


LAYOUTS = {
    "dense": lambda whole: whole.view(-1)[:12].view(3, 4),
    "gaps": lambda whole: whole[:, ::2],
    "rows": lambda whole: whole[:, :4],
    "transposed": lambda whole: whole.view(-1)[:12].view(4, 3).T,
}


@pytest.mark.parametrize(
    ("model", "example", "refused"),
    [
        (lambda x: x.contiguous().add_(1) * 2, "gaps", []),
        slow(lambda x: x.contiguous().add_(1) * 2, "dense", []),
        slow(lambda x: x + 1 if x.is_contiguous() else x * 2, "transposed", []),
        (lambda x: x.reshape(-1).add_(1) * 2, "rows", ["gaps", "transposed"]),
        slow(lambda x: (x.flatten(), x.add_(1))[0] * 2, "dense", ["gaps", "rows", "transposed"]),
        slow(lambda x: x * x.stride(0), "gaps", ["rows", "transposed"]),
        slow(lambda x: x.contiguous().view(-1) * 2, "gaps", []),
    ],
)
def test_a_model_that_can_tell_strides_apart_sees_the_arguments_own(shipped, model, example, refused):
    program = shipped(model, (LAYOUTS[example](torch.randn(3, 8)),))
    for name, view in LAYOUTS.items():
        ours, eagers = torch.randn(3, 8).repeat(2, 1, 1)
        if name in refused:
            with pytest.raises(fuser.UsageError, match="depends on the strides of 'x'"):
                program(view(ours))
        else:
            assert_close((program(view(ours)), ours), (model(view(eagers)), eagers))


@pytest.mark.slow
def test_exporting_in_inference_mode_sees_writes_too(shipped):
    with torch.inference_mode():
        program = shipped(lambda x: x.contiguous().add_(1) * 2, (torch.randn(3, 4),))
    program((whole := torch.zeros(3, 8))[:, ::2])
    assert not whole.any()


@pytest.mark.slow
def test_gaps_in_a_buffer_or_in_an_exported_programs_example_are_not_taken_for_dense(shipped):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(3, 8)[:, ::2])

        def forward(self, x):
            return x.contiguous().add_(1) * self.table.contiguous().add_(1)

    model, whole = Model(), torch.randn(3, 8)
    program, before = shipped(torch.export.export(model, (whole[:, ::2],))), whole.clone()
    assert_close([program(whole[:, ::2]) for _ in range(2)], [model(whole[:, ::2])] * 2)
    assert_close(whole, before)
    x = torch.randn(3, 4)
    assert_close((program(ours := x.clone()), ours), (model(x), x))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_torchao_model(scheme, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).eval(), torch.randn(20, 32)
    quantization.quantize_(model, getattr(quantization, scheme)())
    program = fuser.export(model, (x[:3],), None, [{0: N}], "cpu")
    assert "int8" in {each.dtype.name for each in program._archive.manifest.weights}
    program.save(tmp_path / "bare.fuser", weights=False)
    for each in (program, fuser.load(tmp_path / "bare.fuser", weights=model.state_dict())):
        assert_close([each(x), each(x[:1])], [model(x), model(x[:1])])


def test_a_permuted_tensor_that_is_written_keeps_its_strides():
    def model(x):
        return (x * 2).T.cumsum_(1).relu(), torch.add(x, 1, out=torch.empty(4, 3).T).relu()

    x = torch.randn(3, 4)
    assert_close(fuser.export(model, (x,), targets="cpu")(x), model(x), check_stride=True)


@pytest.mark.parametrize("loss", [torch.sin, lambda x: F.conv1d(x, torch.ones(1, 1, 2))], ids=["sin", "convolution"])
def test_a_functional_gradient_is_refused_by_name(loss):
    with pytest.raises(fuser.UnsupportedError, match=r"cannot trace torch\.func\.grad"):
        fuser.export(lambda x: torch.func.grad(lambda y: loss(y).sum())(x), (torch.randn(1, 1, 3),), targets="cpu")
