"""`fuser.export` beside AOTInductor, on the CPU: the time to build, to load and to run, and the file's size."""

from __future__ import annotations

import argparse
import json
import os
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
from speed import cpu_ms, keep_freed_memory, medians
from startup import CACHES

EXTENSIONS = {"fuser": "fuser", "aoti": "pt2"}
TOKENS, IMAGES = ((1, 16), (1, 128), (4, 101)), ((1, 3, 224, 224), (5, 3, 224, 224))


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def model_of(name: str, layers: int | None) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model, example = MODELS[name](layers, 2)
    return Logits(model).eval(), example


def build(side: str, path: str, name: str, layers: int | None) -> dict[str, float]:
    """From the module to the file. Both sides begin with `torch.export`, whose share is timed too."""
    model, example = model_of(name, layers)
    shapes = {0: torch.export.Dim("batch", min=1, max=64)}
    if not example.is_floating_point():
        shapes[1] = torch.export.Dim("length", min=1, max=512)
    processor, start = sum(os.times()[:4]), time.perf_counter()
    with torch.no_grad():
        exported = torch.export.export(model, (example,), dynamic_shapes=[shapes])
        traced = time.perf_counter()
        if side == "fuser":
            import fuser

            fuser.export(exported, targets=["cpu"]).save(path)
        else:
            from torch._inductor import aoti_compile_and_package

            aoti_compile_and_package(exported, package_path=path)
    seconds = {"build_s": time.perf_counter() - start, "of_which_export_s": traced - start}
    return seconds | {"build_cpu_s": sum(os.times()[:4]) - processor}


def load(side: str, path: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if side == "fuser":
        import fuser

        return fuser.load(path)
    from torch._inductor import aoti_load_package

    return aoti_load_package(path)


def child(step: str, side: str, path: str, name: str, layers: int | None) -> dict[str, float]:
    if step == "build":
        return build(side, path, name, layers)
    return {"load_s": cpu_ms(partial(load, side, path)) / 1e3}


def in_a_fresh_process(*words: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as root:
        env = os.environ | {variable: tempfile.mkdtemp(dir=root) for variable in CACHES.split()}
        command = [sys.executable, __file__, *sys.argv[1:], "--child", *map(str, words)]
        return json.loads(subprocess.check_output(command, env=env, text=True).splitlines()[-1])


def time_calls(name: str, paths: dict[str, Path], opts: argparse.Namespace) -> None:
    model, example = model_of(name, opts.layers)
    programs = {"eager": model} | {side: load(side, str(path)) for side, path in paths.items()}
    for shape in IMAGES if example.is_floating_point() else TOKENS:
        x = torch.randn(shape) if example.is_floating_point() else torch.randint(1000, shape)
        want = model(x)
        for side, program in programs.items():
            if not (error := ((program(x) - want).norm() / want.norm()).item()) < 1e-4:
                raise AssertionError(f"{side} differs from eager on {name} {shape} by {error:.2g} of its norm")
        times = medians({side: partial(program, x) for side, program in programs.items()}, cpu_ms, opts.repeats)
        print(f"{name} {shape}:", *(f"{side} {ms:.1f} ms" for side, ms in times.items()), sep="  ", flush=True)


def main() -> None:
    def commas(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=commas, default="gpt2,bert,resnet50")
    parser.add_argument("--sides", type=commas, default="fuser,aoti")
    parser.add_argument("--steps", type=commas, default="build,load,run", help="without build, --folder has the files")
    parser.add_argument("--folder", type=Path, help="keep the files here")
    parser.add_argument("--layers", type=int, metavar="N", help="ResNet: at most N blocks a stage")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    opts = parser.parse_args()
    use_checkout()
    if opts.child:
        print(json.dumps(child(*opts.child, opts.layers)))
        return

    print(f"torch {torch.__version__}, float32, {torch.get_num_threads()} threads, layers={opts.layers or 'all'}")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for name in opts.models:
            paths = {side: Path(opts.folder or temporary, f"{name}.{EXTENSIONS[side]}") for side in opts.sides}
            for side, path in paths.items():
                row: dict[str, float] = {}
                for step in (each for each in ("build", "load") if each in opts.steps):
                    row |= in_a_fresh_process(step, side, path, name)
                row["file_mb"] = path.stat().st_size / 1e6
                print(f"{name} {side}:", *(f"{key} {value:.2f}" for key, value in row.items()), sep="  ", flush=True)
            if "run" in opts.steps:
                time_calls(name, paths, opts)


if __name__ == "__main__":
    main()
