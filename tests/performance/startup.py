"""Time to first result in fresh processes, with empty and with filled compile caches."""

from __future__ import annotations

import argparse
import copy
import itertools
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
from models import MODELS, padded, step

# Every cache that a backend may use must follow one of these, or its cold run is not cold.
CACHES = "TMPDIR XDG_CACHE_HOME TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH FUSER_CACHE_DIR"


def add_ways(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, metavar="N", help="ResNet: at most N blocks a stage")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--dynamic", action="store_true", help="a symbolic batch and length")
    parser.add_argument("--padded", action="store_true", help="masked batches of three lengths, with no hint of that")
    parser.add_argument("--frozen", action="store_true", help="each backend takes the weights for constants")
    parser.add_argument("--blocks", action="store_true", help="compile each layer by itself")
    parser.add_argument("--cuda-graphs", action="store_true")


def compiled_by(backend: str, model: Any, opts: argparse.Namespace) -> Any:
    """`eager` is Dynamo alone."""
    names = {"fuser": ("freeze", "cuda_graphs"), "inductor": ("freezing", "triton.cudagraphs")}.get(backend, ())
    options = {name: True for name, is_on in zip(names, (opts.frozen, opts.cuda_graphs)) if is_on}
    dynamic = None if opts.dynamic or opts.padded else False
    how: dict[str, Any] = {"backend": backend, "fullgraph": True, "dynamic": dynamic, "options": options or None}
    if not opts.blocks:
        return torch.compile(model, **how)
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for layer in itertools.chain(*stacks):
        layer.compile(**how)
    return model


def dynamos_seconds() -> float:
    """Those in which it has traced and built guards, by its own clock."""
    spent = torch._dynamo.utils.compilation_time_metrics
    return sum(spent["_compile.compile_inner"]) - sum(spent["OutputGraph.call_user_compiler"])


def child(name: str, mode: str, backend: str, opts: argparse.Namespace) -> dict[str, float]:
    """Seconds from `torch.compile` to the end of the first step, and those that are neither Dynamo's nor a step's."""
    torch.manual_seed(0)
    train = mode == "training"
    with torch.device(opts.device):
        model, inputs = MODELS[name](opts.layers, opts.batch)
    twin = copy.deepcopy(model.train(train))  # Inductor's freezing, and compiling by blocks, change a model.
    for dim in range(1 + (inputs.dim() == 2)) if opts.dynamic else ():
        torch._dynamo.maybe_mark_dynamic(inputs, dim)
    batches = padded(inputs) if opts.padded else [(inputs, {})]

    def steps(module: Any) -> torch.Tensor:
        return [step(module, given, train, **more) for given, more in batches][-1]

    def gradients(module: torch.nn.Module) -> list[torch.Tensor]:
        return [torch.cat([each.grad.flatten() for each in module.parameters()])] if train else []

    expected = [steps(twin), *gradients(twin)]  # Also keeps library start-up out of the timing.
    start = time.perf_counter()
    if backend.startswith("sm_"):  # It builds every kernel, and runs the forward pass in eager.
        import fuser

        with torch.set_grad_enabled(train):
            fuser.explain(model, (inputs,), dynamic=None if opts.dynamic else False, target=backend)
        return {"first_s": (seconds := time.perf_counter() - start), "own_s": seconds - dynamos_seconds()}
    steps(compiled := compiled_by(backend, model, opts))
    first = time.perf_counter()
    result, second = steps(compiled), time.perf_counter()
    for (what, most), got, want in zip(
        {"output": 1e-2, "gradient": 1e-1}.items(), [result, *gradients(model)], expected
    ):
        if not (error := ((got - want).norm() / want.norm()).item()) < most:
            raise AssertionError(f"{what} differs from eager's by {error:.2g} of its norm")
    return {"first_s": first - start, "own_s": first - start - (second - first) - dynamos_seconds()}


def cold_and_warm(name: str, mode: str, backend: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--child", name, mode, backend]
    runs = []
    with tempfile.TemporaryDirectory() as root:
        caches = {variable: tempfile.mkdtemp(dir=root) for variable in CACHES.split()}
        env = os.environ | caches | {"HF_HUB_OFFLINE": "1"}
        for _ in range(1 + (backend in ("inductor", "fuser") and "--cold" not in sys.argv)):
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "Error" in line]
                return {"failed": errors[-1][:200] if errors else f"exit status {done.returncode}"}
            runs.append(json.loads(done.stdout.splitlines()[-1]))
    return {"cold_s": runs[0]["first_s"], "own_s": runs[0]["own_s"]} | (
        {"warm_s": runs[1]["first_s"]} if runs[1:] else {}
    )


def main() -> int:
    def commas(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", type=commas, default="eager,inductor,fuser,sm_90")
    parser.add_argument("--models", type=commas, default=",".join(MODELS))
    parser.add_argument("--modes", type=commas, default="inference,training")
    parser.add_argument("--cold", action="store_true", help="leave out the runs with filled caches")
    add_ways(parser)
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
    print(f"{setup}, batch={opts.batch}\n{'':32}   cold s  its own   warm s")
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
    for what, other, theirs in (("cold_s", "inductor", "cold_s"), ("warm_s", "eager", "cold_s")):
        pairs = [(row, rows.get(label.replace("fuser", other), {})) for label, row in rows.items() if "fuser" in label]
        if ratios := [ours[what] / row[theirs] for ours, row in pairs if what in ours and theirs in row]:
            print(
                f"fuser's {what[:4]} start over {other}'s, by geometric mean: {statistics.geometric_mean(ratios):.2f}"
            )
    return any("failed" in row for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
