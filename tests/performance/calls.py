"""Time per call on tiny tensors, beside Inductor's: what is left when the kernels take no time."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from checkout import use_checkout

use_checkout()

import fuser  # noqa: E402

WIDTH = 8


def one_kernel(ops: Any, x: Any, w: Any) -> Any:
    return ops.tanh(x * 2 + 1)


def hundred_instructions(ops: Any, x: Any, w: Any) -> Any:
    for _ in range(50):
        x = ops.tanh(ops.mm(x, w))
    return x


def compiled(workload: Callable[..., Any], backend: str, dynamic: bool) -> Callable[..., Any]:
    """Each gets a function of its own, so that no call checks another's guards."""
    scope = {"workload": workload, "torch": torch}
    return torch.compile(eval("lambda x, w: workload(torch, x, w)", scope), backend=backend, dynamic=dynamic)


def built(workload: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    g = fuser.Builder()
    rows, width = ("rows", "width") if dynamic else (4, WIDTH)
    return fuser.build(g.finish(workload(g, g.input("x", [rows, width]), g.input("w", [width, width]))))


def microseconds(sides: dict[str, Callable[..., Any]], args: tuple[Any, ...], calls: int, rounds: int) -> list[float]:
    """Medians of interleaved rounds."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        start = time.perf_counter()
        for _ in range(calls):
            side(*args)
        if args[0].is_cuda:
            torch.cuda.synchronize()
        times[name].append((time.perf_counter() - start) / calls * 1e6)
    return [statistics.median(each) for each in times.values()]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    args = torch.randn(4, WIDTH, device=options.device), torch.randn(WIDTH, WIDTH, device=options.device) / 3

    print(f"{'µs a call':32}{'eager':>8}{'inductor':>10}{'fuser':>8}{'built':>8}   fuser and built over inductor")
    for (workload, calls), dynamic in itertools.product([(one_kernel, 500), (hundred_instructions, 50)], (False, True)):
        sides = {"eager": lambda x, w, workload=workload: workload(torch, x, w)}
        sides |= {backend: compiled(workload, backend, dynamic) for backend in ("inductor", "fuser")}
        sides["built"] = built(workload, dynamic)
        for side in sides.values():
            torch.testing.assert_close(side(*args), sides["eager"](*args), rtol=1e-3, atol=1e-4)
        eager, theirs, ours, direct = microseconds(sides, args, calls, options.rounds)
        row = f"{workload.__name__}, {'dynamic' if dynamic else 'static'}"
        print(
            f"{row:32}{eager:8.1f}{theirs:10.1f}{ours:8.1f}{direct:8.1f}   {ours / theirs:.2f}  {direct / theirs:.2f}"
        )


if __name__ == "__main__":
    main()
