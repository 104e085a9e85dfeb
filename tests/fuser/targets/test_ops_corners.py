"""Bad indices, ops that stay unfused, and what only a GPU's graphs hold."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fuser
from fuser.aten.importer.importer import import_graph
from fuser.options import Options
from fuser.pipeline import compile_graph
from fuser.runtime.python.executor import Executor

aten, prims = torch.ops.aten, torch.ops.prims
natively = pytest.mark.parametrize("target", ["native"], indirect=True)

LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select rows": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: x.index_select(1, i),
    "index_select last of three": lambda x, i: x[None].index_select(2, i),
    "index_select 1-d": lambda x, i: x[0].index_select(0, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "subscript": lambda x, i: x[:, i],
    "take": lambda x, i: x.take(i * 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
}


@natively
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_raises_what_eager_raises(target, lookup):
    x, compiled = torch.randn(4, 4), target.compile(lookup)
    compiled.check(x, torch.tensor([0, 3]))
    for bad in (4, -5, 1 << 40):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            lookup(x, torch.tensor([0, bad]))
        with pytest.raises((IndexError, RuntimeError)) as ours:
            compiled(x, torch.tensor([0, bad]))
        assert ours.type is eager.type


@natively
def test_integer_division_by_zero_raises(target):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        target.compile(lambda x, y: x // y)(torch.tensor([1, 2]), torch.tensor([1, 0]))


@natively
def test_unsafe_splits_are_views(target):
    target.check(lambda x: (x + 1).unsafe_split(2), torch.randn(5))


@natively
def test_a_view_whose_place_comes_from_data(target):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = target.compile(lambda x, i: ((x + 1).narrow(1, i.item(), 2) * 2, (x + 2).select(0, i.item()) * 2))
        for start in (1, -3):
            compiled.check(torch.randn(4, 5), torch.tensor(start), unfused=None)


@natively
def test_a_size_that_comes_from_data(target):
    def fn(x, i):
        return x[: i[0].item()] * 2, [piece + 1 for piece in x.tensor_split(i)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = target.compile(fn)
        for bounds in ([1, 3, 4], [-2, 2, 9]):
            compiled.check(torch.randn(5, 4), torch.tensor(bounds), unfused=None)


def test_an_input_that_is_an_expression_in_a_float():
    with FakeTensorMode(shape_env=(environment := ShapeEnv())):
        x, saved = torch.empty(3), environment.create_unbacked_symfloat() + 1
    graph = fx.Graph()
    nodes = [graph.placeholder("x"), graph.placeholder("saved")]
    nodes.append(graph.call_function(operator.neg, (nodes[1],)))
    nodes.append(graph.call_function(aten.mul.Tensor, (nodes[0], nodes[2])))
    for node, example in zip(nodes, [x, saved, -saved, x]):
        node.meta["val"] = example
    graph.output(nodes[-1:])
    program = compile_graph(import_graph(fx.GraphModule({}, graph), ["cpu"]).graph, Options()).program
    assert Executor(program).consume([torch.ones(3), 1.5])[0].tolist() == [-1.5] * 3


@natively
def test_a_lazily_negated_tensor(target):
    z = torch.randn(5, dtype=torch.complex64)
    with torch.no_grad():
        torch.testing.assert_close(target.compile(lambda x: x * 2 + 1).run(z.conj().imag), 1 - 2 * z.imag)
    target.check(lambda z: z.conj().imag * 2, z, unfused=None)


@natively
def test_a_copy_is_taken_before_its_source_changes(target):
    def fn(x):
        before = x.clone()
        x.add_(1)
        return before, before.t()

    target.check(fn, torch.randn(3, 4))


@natively
def test_a_prim_does_not_take_the_rule_of_its_aten_namesake(target):
    x = torch.arange(1, 7).view(2, 3)
    unfused = ["prims.div.default"]
    target.check(lambda x: prims.div(x, x.flip(0)), x, unfused=unfused)


@natively
def test_what_a_rule_declines_runs_unfused(target):
    def fn(x, i):
        return torch.cat([x[:n] for n in range(1, 11)]), x.polygamma(11), x.index_reduce(0, i, x[:3], "prod")

    unfused = ["aten.cat.default", "aten.polygamma.default", "aten.index_reduce.default"]
    target.check(fn, torch.randn(10), torch.arange(3), unfused=unfused)


def graph_of(op, inputs, arguments, results, wanted=0):
    """One call, which tracing on this machine would not leave whole."""
    graph = fx.Graph()
    placeholders = [graph.placeholder(f"x{i}") for i in range(len(inputs))]
    call = graph.call_function(op, arguments(*placeholders))
    for node, example in zip([*placeholders, call], [*inputs, results]):
        node.meta["val"] = example
    graph.output([call if isinstance(results, torch.Tensor) else graph.call_function(operator.getitem, (call, wanted))])
    return import_graph(fx.GraphModule({}, graph), ["cpu", "cuda"]).graph


def test_fused_rms_norm():
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(8).bfloat16()
    results = torch.empty_like(x), torch.empty(3, 1)
    graph = graph_of(aten._fused_rms_norm.default, [x, weight], lambda x, w: (x, [8], w, 1e-3), results)
    (got,) = Executor(compile_graph(graph, Options()).program).consume([x, weight])
    torch.testing.assert_close(got, F.rms_norm(x, [8], weight, 1e-3))


@pytest.mark.parametrize("wanted", [0, 1])
def test_fused_rms_norm_backward(wanted):
    x, weight, grad = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(3, 8)
    want = torch.autograd.grad(F.rms_norm(x, [8], weight, 1e-3), [x, weight], grad)
    inputs = [each.detach() for each in (grad, x, (x.square().mean(1, True) + 1e-3).rsqrt(), weight)]
    op, mask = aten._fused_rms_norm_backward.default, [True, True]
    graph = graph_of(op, inputs, lambda grad, x, rstd, weight: (grad, x, [8], rstd, weight, mask), want, wanted)
    torch.testing.assert_close(Executor(compile_graph(graph, Options()).program).consume(inputs)[0], want[wanted])


@pytest.mark.parametrize(("shape", "transfers"), [((3,), 1), ((), 0)])
def test_subscripts_on_the_cpu_into_a_gpu_tensor(shape, transfers):
    pytest.importorskip("triton")
    with FakeTensorMode():
        table, index = torch.empty(5, 8, device="cuda:0"), torch.empty(shape, dtype=torch.int64)
        result = torch.empty(*shape, 8, device="cuda:0")
    graph = graph_of(aten.index.Tensor, [table, index], lambda x, i: (x, [i]), result)
    compilation = compile_graph(graph, Options(target="sm_90"))
    assert [node.attrs["op"] for node in graph.nodes if node.op == "call"] == ["aten._to_copy.default"] * transfers
    assert [launch.group.device.type for launch in compilation.kernels] == ["cuda"]


def test_subscripts_on_the_cpu(target):
    def fn(x):
        return x[torch.arange(3, device="cpu") - 2] * 2

    target.check(fn, torch.randn(5, 8), unfused=None)


@natively
def test_doubling_an_image_of_any_size_gathers_nothing(target):
    report = target.check(lambda x: F.interpolate(x, scale_factor=2.0), torch.randn(2, 3, 4, 5), dynamic=None)
    assert "gather" not in {node.op for node in report.compilations[0].graph.nodes}


@natively
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_factor_that_eager_may_ignore_is_left_to_eager(target, mode):
    op = f"aten.upsample_{mode}2d.default"
    target.check(lambda x: F.interpolate(x, scale_factor=1.1, mode=mode), torch.randn(1, 2, 5, 5), unfused=[op])


@natively
def test_strides_that_the_tracer_would_mispredict(target):
    def fn(x, y, v):
        pairs = [op(x, y) for op in (torch.copysign, torch.floor_divide, torch.logaddexp, torch.logical_and)]
        return pairs, x.heaviside(y[0]), F.batch_norm(x, v, v), F.batch_norm(x, None, None, training=True)

    x, y = torch.randn(3, 5, 4).transpose(1, 2), torch.randn(4, 3, 5).transpose(0, 1)
    target.check(fn, x, y, torch.rand(4))


@natively
@pytest.mark.parametrize("bad", [1.5, -0.5, torch.nan])
def test_binary_cross_entropy_refuses_what_is_no_probability(target, bad):
    compiled, good = target.compile(F.binary_cross_entropy), torch.tensor([0, 0.5, 1])
    compiled.check(good, good.flip(0))
    for args, name in (((good * bad, good.clone()), "input"), ((good, good * bad), "target")):
        with pytest.raises(RuntimeError, match=f"all elements of {name} should be between 0 and 1"):
            compiled(*args)


def test_an_integer_to_a_negative_power_is_refused(fresh_dynamo):
    compiled, x = fuser.compile(lambda x, n: x**n), torch.tensor([1, 2, 3])
    for exponent in (-2, 3, 4, -3):
        if exponent > 0:
            assert torch.equal(compiled(x, exponent), x**exponent)
        else:
            with pytest.raises(RuntimeError, match=r"negative integer powers|exponent must be at least 0"):
                compiled(x, exponent)
