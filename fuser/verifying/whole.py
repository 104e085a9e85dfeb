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

from fuser.frontend.compile import tensors_in
from fuser.graph.ir import map_leaves
from fuser.verifying.judging import EAGERS_ERRORS, widened

GROSS = 0.05  # of the norm
Outcome = dict[str, list[Tensor]]  # the results, and their gradients


def outcome(result: Any, differentiable: Sequence[Tensor]) -> Outcome:
    results = [each for each in tensors_in([result], set()) if each.layout == torch.strided]
    roots, generator = [each for each in results if each.requires_grad], torch.Generator().manual_seed(0)
    found = {"results": [each.detach().clone() for each in results]}
    if roots and differentiable:
        given = [torch.randn(each.shape, generator=generator, dtype=torch.float32, device="cpu") for each in roots]
        seeds = [seed.to(each.device, each.dtype) for seed, each in zip(given, roots)]
        gradients = torch.autograd.grad(roots, differentiable, seeds, retain_graph=True, materialize_grads=True)
        found["gradients"] = [each.to_dense() for each in gradients]
    return found


def _distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """Over their norm. Where either is not finite, any difference counts as much as a typical element."""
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
    return math.sqrt(error / size if size else float(error > 0)) + math.sqrt(strays / max(count, 1))


def distances(ours: Outcome, theirs: Outcome) -> dict[str, float]:
    """The farthest of the results, and all the gradients together, since some of those are nothing but rounding."""
    pairs = zip(ours["results"], theirs["results"])
    found = {"results": max((_distance([a], [b]) for a, b in pairs), default=0.0)}
    found |= {"results": math.inf} if len(ours["results"]) != len(theirs["results"]) else {}
    return found | {name: _distance(ours.get(name, ()), theirs[name]) for name in theirs if name != "results"}


class InFloat64(TorchFunctionMode):
    """Each narrower tensor has a twin that takes its place, so that writes to it last."""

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


def beyond_rounding(ours: Outcome, eager: Outcome, exact: Outcome) -> list[str]:
    """Those that are much farther from the exact ones than eager's are."""
    own, theirs = distances(ours, exact), distances(eager, exact)
    return [name for name in own if own[name] > GROSS + EAGERS_ERRORS * theirs[name]]
