import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.runtime.program.records import Call, Launch, variants_of


@pytest.fixture(params=["cpu", "triton"])
def target(request):
    torch.manual_seed(0)
    with pytest.importorskip("ptxsim").device() if request.param == "triton" else contextlib.nullcontext():
        yield request.param


def program_of(built):
    (executor,) = built._executors.values()
    return executor.program


def count(built, kind):
    return sum(isinstance(each, kind) for each in program_of(built).instructions)


def codes(built):
    kernels = program_of(built).kernels.values()
    return {step.code for kernel in kernels for variant in variants_of(kernel.buckets) for step in variant.steps}


def sum_of_exponentials():
    g = fuser.Builder()
    x = g.input("x", ["m", "n"], torch.float32)
    y = g.input("y", ["p", "q"], torch.float32)
    return g.finish(g.sum(g.exp(g.add(x, y)), axes=[1]))


def test_one_graph_takes_every_broadcast_and_sizes_0_and_1(target):
    before = fuser.stats().graphs
    program = fuser.build(sum_of_exponentials(), target=target)
    rows, columns = [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1)], [(8, 8), (1, 8), (8, 1), (1, 0)]
    for (m, p), (n, q) in itertools.product(rows, columns):
        x, y = torch.randn(m, n), torch.randn(p, q)
        assert_close(program(x, y), (x + y).exp().sum(1))
    assert fuser.stats().graphs == before + 1


def test_ten_unknown_pairs_make_few_kernels(target):
    g = fuser.Builder()
    x, y = (g.input(name, [f"{name}{i}" for i in range(10)]) for name in "xy")
    program = fuser.build(g.finish(g.mul(x, y)), target=target)
    assert len(codes(program)) <= 20
    for a, b in [([2] * 10, [2] * 10), ([1, 2] * 5, [2, 1] * 5), ([1] * 10, [1, 1, 1, 3, 2] * 2)]:
        x, y = torch.randn(a), torch.randn(b)
        assert torch.equal(program(x, y), x * y)


def test_leaves_that_come_to_the_same_kernel_share_it():
    g = fuser.Builder()
    x, y, z = (g.input(name, [f"{name}0"]) for name in "xyz")
    program = fuser.build(g.finish(g.add(g.add(x, y), z)))
    (kernel,) = program_of(program).kernels.values()
    assert len(codes(program)) < len(list(variants_of(kernel.buckets))) == 9


def test_arithmetic_on_shapes_launches_nothing():
    g = fuser.Builder()
    x = g.input("x", ["b", "s", 12])
    shape = g.shape(x)
    heads = g.concat([g.slice(shape, 0, 0, 2), g.tensor([3]), g.floor_divide(g.slice(shape, 0, 2, 3), 3)])
    program = fuser.build(g.finish(g.reshape(x, heads), g.item(g.prod(shape))))
    assert count(program, Launch) == count(program, Call) == 0
    result, elements = program(x := torch.randn(2, 5, 12))
    assert (result.shape, result.data_ptr(), elements) == ((2, 5, 3, 4), x.data_ptr(), 120)


def test_arange_of_a_size_is_only_an_index():
    g = fuser.Builder()
    x = g.input("x", ["m", "n"])
    program = fuser.build(g.finish(g.add(x, g.arange(g.select(g.shape(x), 0, 1)))))
    assert (count(program, Launch), count(program, Call)) == (1, 0)
    assert_close(program(torch.ones(2, 3)), torch.ones(2, 3) + torch.arange(3))


def test_fusible_ops_and_library_calls(target):
    g = fuser.Builder()
    ids, table = g.input("ids", ["b", "s"], torch.int64), g.input("table", ["v", 16])
    weight, scale = g.input("weight", ["o", "i"]), g.scalar("scale")
    h = g.layer_norm(g.embedding(table, ids), [16])
    a, b = g.chunk(g.gelu(h, approximate="tanh"), 2, axis=-1)
    logits = g.linear(g.concat([b, g.neg(a)], axis=-1), weight)
    best, place = g.max(g.log_softmax(g.mul(logits, scale)), -1)
    padded = g.pad(g.transpose(g.cumsum(h, 1), 0, 1), [1, 2], value=3)
    program = fuser.build(
        g.finish(best, place, padded, g.var(h, axes=[0, 1]), g.sqrt(g.flipud(g.abs(h)))), target=target
    )

    for batch, factor in [(2, 0.5), (1, 3)]:
        ids, table, weight = torch.randint(9, (batch, 5)), torch.randn(9, 16), torch.randn(7, 16)
        h = F.layer_norm(table[ids], [16])
        a, b = F.gelu(h, approximate="tanh").chunk(2, -1)
        best, place = (F.linear(torch.cat([b, -a], -1), weight) * factor).log_softmax(-1).max(-1)
        expected = (
            best,
            place,
            F.pad(h.cumsum(1).transpose(0, 1), [1, 2], value=3),
            h.var([0, 1]),
            h.abs().flipud().sqrt(),
        )
        assert_close(program(ids, table, weight=weight, scale=factor), expected)


def test_sizes_from_data_bind_symbols_and_what_follows_fuses(target):
    g = fuser.Builder()
    x, length = g.input("x", ["n"]), g.input("length", [], torch.int64)
    kept = g.index(x, [g.gt(x, 0)])
    program = fuser.build(g.finish(g.softmax(g.mul(kept, 2)), g.mul(g.arange(length), 3)), target=target)
    assert count(program, Launch) == 3
    for x, n in [(torch.randn(20), 4), (-torch.ones(3), 0)]:
        assert_close(program(x, torch.tensor(n)), ((x[x > 0] * 2).softmax(0), torch.arange(n) * 3))


def test_a_changing_scalar_compiles_nothing():
    g = fuser.Builder()
    x, position, temperature = g.input("x", ["n"]), g.scalar("position", int), g.scalar("temperature")
    program = fuser.build(g.finish(g.div(g.add(x, position), temperature)), precompile=True)
    before, x = fuser.stats(), torch.randn(5)
    for i in (0, 1, -7, 2**40):
        assert_close(program(x, i, i + 0.5), (x + i) / (i + 0.5))
    assert fuser.stats().kernels_compiled == before.kernels_compiled


def test_outputs_are_new_memory_but_for_views_of_inputs():
    g = fuser.Builder()
    x = g.input("x", ["m", "n"])
    x_, view, copy, first, second = fuser.build(g.finish(x, g.t(x), g.clone(x), g.exp(x), g.exp(x)))(
        given := torch.ones(2, 3)
    )
    assert x_.data_ptr() == view.data_ptr() == given.data_ptr()
    assert len({each.data_ptr() for each in (given, copy, first, second)}) == 4


def test_inputs_may_have_any_strides_and_may_want_gradients():
    program = fuser.build(sum_of_exponentials())
    x, y = torch.randn(6, 4, requires_grad=True).t(), torch.randn(6).expand(4, 6)
    assert_close(program(x, y), (x + y).exp().sum(1))


def test_sizes_that_contradict_a_fact_raise_before_any_launch():
    g = fuser.Builder()
    n = g.dim("n", min=2, max=64, multiple_of=2)
    x, y, z = g.input("x", [n]), g.input("y", ["k"]), g.input("z", ["k", 3 * g.dim("j")])
    graph = g.finish(g.exp(z), g.add(x, y), g.reshape(y, [-1, 4]))
    with pytest.importorskip("ptxsim").device() as gpu:
        program = fuser.build(graph, target="triton")
        for shapes, message in {
            (
                4,
                8,
                (8, 3),
            ): r"sizes 4 and 8 do not broadcast \(size 0 of argument 'x' is 4, .*'y' is 8\).*g\.add\(x, y\)",
            (66, 66, (66, 3)): r"n is 66, but must be at most 64 .*argument 'x'.*g\.input",
            (0, 0, (0, 3)): "n is 0, but must be at least 2",
            (5, 5, (5, 3)): "must be a multiple of 2",
            (6, 6, (6, 3)): r"cannot reshape 6 elements .*argument 'y'.*test_builder\.py:\d+",
            (4, 4, (5, 3)): r"size 0 of argument 'z' is 5, but must be 4 \(size 0 of argument 'y' is 4\)",
            (4, 4, (4, 7)): r"size 1 of argument 'z' is 7, which does not have the form 3\*j",
        }.items():
            with pytest.raises(fuser.UsageError, match=message):
                program(*map(torch.ones, shapes))
        assert not gpu.launches


def test_wrong_arguments_are_named():
    program, x = fuser.build(sum_of_exponentials()), torch.ones(2, 2)
    for args, message in [
        ((x, x.double()), "'y' has dtype torch.float64"),
        ((x[0], x), "'x' has shape .2.; expected 2 dimensions"),
        ((x.to("meta"), x), "'x' is on meta"),
        ((x, 3), "'y' is a int"),
        ((x,), "takes the arguments"),
    ]:
        with pytest.raises(fuser.UsageError, match=message):
            program(*args)


def test_mistakes_are_reported_where_they_are_made():
    g = fuser.Builder()
    x, y, flags = g.input("x", [2, 3]), g.input("y", [4]), g.input("flags", [3], torch.bool)
    for mistake, message in [
        (lambda: g.add(x, y), r"add\(x: f32\[2, 3\], y: f32\[4\]\): sizes 3 and 4 do not broadcast"),
        (lambda: g.sum(x, axes=[2]), "dimension 2 is out of range"),
        (lambda: g.reshape(x, [4, -1]), "cannot reshape 6 elements"),
        (lambda: g.mm(x, x), "mm"),
        (lambda: g.sub(flags, flags), "not supported"),
        (lambda: g.add_(x, 1), "write to their operands"),
        (lambda: g.softmax(x, dimm=1), "dimm"),
        (lambda: g.exp(torch.ones(2)), "cannot hold this Tensor"),
        (lambda: fuser.Builder().exp(x), "another Builder"),
        (lambda: g.input("x", [1]), "already the name"),
        (lambda: g.dim("n", min=5, max=4), "no size of n"),
    ]:
        with pytest.raises(fuser.UsageError, match=message):
            mistake()
    with pytest.raises(AttributeError, match="did you mean 'softmax'"):
        g.sofmax(x)
    assert_close(fuser.build(g.finish(g.exp(y)))(torch.ones(2, 3), torch.zeros(4), torch.ones(3).bool()), torch.ones(4))


def test_names_never_reach_generated_source(target):
    hostile = '"""*/\n\'); raise SystemExit #{0}{'
    g = fuser.Builder()
    graph = g.finish(g.sum(g.input(hostile, [g.dim(hostile + "n", max=9), "i0"]), axes=[0]))
    assert fuser.parse(str(graph)) == graph
    program = fuser.build(str(graph), target=target)
    assert_close(program(torch.ones(3, 2)), torch.full([2], 3.0))
    (executor,) = program._executors.values()
    assert not any("SystemExit" in source for source in (executor.source, *(code.source for code in codes(program))))
    with pytest.raises(fuser.UsageError, match="SystemExit"):
        program(torch.ones(10, 2))


class Eager:
    def __getattr__(self, name):
        return getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.ops.aten, name)


@pytest.mark.parametrize(
    "expression",
    [
        "-(1 - x) * 2 / (3 + x * x) + 1 / (x * x + 1) + x.shape[0] * x",
        "g.elu(x, 0.5) + g.celu(x, 2.0) + g.selu(x) + g.softplus(x, 2) + g.mish(x) + g.relu6(x * 9)",
        "g.threshold(x, 0.5, 3) + g.hardshrink(x) + g.log_sigmoid(x) + g.clip(x, 0, 1) + g.prelu(x, x0)",
        "g.nan_to_num(g.log(x)) + g.isfinite(g.log(x))",
        "g.glu(g.tile(x, [2])) + g.roll(x, 1, 0) + g.expand_as(g.narrow(x, 1, 1, 1), x)",
        "g.movedim(g.unflatten(x, 2, [3, -1]), 0, 2)",
        "g.pad(x, [2, 1, 0, 3], mode='reflect') + g.pad(x, [2, 1, 0, 3], 'replicate')",
        "g.max_pool1d(x, 2) + g.avg_pool1d(x, 2) + g.adaptive_avg_pool2d(x, 1)",
        "g.mse_loss(x, g.exp(x)) + g.l1_loss(x, g.exp(x), reduction='sum') + g.cross_entropy(x, g.argmin(x, 1))",
        "g.softmax(x, 1, dtype=torch.float64)",
    ],
)
def test_ops_that_tracing_takes_apart_fuse(expression):
    g = fuser.Builder()
    inputs = {"x": g.input("x", ["a", "b", "c"]), "x0": g.input("x0", ["b"])}
    program = fuser.build(g.finish(eval(expression, {"g": g, "torch": torch, **inputs})))
    given = {"x": torch.randn(2, 5, 6), "x0": torch.randn(5)}
    assert_close(program(**given), eval(expression, {"g": Eager(), "torch": torch, **given}), atol=1e-4, rtol=1e-4)
    assert not count(program, Call)


def test_reductions_take_any_axes():
    g, given = fuser.Builder(), torch.randn(2, 3)
    x = g.input("x", ["m", "n"])
    program = fuser.build(g.finish(g.prod(x, axes=[0, 1]), g.argmax(x, axes=[1]), g.sum(x, keepdim=True)))
    assert_close(program(given), (given.prod(), given.argmax(1), given.sum().reshape(1, 1)))


@pytest.mark.parametrize(
    "expression",
    [
        "g.repeat(x, [2])",
        "g.repeat(x, [-1, 1, 1])",
        "g.roll(x, [1, 2], [0])",
        "g.unfold(x, 1, 2, 0)",
        "g.unfold(x, 1, -1, 1)",
        "g.expand(x, [-1] * 4)",
        "g.t(x)",
        "g.avg_pool2d(x, 2, 0)",
        "g.max_pool2d(x, 2, 1, 2)",
        "g.layer_norm(g.cast(x, torch.int32))",
        "g.native_layer_norm(x, [x.shape[2]], y, None, 1e-5)",
        "g.native_group_norm(x, None, None, 9, x.shape[1], x.shape[2], 1, 1e-5)",
        "g._native_batch_norm_legit_no_training(x, None, None, y, y, 0.1, 1e-5)",
        "g.topk(x, 5)",
        "g.index_select(x, 0, g.argmax(x, 0))",
    ],
)
def test_what_eager_refuses_never_reaches_a_kernel(expression):
    g = fuser.Builder()
    names = {"g": g, "torch": torch, "x": g.input("x", ["a", "b", "c"]), "y": g.input("y", ["d"])}
    with pytest.raises(fuser.UsageError):
        fuser.build(g.finish(eval(expression, names)))(torch.ones(2, 4, 4), torch.ones(1))


def test_a_lazily_negated_result_keeps_its_sign():
    g = fuser.Builder()
    program = fuser.build(g.finish(g.imag(g.conj(g.input("z", [1], torch.complex64))) + 1))
    assert program(torch.tensor([1 + 2j])).item() == -1


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("conv2d", {"stride": 2, "padding": [1, 0], "groups": 2}),
        ("conv2d", {"padding": "same", "dilation": 2, "groups": 2}),
        ("conv_transpose2d", {"stride": 3, "padding": 1, "output_padding": 1}),
    ],
)
def test_a_convolutions_sizes_are_inferred(op, settings):
    g = fuser.Builder()
    y = g.call(op, g.input("x", ["n", "c", "h", "w"]), g.input("weight", [4, 2, 3, 3]), **settings)
    graph = g.finish(g.relu(y))
    assert "?" not in str(graph)
    program, weight = fuser.build(graph), torch.randn(4, 2, 3, 3)
    assert_close(program(x := torch.randn(2, 4, 7, 10), weight), getattr(F, op)(x, weight, **settings).relu())
    with pytest.raises(fuser.UsageError, match="the input has 6 channels, but the weight takes 4"):
        program(torch.randn(2, 6, 7, 10), weight)


def test_a_lazily_negated_input_is_read_as_its_value():
    program = fuser.build("graph(x: f32[n]):\n y = add(x, 1)\n return y")
    assert program(torch.tensor([1 + 2j]).conj().imag).item() == -1
