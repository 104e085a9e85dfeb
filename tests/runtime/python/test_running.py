"""A program at work: on many threads, for many calls, from CUDA graphs, and while it is watched."""

import gc
import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from fake_device import FakeDevice
from torch.testing import assert_close

import fuser
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.gpu import cuda_graphs

LAYER = """graph(x: f32[m, 8], w: f32[8, 8]):
  product = mm(x, w) @ stream="side"
  h = if m > 4:
    a = tanh(product)
    yield a
  else:
    b = softmax(product)
    yield b
  y = mm(h, w)
  return y
"""


def layer(x, w):
    return ((x @ w).tanh() if len(x) > 4 else (x @ w).softmax(-1)) @ w


def executor_of(built):
    (executor,) = built._executors.values()
    return executor


def test_eight_threads_make_ten_thousand_calls_with_changing_shapes():
    program, w = fuser.build(LAYER), torch.randn(8, 8)
    batches = [torch.randn(rows, 8) for rows in range(50)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            got = list(pool.map(lambda call: program(batches[call % 50], w), range(10_000)))
    finally:
        sys.setswitchinterval(interval)
    for rows, x in enumerate(batches):
        assert_close(torch.stack(got[rows::50]), layer(x, w).expand(200, -1, -1))


@pytest.mark.parametrize("calls", [5_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_is_flat(calls):
    """A tensor that was kept would show among Python's own allocations."""
    program, w = fuser.build(LAYER), torch.randn(8, 8)
    batches = [torch.randn(rows, 8) for rows in range(10)]

    def held_after(count):
        for call in range(count):
            program(batches[call % 10], w)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(calls) - before < 4096
    finally:
        tracemalloc.stop()


def test_a_chain_needs_two_buffers_and_never_writes_over_an_input_or_a_result():
    g = fuser.Builder()
    x, w = g.input("x", ["m", 64]), g.input("w", [64, 64])
    h = kept = g.tanh(x)
    for _ in range(6):
        h = g.tanh(g.mm(h, w))
    program = fuser.build(g.finish(h, kept))
    tasks = executor_of(program).plan.tasks
    assert sum(len(task.access.allocates) - len(task.takes) for task in tasks) == 3
    x, w = torch.randn(5, 64), torch.randn(64, 64) / 8
    given, want = x.clone(), x.tanh()
    for _ in range(6):
        want = (want @ w).tanh()
    assert_close((program(given, w), given), ((want, x.tanh()), x))


def test_a_program_prints_its_plan_and_logs_each_instruction(logged):
    program = fuser.build(LAYER, log=True)
    assert f"a new program\n{program}" in logged
    assert "call aten.mm.out(t0, t1, out=t2)  # frees t0" in str(program)
    assert "else, with [t2, n0]:" in str(program)
    logged.clear()
    program(torch.randn(3, 8), torch.randn(8, 8))
    lines = logged
    first = next(line for line in lines if "aten.mm.out" in line)
    assert first.endswith("# t2: float32[3, 8], t0: float32[3, 8], t1: float32[8, 8]")
    assert [name for name in ("softmax", "tanh") if any(name in line for line in lines)] == ["softmax"]


def test_the_first_bad_value_stops_the_program_at_the_users_line(fresh_dynamo):
    def fn(x, w):
        y = (x @ w).log()
        return (y @ w).nan_to_num()

    w, zero = torch.eye(2), torch.tensor([[1.0, 0.0]])
    with pytest.raises(
        FloatingPointError, match=r"1 of .* are NaN, the first at \[0, 1\], after .*: y = \(x @ w\).log"
    ):
        fuser.compile(fn, check_values="nan")(torch.tensor([[1.0, -1.0]]), w)
    with pytest.raises(FloatingPointError, match=r"are infinite, the first at \[0, 1\], after .*\.log\(\)"):
        fuser.compile(fn, check_values="finite")(zero, w)
    assert_close(fuser.compile(fn, check_values="finite")(zero + 1, w), fn(zero + 1, w))


def test_a_program_with_no_size_or_condition_from_data_can_be_captured_by_its_caller():
    device, x, w = FakeDevice(), torch.randn(5, 8), torch.randn(8, 8)
    executor = device.executor(executor_of(fuser.build(LAYER)).program)
    with device:
        replay, (result,) = device.capture(lambda: executor(x, w))
    x.normal_()
    device.call(replay)
    assert_close(result, layer(x, w))


def test_graphs_are_kept_for_a_few_sizes_and_a_result_is_never_overwritten(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    device, w = FakeDevice(), torch.nn.Parameter(torch.randn(8, 8), requires_grad=False)
    executor = device.executor(executor_of(fuser.build(LAYER, cuda_graphs=True)).program)
    batches = [torch.randn(rows, 8) for rows in (3, 3, 3, 6, 6, 3, 6)]
    assert_close([device.call(executor, x, w) for x in batches], [[layer(x, w)] for x in batches])
    assert (device.captures, device.launches) == (2, 4)
    assert all(entry.copies.keys() == {0} for entry in executor._run.entries.values())
    w.mul_(2)
    for x in (torch.randn(rows, 8) for rows in (6, 7, 8, 3)):
        assert_close(device.call(executor, x, w), [layer(x, w)])
    assert (len(executor._run.entries), device.captures) == (2, 2)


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


@pytest.mark.cuda
def test_streams_and_graphs_on_a_gpu():
    program, w = fuser.build(LAYER, cuda_graphs=True), torch.randn(8, 8, device="cuda")
    batches = [torch.randn(rows, 8, device="cuda") for rows in (3, 3, 3, 6, 6, 3, 6)]
    assert_close([program(x, w) for x in batches], [layer(x, w) for x in batches])


def test_a_bad_value_names_each_line_of_its_kernel(fresh_dynamo):
    def fn(x):
        y = x.log()
        return y + 1

    with pytest.raises(FloatingPointError, match=r"y = x.log\(\)\n +or .*return y \+ 1"):
        fuser.compile(fn, check_values="nan")(-torch.ones(2))


@pytest.mark.parametrize("cause", ["lazily conjugated", "a thin view", "could not be captured: it waits"])
def test_what_a_graph_would_get_wrong_runs_without_one(cause, fresh_dynamo, monkeypatch):
    def fn(x):
        return torch.view_as_complex(x[:, None].repeat(1, 2)).conj() if "conj" in cause else x * 2

    whole, device = torch.randn(64, 64), FakeDevice()
    columns = [whole[:, i] if "view" in cause else whole[i].clone() for i in (0, 4, 8)]
    (made,) = fuser.explain(fn, (columns[0],), dynamic=False, cuda_graphs=True).compilations
    executor = device.executor(made.program)
    if "captured" in cause:
        monkeypatch.setattr(device, "capture", mock.Mock(side_effect=RuntimeError("it waits")))
    with pytest.warns(UserWarning, match=f"without CUDA graphs, because .*{cause}"):
        assert_close([device.call(executor, x) for x in columns], [[fn(x)] for x in columns])


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_result_on_the_cpu_asks_for_huge_pages():
    result = fuser.build("graph(x: f32[1048576, 2]):\n y = exp(x)\n return y")(torch.zeros(1 << 20, 2))
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    middle = result.data_ptr() + result.nbytes // 2
    assert ["hg" in flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16)] == [True]
    assert result.eq(1).all()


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
