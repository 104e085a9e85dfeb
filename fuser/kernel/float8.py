"""Conversions between float32 and the 8-bit floats, in integer ops, so that they are eager's on every target."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple, Protocol

import torch

from fuser.kernel.ir import Ref


class OpWriter(Protocol):
    """What these conversions need of a kernel's `Body`, which calls them."""

    def dtype(self, ref: Ref) -> torch.dtype: ...
    def constant(self, value: float, dtype: torch.dtype) -> Ref: ...
    def cast(self, ref: Ref, dtype: torch.dtype) -> Ref: ...
    def bitcast(self, ref: Ref, dtype: torch.dtype) -> Ref: ...
    def compute(self, name: str, *args: Ref) -> Ref: ...
    def select(self, condition: Ref, a: Ref, b: Ref) -> Ref: ...


class Format(NamedTuple):
    mantissa: int  # bits
    bias: int
    greatest: int  # the code of the greatest finite number
    overflow: int  # the code of whatever is greater


# What overflows becomes NaN in some versions of PyTorch, and the greatest number in others.
_SATURATES = not math.isnan(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).item())
FORMATS = {
    torch.float8_e4m3fn: Format(3, 7, 0x7E, 0x7E if _SATURATES else 0x7F),
    torch.float8_e5m2: Format(2, 15, 0x7B, 0x7C),
}
NAN = 0x7F


def _bits_of(number: float) -> int:
    return int(struct.unpack("i", struct.pack("f", number))[0])


def _with(body: OpWriter, name: str, ref: Ref, number: float) -> Ref:
    return body.compute(name, ref, body.constant(number, body.dtype(ref)))


def encode(body: OpWriter, x: Ref, dtype: torch.dtype) -> Ref:
    """Rounds to the nearest, and a tie to the even."""
    mantissa, bias, _, overflow = FORMATS[dtype]
    dropped, size = 23 - mantissa, body.compute("abs", x)
    bits = body.bitcast(size, torch.int32)
    odd = _with(body, "and", _with(body, "shift_right", bits, dropped), 1)
    rounded = _with(body, "add", body.compute("add", bits, odd), ((bias - 127) << 23) + (1 << (dropped - 1)) - 1)
    normal = _with(body, "minimum", _with(body, "shift_right", rounded, dropped), overflow)
    unit = 2.0 ** (24 - bias - mantissa)  # Its last bit is worth the least subnormal, so adding it rounds to those.
    subnormal = _with(body, "sub", body.bitcast(_with(body, "add", size, unit), torch.int32), _bits_of(unit))
    code = body.select(_with(body, "lt", size, 2.0 ** (1 - bias)), subnormal, normal)
    code = body.select(body.compute("ne", x, x), body.constant(NAN, torch.int32), code)
    sign = _with(body, "and", _with(body, "shift_right", body.bitcast(x, torch.int32), 24), 0x80)
    return body.bitcast(body.cast(body.compute("or", code, sign), torch.uint8), dtype)


def decode(body: OpWriter, x: Ref) -> Ref:
    mantissa, bias, greatest, overflow = FORMATS[body.dtype(x)]
    byte = body.cast(body.bitcast(x, torch.uint8), torch.int32)
    code = _with(body, "and", byte, 0x7F)
    normal = _with(body, "add", _with(body, "shift_left", code, 23 - mantissa), (127 - bias) << 23)
    subnormal = _with(body, "mul", body.cast(code, torch.float32), 2.0 ** (1 - bias - mantissa))
    size = body.select(_with(body, "lt", code, 1 << mantissa), subnormal, body.bitcast(normal, torch.float32))
    size = body.select(_with(body, "gt", code, greatest), body.constant(math.nan, torch.float32), size)
    if greatest < overflow < NAN:
        size = body.select(_with(body, "eq", code, overflow), body.constant(math.inf, torch.float32), size)
    return body.select(_with(body, "gt", byte, 0x7F), body.compute("neg", size), size)
