"""Collectives: their plans in one process, and their results on two Gloo ranks."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from performance.checkout import import_paths
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close

import fuser
from fuser.runtime.plan.checker import check_plan
from fuser.runtime.plan.planner import plan_program
from fuser.runtime.program.records import Call, Collective, Copy, Wait
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.support.conversions import to_plain

pytestmark = pytest.mark.skipif(not dist.is_available() or sys.platform != "linux", reason="needs Gloo on loopback")


@pytest.fixture
def group(fresh_dynamo, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_start_early_in_their_order_and_are_waited_for_late(group):
    def fn(x, w):
        unrelated = (x @ w) @ w
        total = collectives.all_reduce(x.sin(), "sum", group) * 2
        return unrelated, total, collectives.all_gather_tensor(w.cos(), 0, group) + 1

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    (compilation,) = fuser.explain(fn, (x, w), dynamic=False, products="library").compilations
    executor = Executor(compilation.program)
    assert_close(executor(x, w), [x @ w @ w, x.sin() * 2, w.cos() + 1])
    calls = [task.instruction for task in executor.plan.tasks if isinstance(task.instruction, Call)]
    assert [type(each) for each in calls] == [Collective, Collective, Call, Call, Wait, Wait]
    assert "all_reduce" in calls[0].op


def test_an_error_between_a_start_and_its_wait_leaves_nothing_in_flight(group):
    def fn(x, index):
        return collectives.all_reduce(x + 1, "sum", group) * 2, x[index]

    compiled, x = fuser.compile(fn, dynamic=False), torch.randn(4)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([9]))
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    assert_close(compiled(x, torch.tensor([1])), ((x + 1) * 2, x[1:2]))


def on_two_ranks(script):
    ours = {"PYTHONPATH": os.pathsep.join(import_paths()), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", script], env=os.environ | ours, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_ddp_fsdp_and_tensor_parallelism_train_to_eagers_loss(checkout):
    print(output := on_two_ranks(checkout / "examples/distributed.py"))
    rows = re.findall(r"(\w+): loss (\S+) -> (\S+), eager's \S+, (\d+) fused", output)
    assert [strategy for strategy, *_ in rows] == ["ddp", "fsdp", "tp"]
    assert all(float(last) < float(first) / 2 and int(groups) for _, first, last, groups in rows)


TWO_RANKS = """
import runpy, torch, torch.distributed as dist, fuser
from torch.distributed import _functional_collectives as collectives

dist.init_process_group("gloo")
group = dist.group.WORLD

def every_kind(x):
    return (
        collectives.all_reduce(x.sin(), "sum", group) + 1,
        collectives.all_gather_tensor(x.cos(), 1, group) + 1,
        collectives.reduce_scatter_tensor(x.exp(), "sum", 0, group) + 1,
        collectives.all_to_all_single(x * 2, None, None, group) + 1,
        collectives.broadcast(x * 3, 1, group) + 1,
    )

torch.manual_seed(dist.get_rank())
compiled = fuser.compile(every_kind, fullgraph=True)
for x in (torch.randn(4, 3), torch.randn(8, 5)):
    torch.testing.assert_close(compiled(x), every_kind(x))

example = runpy.run_path({example!r})
model = example["parallel_model"]("tp", example["init_device_mesh"]("cpu", (2,)), torch.compile(backend="fuser"))
x = torch.ones(16, example["WIDTH"], requires_grad=True)
model(x).sum().backward()
loss = model(x).sum()
with torch.profiler.profile() as trace:
    loss.backward()
if dist.get_rank() == 0:
    print(*(each.name for each in sorted(trace.events(), key=lambda each: each.time_range.start)))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_every_kind_is_right_and_a_tensor_parallel_backward_overlaps_them(checkout, tmp_path):
    (script := tmp_path / "ranks.py").write_text(TWO_RANKS.format(example=str(checkout / "examples/distributed.py")))
    print(*(trace := re.findall(r"(?:_c10d_functional|aten)::(all_reduce|wait_tensor|mm)\b", on_two_ranks(script))))
    assert trace.count("all_reduce") == 2
    assert len(re.findall("all_reduce (?:mm )+wait_tensor", " ".join(trace))) == 2


def test_a_copy_of_a_collectives_result_waits_for_its_end(group):
    def fn(x, host):
        host.copy_(collectives.all_reduce(x, "sum", group), non_blocking=True)

    with torch._subclasses.FakeTensorMode():
        args = torch.empty(8, device=(cuda := torch.device("cuda", 0))), torch.empty(8)
        (compilation,) = fuser.explain(fn, args, target="sm_90", dynamic=False).compilations
    check_plan(plan := plan_program(compilation.program, to_plain(cuda)))
    wait, copy = (next(task for task in plan.tasks if isinstance(task.instruction, kind)) for kind in (Wait, Copy))
    assert (copy.lane, copy.waits) == ("to host", (wait.number,))
