"""Orthogonal polynomials, by their recurrences. A low, constant degree is written out, and any other takes a loop."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from fuser.aten.rules.registry import RULES, Rule, computed_apart, prefer_the_library
from fuser.graph.emitter import Emitter, Term
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes

HIGHEST_WRITTEN_OUT = 32
HIGHEST_RECURRENT_CHEBYSHEV = 8  # Between -1 and 1, a higher degree is quicker and more exact by sines and cosines.
HIGHEST_HERMITE = {torch.float32: 128, torch.float64: 512}  # Eager gives NaN for a higher degree.

Degree = Value | int  # A tensor holds whole numbers, as floats.


class Recurrence(NamedTuple):
    """y(k + 1) = ((a + a_step k) y(k) - (c + c_step k) y(k - 1)) / (1 + d_step k), from y(0) = 1 and y(1) = first."""

    first: Value
    a: Value
    a_step: Term = 0
    c: int = 0
    c_step: int = 0
    d_step: int = 0


def _written_out(b: Emitter, n: int, rule: Recurrence) -> Value:
    first, a, a_step, c, c_step, d_step = rule
    before, last = b.full(first.shape, 1, first.dtype, first.device), first
    for k in range(1, n):
        factor = a if a_step == 0 else b.add(a, b.mul(a_step, k))
        following = b.sub(b.mul(factor, last), b.mul(before, c + c_step * k))
        before, last = last, b.div(following, 1 + d_step * k) if d_step else following
    return last if n else before


def _tensor(b: Emitter, n: Degree, like: Value) -> Value:
    return n if isinstance(n, Value) else b.full((), n, like.dtype, like.device)


def _unless(b: Emitter, is_known: Value, known: Term, n: Degree, rule: Recurrence) -> Value:
    """y(n), except where the result is known. A loop is given that as y(1), and takes no steps there."""
    if isinstance(n, int) and n <= HIGHEST_WRITTEN_OUT:
        return b.where(is_known, known, _written_out(b, n, rule))

    def apart(x: Value) -> Value:
        """On a CPU the loop would keep the work before and after it from being vectorised."""
        return computed_apart(b, x) if b.for_c else x

    first = apart(b.where(is_known, known, rule.first))
    return apart(b.polynomial(b.where(is_known, 1, _tensor(b, n, first)), first, *rule[1:]))


def _sign_to_the(b: Emitter, x: Value, n: Degree) -> Value:
    half = b.mul(_tensor(b, n, x), 0.5)
    return b.where(b.and_(b.lt(x, 0), b.ne(b.floor(half), half)), -1, _tensor(b, 1, x))


def _chebyshev(slope: int, constant: int, is_shifted: bool, b: Emitter, x: Value, n: Degree) -> Value:
    """The four kinds differ only in y(1) = slope x + constant.

    At x = cos t, each is cos nt + (y(1) - x) sin nt / sin t. A negative x is mirrored, since t is more exact near 0.
    """
    x = b.sub(b.add(x, x), 1) if is_shifted else x
    rule = Recurrence(b.add(b.mul(x, slope), constant), b.add(x, x), c=1)
    if isinstance(n, int) and n <= HIGHEST_RECURRENT_CHEBYSHEV:
        return _written_out(b, n, rule)
    size = b.abs(x)
    angle = b.mul(b.acos(size), n)
    closed = b.cos(angle)
    if (slope, constant) != (1, 0):
        ratio = b.div(b.sin(angle), b.sqrt(b.mul(b.sub(1, size), b.add(1, size))))
        excess = b.add(b.mul(size, slope - 1), b.mul(_sign_to_the(b, x, 1), constant))
        closed = b.fma(excess, b.where(b.eq(size, 1), n, ratio), closed)
    closed = b.mul(closed, _sign_to_the(b, x, n))
    is_closed = b.and_(b.le(size, 1), b.gt(_tensor(b, n, x), HIGHEST_RECURRENT_CHEBYSHEV))
    return _unless(b, is_closed, closed, n, rule)


def _hermite(scale: int, b: Emitter, x: Value, n: Degree) -> Value:
    is_too_high, scaled = b.gt(_tensor(b, n, x), HIGHEST_HERMITE[x.dtype]), b.mul(x, scale)
    return _unless(b, is_too_high, math.nan, n, Recurrence(scaled, scaled, c_step=scale))


def _laguerre(b: Emitter, x: Value, n: Degree) -> Value:
    return _unless(b, b.eq(x, 0), 1, n, Recurrence(b.sub(1, x), b.sub(1, x), a_step=2, c_step=1, d_step=1))


def _legendre(b: Emitter, x: Value, n: Degree) -> Value:
    rule = Recurrence(x, x, a_step=b.add(x, x), c_step=1, d_step=1)
    return _unless(b, b.eq(b.abs(x), 1), _sign_to_the(b, x, n), n, rule)


def _polynomial(family: Rule, b: Emitter, x: Term, n: Term) -> Value:
    """As in eager, the degree is promoted to a float and then truncated, and a negative one gives 0."""
    dtype = b.float_type(x, n)
    wide = dtypes.wide(dtype)
    point = b.cast(x, wide) if isinstance(x, Value) else b.full((), x, wide)
    if isinstance(n, int | float) and abs(n) < 1 << 24:
        return b.narrow(family(b, point, int(n)), dtype) if n > -1 else b.full(point.shape, 0, dtype, point.device)
    degree = b.trunc(b.cast(n, wide) if isinstance(n, Value) else b.full((), n, wide, point.device))
    is_valid = b.and_(b.ge(degree, 0), b.lt(degree, 2.0**63))
    degree = b.where(is_valid, degree, 0)
    if b.for_c:
        prefer_the_library(b, "its degree is not a constant, and on a CPU a kernel's loop is no faster than eager's")
        # gcc does not vectorise Chebyshev's sines and cosines if it sees that their angle may be the 0 above.
        degree = computed_apart(b, degree)
    else:  # This changes no element. It bounds the loop for the lanes past a tensor's end, which hold anything.
        degree = b.minimum(degree, b.reduce("max", degree, range(degree.rank)))
    return b.narrow(b.where(is_valid, family(b, point, degree), 0), dtype)


_FAMILIES: dict[str, Rule] = {
    "hermite_polynomial_h": functools.partial(_hermite, 2),
    "hermite_polynomial_he": functools.partial(_hermite, 1),
    "laguerre_polynomial_l": _laguerre,
    "legendre_polynomial_p": _legendre,
}
for _kind, _first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _FAMILIES[f"chebyshev_polynomial_{_kind}"] = functools.partial(_chebyshev, *_first, False)
    _FAMILIES[f"shifted_chebyshev_polynomial_{_kind}"] = functools.partial(_chebyshev, *_first, True)
RULES.update({f"special_{name}": functools.partial(_polynomial, family) for name, family in _FAMILIES.items()})
