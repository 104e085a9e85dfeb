"""Time to first result in fresh processes, with empty and with filled compile caches."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from checkout import use_checkout
from models import MODELS

# Every cache that a backend may use must follow one of these, or its cold run is not cold.
CACHES = "TMPDIR XDG_CACHE_HOME TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH FUSER_CACHE_DIR"


def child(name: str, mode: str, backend: str, opts: argparse.Namespace) -> dict[str, float]:
    """Seconds from `torch.compile` to the end of the first step, and ms per later step."""
    torch.manual_seed(0)
    train = mode == "training"
    with torch.device(opts.device):
        model, inputs = MODELS[name](opts.layers, opts.batch)
    model.train(train)

    def step(module: Any) -> torch.Tensor:
        model.zero_grad()
        with torch.set_grad_enabled(train):
            result = module(inputs)
            result = result if isinstance(result, torch.Tensor) else result.logits
            if train:
                (result * result).mean().backward()
        if opts.device == "cuda":
            torch.cuda.synchronize()
        return result.detach()

    def probe(result: torch.Tensor) -> list[torch.Tensor]:
        grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return [result, torch.cat(grads)] if train else [result]

    expected = probe(step(model))  # Also keeps library start-up out of the timing.
    start = time.perf_counter()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    result = step(compiled)
    first = time.perf_counter() - start
    for what, got, want in zip(("output", "gradient"), probe(result), expected):
        error = ((got - want).norm() / want.norm()).item()
        if not error < {"output": 1e-2, "gradient": 1e-1}[what]:
            raise AssertionError(f"{what} differs from eager's by {error:.2g} of its norm")
    times = []
    for _ in range(opts.steps):
        start = time.perf_counter()
        step(compiled)
        times.append(time.perf_counter() - start)
    return {"first_s": first, "step_ms": 1e3 * statistics.median(times)}


def cold_and_warm(name: str, mode: str, backend: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", name, mode, backend]
    runs = []
    with tempfile.TemporaryDirectory() as root:
        caches = {variable: tempfile.mkdtemp(dir=root) for variable in CACHES.split()}
        env = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
        for _ in range(2):
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "Error" in line]
                return {"failed": errors[-1][:200] if errors else f"exit status {done.returncode}"}
            runs.append(json.loads(done.stdout.splitlines()[-1]))
    cold, warm = runs
    return {"cold_s": cold["first_s"], "warm_s": warm["first_s"], "step_ms": warm["step_ms"]}


def main() -> int:
    def commas(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backends", type=commas, default="aot_eager,inductor,fuser")
    parser.add_argument("--models", type=commas, default=",".join(MODELS))
    parser.add_argument("--modes", type=commas, default="inference,training")
    parser.add_argument("--layers", type=int, metavar="N", help="ResNet: at most N blocks a stage")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="OUT")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    opts = parser.parse_args()
    use_checkout()
    if unknown := {*opts.models} - {*MODELS} | {*opts.modes} - {"inference", "training"}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if opts.child:
        print(json.dumps(child(*opts.child, opts)))
        return 0

    setup = f"torch {torch.__version__}, {opts.device}, float32, layers={opts.layers or 'all'}"
    print(f"{setup}, batch={opts.batch}\n{'':32}{'cold s':>9}{'warm s':>9}{'step ms':>9}")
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
