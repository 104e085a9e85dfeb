"""Time to first result for programs that repeat themselves: Python loops of steps, and stacks of layers.

A loop must take no longer than under `aot_eager`. A deep stack may take 1.5 times as long as a shallow one, once the
time that Dynamo takes alone is left out of both.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from checkout import use_checkout
from torch import Tensor, nn

BATCH, WIDTH, HEADS, STATES, TOKENS = 6, 64, 4, 16, 24
MOST_GROWTH = 1.5


class Gru(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.of_input, self.of_state = steps, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def example(self) -> Tensor:
        return torch.randn(BATCH, self.steps, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h, states = x.new_zeros(len(x), WIDTH), []
        for t in range(self.steps):
            xr, xz, xn = self.of_input(x[:, t]).chunk(3, 1)
            hr, hz, hn = self.of_state(h).chunk(3, 1)
            r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
            h = (1 - z) * (xn + r * hn).tanh() + z * h
            states.append(h)
        return torch.stack(states, 1)


class SelectiveScan(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.project = steps, nn.Linear(WIDTH, WIDTH + 2 * STATES)
        self.log_decay = nn.Parameter(torch.randn(WIDTH, STATES))

    def example(self) -> Tensor:
        return torch.randn(BATCH, self.steps, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        delta, b, c = self.project(x).split([WIDTH, STATES, STATES], -1)
        delta, a = F.softplus(delta), -self.log_decay.exp()
        h, results = x.new_zeros(len(x), WIDTH, STATES), []
        for t in range(self.steps):
            step = delta[:, t, :, None]
            h = (step * a).exp() * h + step * b[:, t, None] * x[:, t, :, None]
            results.append((h * c[:, t, None]).sum(-1))
        return torch.stack(results, 1)


class RungeKutta(nn.Module):
    """Steps of the fourth order, through a field that depends on the time."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.linear = steps, nn.Linear(WIDTH, WIDTH)

    def example(self) -> Tensor:
        return torch.randn(BATCH, WIDTH)

    def field(self, t: float, y: Tensor) -> Tensor:
        return (self.linear(y) + t).tanh()

    def forward(self, y: Tensor) -> Tensor:
        dt = 1 / 48
        for step in range(self.steps):
            t = step * dt
            k1 = self.field(t, y)
            k2 = self.field(t + dt / 2, y + dt / 2 * k1)
            k3 = self.field(t + dt / 2, y + dt / 2 * k2)
            k4 = self.field(t + dt, y + dt * k3)
            y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.first_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(100, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 100)
        self.layers = nn.Sequential(*(Layer() for _ in range(layers)))

    def example(self) -> Tensor:
        return torch.randint(100, (BATCH, TOKENS))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embedding(tokens))))


LOOPS = {"gru": Gru, "selective_scan": SelectiveScan, "runge_kutta": RungeKutta}


class Case(NamedTuple):
    build: Callable[[int], Any]
    count: int
    backend: str
    is_dynamic: bool
    is_training: bool = True


def processor_time() -> float:
    """Of this process, and of the compilers that it has started."""
    return sum(os.times()[:4])


def compiled(case: Case, model: nn.Module, example: Tensor) -> Any:
    """Other backends get the dynamic sizes that `fuser.compile` has by default."""
    dynamic = None if case.is_dynamic else False
    if case.backend == "fuser":
        import fuser

        return fuser.compile(model, dynamic=dynamic, fullgraph=True)
    for dim in range(example.dim() if case.is_dynamic else 0):
        torch._dynamo.maybe_mark_dynamic(example, dim)
    return torch.compile(model, backend=case.backend, dynamic=dynamic, fullgraph=True)


def first_result(case: Case, clock: Callable[[], float]) -> float:
    """Seconds to the end of the first step, with an empty cache. The result and the gradients are checked."""
    torch.manual_seed(0)
    model = case.build(case.count)
    example = model.example()

    def step(run: Any) -> list[Tensor]:
        with torch.set_grad_enabled(case.is_training):
            result = run(example)
            return [
                result,
                *(torch.autograd.grad(result.square().mean(), [*model.parameters()]) if case.is_training else ()),
            ]

    expected = step(model)
    with tempfile.TemporaryDirectory() as os.environ["FUSER_CACHE_DIR"]:
        start = clock()
        found = step(compiled(case, model, example))
        seconds = clock() - start
    for got, want in zip(found, expected):
        assert (got - want).norm() <= 1e-3 * want.norm() + 1e-6, f"{case} differs from eager"
    return seconds


class Unrelated(nn.Linear):
    """Compiled first, so that imports are not counted. It shares no kernel with what is timed."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def example(self) -> Tensor:
        return torch.randn(5, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).cos()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="SUBSTR", help="only the rows with this in their names")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 32])
    parser.add_argument("--busy", action="store_true", help="processor time, for a machine that has other work")
    opts = parser.parse_args()
    use_checkout()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    clock = processor_time if opts.busy else time.perf_counter
    for backend in ("eager", "aot_eager", "fuser"):
        first_result(Case(Unrelated, 3, backend, True), clock)

    def seconds(*case: Any) -> float:
        """In a copy of this process, so that no case finds what another has left."""
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(first_result, (Case(*case), clock))

    missed, ways = False, {"static": False, "dynamic": True}
    print(f"{f'{opts.steps} steps, training':32}aot_eager    fuser    ratio")
    for name, build in LOOPS.items():
        for way, is_dynamic in ways.items():
            if opts.k in (label := f"{name} {way}"):
                theirs, ours = (seconds(build, opts.steps, each, is_dynamic) for each in ("aot_eager", "fuser"))
                print(f"{label:32}{theirs:9.1f}{ours:9.1f}{ours / theirs:9.2f}", flush=True)
                missed |= ours > theirs
    columns = (f"{f'{what} {count}':>11}" for count in opts.layers for what in ("Dynamo", "beyond"))
    print(f"\n{'layers':32}", *columns, "    ratio", sep="")
    for mode in ("inference", "training"):
        for way, is_dynamic in ways.items():
            if opts.k in (label := f"transformer {mode} {way}"):
                row = []
                for count in opts.layers:
                    alone, ours = (
                        seconds(Transformer, count, each, is_dynamic, mode == "training") for each in ("eager", "fuser")
                    )
                    row += [alone, ours - alone]
                print(f"{label:32}", *(f"{each:11.1f}" for each in row), f"{row[3] / row[1]:9.2f}", sep="", flush=True)
                missed |= row[3] > MOST_GROWTH * row[1]
    return missed


if __name__ == "__main__":
    sys.exit(main())
