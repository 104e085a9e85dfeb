"""Plain stand-ins for the PyTorch objects that a program mentions: element types, devices, ops and constant tensors.

A program holds these so that it can be read and planned in a process that has no PyTorch.
`runtime/python/support/conversions.py` converts them to and from PyTorch's own objects. A stand-in is never equal to
the object that it stands for, so convert before comparing.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from fuser.runtime.errors import unknown_here

_TYPES_BY_SIZE = {
    1: "bool int8 uint8 qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2 float4_e2m1fn_x2 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32 qint32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
_ITEM_SIZES = {name: size for size, names in _TYPES_BY_SIZE.items() for name in names.split()}
MEMORY_LAYOUTS = frozenset(
    {"strided", "jagged", "_mkldnn", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"}
    | {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}
)


class PlainValue:
    """The base of the stand-ins. They are leaves: the file format does not count them as records."""


@dataclass(frozen=True)
class DType(PlainValue):
    name: str  # as PyTorch spells it: "float32"

    def __str__(self) -> str:
        return self.name

    @property
    def is_known(self) -> bool:
        return self.name in _ITEM_SIZES

    @property
    def itemsize(self) -> int:
        if not self.is_known:
            raise unknown_here(f"it holds the element type {self.name!r:.60}")
        return _ITEM_SIZES[self.name]


@dataclass(frozen=True)
class Device(PlainValue):
    type: str  # "cpu", "cuda" and so on
    index: int | None = None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    @staticmethod
    def parse(text: str) -> Device:
        """The inverse of `str`."""
        if not (match := re.fullmatch(r"([a-z_]\w*)(?::([0-9]{1,4}))?", text)):
            raise ValueError(f"{text!r:.60} is not a device")
        return Device(match[1], int(match[2]) if match[2] else None)


@dataclass(frozen=True)
class MemoryLayout(PlainValue):
    """A `torch.layout` or a `torch.memory_format`, as an argument of an unfused op."""

    name: str  # one of `MEMORY_LAYOUTS`

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class OperatorName(PlainValue):
    """An op that is itself the argument of another op."""

    name: str  # as in `torch.ops`: "aten.mm.default"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class TensorBytes(PlainValue):
    """A constant tensor. Kernels address it by its strides, so `memory` runs from its first element to its last."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    memory: bytes = field(repr=False)


HOST = Device("cpu")
FLOAT32 = DType("float32")
