"""Time per step and per token of whole models, with eager, Inductor and fuser in turns in one process."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from checkout import use_checkout
from models import MODELS, padded, step
from speed import cpu_ms, medians
from startup import add_ways, compiled_by

PROMPT, TOKENS = 16, 32


def quantise(model: torch.nn.Module, opts: argparse.Namespace) -> None:
    if opts.int8:
        from torchao import quantization as ao

        ao.quantize_(
            model, {"weights": ao.Int8WeightOnlyConfig, "both": ao.Int8DynamicActivationInt8WeightConfig}[opts.int8]()
        )


def steps(name: str, mode: str, opts: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    with torch.device(opts.device):
        model, inputs = MODELS[name](opts.layers, opts.batch)
    for dim in range(1 + (inputs.dim() == 2)) if opts.dynamic else ():
        torch._dynamo.maybe_mark_dynamic(inputs, dim)
    quantise(model, opts)
    batches = padded(inputs) if opts.padded else [(inputs, {})]

    def run(module: Any) -> torch.Tensor:
        return [step(module, given, mode == "training", **more) for given, more in batches][-1]

    twins = {backend: copy.deepcopy(model).train(mode == "training") for backend in opts.backends}
    return {
        backend: partial(run, twin if backend == "eager" else compiled_by(backend, twin, opts))
        for backend, twin in twins.items()
    }


def generation(opts: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """Each makes `TOKENS` tokens with a static cache, at a batch of 1."""
    from transformers import StaticCache

    with torch.device(opts.device):
        model, tokens = MODELS["llama"](opts.layers, 1)
    quantise(model, opts)
    how = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "use_cache": True, "pad_token_id": 0}

    def generator(backend: str) -> Callable[[], Any]:
        twin, cache = copy.deepcopy(model).eval(), StaticCache(model.config, max_cache_len=PROMPT + TOKENS)
        twin.forward = twin.forward if backend == "eager" else compiled_by(backend, twin.forward, opts)
        cache.early_initialization(
            1, model.config.num_key_value_heads, model.config.head_dim, model.dtype, model.device
        )

        def run() -> torch.Tensor:
            cache.reset()
            return twin.generate(tokens[:, :PROMPT], past_key_values=cache, disable_compile=True, **how).cpu().float()

        return run

    return {backend: generator(backend) for backend in opts.backends}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", type=lambda text: text.split(","), default="eager,inductor,fuser")
    parser.add_argument("--models", type=lambda text: text.split(","), default=",".join(MODELS))
    parser.add_argument("--modes", type=lambda text: text.split(","), default="inference,training,generation")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--int8", choices=["weights", "both"], help="by torchao; both is activations too")
    add_ways(parser)
    opts = parser.parse_args()
    use_checkout()
    modes = [mode for mode in opts.modes if mode != "generation" and not (opts.frozen and mode == "training")]
    cases = {f"{name} {mode}": partial(steps, name, mode, opts) for name in opts.models for mode in modes}
    cases |= {f"llama, {TOKENS} tokens": partial(generation, opts)} if "generation" in opts.modes else {}
    print(f"torch {torch.__version__}, {opts.device}: ms for {opts.backends}")
    rows = []
    for label, make in cases.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        runs = make()
        with torch.set_grad_enabled("training" in label):
            want, *others = (run() for run in runs.values())
            if not all((got - want).norm() < 1e-2 * want.norm() for got in others):
                raise AssertionError(f"{label}: the backends' results differ")
            row = medians(runs, cpu_ms, opts.rounds)
        print(f"{label:20}", *(f"{row[backend]:9.1f}" for backend in runs), flush=True)
        if "tokens" not in label:
            rows.append(row)
    *others, last = opts.backends
    for other in others if rows else ():
        ratios = [row[other] / row[last] for row in rows]
        print(f"{last}'s speed over {other}'s: {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
