"""Polynomials that stand for functions. Their coefficients are found when a rule first needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.polynomial import chebyshev

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value

HIGHEST_DEGREE = 40
NOISE = 2e-15  # in a fit's coefficients, from rounding the function's values to float64

Function = Callable[[np.ndarray], np.ndarray]


def polynomial(b: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    *lower, highest = coefficients
    total = b.full(x.shape, highest, x.dtype, x.device)
    for coefficient in reversed(lower):
        total = b.fma(total, x, coefficient)
    return total


def fitted(b: Emitter, x: Value, function: Function, end: float) -> Value:
    """A smooth `function` whose values are at most about 1, for `x` from 0 to `end`, to the precision of `x`."""
    return polynomial(b, b.fma(x, 2 / end, -1), _fit(function, end, max(torch.finfo(x.dtype).eps / 8, NOISE)))


@functools.cache
def _fit(function: Function, end: float, tolerance: float) -> list[float]:
    """Chebyshev's series, up to its first term that is too small to matter, in powers of a variable from -1 to 1."""
    points = chebyshev.chebpts1(HIGHEST_DEGREE + 1)
    terms = chebyshev.chebfit(points, function((points + 1) * end / 2), HIGHEST_DEGREE)
    count = next(k for k, term in enumerate(terms) if abs(term) < tolerance)
    return [float(each) for each in chebyshev.cheb2poly(terms[:count])]
