"""Check each backend against eager, then time the backends in turn in one process."""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import spec
import torch
from checkout import is_on_the_mock, use_checkout
from trial import DTYPES, Trial, cases, describe, step

Timer = Callable[[Callable[[], Any]], float]
Row = dict[str, Any]
SETTINGS: dict[str, dict[str, Any]] = {  # of `torch.compile`, for the names that are not simply a backend's
    "static": {"backend": "fuser", "dynamic": False},  # compiled for the second size alone
    "generated": {"backend": "fuser", "options": {"products": "generated"}},
    "max-autotune": {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"},
}
PAIRS = [
    ("eager", "inductor"),
    ("inductor", "fuser"),
    ("fuser", "static"),
    ("max-autotune", "fuser"),
    ("eager", "generated"),
]


def cpu_ms(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def cuda_ms(flush: torch.Tensor, run: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.sum()  # A read leaves no dirty lines in L2 for `run` to write back.
    torch.cuda._sleep(10_000_000)  # About 5 ms, in which the host queues all of `run`.
    start.record()
    run()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def keep_freed_memory() -> None:
    """Stop glibc returning memory to the system, or page faults would swamp the kernels."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def medians(runs: dict[str, Callable[[], Any]], timer: Timer, repeats: int) -> dict[str, float]:
    """Median ms of each run. The order rotates, and the first two rounds are dropped."""
    names = list(runs)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(repeats + 2):
        for i in range(len(names)):
            name = names[(round_ + i) % len(names)]
            samples[name].append(timer(runs[name]))
    return {name: statistics.median(times[2:]) for name, times in samples.items()}


def copy_gbps(device: str, timer: Timer) -> float:
    source = torch.ones(2**28 if device == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    ms = medians({"copy": partial(target.copy_, source)}, timer, 10)["copy"]
    return 2 * source.nbytes / ms / 1e6


def measure(w: spec.Workload, backward: bool, timer: Timer, opts: argparse.Namespace) -> Row:
    """With --dynamic: compile at the first size, check at both, time at the second."""
    torch.compiler.reset()
    dtype, size = DTYPES[opts.dtype], "gpu" if opts.device == "cuda" else "cpu"
    sizes = [size, size + "2"] if opts.dynamic else [size]
    fns: dict[str, Callable[..., Any]] = {"eager": w.fn} if "eager" in opts.backends else {}
    failed: dict[str, str] = {}
    for size in sizes:
        trial = Trial(w, size, opts.device, dtype, backward, has_references=not opts.build_only)
        for name in opts.backends:
            if name in failed or (name == "static" and size != sizes[-1]) or (name == "eager" and opts.build_only):
                continue
            try:
                if name not in fns:
                    how: dict[str, Any] = {"backend": name, "dynamic": opts.dynamic} | SETTINGS.get(name, {})
                    fns[name] = torch.compile(w.fn, fullgraph=True, **how)
                if opts.build_only:
                    step(fns[name], trial.args, trial.seeds)
                else:
                    trial.check(trial.results(fns[name]))
            except Exception as error:
                failed[name] = describe(error)
    if opts.build_only:
        return {"ms": {}, "failed": failed}
    args = trial.fresh_args()
    runs = {n: partial(step, fn, args, trial.seeds) for n, fn in fns.items() if n not in failed}
    return {
        "ms": medians(runs, timer, opts.repeats),
        "failed": failed,
        "compulsory_bytes": w.compulsory_bytes(size, dtype, backward),
    }


def ratio(row: Row, slow: str, fast: str) -> float | None:
    ms = row["ms"]
    return ms[slow] / ms[fast] if slow in ms and fast in ms else None


def show(label: str, row: Row, backends: list[str], pairs: list[tuple[str, str]], copy: float) -> None:
    line = f"{label:28}"
    for name in backends:
        if name in row["ms"]:
            gbps = row["compulsory_bytes"] / row["ms"][name] / 1e6
            line += f"{row['ms'][name]:16.3f}{gbps:6.0f}{gbps / copy:6.0%}"
        else:
            line += f"{'FAILED' if name in row['failed'] else '-':>28}"
    for pair in pairs:
        line += f"{r:20.2f}" if (r := ratio(row, *pair)) else f"{'-':>20}"
    print(line, *(f"    {name}: {why}" for name, why in row["failed"].items()), sep="\n", flush=True)


def save(path: Path, figures: dict[str, Any]) -> None:
    """Replace the file in one step, so that a run cut short leaves its finished rows readable."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(figures))
    draft.replace(path)


def add_row_options(parser: argparse.ArgumentParser) -> None:
    """Those through which `gpu.py` drives a benchmark."""
    parser.add_argument("--backends", type=lambda s: s.split(","), default="eager,inductor,fuser")
    parser.add_argument("--rows", type=lambda s: s.split(","), help="only the rows with these labels")
    parser.add_argument("--build-only", action="store_true", help="fill the compilers' caches, and time nothing")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--json", type=Path, metavar="OUT")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    add_row_options(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on cpu, else bfloat16")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--forward", action="store_true", help="only the fwd rows")
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--workloads", type=Path, default=spec.DEFAULT_FILE, metavar="FILE")
    opts = parser.parse_args()
    use_checkout()
    torch.backends.cudnn.enabled = not is_on_the_mock()
    cuda = opts.device == "cuda"
    opts.dtype = opts.dtype or ("bfloat16" if cuda else "float32")
    todo = list(cases(spec.load(opts.workloads, opts.k), opts.dynamic, opts.forward))
    todo = [each for label in opts.rows for each in todo if each[0] == label] if opts.rows else todo
    if not todo:
        parser.error("no workload matches")

    keep_freed_memory()
    timer: Timer = partial(cuda_ms, torch.zeros(2**26, device="cuda")) if cuda else cpu_ms
    copy = math.nan if opts.build_only else copy_gbps(opts.device, timer)
    machine = torch.cuda.get_device_name() if cuda else f"cpu, {torch.get_num_threads()} threads"
    setup = f"torch {torch.__version__}, {machine}, {opts.dtype}, dynamic={opts.dynamic}"
    pairs = [pair for pair in PAIRS if {*pair} <= {*opts.backends}]
    print(f"{setup}; a copy runs at {copy:.0f} GB/s")
    header = [f"{name + ' ms':>16}{'GB/s':>6}{'copy':>6}" for name in opts.backends]
    print(" " * 28, *header, *(f"{'/'.join(pair):>20}" for pair in pairs), sep="")
    rows: dict[str, Row] = {}
    for label, w, backward in todo:
        rows[label] = measure(w, backward, timer, opts)
        torch.cuda.empty_cache()  # Other processes may be building on the same device.
        show(label, rows[label], opts.backends, pairs, copy)
        if opts.json:
            save(opts.json, {"setup": setup, "copy_gbps": copy, "rows": rows})
    for slow, fast in pairs:
        ratios = [r for row in rows.values() if (r := ratio(row, slow, fast))]
        mean = f"{statistics.geometric_mean(ratios):.3f}x" if ratios else "none"
        print(f"geomean speed-up of {fast} over {slow}: {mean} ({len(ratios)} of {len(rows)} rows)")
    return any(row["failed"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
