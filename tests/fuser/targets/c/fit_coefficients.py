"""Fit the polynomials and ratios in the C maths headers, and print their coefficients from the constant term up.

    python tests/fuser/targets/c/fit_coefficients.py [NAME ...]

To add a function, add a row to `FITS`, paste what this prints into a header, and give it a row in test_c_math.py.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 40
POINTS, ROUNDS = 600, 400


class Fit(NamedTuple):
    function: Callable
    low: float
    high: float
    degree: int
    denominator_degree: int = 0  # The denominator's constant term is 1.
    weight: Callable | None = None  # what an error is multiplied by; by default, the error is relative
    dtype: type = np.float64


def in_square(function):
    """A function of x, as one of x^2."""
    return lambda square: function(mp.sqrt(square))


def odd_tail(function, high, degree):
    """P, where function(x) = x + x^3 P(x^2)."""
    tail, weight = in_square(lambda x: (function(x) - x) / x**3), in_square(lambda x: x**3 / function(x))
    return Fit(tail, 0, high**2, degree, weight=weight, dtype=np.float32)


def logarithm_tail(base):
    """P, where the logarithm of 1 + f is f c + f P(f), and c is 1 / ln(base) rounded to float32."""
    lead = float(np.float32(1 / mp.log(base)))
    tail, weight = (lambda f: mp.log(1 + f, base) / f - lead), (lambda f: f / mp.log(1 + f, base))
    return Fit(tail, 0.5**0.5 - 1, 2**0.5 - 1, 9, weight=weight, dtype=np.float32)


def erfinv_over_argument(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


FITS = {
    "log2": logarithm_tail(2),
    "log10": logarithm_tail(10),
    "sinh": odd_tail(mp.sinh, 0.347, 1),
    "cosh": Fit(in_square(lambda x: (mp.cosh(x) - 1) / x**2), 0, 0.347**2, 2, weight=lambda z: z, dtype=np.float32),
    "asin": odd_tail(mp.asin, 0.5, 4),
    "atan": odd_tail(mp.atan, 1, 7),
    "tan": Fit(in_square(lambda f: mp.tan(2 * mp.pi * f) / f), 0, 1 / 64, 2, 2),
    "wide_exp2": Fit(lambda r: (2**r - 1) / r, -0.5, 0.5, 5, weight=lambda r: abs(r) / 2**r),
    "wide_log2": Fit(in_square(lambda s: 2 * mp.atanh(s) / s / mp.log(2)), 0, 0.21**2, 4),
    "erfcx": Fit(lambda x: mp.erfc(x) * mp.exp(x * x), 0, 1e4, 5, 6),
    "erfinv": Fit(erfinv_over_argument, 0, 16, 5, 5),
    "lgamma": Fit(lambda z: mp.loggamma(z) / (z - 1) / (z - 2), 1, 8, 5, 5),
    "lgamma_sine": Fit(in_square(lambda f: mp.sinc(mp.pi * f)), 0, 0.25, 5),
    "bessel_i0": Fit(lambda x: mp.besseli(0, x) / mp.exp(x), 0, 93, 9, 9),
    "bessel_i1": Fit(lambda x: mp.besseli(1, x) / mp.exp(x) / x, 0, 93, 9, 9),
}


def solve(fit):
    """Lawson's method: repeated least squares, in which the points with the largest errors gain weight."""
    nodes = (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    # A long interval gets most of its points near its start, where the function bends.
    x = fit.low + np.expm1(nodes * np.log1p(fit.high - fit.low))
    y = np.array([float(fit.function(mp.mpf(point))) for point in x])
    weight = np.array([float(fit.weight(mp.mpf(point))) for point in x]) if fit.weight else 1 / np.abs(y)
    above = np.vander(x, fit.degree + 1, increasing=True)
    below = np.vander(x, fit.denominator_degree + 1, increasing=True)[:, 1:]
    emphasis, denominator, best = np.ones(POINTS), (1 + x) ** fit.denominator_degree, (np.inf, None, None)
    for _ in range(ROUNDS):
        scale = np.sqrt(emphasis) * weight / denominator
        matrix = np.hstack([above, -y[:, None] * below]) * scale[:, None]
        norms = np.linalg.norm(matrix, axis=0)
        found = (np.linalg.lstsq(matrix / norms, y * scale, rcond=1e-16)[0] / norms).astype(fit.dtype)
        top, bottom = found[: fit.degree + 1], found[fit.degree + 1 :]
        denominator = 1 + below @ bottom
        error = np.abs((above @ top / denominator - y) * weight)
        if error.max() < best[0] and (denominator > 0).all():
            best = error.max(), top, bottom
        emphasis *= np.sqrt(error / error.max()) + 1e-3
        emphasis /= emphasis.max()
    return best


if __name__ == "__main__":
    for name in sys.argv[1:] or FITS:
        error, top, bottom = solve(FITS[name])
        suffix = "f" if FITS[name].dtype is np.float32 else ""
        print(f"{name}: error {error:.2g}\n  P:", ", ".join(f"{c!s}{suffix}" for c in top))
        if len(bottom):
            print("  Q: 1.0,", ", ".join(f"{c!s}{suffix}" for c in bottom))
