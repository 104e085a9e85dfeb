"""The source of one kernel function, with all that a toolchain needs to build and call it."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

_SCALARS = {
    "i8": ctypes.c_int8, "i16": ctypes.c_int16, "i32": ctypes.c_int32, "i64": ctypes.c_int64,
    "u8": ctypes.c_uint8, "u32": ctypes.c_uint32, "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float, "fp64": ctypes.c_double,
}  # fmt: skip


def c_type_of(type_: str) -> Any:
    return ctypes.c_void_p if type_.startswith("*") else _SCALARS[type_]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # in Triton's spelling on every target: "*bf16", "*fp32", "*u8", "i32", "u32", "i64", "fp32", "fp64"
    aligned: bool = False  # a pointer that is promised to be a multiple of 16


@dataclass(frozen=True)
class Code:
    """`source` defines a function called `name`, and needs nothing but the `links`."""

    name: str
    target: str  # "cpu" for C; "interpreter", or a GPU such as "sm_90", for Triton
    source: str
    parameters: tuple[Parameter, ...]
    warps: int = 0  # Triton only
    asserts: bool = False  # Triton only: the source calls `tl.device_assert`
    links: tuple[str, ...] = ()  # C only: the sources of functions that many kernels call, which are compiled once
