"""Record the launches and bytes of Inductor's H100 code. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import h100
import spec
import torch
import triton
from checkout import use_checkout
from count import count
from meter import DTYPE, AtenMeter, Launch, simulate, summary
from trial import cases, describe, remake, step

METHOD = (
    "Default Inductor on fake cuda:0 bfloat16 tensors with an H100's properties (sm_90, 132 SMs). "
    "gpu: launches intercepted and bytes counted from kernel source and arguments; nothing runs. "
    "sim: the first candidate config of each kernel run under ptxsim and checked against eager. "
    "dynamic: dynamic=True, compiled at the first set of sizes and metered at the second."
)


class Recorder:
    def __init__(self, dump: Path | None) -> None:
        self.dump, self.label = dump, ""
        self.counted: list[Launch] | None = None  # None while kernels really run
        h100.pose(self.on_launch)

    def on_launch(self, kernel: Any, args: tuple[Any, ...]) -> None:
        if self.dump:
            (self.dump / self.label).mkdir(parents=True, exist_ok=True)
            (self.dump / self.label / f"{kernel.fn.__name__}.py").write_text(kernel.fn.src)
        if self.counted is None:
            h100.execute(kernel, args)
        else:
            self.counted.append(count(kernel, args))

    def run(self, w: spec.Workload, backward: bool, dynamic: bool, size: str) -> dict[str, Any]:
        self.counted = None
        if size == "sim":
            return simulate(w, backward, dynamic, backend="inductor")
        torch.compiler.reset()
        fn = torch.compile(w.fn, backend="inductor", fullgraph=True, dynamic=dynamic)
        for each in [size, size + "2"] if dynamic else [size]:
            shapes = w.build(each, "meta", DTYPE, backward)
            seeds = [untouched(t) for t in step(w.fn, shapes, [])] if backward else []
            args, self.counted = remake(shapes, untouched), []
            with AtenMeter(self.counted):
                step(fn, args, seeds)
        return summary(self.counted, w.compulsory_bytes(each, DTYPE, backward))


def untouched(t: torch.Tensor) -> torch.Tensor:
    """Address space only: pages that are never written cost no memory. Indices, which ATen ops read, are 0."""
    return (torch.zeros_like if t.dtype == torch.int64 else torch.empty_like)(t, device="cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="JSON file; rows already in it are kept or replaced")
    parser.add_argument("--sizes", nargs="+", choices=["gpu", "sim"], default=["gpu", "sim"])
    parser.add_argument("--shapes", nargs="+", choices=["static", "dynamic"])
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--workloads", type=Path, default=spec.DEFAULT_FILE, metavar="FILE")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the kernels' source here")
    opts = parser.parse_args()
    use_checkout()

    recorder = Recorder(opts.dump)
    rows = json.loads(opts.out.read_text())["rows"] if opts.out.exists() else {}
    head = {"torch": torch.__version__, "triton": triton.__version__, "method": METHOD}
    for size in opts.sizes:
        for shapes in opts.shapes or ["static", "dynamic"]:
            dynamic = shapes == "dynamic"
            for label, w, backward in cases(spec.load(opts.workloads, opts.k), dynamic):
                key = f"{label} {size} {shapes}"
                recorder.label = key.replace(" ", "_")
                try:
                    row = recorder.run(w, backward, dynamic, size)
                    over = row["bytes"] / row["compulsory_bytes"]
                    note = f"{row['launches']:3} launches {over:.2f}x"
                except Exception as error:
                    row = {"failed": (note := describe(error))}
                rows[key] = {"dims": w.dims(size + "2" * dynamic)} | row
                print(f"{key:44}{note}", flush=True)
                lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
                opts.out.write_text(f'{json.dumps(head)[:-1]}, "rows": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
