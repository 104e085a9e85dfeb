"""Time plainly written attention beside the kernels that were written for it, and measure how its memory grows.

The peers are `scaled_dot_product_attention` ("sdpa": PyTorch's own kernel on a CPU, FlashAttention on a GPU), and
`flex_attention` with a block mask, compiled by Inductor ("flex"). On a CPU the latter has no backward.
"""

from __future__ import annotations

import argparse
import ctypes
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from attention import ATTENTION, attend, distances, heads
from checkout import use_checkout
from spec import Workload
from speed import Row, Timer, add_row_options, cpu_ms, cuda_ms, keep_freed_memory, medians, ratio, save
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from trial import DTYPES, Trial, describe, step

WINDOW = 128
LENGTHS = (1024, 10240)  # at which memory is measured
PEERS = ("sdpa", "flex")


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q @ k.mT * 0.125, v)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend((q @ k.mT * 0.125).masked_fill(distances(q, k) < 0, -torch.inf), v)


def window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    behind = distances(q, k)
    return attend((q @ k.mT * 0.125).masked_fill((behind < 0) | (behind >= WINDOW), -torch.inf), v)


class Case(NamedTuple):
    written: Callable[..., Tensor]
    is_causal: bool | None  # for sdpa; None if it has no flag for this mask
    shows: Callable[..., Tensor] | None  # for flex


CASES = [
    Case(plain, False, None),
    Case(causal, True, lambda batch, head, query, key: query >= key),
    Case(window, None, lambda batch, head, query, key: (query >= key) & (query - key < WINDOW)),
]


def sdpa(is_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=0.125)


def contenders(case: Case, length: int, backward: bool, device: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each name comes with a function that makes its attention."""

    def flex() -> Callable[..., Any]:
        mask = case.shows and create_block_mask(case.shows, None, None, length, length, device=device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, scale=0.125)

    yield "fuser", lambda: torch.compile(case.written, backend="fuser", fullgraph=True, dynamic=False)
    if (is_causal := case.is_causal) is not None:
        yield "sdpa", lambda: partial(sdpa, is_causal)
    if device == "cuda" or (case.is_causal is None and not backward):
        yield "flex", flex


def measure(case: Case, backward: bool, timer: Timer, opts: argparse.Namespace) -> Row:
    torch.compiler.reset()
    workload, size = Workload(case.written, heads, **ATTENTION), "gpu" if opts.device == "cuda" else "cpu"
    trial = Trial(workload, size, opts.device, DTYPES[opts.dtype], backward, has_references=not opts.build_only)
    runs, failed = {}, {}
    for name, make in contenders(case, trial.args[0].shape[-2], backward, opts.device):
        if name not in opts.backends:
            continue
        try:
            results = trial.results(function := make())
            if not opts.build_only:
                trial.check(results)
                runs[name] = partial(step, function, trial.fresh_args(), trial.seeds)
        except Exception as error:
            failed[name] = describe(error)
    return {"ms": medians(runs, timer, opts.repeats), "failed": failed}


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) << 10


def peak_bytes(run: Callable[[], Any], device: str) -> int:
    """Above what is in use before. On a CPU it is the whole process's, so that kernels' scratch memory counts."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes("VmHWM") - before


def memory(opts: argparse.Namespace) -> dict[int, int]:
    """The peak of a causal step with backward, at each length."""
    peaks = {}
    for length in LENGTHS:
        torch.compiler.reset()
        make = partial(torch.randn, 1, 8, length, 64, device=opts.device, dtype=DTYPES[opts.dtype])
        compiled = torch.compile(causal, backend="fuser", fullgraph=True, dynamic=False)
        run = partial(step, compiled, tuple(make(requires_grad=True) for _ in range(3)), [make()])
        run()
        peaks[length] = peak_bytes(run, opts.device)
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on cpu, else bfloat16")
    add_row_options(parser)
    parser.set_defaults(backends=["fuser", *PEERS])
    opts = parser.parse_args()
    use_checkout()
    cuda = opts.device == "cuda"
    opts.dtype = opts.dtype or ("bfloat16" if cuda else "float32")
    machine = torch.cuda.get_device_name() if cuda else f"cpu, {torch.get_num_threads()} threads"
    figures: dict[str, Any] = {"setup": f"torch {torch.__version__}, {machine}, {opts.dtype}", "rows": {}}
    print(figures["setup"])

    if (not opts.rows or "memory" in opts.rows) and (cuda or sys.platform == "linux"):
        figures["peak_bytes"] = memory(opts)
        for length, peak in figures["peak_bytes"].items():
            print(
                f"length {length}, with backward: a peak of {peak / 2**20:.1f} MiB, {peak / length:.0f} bytes a token"
            )
    keep_freed_memory()
    timer: Timer = partial(cuda_ms, torch.zeros(2**26, device="cuda")) if cuda else cpu_ms
    print(" " * 16, *(f"{name + ' ms':>12}" for name in opts.backends), *(f"{name + '/fuser':>12}" for name in PEERS))
    for case, backward in ((case, backward) for case in CASES for backward in (False, True)):
        label = f"{case.written.__name__} {'fwd+bwd' if backward else 'fwd'}"
        if opts.rows and label not in opts.rows:
            continue
        row = figures["rows"][label] = measure(case, backward, timer, opts)
        cells = [*map(row["ms"].get, opts.backends), *(ratio(row, name, "fuser") for name in PEERS)]
        print(f"{label:16}", *(f"{cell:12.2f}" if cell else f"{'-':>12}" for cell in cells), flush=True)
        for name, why in row["failed"].items():
            print(f"    {name}: {why}")
        if opts.json:
            save(opts.json, figures)
    if opts.json:
        save(opts.json, figures)
    return any(row["failed"] for row in figures["rows"].values())


if __name__ == "__main__":
    sys.exit(main())
