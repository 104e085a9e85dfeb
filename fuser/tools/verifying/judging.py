"""Tell rounding from a fault, by comparing with eager's result and with one computed in float64."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuser.graph.ir import leaves, map_leaves

# Relative, for each element. Half precision gets two units in the last place. Wider types get enough for a long sum,
# or for a GPU's exponential.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
EAGERS_ERRORS = 4  # An error up to this many times eager's own also counts as rounding.
TRIALS = 8  # of `_shaken`, each in both directions
SAMPLES = 1 << 16  # the elements from which a quantile is estimated

# A function that a reference applies to its operands and to each intermediate value. With None it uses eager's types.
Precision = Callable[[Any], Any] | None
Reference = Callable[[Sequence[Any], Precision], Tensor]


class Mismatch(NamedTuple):
    expected: Tensor
    allowed: Tensor
    summary: str


def _is_float(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def widened(tree: Any) -> Any:
    """The tree with every floating-point tensor and dtype made float64."""

    def widen(item: Any) -> Any:
        is_type = isinstance(item, torch.dtype) and item.is_floating_point
        return torch.float64 if is_type else item.double() if _is_float(item) else item

    return map_leaves(widen, tree)


def _quantile(values: Tensor, fraction: float) -> float:
    values = values.flatten()[:: values.numel() // SAMPLES | 1]
    values = values[values.isfinite()]
    return values.quantile(fraction, interpolation="higher").item() if values.numel() else 0.0


def _allowed(eager: Tensor, exact: Tensor) -> Tensor:
    """The error allowed in each element.

    The scale comes from quantiles, so that a mask's huge values or a few outliers cannot excuse the other elements.
    """
    if not eager.is_floating_point():
        return torch.zeros_like(exact)
    tolerance, size = TOLERANCES.get(eager.dtype, torch.finfo(eager.dtype).eps), exact.abs()
    error = (eager.double() - exact).abs()
    floor = tolerance * _quantile(size.masked_fill(size == 0, math.nan), 0.25) + torch.finfo(eager.dtype).tiny
    cancellation = max(_quantile(error - tolerance * size, 0.99), 0)
    return (tolerance * size + floor + EAGERS_ERRORS * (error + cancellation)).nan_to_num(0, 0)


def _is_between(got: Tensor, low: Tensor, high: Tensor, allowed: Tensor) -> Tensor:
    if not got.is_floating_point():
        return (low <= got) & (got <= high)
    return (low - allowed <= got.double()) & (got.double() <= high + allowed)


def _shaken(reference: Reference, operands: Sequence[Any], like: Tensor) -> Iterator[Tensor]:
    """Results in float64, with every operand and intermediate value moved at random by about one rounding error."""
    floats = [each for each in leaves([operands, like]) if _is_float(each)] or [torch.zeros(0, dtype=torch.float32)]
    unit = max(torch.finfo(each.dtype).eps * (16 if each.itemsize >= 4 else 1) for each in floats)
    generator = torch.Generator()

    def shake(step: float, x: Any) -> Any:
        if not _is_float(x):
            return x
        signs = torch.randint(2, x.shape, generator=generator, dtype=torch.int8, device="cpu").to(x.device) * 2 - 1
        return x.double() * (1 + step * signs.double())

    for seed, step in itertools.product(range(TRIALS), (unit, -unit)):
        generator.manual_seed(seed)
        with suppress(Exception):  # An op may not take float64, or an index computed from floats may be out of range.
            yield reference(operands, functools.partial(map_leaves, functools.partial(shake, step)))


def mismatch(got: Tensor, eager: Tensor, reference: Reference, operands: Sequence[Any]) -> Mismatch | None:
    """None if `got` is right.

    An element outside the tolerance still passes if it is within the range of the `_shaken` results. That matters where
    a sum cancels, and where a comparison is close.
    """
    try:
        exact = reference(operands, widened)
    except Exception:  # Not every op takes float64, a user's least of all.
        exact = widened(eager)
    allowed, low, high = _allowed(eager, exact), exact, exact
    is_right = _is_between(got, low, high, allowed)
    for each in (eager, exact.to(eager.dtype)):
        is_right |= (widened(got) == widened(each)) | (got.isnan() & each.isnan())
    for each in () if is_right.all() else _shaken(reference, operands, got):
        low, high = torch.where(each < low, each, low), torch.where(each > high, each, high)
        if (is_right := is_right | _is_between(got, low, high, allowed) | (got.isnan() & each.isnan())).all():
            break
    if is_right.all():
        return None
    errors = (got.double() - exact.double()).abs().nan_to_num(math.inf).masked_fill(is_right, -1)
    worst = tuple(map(int, torch.unravel_index(errors.argmax(), got.shape)))
    ours, theirs, wide = (f"{each[worst].item():.8g}" for each in (got, eager, exact))
    summary = f"{(~is_right).sum():,} of {got.numel():,} elements differ by more than rounding."
    summary += f" At {list(worst)} it gives {ours}; eager gives {theirs}, and float64 {wide}."
    return Mismatch(torch.where(is_right, widened(got), exact), allowed, summary)
