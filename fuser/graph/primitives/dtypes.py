"""The element types that kernels handle, and PyTorch's rules for mixing them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from fuser.symbolic.sizes import Scalar, is_symbolic


class Spelling(NamedTuple):
    short: str  # in graph text
    signature: str  # in a kernel's parameter list
    triton: str
    c: str  # of a variable
    c_memory: str  # of an array element


SPELLINGS = {
    torch.bool: Spelling("bool", "u8", "tl.int1", "int32_t", "uint8_t"),
    torch.uint8: Spelling("u8", "u8", "tl.uint8", "uint8_t", "uint8_t"),
    torch.int8: Spelling("i8", "i8", "tl.int8", "int8_t", "int8_t"),
    torch.int16: Spelling("i16", "i16", "tl.int16", "int16_t", "int16_t"),
    torch.int32: Spelling("i32", "i32", "tl.int32", "int32_t", "int32_t"),
    torch.int64: Spelling("i64", "i64", "tl.int64", "int64_t", "int64_t"),
    torch.float16: Spelling("f16", "fp16", "tl.float16", "uint16_t", "uint16_t"),
    torch.bfloat16: Spelling("bf16", "bf16", "tl.bfloat16", "uint16_t", "uint16_t"),
    torch.float32: Spelling("f32", "fp32", "tl.float32", "float", "float"),
    torch.float64: Spelling("f64", "fp64", "tl.float64", "double", "double"),
    # Kernels only move and convert these, and hold them as bytes.
    torch.float8_e4m3fn: Spelling("f8e4m3", "u8", "tl.uint8", "uint8_t", "uint8_t"),
    torch.float8_e5m2: Spelling("f8e5m2", "u8", "tl.uint8", "uint8_t", "uint8_t"),
}
HALVES = (torch.float16, torch.bfloat16)
QUARTERS = (torch.float8_e4m3fn, torch.float8_e5m2)


def short_name(dtype: torch.dtype) -> str:
    return SPELLINGS[dtype].short if dtype in SPELLINGS else str(dtype).removeprefix("torch.")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def working(dtype: torch.dtype) -> torch.dtype:
    """The type that `dtype` is combined in across threads, which takes at least 32 bits."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


_GIVE_TRUTHS = ("==", "!=", "<", "<=", ">", ">=", "and", "or", "not")


def of_scalar(value: Scalar) -> torch.dtype:
    if isinstance(value, bool) or getattr(value, "spelling", None) in _GIVE_TRUTHS:
        return torch.bool
    whole = isinstance(value, int) or (is_symbolic(value) and value.is_integer)
    return torch.int64 if whole else torch.get_default_dtype()


def promote(*ranks: Iterable[torch.dtype]) -> torch.dtype:
    """`ranks` are the types of tensors, 0-d tensors and scalars. A later rank counts only in a higher category."""
    found = [functools.reduce(torch.promote_types, rank) for rank in map(dict.fromkeys, ranks) if rank]
    return functools.reduce(lambda kept, later: later if category(later) > category(kept) else kept, found)


def lowest(dtype: torch.dtype) -> int | float:
    return -math.inf if dtype.is_floating_point else False if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> int | float:
    return math.inf if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max


def convert(value: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """The number that a tensor of `dtype` would hold: rounded, or wrapped."""
    if dtype == torch.bool:
        return bool(value)
    if dtype == torch.float64 or (dtype.is_floating_point and math.isnan(value)):
        return float(value)
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            single = np.float32(float(value))
            if dtype in QUARTERS:  # A kernel rounds it further.
                return float(single)
            if dtype == torch.bfloat16:  # NumPy lacks it: round to the upper half of the bits, ties to even.
                bits = int(single.view(np.uint32))
                return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32))
            return float(single if dtype == torch.float32 else np.float16(single))
    info = torch.iinfo(dtype)
    return (int(value) - info.min) % (1 << info.bits) + info.min
