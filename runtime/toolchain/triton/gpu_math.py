"""A GPU's arithmetic on NumPy arrays, where Triton's interpreter lacks it or gets it wrong."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np
import torch


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bfloat16, with ties to even."""
    single = values.astype(np.float32)
    # Rounding to odd on the way through float32 keeps a wider value from being rounded twice.
    bits = (single.view(np.uint32) - (np.abs(single) > np.abs(values.astype(np.float64)))) | (single != values)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(single), 0x7FFF, rounded).astype(np.uint16)


def fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Rounds once. NumPy has no such function, so this is the C library's."""
    name, real = ("fma", ctypes.c_double) if z.dtype == np.float64 else ("fmaf", ctypes.c_float)
    function = ctypes.CFUNCTYPE(real, real, real, real)((name, ctypes.CDLL("libm.so.6")))
    return np.frompyfunc(function, 3, 1)(x, y, z).astype(z.dtype)


def umulhi(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The high half of the product, with the operands read as unsigned whatever their type."""
    unsigned = np.dtype(f"u{x.itemsize}")
    product = x.view(unsigned).astype(object) * y.view(unsigned).astype(object)
    return (product >> 8 * x.itemsize).astype(unsigned).view(x.dtype)


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: function(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)


_SAME_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "fmod floor ceil trunc rint copysign hypot nextafter abs isnan isinf"
)

LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "pow": lambda x, y: np.power(x, y).astype(x.dtype),  # the exponent may be an integer
    "rsqrt": _from_torch(torch.rsqrt),
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "nearbyint": np.rint,
    "fma": fma,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "div_rn": np.divide,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "erf": _from_torch(torch.erf),
    "erfc": _from_torch(torch.erfc),
    "erfinv": _from_torch(torch.erfinv),
    "erfcx": _from_torch(torch.special.erfcx),
    "lgamma": _from_torch(torch.lgamma),
    "cyl_bessel_i0": _from_torch(torch.special.i0),
    "cyl_bessel_i1": _from_torch(torch.special.i1),
}
