"""Time to first result in fresh processes, with empty and with filled compile caches."""

from __future__ import annotations

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checkout import use_checkout
from models import MODELS
from speed import cpu_ms, medians

# Every cache that a backend may use must follow one of these, or its cold run is not cold.
CACHES = "TMPDIR XDG_CACHE_HOME TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH FUSER_CACHE_DIR"


LIBRARIES = re.compile(r"(aten|mkl|mkldnn)::.*(mm|linear|matmul|convolution|attention)")


def compiled_by(backend: str, model: torch.nn.Module, opts: argparse.Namespace) -> Any:
    """`eager` is Dynamo alone."""
    how: dict[str, Any] = {"backend": backend, "fullgraph": True, "dynamic": None if opts.dynamic else False}
    if opts.frozen and backend != "eager":
        how["options"] = {"freeze" if backend == "fuser" else "freezing": True}
    if not opts.blocks:
        return torch.compile(model, **how)
    for layers in (each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
        for layer in layers:
            layer.compile(**how)
    return model


def outside_libraries(step: Callable[[], Any]) -> float:
    """The ms of a step that are not spent in products, convolutions or attention. It includes the profiler's own."""

    def inside(event: Any) -> float:
        return event.cpu_time_total if LIBRARIES.match(event.name) else sum(map(inside, event.cpu_children))

    with torch.profiler.profile() as profile:
        ms = cpu_ms(step)
    return ms - sum(inside(each) for each in profile.events() if each.cpu_parent is None) / 1e3


def child(name: str, mode: str, backend: str, is_warm: bool, opts: argparse.Namespace) -> dict[str, float]:
    """Seconds from `torch.compile` to the end of the first step. If warm, also ms per later step, beside eager's."""
    torch.manual_seed(0)
    train = mode == "training"
    with torch.device(opts.device):
        model, inputs = MODELS[name](opts.layers, opts.batch)
    model.train(train)
    twin = copy.deepcopy(model)  # Inductor's freezing, and compiling by blocks, change a model.
    for dim in range(1 + (inputs.dim() == 2)) if opts.dynamic else ():
        torch._dynamo.maybe_mark_dynamic(inputs, dim)

    def step(module: Any) -> torch.Tensor:
        module.zero_grad()
        with torch.set_grad_enabled(train):
            result = module(inputs).logits
            if train:
                (result * result).mean().backward()
        if opts.device == "cuda":
            torch.cuda.synchronize()
        return result.detach()

    def probe(module: Any) -> list[torch.Tensor]:
        result = step(module)
        return [result, torch.cat([p.grad.flatten() for p in module.parameters()])] if train else [result]

    expected = probe(twin)  # Also keeps library start-up out of the timing.
    start = time.perf_counter()
    step(compiled := compiled_by(backend, model, opts))
    row = {"first_s": time.perf_counter() - start}
    if backend == "eager":
        return row
    for what, got, want in zip(("output", "gradient"), probe(compiled), expected):
        error = ((got - want).norm() / want.norm()).item()
        if not error < {"output": 1e-2, "gradient": 1e-1}[what]:
            raise AssertionError(f"{what} differs from eager's by {error:.2g} of its norm")
    if is_warm:
        row |= medians({"step_ms": partial(step, compiled), "eager_ms": partial(step, twin)}, cpu_ms, opts.steps)
        row["outside_ms"] = min(outside_libraries(partial(step, compiled)) for _ in range(2))
    return row


def cold_and_warm(name: str, mode: str, backend: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", name, mode, backend]
    runs = []
    with tempfile.TemporaryDirectory() as root:
        caches = {variable: tempfile.mkdtemp(dir=root) for variable in CACHES.split()}
        env = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
        for state in ["cold", "warm"][: 1 + (backend != "eager")]:  # Dynamo keeps nothing.
            done = subprocess.run([*command, state], env=env, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "Error" in line]
                return {"failed": errors[-1][:200] if errors else f"exit status {done.returncode}"}
            runs.append(json.loads(done.stdout.splitlines()[-1]))
    return {"cold_s": runs[0]["first_s"], "warm_s": runs[-1].pop("first_s"), **runs[-1]}


def main() -> int:
    def commas(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backends", type=commas, default="eager,inductor,fuser")
    parser.add_argument("--models", type=commas, default=",".join(MODELS))
    parser.add_argument("--modes", type=commas, default="inference,training")
    parser.add_argument("--layers", type=int, metavar="N", help="ResNet: at most N blocks a stage")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--dynamic", action="store_true", help="a symbolic batch and length")
    parser.add_argument("--frozen", action="store_true", help="each backend takes the weights for constants")
    parser.add_argument("--blocks", action="store_true", help="compile each layer by itself")
    parser.add_argument("--json", type=Path, metavar="OUT")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    opts = parser.parse_args()
    use_checkout()
    if unknown := {*opts.models} - {*MODELS} | {*opts.modes} - {"inference", "training"}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if opts.child:
        print(json.dumps(child(*opts.child[:3], opts.child[3] == "warm", opts)))
        return 0

    setup = f"torch {torch.__version__}, {opts.device}, float32, layers={opts.layers or 'all'}"
    print(f"{setup}, batch={opts.batch}\n{'':32}   cold s   warm s  step ms eager ms  outside")
    rows: dict[str, dict[str, Any]] = {}
    for name in opts.models:
        for mode in opts.modes:
            for backend in opts.backends:
                row = rows[label := f"{name} {mode} {backend}"] = cold_and_warm(name, mode, backend)
                if "failed" in row:
                    print(f"{label:32}FAILED {row['failed']}", flush=True)
                else:
                    print(f"{label:32}", *(f"{v:9.1f}" for v in row.values()), sep="", flush=True)
                if opts.json:
                    opts.json.write_text(json.dumps({"setup": setup, "rows": rows}))
    return any("failed" in row for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
