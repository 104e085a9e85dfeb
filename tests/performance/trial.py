"""One workload at one size: run a step of it, and judge a step's results against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from checkout import is_on_the_mock
from spec import Args, Workload, tensors
from torch import Tensor
from torch.utils._pytree import tree_map_only

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def cases(workloads: list[Workload], dynamic: bool, forward_only: bool = False) -> Iterator[tuple[str, Workload, bool]]:
    """(label, workload, backward) for each row of a table."""
    for w in workloads:
        if w.dynamic or not dynamic:
            yield f"{w.name} fwd", w, False
            if w.backward and not forward_only:
                yield f"{w.name} fwd+bwd", w, True


def step(fn: Callable[..., Any], args: Args, seeds: list[Tensor]) -> list[Tensor]:
    """The outputs, then the input gradients if there are output gradients (`seeds`)."""
    with torch.set_grad_enabled(bool(seeds)):
        outputs = tensors(fn(*args))
    if not seeds:
        return outputs
    leaves = [t for t in tensors(args) if t.requires_grad]
    return outputs + list(torch.autograd.grad(outputs, leaves, seeds))


def remake(args: Args, make: Callable[[Tensor], Tensor]) -> Args:
    """New leaves `make(t)` that keep each tensor's Parameter-ness and requires_grad."""

    def leaf(t: Tensor) -> Tensor:
        new = make(t.detach())
        if isinstance(t, torch.nn.Parameter):
            return torch.nn.Parameter(new, t.requires_grad)
        return new.requires_grad_(t.requires_grad)

    return tree_map_only(Tensor, leaf, args)


class Trial:
    """Inputs, and eager's results on them both as they are and in a wider float type."""

    def __init__(
        self,
        w: Workload,
        size: str,
        device: str,
        dtype: torch.dtype,
        backward: bool,
        has_references: bool = True,
    ):
        self.args = w.build(size, device, dtype, backward)
        self.seeds: list[Tensor] = []
        if backward:
            torch.manual_seed(1)
            self.seeds = [torch.randn_like(t) for t in step(w.fn, self.fresh_args(), [])]
        if not has_references:
            return
        wide = torch.float64 if dtype == torch.float32 else torch.float32

        def widen(t: Tensor) -> Tensor:
            return t.to(wide if t.dtype == dtype else t.dtype, copy=True)

        self.eager = self.results(w.fn)
        args = remake(self.args, widen)
        self.exact = detach(step(w.fn, args, [widen(s) for s in self.seeds]) + tensors(args))
        self.eps = torch.finfo(dtype).eps

    def fresh_args(self) -> Args:
        return remake(self.args, Tensor.clone)

    def results(self, fn: Callable[..., Any]) -> list[Tensor]:
        """Outputs, gradients, and the inputs as the call left them."""
        args = self.fresh_args()
        return detach(step(fn, args, self.seeds) + tensors(args))

    def check(self, results: list[Tensor]) -> None:
        """Raise unless every result is about as close to the wide run as eager's is.

        A fused kernel rounds less often than eager, so the two cannot be compared directly.
        """
        if len(results) != len(self.eager):
            raise AssertionError(f"{len(results)} results, eager has {len(self.eager)}")
        for i, (got, eager, exact) in enumerate(zip(results, self.eager, self.exact)):
            if (got.shape, got.dtype) != (eager.shape, eager.dtype):
                raise AssertionError(f"result {i} is {got.dtype}{list(got.shape)}, unlike eager's")
            if is_on_the_mock() or torch.equal(got, eager):
                continue
            if not got.is_floating_point():
                raise AssertionError(f"result {i} differs from eager's")
            for measure in (largest, typical):
                error = measure(got.to(exact.dtype) - exact)
                allowed = 3 * measure(eager.to(exact.dtype) - exact)
                allowed += max(self.eps, 2e-5) * measure(exact)
                if not error <= allowed:  # also true of NaN
                    raise AssertionError(f"result {i}: {measure.__name__} error {error:.3g} > {allowed:.3g}")


def largest(t: Tensor) -> float:
    return t.abs().max().item()


def typical(t: Tensor) -> float:
    return t.abs().mean().item()


def detach(results: list[Tensor]) -> list[Tensor]:
    return [t.detach() for t in results]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
