"""Peak memory of one step of a whole model, beyond its weights and inputs, beside eager's and Inductor's."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from checkout import use_checkout
from models import MODELS
from torch import Tensor, nn


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """Of tensors, by the allocator's own record."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def measure(model: nn.Module, inputs: Tensor, backend: str, training: bool, device: str) -> tuple[int, Tensor]:
    """With the result or the gradients, flattened. A training step includes its loss, and starts with no gradients."""

    def forward(inputs: Tensor) -> Tensor:
        logits = model(inputs).logits
        if not training:
            return logits
        rows = logits.flatten(0, -2)
        return F.cross_entropy(rows, torch.arange(len(rows), device=rows.device) % rows.shape[1])

    torch.compiler.reset()
    run = forward if backend == "eager" else torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)

    def step() -> Tensor | None:
        with torch.set_grad_enabled(training):
            return run(inputs).backward() if training else run(inputs)

    result = step()
    found = torch.cat([each.grad.flatten() for each in model.parameters()]) if result is None else result
    model.zero_grad()
    peak = peak_bytes(step, device)
    model.zero_grad()
    return peak, found


def chunked_loss(device: str) -> bool:
    """A Llama's own loss, with its logits dropped. Returns whether the peak is at most half of eager's."""
    with torch.device(device):
        model, tokens = MODELS["llama"](2, 32)
    tokens, peaks, gradients = tokens.reshape(4, 1024), [], []

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    for run in (loss, torch.compile(loss, backend="fuser", fullgraph=True)):
        run(tokens).backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
        model.zero_grad()
        peaks.append(peak_bytes(lambda run=run: run(tokens).backward(), device) / 2**20)
        model.zero_grad()
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    print(f"MiB: eager {peaks[0]:.0f}, fuser {peaks[1]:.0f}. The gradients differ by {error:.1g} of their norm.")
    return error < 1e-3 and 2 * peaks[1] <= peaks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--modes", default="inference,training")
    parser.add_argument("--backends", default="inductor,fuser", help="beside eager")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chunked-loss", action="store_true", help="two layers and 4,096 tokens, with labels")
    opts = parser.parse_args()
    use_checkout()
    if opts.chunked_loss:
        return not chunked_loss(opts.device)
    backends, failed = opts.backends.split(","), False
    print(f"{'MiB, and over eager':22}{'eager':>8}", *(f"{each:>14}" for each in backends))
    for name, mode in itertools.product(opts.models.split(","), opts.modes.split(",")):
        torch.manual_seed(0)
        with torch.device(opts.device):
            model, inputs = MODELS[name](opts.layers, opts.batch)
        training = mode == "training"
        eager, want = measure(model.train(training), inputs, "eager", training, opts.device)
        print(f"{f'{name} {mode}':22}{eager / 2**20:8.0f}", end="")
        for backend in backends:
            peak, got = measure(model, inputs, backend, training, opts.device)
            is_right = (got - want).norm() < 0.1 * want.norm()  # A deep ReLU network's gradients are this touchy.
            failed |= not is_right or (backend == "fuser" and peak > eager)
            print(f" {peak / 2**20:8.0f} {peak / eager:5.2f}" if is_right else f" {'WRONG':>14}", end="", flush=True)
        print()
    return failed


if __name__ == "__main__":
    sys.exit(main())
