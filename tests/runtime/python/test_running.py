"""A whole program at work: on many threads, for many calls, with a log, and under capture."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fake_device import FakeDevice
from torch.testing import assert_close

import fuser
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
    program = fuser.build(LAYER, log=True, products="library")
    assert f"a new program\n{program}" in logged
    assert "call aten.mm.out(t0, t1, out=t2)  # frees t0" in str(program)
    assert "else, with [t2, n0]:" in str(program)
    logged.clear()
    program(torch.randn(3, 8), torch.randn(8, 8))
    lines = logged
    first = next(line for line in lines if "aten.mm.out" in line)
    assert first.endswith("# t2: float32[3, 8], t0: float32[3, 8], t1: float32[8, 8]")
    assert [name for name in ("softmax", "tanh") if any(name in line for line in lines)] == ["softmax"]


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
    executor = device.executor(executor_of(fuser.build(LAYER, cuda_graphs=True, products="library")).program)
    batches = [torch.randn(rows, 8) for rows in (3, 3, 3, 6, 6, 3, 6)]
    assert_close([device.call(executor, x, w) for x in batches], [[layer(x, w)] for x in batches])
    assert (device.captures, device.launches) == (2, 4)
    assert all(entry.copies.keys() == {0} for entry in executor._run.entries.values())
    w.mul_(2)
    for x in (torch.randn(rows, 8) for rows in (6, 7, 8, 3)):
        assert_close(device.call(executor, x, w), [layer(x, w)])
    assert (len(executor._run.entries), device.captures) == (2, 2)


@pytest.mark.cuda
def test_streams_and_graphs_on_a_gpu():
    program, w = fuser.build(LAYER, cuda_graphs=True), torch.randn(8, 8, device="cuda")
    batches = [torch.randn(rows, 8, device="cuda") for rows in (3, 3, 3, 6, 6, 3, 6)]
    assert_close([program(x, w) for x in batches], [layer(x, w) for x in batches])
