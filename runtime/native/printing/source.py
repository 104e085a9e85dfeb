"""C source that is being written, and the values that it holds. A user's text enters it only through `string`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from fuser.runtime.program.values import DType

# DLPack's code for each type.
_CODES = {
    **{f"int{bits}": "FUSER_INT" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": "FUSER_UINT" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": "FUSER_FLOAT" for bits in (16, 32, 64)},
    **{f"complex{bits}": "FUSER_COMPLEX" for bits in (32, 64, 128)},
    **{f"float8_{kind}": str(10 + i) for i, kind in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))},
    "bfloat16": "FUSER_BFLOAT",
    "bool": "FUSER_BOOL",
}
_C_TYPES = {"bool": "int64_t", "int": "int64_t", "float": "double"}


class Unprintable(Exception):
    """Something that only the executor in Python can do. The message names it, as an `Obstacle` does."""

    line = ""  # in the user's code


class Number(NamedTuple):
    """An expression with no effect but that it may raise. A "bool" is 0 or 1."""

    text: str
    kind: Literal["bool", "int", "float"]

    @property
    def c_type(self) -> str:
        return _C_TYPES[self.kind]


class Array(NamedTuple):
    """A tensor, as expressions. No record of it exists at run time."""

    data: str  # a `char *` on the device
    dtype: DType
    shape: tuple[str, ...] = ()
    strides: tuple[str, ...] = ()

    @property
    def layout(self) -> str:
        """The shape and the strides, as two arguments."""
        return f"{sizes(self.shape)}, {sizes(self.strides)}"

    @property
    def record(self) -> str:
        """A pointer to a `fuser_tensor`."""
        fields = f"{self.data}, {{FZ_HERE}}, {len(self.shape)}, {dtype_fields(self.dtype)}, {self.layout}, 0"
        return f"&(fuser_tensor){{{fields}}}"


Value = Number | Array


def sizes(items: Iterable[object]) -> str:
    joined = ", ".join(map(str, items))
    return f"FZ_SIZES({joined})" if joined else "NULL"


def dtype_fields(dtype: DType) -> str:
    if dtype.name not in _CODES:
        raise Unprintable(f"a tensor of {dtype}")
    return f"{{{_CODES[dtype.name]}, {8 * dtype.itemsize}, 1}}"


def dtype_of(dtype: DType) -> str:
    return f"(fuser_dtype){dtype_fields(dtype)}"


def string(content: str | bytes) -> str:
    """A literal. A question mark could start a trigraph."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return (
        '"' + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in data) + '"'
    )


class Function:
    """The body of a function, whose first parameter is `run`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent, self._names = "    ", set[str]()

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.line(f"{heading} {{".lstrip())
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer
        self.line("}")

    def name(self, wanted: str) -> str:
        """A name that no other local has. `wanted` ends in a digit, and no other name in the source is spelled so."""
        found = f"{wanted}_{len(self._names)}" if wanted in self._names else wanted
        self._names.add(found)
        return found

    def let(self, wanted: str, c_type: str, text: str) -> str:
        self.line(f"{c_type} const {(name := self.name(wanted))} = {text};")
        return name

    def defined(self, heading: str) -> str:
        return "\n".join([f"static {heading} {{", *self.lines, "}\n"])
