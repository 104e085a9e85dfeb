"""Training steps of the models that are least like a transformer, beside eager and Inductor.

A job is a module, which is compiled, and a loss that calls it. A step is that loss and every parameter's gradient.
A peer that refuses a job is left out of its row.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from speed import cpu_ms, keep_freed_memory, medians
from torch import Tensor, nn
from torch._higher_order_ops.associative_scan import associative_scan

Loss = Callable[[Callable[..., Tensor]], Tensor]


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def physics() -> tuple[nn.Module, Loss]:
    """The residual of Burgers' equation, whose gradient is a third derivative."""
    hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.Tanh())]
    points = torch.rand(8192, 2, requires_grad=True)

    def loss(net: Callable[..., Tensor]) -> Tensor:
        u = net(points)[:, 0]
        u_x, u_t = slope(u, points).unbind(1)
        return (u_t + u * u_x - 0.01 * slope(u_x, points)[:, 0]).square().mean()

    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1)), loss


class Energy(nn.Module):
    def __init__(self, width: int = 64, rings: int = 32) -> None:
        super().__init__()
        self.kinds, self.out = nn.Embedding(10, width), nn.Linear(width, 1)
        self.filters = nn.ModuleList(nn.Linear(rings, width) for _ in range(2))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.register_buffer("centres", torch.linspace(0, 5, rings))

    def forward(self, kinds: Tensor, places: Tensor, source: Tensor, target: Tensor) -> Tensor:
        distance = (places[source] - places[target]).norm(dim=-1, keepdim=True)
        rings, fade = (-4 * (distance - self.centres).square()).exp(), (distance * 0.6).cos() * 0.05 + 0.05
        x = self.kinds(kinds)
        for filter, update in zip(self.filters, self.updates):
            messages = x[source] * F.silu(filter(rings)) * fade
            x = x + F.silu(update(torch.zeros_like(x).index_add(0, target, messages)))
        return self.out(x).mean()


def force_field() -> tuple[nn.Module, Loss]:
    atoms, source = 512, torch.arange(512).repeat_interleave(32)
    target = (source + torch.randint(1, atoms, source.shape)) % atoms
    kinds, places, forces = (
        torch.randint(10, (atoms,)),
        torch.randn(atoms, 3, requires_grad=True),
        torch.randn(atoms, 3),
    )

    def loss(energy: Callable[..., Tensor]) -> Tensor:
        total = energy(kinds, places, source, target)
        return total.square() + F.mse_loss(-atoms * slope(total, places), forces)

    return Energy(), loss


class Selective(nn.Module):
    def __init__(self, width: int = 128, state: int = 16) -> None:
        super().__init__()
        self.sizes, self.project = (width, state, state), nn.Linear(width, width + 2 * state)
        self.log_rates = nn.Parameter(torch.rand(width, state))

    def forward(self, x: Tensor) -> Tensor:
        step, write, read = self.project(x).split(self.sizes, -1)
        step = F.softplus(step)[..., None]
        terms = (-step * self.log_rates.exp()).exp(), step * x[..., None] * write[:, :, None]
        _, states = associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), terms, 1, combine_mode="generic")
        return (states * read[:, :, None]).sum(-1) * F.silu(x)


def selective_scan() -> tuple[nn.Module, Loss]:
    x = torch.randn(2, 256, 128)
    return Selective(), lambda layer: layer(x).square().mean()


class Experts(nn.Module):
    def __init__(self, width: int = 128, inner: int = 128, count: int = 16) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, width, 2 * inner) * width**-0.5)
        self.down = nn.Parameter(torch.randn(count, inner, width) * inner**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        shares, chosen = self.router(x).softmax(-1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        ends = F.one_hot(chosen.flatten(), len(self.up)).sum(0).cumsum(0).int()
        gate, value = F.grouped_mm(x[order // 2], self.up, offs=ends).chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * value, self.down, offs=ends)
        return x.index_add(0, order // 2, y * shares.flatten()[order, None])


def experts() -> tuple[nn.Module, Loss]:
    x = torch.randn(2048, 128)
    return Experts(), lambda layer: layer(x).square().mean()


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.lstm, self.out = nn.Embedding(1000, 64), nn.LSTM(64, 64, 2), nn.Linear(64, 32)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out(self.lstm(self.words(tokens))[0]).log_softmax(-1)


def lstm() -> tuple[nn.Module, Loss]:
    tokens, tags = torch.randint(1000, (100, 16)), torch.randint(32, (1600,))
    return Tagger(), lambda tagger: F.nll_loss(tagger(tokens).flatten(0, 1), tags)


JOBS = physics, force_field, selective_scan, experts, lstm


def step(module: nn.Module, loss: Loss, forward: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss(forward), list(module.parameters()))


def checked(name: str, module: nn.Module, loss: Loss) -> Callable[[], Any]:
    if name == "fuser":
        import fuser

        forward = fuser.compile(module)
    else:
        forward = module if name == "eager" else torch.compile(module, backend=name)
    run = partial(step, module, loss, forward)
    for got, want in zip(run(), step(module, loss, module)):
        if not (got - want).norm() <= 1e-3 * want.norm():
            raise AssertionError("a gradient differs from eager's")
    return run


def counted(module: nn.Module, loss: Loss) -> str:
    """What the compiled parts of a step would launch and move on an H100. The kernels are built, and are not run."""
    import ptxsim

    import fuser
    from fuser.tools.profiles import _spans

    run = partial(step, module, loss, fuser.compile(module, target="triton"))
    with ptxsim.device(arch=90), mock.patch("ptxsim.driver.Launcher.__call__") as launch:
        run()
        launch.reset_mock()
        with fuser.profile() as trace:
            run()
    spans = list(_spans(trace._samples))
    calls = [each for each in spans if each.kind == "unfused" and each.bytes]
    moved = [sum(each.bytes for each in some) / 1e6 for some in ([x for x in spans if x.kind == "kernel"], calls)]
    return f"{launch.call_count} launches of {moved[0]:.1f} MB, and {len(calls)} library calls of {moved[1]:.1f} MB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", type=lambda text: text.split(","), default="eager,inductor,fuser")
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path, metavar="OUT")
    parser.add_argument("--counts", action="store_true", help="count launches and bytes for sm_90, and time nothing")
    opts = parser.parse_args()
    if opts.counts:
        sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
        for job in (job for job in JOBS if opts.k in job.__name__):
            print(f"{job.__name__:16}", counted(*job()), flush=True)
        return 0
    keep_freed_memory()
    print(f"{torch.get_num_threads()} threads, ms", *(f"{name:>10}" for name in opts.backends), sep="\t")
    rows = {}
    for job in (job for job in JOBS if opts.k in job.__name__):
        torch.manual_seed(0)
        (module, loss), runs, notes = job(), {}, []
        for name in opts.backends:
            try:
                runs[name] = checked(name, module, loss)
            except Exception as error:
                notes.append(f"    {name}: {type(error).__name__}: {str(error).splitlines()[0][:120]}")
        row = rows[job.__name__] = medians(runs, cpu_ms, opts.repeats)
        cells = (f"{row[name]:10.2f}" if name in row else f"{'FAILED':>10}" for name in opts.backends)
        print("\t".join((f"{job.__name__:16}", *cells)), *notes, sep="\n", flush=True)
    if opts.json:
        opts.json.write_text(json.dumps(rows))
    if not {"eager", "fuser"} <= {*opts.backends}:
        return 0
    if not all({"eager", "fuser"} <= {*row} for row in rows.values()):
        return 1
    ratios = [min(ms for name, ms in row.items() if name != "fuser") / row["fuser"] for row in rows.values()]
    print(
        f"fuser's speed over each row's fastest peer: {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
