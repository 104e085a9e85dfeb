"""Records, which are frozen dataclasses of plain data, to JSON and back.

An array is a tuple. An object with the key "$" is a record or another type that JSON lacks, and any other is a dict.
Reading checks each field against its annotation, so a record that comes back has the shape that its class declares.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fuser.runtime.errors import UnsupportedError, UsageError, unknown_here
from fuser.runtime.program import code, records
from fuser.runtime.program.traversal import is_record
from fuser.runtime.program.values import (
    MEMORY_LAYOUTS,
    Device,
    DType,
    MemoryLayout,
    OperatorName,
    PlainValue,
    TensorBytes,
)

T = TypeVar("T")
TAG = "$"
_KINDS = ("float", "complex", "list", "dict", "torch", "device", "operator", "tensor")


def _unchanged(value: Any) -> Any:
    return value


def to_json(record: Any, indent: int | None = None, convert: Callable[[Any], Any] = _unchanged) -> str:
    """`convert` is given each object that is not plain data, such as a tensor, and may return a `PlainValue` for it."""
    return json.dumps(_encode(record, convert), indent=indent, separators=(",", ": " if indent else ":"))


def from_json(
    text: str | bytes,
    kind: type[T],
    device: Device | None = None,
    make_tensor: Callable[[TensorBytes], Any] = _unchanged,
) -> T:
    """With a `device`, every device that the text names is read as that one."""
    decode = functools.partial(_decode, record_classes(kind.__module__), device, make_tensor)
    try:
        record = json.loads(text, object_hook=decode)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(" ".join(str(error).split())[:300]) from None
    if not isinstance(record, kind):
        raise UsageError(f"expected a {kind.__name__}, but found a {type(record).__name__}")
    return record


@functools.cache
def record_classes(module: str) -> dict[str, type]:
    """By tag: the records of a program, and any others that `module` defines or imports."""
    found = vars(code) | vars(records) | vars(sys.modules[module])
    classes = {name: value for name, value in found.items() if isinstance(value, type)}
    return {
        name: kind
        for name, kind in classes.items()
        if dataclasses.is_dataclass(kind) and not issubclass(kind, PlainValue)
    }


def _encode(value: Any, convert: Callable[[Any], Any]) -> Any:
    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {TAG: kind, "value": _encode(content, convert)}

    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else tagged("float", repr(value))
        case complex():
            return tagged("complex", repr(value))
        case tuple():
            return [_encode(item, convert) for item in value]
        case list():
            return tagged("list", tuple(value))
        case Mapping() if all(type(key) is str and key != TAG for key in value):
            return {key: _encode(item, convert) for key, item in value.items()}
        case Mapping():
            return tagged("dict", tuple(value.items()))
        case DType(name) | MemoryLayout(name):
            return tagged("torch", name)
        case Device():
            return tagged("device", str(value))
        case OperatorName(name):
            return tagged("operator", name)
        case TensorBytes(dtype, shape, strides, device, memory):
            return tagged("tensor", (dtype, shape, strides, device, base64.b64encode(memory).decode()))
    if is_record(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        # A field at its default is left out, unless it is a device, which the reader may want to change.
        kept = ((field.name, item) for field, item in fields if isinstance(item, Device) or item != field.default)
        return {TAG: type(value).__name__} | {name: _encode(item, convert) for name, item in kept}
    if isinstance(plain := convert(value), PlainValue):
        return _encode(plain, convert)
    raise UnsupportedError(f"this program holds a {type(value).__name__}, which cannot be saved")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) is list else value


class _List(list[Any]):
    """A list that has been decoded, and so is not to become a tuple."""


def _decode(
    classes: Mapping[str, Any], device: Device | None, make_tensor: Callable[[TensorBytes], Any], found: dict[str, Any]
) -> Any:
    """Decode one JSON object. The objects inside it have been decoded already."""
    fields = {name: _tuples(value) for name, value in found.items()}
    if TAG not in fields:
        return fields
    match kind := fields.pop(TAG), fields.get("value"):
        case str(), _ if kind in classes:
            for name, value in fields.items():
                if name not in _checks(classes[kind]):
                    raise unknown_here(f"a {kind} has the field {name!r:.60}")
                if not _checks(classes[kind])[name](value):
                    raise ValueError(f"a {kind} cannot have {name} = {value!r:.60}")
            return classes[kind](**fields)
        case "float" | "complex", str(text):
            return float(text) if kind == "float" else complex(text)
        case "list", tuple(items):
            return _List(items)
        case "dict", tuple(pairs):
            return dict(pairs)
        case "torch", str(name) if re.fullmatch(r"\w+", name):
            return MemoryLayout(name) if name in MEMORY_LAYOUTS else DType(name)
        case "device", str(name):
            return device or Device.parse(name)
        case "operator", str(name):
            return OperatorName(name)
        case "tensor", (DType() as dtype, shape, strides, Device() as place, str(data)):
            return make_tensor(TensorBytes(dtype, shape, strides, place, base64.b64decode(data)))
        case str(), _ if kind not in _KINDS:
            raise unknown_here(f"it holds a {kind!r:.60}")
    raise ValueError(f"cannot read {found!r:.100}")


@functools.cache
def _checks(record: type) -> dict[str, Callable[[Any], bool]]:
    return {name: _check(annotation) for name, annotation in typing.get_type_hints(record).items()}


def _check(annotation: Any) -> Callable[[Any], bool]:
    """A function that tells whether a value has the annotated type. The records in it have been checked already."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda value: True
    if origin is typing.Literal:
        return lambda value: value in arguments
    if origin is None:
        return lambda value: isinstance(value, int | float if annotation is float else annotation)
    parts = [_check(each) for each in arguments if each is not ...]
    if origin in (typing.Union, types.UnionType):
        return lambda value: any(fits(value) for fits in parts)
    if issubclass(origin, Mapping):
        return lambda value: (
            isinstance(value, dict) and all(map(parts[0], value)) and all(map(parts[1], value.values()))
        )
    if origin is tuple and ... not in arguments:
        return lambda v: isinstance(v, tuple) and len(v) == len(parts) and all(fits(x) for fits, x in zip(parts, v))
    return lambda value: isinstance(value, origin) and all(map(parts[0], value))
