"""Compare a whole call with eager's, for what lies outside the kernels: rewrites, tracing and the executor.

Rounding adds up over a model, and can flip a choice such as an expert's. So only a gross difference counts here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuser.graph.ir import map_leaves
from fuser.tools.verifying.judging import EAGERS_ERRORS, widened
from fuser.tools.verifying.objects import reachable

GROSS = 0.05  # of the norm
LEAST_ELEMENT = 1e-4  # A result that is smaller on average may be nothing but rounding, and counts as this large.
Outcome = dict[str, list[Tensor]]  # the results with what has been written, and their gradients


def outcome(result: Any, written: Sequence[Tensor], differentiable: Sequence[Tensor]) -> Outcome:
    results = [each for each in reachable(result) if isinstance(each, Tensor) and each.layout == torch.strided]
    roots, generator = [each for each in results if each.grad_fn], torch.Generator().manual_seed(0)
    found = {"results": [each.detach().clone() for each in (*results, *written)]}
    if roots and differentiable:
        given = [torch.randn(each.shape, generator=generator, dtype=torch.float32, device="cpu") for each in roots]
        seeds = [seed.to(each.device, each.dtype) for seed, each in zip(given, roots)]
        found["gradients"] = [each.to_dense() for each in _gradients(roots, differentiable, seeds)]
    return found


def _gradients(roots: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
    """Avoids `backward` where it can, since that runs hooks, which may step an optimizer or talk to other ranks."""
    try:
        return torch.autograd.grad(roots, inputs, seeds, retain_graph=True, materialize_grads=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    for each in (inputs := [each for each in inputs if each.is_leaf]):
        each.grad = None
    torch.autograd.backward(roots, seeds, retain_graph=True)
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]


def _distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The norm of the difference over the norm of `theirs`.

    An element that is NaN or huge on only one side counts as an error the size of a typical element.
    """
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    error = size = strays = count = 0.0
    for pair in zip(ours, theirs):
        a, b = (each.to(torch.complex128 if each.is_complex() else torch.float64) for each in pair)
        is_finite = (a.abs() < 1e30) & (b.abs() < 1e30)  # A mask's least number would drown the rest.
        error += (a - b)[is_finite].abs().square().sum().item()
        size += b[is_finite].abs().square().sum().item()
        is_alike = (a.isnan() == b.isnan()) & ((a.abs() >= 1e30) == (b.abs() >= 1e30))
        strays, count = strays + (~is_alike).sum().item(), count + b.numel()
    return math.sqrt(error / max(size, max(count, 1) * LEAST_ELEMENT**2)) + math.sqrt(strays / max(count, 1))


def distances(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """For the results, the largest distance. Gradients are taken together, since some are only rounding noise."""
    pairs = zip(ours["results"], theirs["results"])
    found = {"results": max((_distance([a], [b]) for a, b in pairs), default=0.0)}
    found |= {"results": math.inf} if len(ours["results"]) != len(theirs["results"]) else {}
    return found | {name: _distance(ours.get(name, ()), theirs[name]) for name in theirs if name != "results"}


class InFloat64(TorchFunctionMode):
    """Runs everything in float64. Each narrower tensor gets one float64 twin, so that writes to it are kept."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[Tensor, Tensor] = {}

    def twin(self, item: Any) -> Any:
        if not isinstance(item, Tensor) or item.dtype == torch.float64 or not item.is_floating_point():
            return widened(item)
        if item not in self.twins:
            self.twins[item] = item.double()
        return self.twins[item]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = Tensor.double if func in (Tensor.float, Tensor.half, Tensor.bfloat16) else func
        return func(*map_leaves(self.twin, args), **map_leaves(self.twin, kwargs or {}))


def beyond_rounding(ours: Outcome, eager: Outcome, exact: Outcome) -> bool:
    """Whether ours is much farther from the exact outcome than eager's is."""
    own, theirs = distances(ours, exact), distances(eager, exact)
    return any(own[name] > GROSS + EAGERS_ERRORS * theirs[name] for name in own)
