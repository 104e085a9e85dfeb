"""The source of one kernel function, with all that a toolchain needs to build and call it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # in Triton's spelling on every target: "*bf16", "*fp32", "*u8", "i32", "u32", "i64", "fp32", "fp64"
    aligned: bool = False  # a pointer that is promised to be a multiple of 16


@dataclass(frozen=True)
class Code:
    """`source` stands alone, and defines a function called `name`."""

    name: str
    target: str  # "cpu" for C; "interpreter", or a GPU such as "sm_90", for Triton
    source: str
    parameters: tuple[Parameter, ...]
    warps: int = 0  # Triton only
    asserts: bool = False  # Triton only: the source calls `tl.device_assert`
