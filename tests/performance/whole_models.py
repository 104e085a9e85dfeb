"""Check two published models on a GPU, compiled, exported and as a C library, at three shapes, and time them.

The published weights are used if they are in Hugging Face's cache, and seeded ones if not. Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checkout import is_on_the_mock, use_checkout
from published import PUBLISHED, Published, error_against
from speed import Row, add_row_options, medians, save
from trial import describe

SHAPES = (2, 16), (8, 128), (32, 77)
ROWS = [f"{name}{way}" for way in ("", " on graphs", " as a library") for name in PUBLISHED]


def wall_ms(run: Callable[[], Any]) -> float:
    """The host's time counts, as it does for a user."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def built(backend: str, published: Published, model: Any, way: str, folder: str) -> Callable[..., Any]:
    from gpu_library import GpuLibrary, this_target  # once the checkout is on the path

    export = partial(published.exported, model, *map(max, zip(*SHAPES)), this_target(), Path(folder, "model.fuser"))
    if backend == "eager":
        return model
    if backend == "exported":
        return export()
    if (backend, way) == ("fuser", "as a library"):
        return GpuLibrary(export(standalone=True))
    return torch.compile(model, backend=backend, mode="reduce-overhead" if way == "on graphs" else None)


@torch.no_grad()
def measure(label: str, opts: argparse.Namespace, folder: str) -> Row:
    """A row's time is the sum over the shapes."""
    torch.compiler.reset()
    name, _, way = label.partition(" ")
    published = PUBLISHED[name]
    try:
        model, weights = published.pretrained(local_files_only=True).cuda(), "published"
    except OSError:
        model, weights = published.seeded().cuda(), "seeded"
    batches = [published.tokens(model, *shape) for shape in SHAPES]
    exact = copy.deepcopy(model).double()
    references = [(published.call(exact, tokens), published.call(model, tokens)) for tokens in batches]
    for tensor in (each for tokens in batches for each in tokens.values()):
        torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))

    fns, failed = {}, {}
    for backend in [*opts.backends, *["exported"] * ("fuser" in opts.backends and not way)]:
        try:
            fn = built(backend, published, model, way, folder)
            for tokens, (truth, want) in zip(batches, references):
                for _ in range(3):  # A graph is captured at the second call, and replayed at the third.
                    check(published.call(fn, tokens), want, truth)
            fns[backend] = fn
        except Exception as error:
            failed[backend] = describe(error)

    shapes = {}
    for shape, tokens in zip(SHAPES, [] if opts.build_only else batches):
        runs = {backend: partial(published.call, fn, tokens) for backend, fn in fns.items()}
        shapes["{} x {}".format(*shape)] = medians(runs, wall_ms, opts.repeats)
    total = {backend: sum(each[backend] for each in shapes.values()) for backend in fns}
    return {"ms": total, "shapes": shapes, "weights": weights, "failed": failed}


def check(got: torch.Tensor, want: torch.Tensor, truth: torch.Tensor) -> None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise AssertionError(f"the result is {got.dtype}{list(got.shape)}, unlike eager's")
    ours, eagers = error_against(truth, got), error_against(truth, want)
    if not (is_on_the_mock() or ours <= 3 * eagers):  # also true of NaN
        raise AssertionError(f"at {list(got.shape)}, the error against float64 is {ours:.3g}, and eager's {eagers:.3g}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_options(parser)
    opts = parser.parse_args()
    use_checkout()
    torch.backends.cuda.enable_cudnn_sdp(not is_on_the_mock())
    rows: dict[str, Row] = {}
    for label in opts.rows or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            row = rows[label] = measure(label, opts, folder)
        for shape, times in row["shapes"].items():
            shown = ", ".join(f"{backend} {ms:.2f}" for backend, ms in times.items())
            print(f"{label}, {row['weights']} weights, {shape} tokens, in ms: {shown}")
        for backend, why in row["failed"].items():
            print(f"{label}: {backend}: {why}")
        if opts.json:
            save(opts.json, {"rows": rows})
    return any(row["failed"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
