"""One compilation serves every size, with a few variants."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.assembly import reuse
from fuser.runtime.program import formula
from fuser.runtime.program.records import Choice, variants_of


def norm_and_softmax(x, weight):
    return (F.layer_norm(x, x.shape[-1:]) * weight).softmax(-1)


def random_shapes(count, most_elements):
    """Rows from 2 to 100,000 and widths from 2 to 2**17, evenly on a log scale. Some widths are made round."""
    rng = random.Random(0)
    while count:
        rows, width = (round(math.exp(rng.uniform(math.log(2), math.log(most)))) for most in (10**5, 2**17))
        width = -(-width // (multiple := rng.choice((1, 1, 8)))) * multiple
        if rows * width <= 2**24:
            count -= 1
            if rows * width <= most_elements:
                yield rows, width


def chosen(tree, values):
    while isinstance(tree, Choice):
        tree = tree.then if formula.evaluate(tree.condition, values) else tree.otherwise
    return tree


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_random_shapes_take_one_graph_and_few_kernels(target, count):
    compiled, before = target.compile(norm_and_softmax, None), fuser.stats()
    for rows, width in random_shapes(count, 2**19 if target.gpu else 2**24):
        # Two or three elements can be nearly equal, which a norm turns from rounding error into a large one.
        x = torch.randn(rows, width) + torch.arange(width) % 2 * 8
        compiled.check(x, torch.randn(width))
    after = fuser.stats()
    assert after.graphs - before.graphs == 1
    (kernel,) = compiled.report.compilations[0].program.kernels.values()
    values = dict.fromkeys(kernel.parameters, SimpleNamespace(data_ptr=lambda: 0))
    variants = (chosen(kernel.buckets, values | {"s0": m, "s1": n}) for m, n in random_shapes(count, 2**24))
    assert len({step.code for variant in variants for step in variant.steps}) <= 40


def paths(tree, conditions=()):
    if isinstance(tree, Choice):
        yield from paths(tree.then, (*conditions, tree.condition))
        yield from paths(tree.otherwise, (*conditions, ("not", tree.condition)))
    else:
        yield ("and", True, *conditions), tree


@pytest.mark.parametrize("op", ["exp(x)", "softmax(x)", "sum(x, axes=[0])", "add(x, y)"])
def test_exactly_one_variant_takes_any_sizes_and_it_can_serve_them(op):
    pytest.importorskip("triton")
    built = fuser.build(f"graph(x: bf16[m, n], z: bf16[n, m]):\n y = t(z)\n r = {op}\n return r", target="sm_90")
    (kernel,) = built._executors[built._usual_device].program.kernels.values()
    predicates = [(compile(formula.to_python(each), "", "eval"), variant) for each, variant in paths(kernel.buckets)]
    rng = random.Random(0)
    for _ in range(400):
        m, n = (max(2 ** rng.randint(0, 19) + rng.choice((0, 0, 0, -1, 1, 2, 4)), 0) for _ in range(2))
        address = rng.choice((0, 0, 2))
        values = dict.fromkeys(kernel.parameters, SimpleNamespace(data_ptr=lambda address=address: address))
        values |= {"s0": m, "s1": n}
        (variant,) = [variant for predicate, variant in predicates if eval(predicate, formula.NAMESPACE, values)]
        assert variant.steps or not m * n
        for step in variant.steps:
            x, y = (formula.evaluate(each, values) for each in step.grid)
            assert 0 < x < 2**31 and 0 < y < 2**16
            for parameter, argument in zip(step.code.parameters, step.arguments):
                if parameter.type == "i32":
                    assert -(2**31) <= formula.evaluate(argument, values) < 2**31
                assert not (parameter.aligned and parameter.name.startswith("in") and address)
            assert ("tl.int64" in step.code.source) == (m * n > 2**31 - 2**20)


def test_declared_limits_prune_variants_and_precompile_builds_the_rest():
    pytest.importorskip("triton")
    text = "graph(x: f32[m, n]):\n y = softmax(x)\n return y"
    limits = "dim m: min=1, max=64\ndim n: min=65, max=256, multiple_of=4\n"
    before = fuser.stats()
    built = fuser.build(limits + text, target="sm_90", precompile=True)
    (kernel,) = built._executors[built._usual_device].program.kernels.values()
    labels = {step.code.name.split("_")[-2] for variant in variants_of(kernel.buckets) for step in variant.steps}
    assert labels == {"rows32x4", "rows64x4", "rows128x1", "rows512x1"}
    after = fuser.stats()
    assert after.kernels_compiled + after.cache_hits == before.kernels_compiled + before.cache_hits + 4


def test_offsets_past_32_bits(target):
    """The rows lie far apart in memory that is never touched."""
    if target.name == "cuda":
        pytest.skip("placing the input would copy all of it")
    if target.gpu:
        target.gpu.races = False  # Its records would take sixteen times that memory.
    x = torch.empty(2**31 + 2**12, dtype=torch.uint8).as_strided((3, 64), (2**30, 1)).random_(200)

    def fn(x):
        return x + 1, x.sum(0), x.flatten()[5::7] * 2

    assert all(map(torch.equal, target.compile(fn, None).run(x), fn(x)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.needs_values
def test_more_than_two_billion_elements(target):
    x = torch.ones(2**31 + 77, dtype=torch.uint8, device=target.device)
    x[-3] = 9
    shifted = target.compile(lambda x: x + 2, None).run(x)
    assert (shifted[:-3].min(), shifted[:-3].max(), shifted[-3:].tolist()) == (3, 3, [11, 3, 3])
    total, place = target.compile(lambda x: (x.sum(), x.argmax()), None).run(x)
    assert (total, place) == (x.numel() + 8, x.numel() - 3)


def test_a_size_of_one_is_traced_again_but_reuses_the_kernels(target):
    compiled = target.compile(lambda x, y: (F.layer_norm(x + y, [48]), F.gelu(x) * y), None)
    compiled.check(torch.randn(4, 5, 48), torch.randn(48))
    before = fuser.stats()
    for shape in [(1, 5, 48), (4, 1, 48), (1, 1, 48), (0, 5, 48)]:
        compiled.check(torch.randn(shape), torch.randn(48))
    assert fuser.stats().graphs > before.graphs
    assert fuser.stats().kernels_compiled == before.kernels_compiled


def test_a_kernel_for_the_top_two_is_not_reused_for_a_row_of_one(target, monkeypatch):
    found, reused = [], reuse.reused
    monkeypatch.setattr(reuse, "reused", lambda *args: found.append(reused(*args)))
    target.compile(lambda x: x.bfloat16().topk(2)[0].double(), None).check(torch.rand(9).double())
    target.compile(lambda x: x.bfloat16().topk(1)[0].double(), None).check(torch.rand(1).double())
    assert found == [None, None]


def test_a_float_that_changes_compiles_no_kernel(target):
    def fn(x, slope, eps):
        return F.leaky_relu(F.layer_norm(x, [8], eps=eps), slope) / slope

    compiled, x = target.compile(fn, None), torch.randn(5, 8)
    compiled.check(x, 0.1, 1e-5)
    before = fuser.stats()
    for slope in (0.2, 0.35, 2.0):
        compiled.check(x, slope, slope / 100)
    assert fuser.stats().kernels_compiled == before.kernels_compiled


def test_a_float_that_changes_stays_an_argument_in_backward(target):
    def fn(x, scale):
        return (x / (scale + 1)).tanh().clamp(max=scale).sum()

    compiled, before = target.compile(fn, None), fuser.stats()
    for scale in (0.1, 0.2, 0.35, 2.0):
        x = torch.randn(5, 8, device=target.device, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(each(x, scale), x) for each in (compiled.run, fn)))
    assert fuser.stats().graphs - before.graphs == 4  # forward and backward, with a constant and then with an argument
