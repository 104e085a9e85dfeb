"""Time matrix products of many shapes on the CPU, beside MKL and oneDNN, as shares of what the processor can do."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from checkout import use_checkout
from speed import keep_freed_memory

use_checkout()

import fuser  # noqa: E402
from fuser.runtime.program.code import Code, Parameter  # noqa: E402
from fuser.runtime.toolchain import Toolchain, c_compiler  # noqa: E402
from fuser.targets.c.microkernels import microkernels  # noqa: E402
from fuser.targets.c.printer import header  # noqa: E402

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
SHAPES = {  # rows, depth, columns
    "large": [(1024, 1024, 1024), (2048, 2048, 2048), (512, 768, 3072), (512, 3072, 768), (4096, 512, 512)],
    "medium": [(16, 2048, 2048), (32, 2048, 2048), (64, 1024, 4096), (128, 576, 1536), (256, 768, 768)],
    "odd": [(150, 1536, 576), (77, 1001, 1003), (1000, 999, 1001), (333, 4097, 130), (2001, 65, 515)],
    "few": [(1, 4096, 4096), (2, 2048, 5632), (4, 4096, 4096), (8, 4096, 4096), (8, 1536, 1536), (7, 2049, 3001)],
}
# How the weight lies in memory: as a linear layer's, or as its input's gradient sees it. In the last, which is the
# weight's own gradient, the left operand is transposed instead.
LAYOUTS = ("x@w.T", "x@w", "x.T@w")
ONLY_AVX2 = {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}

# Both follow the microkernels' source, and so use the widest vectors and the multiply-add that a product would.
LIMITS = """
static volatile word kept;

static int multiply_tasks(fz_scratch *scratch, const void *steps, int64_t begin, int64_t end) {
    vector sums[12], words = kept + (vector){0};
    const word factor = kept;
    UNROLLED for (int i = 0; i < 12; i++) sums[i] = kept + (vector){0};
    for (int64_t left = *(const int64_t *)steps * (end - begin); left > 0; left--)
        UNROLLED for (int i = 0; i < 12; i++) sums[i] = multiply_add(sums[i], factor, words);
    UNROLLED for (int i = 0; i < 12; i++) kept = sums[i][0];
    return 0;
}

/* Returns the number of operations in a step. */
int multiply(int threads, int64_t steps) {
    fz_parallel(threads, threads, INT64_MAX, multiply_tasks, &steps);
    return threads * 12 * 2 * LANES * GROUP;
}

/* One core reads faster from several places at once. */
static int read_tasks(fz_scratch *scratch, const void *memory, int64_t begin, int64_t end) {
    const vector *first = (const vector *)memory + begin * 4096 / VECTOR_BYTES;
    const int64_t part = (end - begin) * 4096 / VECTOR_BYTES / STREAMS;
    vector all = {0};
    for (int64_t v = 0; v < part; v++)
        UNROLLED for (int i = 0; i < STREAMS; i++) all ^= first[i * part + v];
    for (int lane = 0; lane < LANES; lane++) kept = all[lane];
    return 0;
}

int read_pages(int threads, void *memory, int64_t pages) {
    return fz_parallel(threads, pages, INT64_MAX, read_tasks, memory);
}
"""


class Row(NamedTuple):
    name: str
    limit: str  # the nearer one: "peak" or "memory"
    gflops: dict[str, float]
    shares: dict[str, float]


def best_seconds(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The calls take turns. On one thread this is processor time, which other work disturbs less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    best, began = dict.fromkeys(calls, math.inf), clock()
    for rounds in itertools.count():
        if rounds >= 3 and clock() - began > seconds:
            break
        for name, call in calls.items():
            start = clock()
            call()
            best[name] = min(best[name], clock() - start)
    return best


def limit_kernel(name: str, dtype: torch.dtype, streams: int = 1, **types: str) -> Callable[..., int]:
    source = "\n".join([microkernels(dtype), header("threads.h"), f"#define STREAMS {streams}", LIMITS])
    return Toolchain().load(Code(name, "cpu", source, tuple(map(Parameter, types, types.values()))))


def peak_flops(dtype: torch.dtype) -> float:
    multiply, threads, steps = limit_kernel("multiply", dtype, steps="i64"), torch.get_num_threads(), 1 << 20
    return multiply(threads, 1) * steps / best_seconds({"peak": lambda: multiply(threads, steps)}, 0.2)["peak"]


def read_bandwidth(memory: torch.Tensor) -> float:
    def reader(streams: int) -> Callable[[], int]:
        read = limit_kernel("read_pages", torch.float32, streams, memory="*u8", pages="i64")
        return lambda: read(torch.get_num_threads(), memory.data_ptr(), memory.nbytes // 4096)

    return memory.nbytes / min(best_seconds({str(streams): reader(streams) for streams in (1, 4, 8)}, 0.2).values())


def cold_weights(pool: torch.Tensor, depth: int, columns: int, transposed: bool) -> Iterator[torch.Tensor]:
    """As in a model, each call has a weight that no cache holds."""
    size = depth * columns
    parts = [pool[start : start + size] for start in range(0, len(pool) - size + 1, -(-size // 64) * 64)]
    return itertools.cycle([each.view(columns, depth).T if transposed else each.view(depth, columns) for each in parts])


def measure(shape: tuple[int, int, int], layout: str, pool: torch.Tensor, args: argparse.Namespace) -> dict[str, float]:
    """Seconds, by backend."""
    rows, depth, columns = shape
    x = (torch.randn(depth, rows).T if layout == "x.T@w" else torch.randn(rows, depth)).to(pool.dtype)
    weights = cold_weights(pool, depth, columns, layout == "x@w.T")
    torch.compiler.reset()
    backends = {"fuser": fuser.compile(lambda x, w: x @ w, products="generated", dynamic=False), "torch.mm": torch.mm}
    if torch.backends.mkldnn.is_available() and (pool.dtype == torch.float32 or has_onednn_bfloat16()):
        backends["oneDNN"] = lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w.T, None, "none", [], "")
    backends = {name: backend for name, backend in backends.items() if name in args.backends}
    weight, sample = next(weights), slice(None, None, -(-rows // 8))
    expected, tolerance = x[sample].double() @ weight.double(), 1e-5 if pool.dtype == torch.float32 else 1e-2
    for backend in backends.values():
        found = backend(x, weight)[sample].double()
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * math.sqrt(depth))
    calls = {name: lambda backend=backend: backend(x, next(weights)) for name, backend in backends.items()}
    return best_seconds(calls, args.seconds)


def has_onednn_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def sweep(suffix: str, args: argparse.Namespace) -> Iterator[Row]:
    cases = {
        f"{suffix} {kind} {'x'.join(map(str, shape))} {layout}": (shape, layout)
        for kind, shapes in SHAPES.items()
        for shape in shapes
        for layout in (LAYOUTS[:2] if kind in ("few", "medium") else LAYOUTS)
    }
    if not (cases := {name: case for name, case in cases.items() if re.search(args.k, name)}):
        return
    dtype = DTYPES[suffix]
    pool = torch.randn(1 << 20).to(dtype).repeat(args.pool // dtype.itemsize)
    peak, bandwidth = peak_flops(dtype), read_bandwidth(pool)
    print(f"{suffix}, threads: {args.threads}, peak: {peak / 1e9:.0f} GFLOP/s, reading: {bandwidth / 1e9:.1f} GB/s")
    for name, (shape, layout) in cases.items():
        flops = 2 * math.prod(shape)
        least = {"peak": flops / peak, "memory": shape[1] * shape[2] * dtype.itemsize / bandwidth}
        limit, seconds = max(least, key=least.__getitem__), measure(shape, layout, pool, args)
        gflops = {backend: flops / each / 1e9 for backend, each in seconds.items()}
        yield Row(name, limit, gflops, {backend: least[limit] / each for backend, each in seconds.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help='rows to keep, such as "f32 large" or "few.*w.T"')
    parser.add_argument("--backends", type=lambda text: text.split(","), default=["fuser", "torch.mm", "oneDNN"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--avx2", action="store_true", help="keep every backend from using AVX-512")
    parser.add_argument("--pool", type=int, default=256, metavar="MB", help="of weights; well over the largest cache")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on a row")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.avx2 and not ONLY_AVX2.items() <= os.environ.items():  # The libraries read these as they load.
        variables = ONLY_AVX2 | {"CC": shlex.join([*c_compiler(), "-mno-avx512f"])}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | variables).returncode)
    torch.set_num_threads(args.threads)
    keep_freed_memory()
    rows = []
    for row in itertools.chain.from_iterable(sweep(suffix, args) for suffix in DTYPES):
        rows.append(row)
        cells = (f"{name} {row.gflops[name]:5.0f} {share:4.0%}" for name, share in row.shares.items())
        print(f"{row.name:36} {row.limit:7}", *cells, sep="   ", flush=True)
    if args.json:
        args.json.write_text(json.dumps([row._asdict() for row in rows], indent=1))


if __name__ == "__main__":
    main()
