"""Time a step of `decoding.py`'s Llama on a GPU, as a share of the speed at which the device copies memory."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from checkout import is_on_the_mock, use_checkout
from decoding import NEW, PROMPT, Llama, Sizes, bytes_of_a_step

LARGE = Sizes(layers=12, width=3072, inner=8192, heads=24, key_heads=8)  # ten times SmolLM2-135M's weights


def seconds_each(call: Callable[[], object], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def step_seconds(model: Llama, target: str) -> float:
    import fuser

    tokens = torch.randint(model.token_embd.codes.shape[0], (1, PROMPT + 1))
    model.prompt(tokens[:, :-1])
    token = tokens[:, -1:].clone()
    program = fuser.export({"step": (model.step, (token,))}, targets=target, standalone=True, cuda_graphs=True)
    want, token = model.step(token), token.cuda()
    if not (program.step(token).cpu() - want).norm() <= 1e-3 * want.norm() and not is_on_the_mock():
        raise AssertionError("the step differs from eager")
    return statistics.median(seconds_each(lambda: program.step(token), NEW // 4) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=(32, 16, 8, 4), default=[16, 4])
    parser.add_argument("--sizes", type=int, nargs=6, default=LARGE, metavar="N", help=", ".join(Sizes._fields))
    opts = parser.parse_args()
    use_checkout()
    torch.set_grad_enabled(False)
    sizes, target = Sizes(*opts.sizes), "sm_{}{}".format(*torch.cuda.get_device_capability())
    source, copy = torch.empty(2, 1 << 28, dtype=torch.uint8, device="cuda")
    bandwidth = 2 * source.nbytes / min(seconds_each(lambda: copy.copy_(source), 4) for _ in range(5))
    print(f"{torch.cuda.get_device_name()}; a copy runs at {bandwidth / 1e9:.0f} GB/s")
    for bits in opts.bits:
        seconds = step_seconds(model := Llama(sizes, bits).eval(), target)
        share = bytes_of_a_step(model, sizes) / seconds / bandwidth
        print(f"{bits:2} bits: {1 / seconds:.0f} tokens per second, {share:.0%} of the bandwidth", flush=True)


if __name__ == "__main__":
    main()
