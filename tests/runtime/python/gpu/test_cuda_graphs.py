"""Replay from CUDA graphs, on a fake device."""

from unittest import mock

import pytest
import torch
from fake_device import FakeDevice
from torch.testing import assert_close

import fuser
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.gpu import cuda_graphs


def executor_of(built):
    (executor,) = built._executors.values()
    return executor


def test_a_graph_updates_a_cache_where_it_lies_and_returns_views_of_inputs(fresh_dynamo):
    def step(cache, row, position):
        cache.index_copy_(0, position, row.exp())
        return cache.sum(0)

    cache, positions = torch.zeros(4, 3), [torch.tensor([place]) for place in range(4)]
    rows = [torch.randn(1, 3) for _ in range(4)]
    report = fuser.explain(step, (cache.clone(), rows[0], positions[0]), dynamic=False, cuda_graphs=True)
    device = FakeDevice()
    executor = device.executor(report.compilations[0].program)
    for place, row in enumerate(rows):
        named = {"cache": cache, "row": row, "position": positions[place]}
        (total,) = device.call(executor, *(named[each.label] for each in executor.program.inputs))
        assert_close(total, torch.cat(rows[: place + 1]).exp().sum(0))
    assert_close(cache, torch.cat(rows).exp())
    assert device.captures == 1

    g = fuser.Builder()
    x = g.input("x", [4, 4])
    executor = device.executor(executor_of(fuser.build(g.finish(g.t(x), g.exp(x)), cuda_graphs=True)).program)
    for x in [torch.randn(4, 4) for _ in range(3)]:
        view, result = device.call(executor, x)
        assert (view.data_ptr(), view.stride()) == (x.data_ptr(), (1, 4))
        assert_close(result, x.exp())


def test_a_program_that_reads_data_back_runs_without_graphs_and_says_why():
    g = fuser.Builder()
    x = g.input("x", [4])
    built = fuser.build(g.finish(g.cond(g.sum(x) > 0, lambda: x + 1, lambda: x - 1)), cuda_graphs=True)
    device = FakeDevice()
    with pytest.warns(UserWarning, match="without CUDA graphs, because .* if .* reads data back"):
        executor = device.executor(executor_of(built).program)
    assert [device.call(executor, x)[0][0].item() for x in (torch.ones(4), -torch.ones(4))] == [2, -2]


@pytest.mark.parametrize("cause", ["lazily conjugated", "a small slice", "could not be captured: it waits"])
def test_what_a_graph_would_get_wrong_runs_without_one(cause, fresh_dynamo, monkeypatch):
    def fn(x):
        return torch.view_as_complex(x[:, None].repeat(1, 2)).conj() if "conj" in cause else x * 2

    whole, device = torch.randn(64, 64), FakeDevice()
    columns = [whole[:, i] if "slice" in cause else whole[i].clone() for i in (0, 4, 8)]
    (made,) = fuser.explain(fn, (columns[0],), dynamic=False, cuda_graphs=True).compilations
    executor = device.executor(made.program)
    if "captured" in cause:
        monkeypatch.setattr(device, "capture", mock.Mock(side_effect=RuntimeError("it waits")))
    with pytest.warns(UserWarning, match=f"without CUDA graphs, because .*{cause}"):
        assert_close([device.call(executor, x) for x in columns], [[fn(x)] for x in columns])


def training_step(device):
    """Forward and backward of a small layer, each replayed from graphs, as a function of its input and weight."""

    def fn(x, w):
        return ((x @ w).tanh() @ w).tanh()

    x, w = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
    forward, backward = fuser.explain(fn, (x, w), dynamic=False, cuda_graphs=True).compilations
    return fn, device.executor(forward.program, results=forward.results), device.executor(backward.program)


@pytest.mark.parametrize("together", [1, 3])
def test_what_a_graph_saves_is_lent_to_backward_and_not_overwritten_meanwhile(together, fresh_dynamo):
    device, w = FakeDevice(), torch.nn.Parameter(torch.randn(8, 8))
    fn, forward, backward = training_step(device)
    for _ in range(5):
        batches = [torch.randn(4, 8) for _ in range(together)]
        with torch.no_grad():
            outputs = [device.call(forward, x, w) for x in batches]
            lent = [any(each.untyped_storage() in cuda_graphs._lent for each in saved) for saved in outputs]
            got = [(y, device.call(backward, *saved, torch.ones(4, 8))[1]) for y, *saved in outputs]
        del outputs
        assert_close(got, [(y := fn(x, w), *torch.autograd.grad(y.sum(), w)) for x in batches])
    assert lent == [True, False, False][:together]


def test_a_replay_lends_nothing_to_a_hook_and_keeps_the_versions_of_what_it_saves(fresh_dynamo):
    device, w = FakeDevice(), torch.nn.Parameter(torch.randn(8, 8))
    _, forward, _ = training_step(device)
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        for _ in range(3):
            y, *saved = device.call(forward, x := torch.randn(4, 8), w)
    assert device.captures
    assert not any(each.untyped_storage() in cuda_graphs._lent for each in saved)
    for changed in (x, y):
        sharers = [each for each in saved if each.untyped_storage() is changed.untyped_storage()]
        before = [each._version for each in sharers]
        changed.add_(1)
        assert sharers
        assert [each._version - 1 for each in sharers] == before


def test_a_graph_reads_an_input_that_overlaps_a_written_one_where_it_lies(fresh_dynamo):
    def fn(a, b):
        a.add_(1)
        return b @ b

    (made,) = fuser.explain(fn, (torch.zeros(4, 4), torch.zeros(4, 4)), dynamic=False, cuda_graphs=True).compilations
    device, a = FakeDevice(), torch.zeros(4, 4)
    graphed, plain = device.executor(made.program), Executor(made.program)
    for b in (torch.ones(4, 4), torch.ones(4, 4), a, a, a):
        same = a.clone()
        assert_close(device.call(graphed, a, b), plain(same, same if b is a else b))
