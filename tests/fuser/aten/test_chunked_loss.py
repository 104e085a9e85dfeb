"""The spellings, front ends and sizes that the chunked loss serves, beside the cases that it must leave alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import fuser
from fuser.aten.importer import losses
from fuser.runtime.python.executor import Executor

CLASSES = 11


@pytest.fixture(autouse=True)
def chunks(monkeypatch, fresh_dynamo):
    """The number of chunks of each loss that is rewritten. Here even a small one is."""
    found, op = [], losses.linear_cross_entropy
    monkeypatch.setattr(losses, "LEAST_LOGITS", 100)
    monkeypatch.setattr(losses, "LEAST_ROWS", 8)
    monkeypatch.setattr(losses, "linear_cross_entropy", lambda *args: found.append(args[2]) or op(*args))
    with torch.compiler.config.patch(force_disable_caches=True):
        yield found


def inputs(length=9):
    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, length, 4), (CLASSES, 4), (CLASSES,)))
    y = torch.randint(CLASSES, (2, length))
    y[0, -1] = -100
    return x, w, bias, y


def outcome(fn, *args):
    loss = fn(*args)
    return loss, torch.autograd.grad(loss * 3, args[:3])


def shifted(x, w, bias, y):
    return F.cross_entropy(F.linear(x, w, bias)[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def written_out(x, w, bias, y):
    return F.nll_loss((x @ w.T.contiguous() + bias).log_softmax(-1).flatten(0, 1), y.flatten(), reduction="sum")


def with_a_hook(x, w, bias, y):
    logits = F.linear(x, w, bias)
    logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def with_another_gradient(x, w, bias, y):
    return F.cross_entropy(Doubled.apply(F.linear(x, w, bias)).flatten(0, 1), y.flatten())


def with_classes_sliced_off(x, w, bias, y):
    return F.cross_entropy(F.linear(x, w, bias)[..., 1:].flatten(0, 1), y.flatten().clamp(max=CLASSES - 2))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [(written_out, [2]), (with_a_hook, []), (with_another_gradient, []), (with_classes_sliced_off, [])],
)
def test_values_and_gradients(fn, expected, chunks):
    args = inputs()
    assert_close(outcome(fuser.compile(fn, dynamic=False), *args), outcome(fn, *args), rtol=1e-4, atol=1e-4)
    assert chunks == expected


def test_generated_products_hold_one_chunks_logits_at_a_time(chunks):
    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 20, 6), (CLASSES, 6), (CLASSES,)))
    args, options = (x, w, bias, torch.randint(CLASSES, (2, 20))), {"dynamic": False, "products": "generated"}
    assert_close(outcome(fuser.compile(shifted, **options), *args), outcome(shifted, *args), rtol=1e-4, atol=1e-4)
    report = fuser.explain(shifted, args, **options)
    assert (set(chunks), report.unfused) == ({4}, [])
    (forward, _), spans = report.compilations, {}
    for position, task in enumerate(Executor(forward.program).plan.tasks):
        spans |= {each.name: [position] for each in task.access.allocates if each.shape == (10, CLASSES)}
        for name in spans.keys() & set(task.access.uses):
            spans[name].append(position)
    assert len(spans) == 2 * 4  # the logits, and their gradient
    assert max(sum(span[0] <= at <= span[-1] for span in spans.values()) for at in range(position)) == 2


@pytest.mark.parametrize("has_gradients", [False, True])
def test_each_chunk_has_one_kernel_which_reads_no_other_chunks_logits(has_gradients):
    with torch.set_grad_enabled(has_gradients):
        forward = fuser.explain(shifted, inputs(length=15), dynamic=False).compilations[0]
    logits_read = (
        sum(buffer.shape == (10, CLASSES) for buffer in fused.buffers if buffer not in fused.results)
        for fused in forward.kernels
    )
    assert [count for count in logits_read if count] == [1, 1, 1]


@pytest.mark.parametrize("products", ["library", "generated"])
def test_under_autocast(products, chunks):
    def fn(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return shifted(*args)

    args = inputs()
    fast = fuser.compile(fn, dynamic=False, products=products)
    assert_close(outcome(fast, *args), outcome(fn, *args), rtol=2e-2, atol=1e-2)
    assert chunks == [2]


@pytest.mark.parametrize("products", ["library", "generated"])
def test_one_graph_serves_any_number_of_rows_even_fewer_than_its_chunks(products, chunks):
    def fn(x, w, bias, y):
        return F.cross_entropy(F.linear(x, w, bias), y)

    fast = fuser.compile(fn, dynamic=True, products=products)
    for rows in (26, 61, 2):
        x, w, bias, y = inputs(rows)
        args = x[1].detach().clone().requires_grad_(), w, bias, y[1].clone()
        assert_close(outcome(fast, *args), outcome(fn, *args), rtol=1e-4, atol=1e-4)
    assert chunks == [3]


def test_an_exported_model_with_a_dynamic_length_and_a_bad_target(chunks):
    x, w, bias, y = (each.detach() for each in inputs())
    length = Dim("length", min=3, max=64)
    program = fuser.export(shifted, (x, w, bias, y), None, [{1: length}, None, None, {1: length}], targets=["cpu"])
    assert set(chunks) == {2}
    for size in (3, 20):
        args = [each.detach() for each in inputs(size)]
        assert_close(program(*args), shifted(*args))
    with pytest.raises(IndexError, match="out of bounds"):
        program(x, w, bias, y + CLASSES)
