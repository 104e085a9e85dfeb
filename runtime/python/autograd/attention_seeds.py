"""The seed of memory-efficient attention's dropout, between a forward and a backward that are not both captured.

Forward leaves the seed and its offset on the device if a CUDA graph is being captured, and on the CPU if not. Backward
does not look where they are: it applies the same rule to itself, and follows the pointers. So they are moved first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

READERS = (
    "aten._scaled_dot_product_efficient_attention_backward.default",
    "aten._efficient_attention_backward.default",
)


def with_seeds_placed(backward: Callable[..., Any], parameters: Sequence[str]) -> Callable[..., Any]:
    query, dropout, *seeds = map(parameters.index, ("query", "dropout_p", "philox_seed", "philox_offset"))

    def call(*args: Any, **kwargs: Any) -> Any:
        placed = list(args)
        if args[dropout] and args[query].is_cuda:
            for position in seeds:
                placed[position] = _placed(args[position], args[query].device)
        return backward(*placed, **kwargs)

    return call


def _placed(seed: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not torch.cuda.is_current_stream_capturing():
        return seed.cpu()
    # A graph cannot copy from the CPU's memory. It holds the number, as it does any other that comes from there.
    return torch.full_like(seed, seed.item(), device=device) if seed.is_cpu else seed
