"""Draw samples from PyTorch's operator database, and say how each is to be run."""

import contextlib
import functools
import math
import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cases.run import copy_calls, tensors
from comparison import describe
from torch import Tensor
from torch.utils._pytree import tree_map_only

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
MOST_SIMULATED_ELEMENTS = 20_000
HANGS_ON_NAN = re.compile("linalg.(?!vector)|svd|pinv|matrix|grid|hist|lowrank|cholesky|^lu|nuc")  # LAPACK can.


class Mode(NamedTuple):
    simulated: bool
    dynamic: bool

    def __str__(self):
        return f"{'ptxsim' if self.simulated else 'cpu'} {'dynamic' if self.dynamic else 'static'}"


@dataclass
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    mode: Mode
    is_random: bool = False

    def __str__(self):
        return f"{self.mode}: {tree_map_only(Tensor, describe, (self.args, self.kwargs))}"

    @property
    def needs_gradient(self):
        return any(t.requires_grad for t in tensors((self.args, self.kwargs)))

    def copy(self):
        """Of the arguments."""
        call = self.args, self.kwargs
        if all(t.layout == torch.strided for t in tensors(call)):
            return copy_calls([call], "cpu", self.needs_gradient)[0]
        return tree_map_only(Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), call)


@functools.cache
def operators():
    """By name. The database needs the `expecttest` package."""
    from torch.testing._internal import common_methods_invocations as database

    # It seeds a random op inside the call, which cannot be traced. Here the seed is set around the call.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {info.full_name: info for info in database.op_db}


def _with_extremes(t):
    if not t.is_floating_point():
        return t
    pool = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 30.0, -30.0], dtype=t.dtype)
    return torch.where(torch.rand(t.shape) < 0.15, pool[torch.randint(len(pool), t.shape)], t)


def _with_another_layout(t):
    order = torch.randperm(t.dim()).tolist()
    return t.permute(order).contiguous().permute([order.index(axis) for axis in range(t.dim())])


def _accepted(info, sample):
    """`sample` as eager can run it: with its gradient, without, or not at all."""
    plain = tree_map_only(Tensor, Tensor.detach, (sample.args, sample.kwargs))
    for each in (sample, Sample(*plain, sample.dtype, sample.mode)):
        with contextlib.suppress(Exception):
            args, kwargs = each.copy()
            before = torch.get_rng_state()
            results = [t for t in tensors(info.op(*args, **kwargs)) if t.requires_grad]
            each.is_random = not torch.equal(before, torch.get_rng_state())
            torch.autograd.backward(results, [torch.ones_like(t) for t in results])
            return each
    return None


def draw(info, seed=0, vary=False, dtypes=DTYPES):
    """Three samples for each dtype: static on the CPU, dynamic on the CPU, and either way under ptxsim.

    With `vary`, each is given another memory layout, or NaNs, infinities and other extremes.
    """
    rng, samples = random.Random(f"{seed} {info.full_name}"), []
    first_is_dynamic = rng.random() < 0.5
    for position, dtype in enumerate(each for each in dtypes if info.supports_dtype(each, "cpu")):
        differentiable = (dtype.is_floating_point or dtype.is_complex) and info.supports_autograd
        torch.manual_seed(rng.getrandbits(32))
        pool = list(info.sample_inputs_func(info, "cpu", dtype, differentiable))
        rng.shuffle(pool)
        for mode in (Mode(True, first_is_dynamic == (position % 2 == 0)), Mode(False, True), Mode(False, False)):
            for _ in range(len(pool)):
                pool.append(given := pool.pop(0))  # An op with few samples has them run in several modes.
                call = (given.input, *given.args), given.kwargs
                if mode.simulated and any(t.numel() > MOST_SIMULATED_ELEMENTS for t in tensors(call)):
                    continue
                if vary and all(t.layout == torch.strided for t in tensors(call)):
                    changes = [_with_another_layout, *([] if HANGS_ON_NAN.search(info.full_name) else [_with_extremes])]
                    call = tree_map_only(Tensor, rng.choice(changes), call)
                if sample := _accepted(info, Sample(*call, dtype, mode)):
                    samples.append(sample)
                    break
    return samples
