"""Each rewrite around library calls, beside the nearest case that it must leave alone."""

import copy
import gc
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import fuser
from fuser.aten.importer import losses
from fuser.runtime.program.records import Launch
from fuser.runtime.python.freezing.folding import Folder
from fuser.runtime.toolchain import Toolchain


def calls(fn, *args, tolerance=1e-4, dynamic=False, **options):
    """The ops that a second call leaves to libraries, once results, strides and gradients are seen to be eager's."""
    wanted = [each for each in (*args, *getattr(fn, "parameters", tuple)()) if getattr(each, "requires_grad", False)]

    def outcome(run):
        result = run(*args)
        return result, result.stride(), result.requires_grad and torch.autograd.grad(result.square().sum(), wanted)

    torch.compiler.reset()
    fast = fuser.compile(fn, dynamic=dynamic, fullgraph=True, **options)
    assert_close(outcome(fast), outcome(fn), rtol=tolerance, atol=tolerance, equal_nan=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(*args)
    found = [
        each for each in profile.events() if "::" in each.name and "::" not in getattr(each.cpu_parent, "name", "")
    ]
    return Counter(each.name.partition("::")[2] for each in found), {
        each.name.partition("::")[2]: each for each in found
    }


@pytest.mark.parametrize(("products", "calls_left"), [("generated", 0), ("library", 2)])
def test_a_bias_is_added_by_whatever_does_its_product(products, calls_left):
    model, x = nn.Sequential(nn.Linear(5, 6), nn.GELU(), nn.Linear(6, 3)), torch.randn(2, 5, 5)
    counts, _ = calls(model, x, products=products)
    assert (counts["mm"], counts["addmm"]) == (0, calls_left)
    assert len(fuser.explain(model, (x,), dynamic=False, products=products).groups) == (1 if calls_left else 2)


@pytest.mark.parametrize(
    ("fn", "rows", "is_fused"),
    [
        (lambda x, w, bias: F.linear(x.sin(), w, bias).relu() * F.linear(x, w.flip(0)), 1, True),
        (lambda x, w, bias: F.linear(x.bfloat16(), w.bfloat16()).float() / 64, 1, True),
        (lambda x, w, bias: x @ w.view(128, -1), 1, True),
        (lambda x, w, bias: F.linear(x, w[:500]), 1, False),
        (F.linear, 2, True),
    ],
)
def test_a_product_with_few_rows_and_a_large_weight_is_a_kernel(fn, rows, is_fused):
    counts, _ = calls(fn, torch.randn(rows, 128), torch.randn(1024, 128), torch.randn(1024), tolerance=4e-3)
    assert (counts["mm"] + counts["addmm"] == 0) == is_fused


@pytest.mark.parametrize(("scale", "fills"), [(None, 0), (2, 1)])
def test_a_tied_tables_gradient_is_added_to_the_last_layers(scale, fills):
    def fn(table, tokens):
        return F.linear(F.embedding(tokens, table).tanh(), table * scale if scale else table)

    args = torch.randn(11, 4, requires_grad=True), torch.tensor([[1, 5, 1], [0, 1, 10]])
    with torch.enable_grad():
        calls(fn, *args)
        backward = fuser.explain(fn, args, dynamic=False).compilations[1]
    assert sum([node.op for node in each.nodes] == ["full", "store"] for each in backward.kernels) == fills


def convolutions(count):
    layers = (each for _ in range(count) for each in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()))
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(4, 6, 1))
    for each in model.buffers():
        each.add_(torch.rand(each.shape).to(each.dtype))
    return model.eval()


@pytest.mark.parametrize(("count", "is_relaid"), [(2, True), (1, False)])
def test_a_run_of_convolutions_is_channels_last_inside_only(count, is_relaid):
    model, x = convolutions(count), torch.randn(2, 4, 6, 6, requires_grad=True)
    with torch.enable_grad():
        calls(model, x)
        report = fuser.explain(model, (x,), dynamic=False)
    assert {node.inputs[0].strides[1] == 1 for node in report.unfused} == {is_relaid}


def test_a_sum_of_gradients_that_pooling_reads_by_windows_stays_channels_last():
    stem, left, right = (nn.Conv2d(channels, 64, 1) for channels in (3, 64, 64))

    def fn(x):
        pooled = F.avg_pool2d(stem(x), 3, 2, 1)
        return left(pooled) * right(pooled)

    x = torch.randn(2, 3, 112, 112, requires_grad=True)
    with torch.enable_grad():
        calls(fn, x, tolerance=1e-3)
        backward = fuser.explain(fn, (x,), dynamic=False).compilations[1]
    stored = (result for each in backward.program.instructions if isinstance(each, Launch) for result in each.results)
    assert [each.strides[1] for each in stored if len(each.shape) > 4] == [1]


@pytest.mark.parametrize(("products", "launches"), [("library", 4), ("generated", 6)])
def test_frozen_batch_norms_are_folded_and_the_work_on_weights_is_done_once(products, launches):
    model, x = convolutions(2), torch.randn(2, 4, 6, 6)
    assert calls(model, x, freeze=True, products=products)[0]["convolution"] == (3 if products == "library" else 0)
    (made,) = fuser.explain(model, (x,), dynamic=False, freeze=True, products=products).compilations
    weights = {
        i: model.state_dict()[".".join(each.label.split(".")[-2:])]
        for i, each in enumerate(made.program.inputs)
        if each.is_frozen
    }
    left = [
        each.kernel
        for each in Folder(Toolchain()).bound(made.program, weights).instructions
        if isinstance(each, Launch)
    ]
    assert len(left) == launches < len(made.launches)


def test_a_batch_norm_is_folded_into_a_weight_whose_channels_share_memory():
    norm, blur = convolutions(1)[1], nn.Parameter(torch.randn(3, 3), requires_grad=False)
    model = nn.ParameterList([blur])
    for products in ("library", "auto"):
        x = torch.randn(2, 4, 6, 6)
        calls(lambda x: norm(F.conv2d(x, model[0].expand(4, 1, 3, 3), groups=4)), x, freeze=True, products=products)


def test_a_fused_optimizers_step_and_a_write_to_a_permuted_weight_are_not_ignored():
    weight = nn.Parameter(torch.randn(40, 9).T)
    fast = fuser.compile(lambda: weight.exp().sum(0) + torch.rand(1) * 0, freeze=True)
    weight.grad = torch.zeros_like(weight)
    weight.grad[:, 20] = 1
    for change in (list, torch.optim.SGD([weight], lr=1, fused=True).step, weight.data.neg_):
        change()
        assert_close(fast(), weight.exp().sum(0))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(512, 512), nn.Linear(512, 512, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def test_frozen_sibling_products_are_one_and_a_change_to_a_weight_is_never_ignored(since):
    model, x = Gated(), torch.randn(2, 3, 512)
    assert not any("mm" in name or "linear" in name for name in calls(model, x, freeze=True)[0])
    (made,) = fuser.explain(model, (x,), dynamic=False, freeze=True).compilations
    assert [count for each in made.kernels if (count := sum(op.op == "contract" for op in each.group.ops))] == [2]
    fast, graphs = fuser.compile(model, freeze=True), since("graphs")
    for change in (lambda w: w, lambda w: w[-1].add_(1), lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w + 1)):
        change(model.up.weight)
        assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)
    other = copy.deepcopy(model)
    nn.init.normal_(other.gate.bias)
    assert_close(fuser.compile(other, freeze=True)(x), other(x), rtol=1e-3, atol=1e-3)
    assert since("graphs") == graphs + 1
    memory = StorageWeakRef(other.gate.bias.untyped_storage())
    del other
    gc.collect()
    assert memory.expired()


def test_a_frozen_result_is_new_memory_at_each_call():
    layer = nn.Linear(3, 3)
    fast = fuser.compile(lambda: layer.weight * 2, freeze=True)
    fast().zero_()
    assert_close(fast(), layer.weight * 2)


@pytest.mark.parametrize(
    ("loss", "is_chunked"),
    [
        (lambda logits, y: F.cross_entropy(logits.float().view(-1, 11), y.view(-1)), True),
        (lambda logits, y: F.cross_entropy(logits[:, :-1, :].flatten(0, 1), y[:, 1:].flatten(), reduction="sum"), True),
        (lambda logits, y: F.cross_entropy(logits.view(-1, 11), y.view(-1) * 0 - 100).nan_to_num(), True),
        (lambda logits, y: F.cross_entropy(logits.view(-1, 11), y.view(-1), label_smoothing=0.1), False),
        (lambda logits, y: F.cross_entropy(logits.view(-1, 11), y.view(-1)) + logits.mean(), False),
    ],
)
def test_a_last_layer_and_its_loss_are_done_in_chunks(loss, is_chunked, monkeypatch):
    monkeypatch.setattr(losses, "LEAST_LOGITS", 100)
    monkeypatch.setattr(losses, "LEAST_ROWS", 8)
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in ((2, 14, 4), (11, 4), (11,)))
    y = torch.randint(11, (2, 14))
    y[0, 3] = -100
    with torch.enable_grad(), torch.compiler.config.patch(force_disable_caches=True):
        counts, _ = calls(lambda x, w, b, y: loss(F.linear(x, w, b), y), x, w, b, y, tolerance=1e-3)
    assert counts["mm"] + counts["addmm"] == (9 if is_chunked else 1)
