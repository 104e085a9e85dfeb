"""What the benchmarks' figures for a GPU rest on: the cost model, and variants that only large sizes choose."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
import torch

from fuser.targets.triton.chips import CHIPS

pytest.importorskip("triton")
sys.path.append(str(Path(__file__).parent))

import full_size
import meter
import ptxsim
import spec
from trial import Trial, cases

QUICK = ("add_layernorm fwd+bwd", "rotary fwd", "column_stats fwd")
WORKLOADS = spec.load()
# Sizes and a number of multiprocessors that between them lead to each schedule that `gpu` size does.
SCALED_DOWN = {
    "bias_gelu": [((1, 200, 8192), 132)],
    "swiglu": [((1, 8, 14336), 132)],
    "add_rmsnorm": [((1, 2200, 4096), 132)],
    "add_layernorm": [((3, 400, 1024), 132)],
    "masked_softmax": [((1, 2, 16, 2048), 132)],
    "cross_entropy": [((1, 3, 128256), 1), ((2, 2048, 8), 132)],
    "rotary": [((1, 20, 32, 8, 128), 132)],
    "qknorm_rotary": [((1, 530, 32, 8, 128), 132)],
    "embed_layernorm": [
        ((3, 400, 1024, 500, 512), 132),
        ((128, 4, 1024, 500, 512), 1),
        ((32, 400, 256, 500, 512), 132),
    ],
    "groupnorm_silu": [((1, 320, 64), 1), ((12, 320, 16), 2)],
    "batchnorm_add_relu": [((12, 16, 56), 132)],
    "transpose_add": [((2, 128, 256), 132)],
    "column_stats": [((1, 600, 512), 132)],
    "mse_loss": [((1, 16, 4096), 132)],
    "adamw": [((2048,), 132)],
    "clip_grad_norm": [((2048,), 132)],
}


@pytest.mark.parametrize(
    ("workload", "backward"),
    [
        pytest.param(w, backward, id=label, marks=[pytest.mark.slow] * (label not in QUICK))
        for label, w, backward in cases(WORKLOADS, False, False)
    ],
)
def test_the_cost_models_bytes_are_ptxsims(workload, backward):
    counted = meter.simulate(workload, backward, False, backend="fuser", options={"target": "triton"})
    modelled = full_size.costs(workload, backward, "sim")
    assert [each.grid for each in modelled] == [each["grid"][:2] for each in counted["kernels"]]
    assert sum(each.bytes for each in modelled) == pytest.approx(counted["bytes"], rel=0.05)


def schedules(costs):
    functions = (name for each in costs for name in re.findall(r"^def (fn_\w+)", each.code.source, re.MULTILINE))
    return {
        found[1]
        for name in functions
        if (found := re.fullmatch(r"fn_\w+?_[0-9a-f]{10}_(\w+?)_[0-9a-f]{8}", name)) and "_and_" not in found[1]
    }


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda each: each.name)
@torch.compiler.config.patch(force_disable_caches=True)  # The cache's key does not see the chip change.
def test_each_schedule_of_gpu_size_is_right_and_has_no_race(workload, monkeypatch):
    backward = workload.backward
    wanted, reached = schedules(full_size.costs(workload, backward, "gpu")), set()
    if not workload.dynamic:  # Its widths choose the schedules, so it keeps those and loses rows.
        const = spec.Maker.const
        monkeypatch.setattr(
            spec.Maker, "const", lambda m, n, *rest, **how: const(m, min(n, 20) if rest else n, *rest, **how)
        )
    for dims, multiprocessors in SCALED_DOWN[workload.name]:
        monkeypatch.setitem(CHIPS, "sm_90", dataclasses.replace(CHIPS["sm_90"], multiprocessors=multiprocessors))
        small = dataclasses.replace(workload, sim=(dims,))
        reached |= schedules(full_size.costs(small, backward, "sim"))
        torch.compiler.reset()
        fast = torch.compile(small.fn, backend="fuser", fullgraph=True, dynamic=False, options={"target": "sm_90"})
        with ptxsim.device(arch=90, races=True):
            trial = Trial(small, "sim", "cpu", torch.bfloat16, backward)
            trial.check(trial.results(fast))
    assert wanted
    assert wanted <= reached
