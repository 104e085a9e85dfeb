"""Tell rounding from a fault, given eager's result and the exact one, which float64 stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.graph.ir import leaves, map_leaves

# Of an element. Halves get two units in the last place, and wider types what a long sum or a GPU's exponential needs.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
EAGERS_ERRORS = 4  # So many times eager's own error are rounding too.
TRIALS, SAMPLES = 8, 1 << 16

Reference = Callable[[Sequence[Any], bool], Tensor]  # of operands, and of whether to compute in float64


class Mismatch(NamedTuple):
    expected: Tensor
    allowed: Tensor
    summary: str


def _is_float(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def widened(tree: Any) -> Any:
    """With float64 for every other type of float, as a tensor's and as an argument."""

    def widen(item: Any) -> Any:
        is_type = isinstance(item, torch.dtype) and item.is_floating_point
        return torch.float64 if is_type else item.double() if _is_float(item) else item

    return map_leaves(widen, tree)


def _quantile(values: Tensor, fraction: float) -> float:
    values = values.flatten()[:: values.numel() // SAMPLES | 1]
    values = values[values.isfinite()]
    return values.quantile(fraction, interpolation="higher").item() if values.numel() else 0.0


def _allowed(eager: Tensor, exact: Tensor) -> Tensor:
    """Quantiles, so that neither a mask's huge numbers nor a few jumps hide a fault in the other elements."""
    if not eager.is_floating_point():
        return torch.zeros_like(exact)
    tolerance, size = TOLERANCES.get(eager.dtype, torch.finfo(eager.dtype).eps), exact.abs()
    error = (eager.double() - exact).abs()
    floor = tolerance * _quantile(size.masked_fill(size == 0, math.nan), 0.25) + torch.finfo(eager.dtype).tiny
    cancellation = max(_quantile(error - tolerance * size, 0.99), 0)
    return (tolerance * size + floor + EAGERS_ERRORS * (error + cancellation)).nan_to_num(0, 0)


def _excess(got: Tensor, eager: Tensor, exact: Tensor, allowed: Tensor) -> Tensor:
    """Each element's error, over what rounding allows it."""
    if not eager.is_floating_point():
        return torch.where((got == eager) | (got == exact), 0.0, math.inf)
    got, eager, rounded = got.double(), eager.double(), exact.to(eager.dtype).double()
    is_same = (got == eager) | (got == rounded) | (got.isnan() & (eager.isnan() | exact.isnan()))
    return ((got - exact).abs() / allowed).nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)


def _shaken(reference: Reference, operands: Sequence[Any]) -> Iterator[Tensor]:
    """Exact results, for operands that have each been moved by about a rounding."""
    floats = [each for each in leaves(operands) if _is_float(each)]
    unit = max((torch.finfo(each.dtype).eps * (16 if each.itemsize >= 4 else 1) for each in floats), default=0)
    generator = torch.Generator().manual_seed(0)

    def shake(x: Any) -> Any:
        if not _is_float(x):
            return x
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float64, device="cpu").to(x.device)
        return x.double() * (1 + unit * (2 * noise - 1))

    for _ in range(TRIALS * bool(floats)):
        with suppress(RuntimeError, IndexError):  # An index that is computed from floats may now be out of range.
            yield reference(map_leaves(shake, operands), True)


def mismatch(
    got: Tensor, eager: Tensor, exact: Tensor, reference: Reference, operands: Sequence[Any]
) -> Mismatch | None:
    """Errors past the tolerance are still rounding if moving the operands by a rounding makes as many as large.

    That is so where a sum cancels, and where a comparison is close.
    """
    allowed = _allowed(eager, exact)
    excess = _excess(got, eager, exact, allowed)
    if not (count := int((excess > 1).sum())):
        return None
    noise = torch.zeros_like(excess)
    for each in _shaken(reference, operands):
        noise = torch.maximum(noise, _excess(each, eager, exact, allowed))
    if (excess.flatten().topk(count).values <= 2 * noise.flatten().topk(count).values).all():
        return None
    worst = tuple(map(int, torch.unravel_index(excess.masked_fill(excess <= 2 * noise, 0).argmax(), got.shape)))
    ours, theirs, wide = (f"{each[worst].item():.8g}" for each in (got, eager, exact))
    summary = f"{count:,} of {got.numel():,} elements differ by more than rounding."
    return Mismatch(
        exact, allowed, f"{summary} At {list(worst)} it gives {ours}; eager gives {theirs}, and float64 {wide}."
    )
