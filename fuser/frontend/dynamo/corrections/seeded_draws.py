"""Random ops as plain arithmetic on a seed, so that running them again gives the same numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.graph.calls import draws
from fuser.torch_private.fakes import TorchDispatchMode
from fuser.torch_private.operators import is_composite

_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)  # SplitMix64's step, as a signed integer


class SeededDraws(TorchDispatchMode):
    """Computes each random op from a seed that `next_seed` gives. One that it does not know stays as it is."""

    def __init__(self, next_seed: Callable[[], Tensor]) -> None:
        super().__init__()
        self.next_seed = next_seed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if kwargs.get("generator") is not None or not draws(op, args, kwargs):
            return op(*args, **kwargs)
        if is_composite(op):  # Such as `dropout`, which reaches a mode undecomposed when autograd is off.
            with self:
                return op.decompose(*args, **kwargs)
        if name == "native_dropout":
            x, p, _ = args
            keep = self.uniform(x) >= p
            return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep
        if name in ("rand", "randn", "rand_like", "randn_like"):
            like = (torch.empty_like if name.endswith("_like") else torch.empty)(*args, **kwargs)
            return like.copy_(self.normal(like) if name.startswith("randn") else self.uniform(like))
        if name.rstrip("_") not in _DISTRIBUTIONS or name == "normal":
            return op(*args, **kwargs)
        drawn = (SeededDraws.flip if name == "bernoulli_" else _DISTRIBUTIONS[name.rstrip("_")])(self, *args)
        return (args[0] if name.endswith("_") else torch.empty_like(args[0])).copy_(drawn)

    def uniform(self, like: Tensor) -> Tensor:
        """In [0, 1), with as many bits as the type of `like` holds exactly."""
        dtype = like.dtype if like.is_floating_point() else torch.float32
        count = 1 - int(math.log2(torch.finfo(dtype).eps))
        whole = random_bits(self.next_seed().to(like.device), like.shape) & ((1 << count) - 1)
        return whole.to(torch.promote_types(dtype, torch.float32)) * 2.0**-count

    def fine(self, like: Tensor) -> Tensor:
        """Uniform, and at least as fine as float32."""
        return self.uniform(like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32)))

    def normal(self, like: Tensor) -> Tensor:
        """By Box and Muller's method."""
        return (-2 * torch.log1p(-self.fine(like))).sqrt() * torch.cos(2 * math.pi * self.fine(like))

    def flip(self, like: Tensor, p: Any = 0.5) -> Tensor:
        return self.fine(like) < p


_DISTRIBUTIONS: dict[str, Callable[..., Tensor]] = {  # with the ops' own arguments
    "bernoulli": lambda mode, x, p=None: mode.flip(x, x if p is None else p),
    "uniform": lambda mode, x, low=0.0, high=1.0: mode.uniform(x) * (high - low) + low,
    "normal": lambda mode, x, mean=0.0, std=1.0: mode.normal(x) * std + mean,
    "exponential": lambda mode, x, rate=1.0: torch.log1p(-mode.fine(x).clamp(min=2.0**-25)) / -rate,
}


def random_bits(seed: Tensor, shape: Sequence[Any]) -> Tensor:
    """64 bits for each element: the outputs of SplitMix64, in order."""
    positions = torch.arange(math.prod(shape), device=seed.device)
    return mixed(seed + positions.view(shape) * _GOLDEN)


def mixed(bits: Tensor) -> Tensor:
    """SplitMix64's scrambling. The masks make the shifts logical, since the integers are signed."""

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))

    bits = folded(bits, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    return folded(folded(bits, 27) * (0x94D049BB133111EB - (1 << 64)), 31)
