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
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from fuser.runtime.errors import UnsupportedError, UsageError, unknown_here
from fuser.runtime.program import code
from fuser.runtime.program import records as program
from fuser.runtime.python.support.operators import find_operator
from fuser.torch_private.running import Operator

T = TypeVar("T")
TAG = "$"
_KINDS = ("float", "complex", "list", "dict", "torch", "device", "operator", "tensor")
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


def to_json(record: Any, indent: int | None = None) -> str:
    return json.dumps(_encode(record), indent=indent, separators=(",", ": " if indent else ":"))


def from_json(text: str | bytes, kind: type[T], device: torch.device | None = None) -> T:
    """With a `device`, every device that the text names is read as that one."""
    decode = functools.partial(_decode, _records(kind.__module__), device)
    try:
        record = json.loads(text, object_hook=decode)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(" ".join(str(error).split())[:300]) from None
    if not isinstance(record, kind):
        raise UsageError(f"expected a {kind.__name__}, but found a {type(record).__name__}")
    return record


def parts_of(value: Any) -> Iterator[Any]:
    """`value`, and all that it holds at any depth."""
    yield value
    if dataclasses.is_dataclass(value):
        value = _fields_of(value)
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from parts_of(item)


def rewritten(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each record has been through `change`, the innermost first."""
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        return change(kind(**rewritten(_fields_of(value), change)))
    if isinstance(value, Mapping):
        return {key: rewritten(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(rewritten(item, change) for item in value)
    return value


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


@functools.cache
def _records(module: str) -> dict[str, Any]:
    found = vars(code) | vars(program) | vars(sys.modules[module])
    return {name: value for name, value in found.items() if dataclasses.is_dataclass(value)}


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {TAG: kind, "value": _encode(value)}


def _encode(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else _tagged("float", repr(value))
        case complex():
            return _tagged("complex", repr(value))
        case tuple():
            return [_encode(item) for item in value]
        case list():
            return _tagged("list", tuple(value))
        case Mapping() if all(type(key) is str and key != TAG for key in value):
            return {key: _encode(item) for key, item in value.items()}
        case Mapping():
            return _tagged("dict", tuple(value.items()))
        case torch.dtype() | torch.layout() | torch.memory_format():
            return _tagged("torch", str(value).removeprefix("torch."))
        case torch.device():
            return _tagged("device", str(value))
        case Operator():
            return _tagged("operator", str(value))
        case torch.Tensor():
            # Kernels address a constant by its strides, so all the memory that it spans is kept.
            span = value.numel() and 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
            memory = value.detach().as_strided((span,), (1,)).resolve_conj().resolve_neg().cpu()
            data = base64.b64encode(memory.view(torch.uint8).numpy().tobytes()).decode()
            return _tagged("tensor", (value.dtype, tuple(value.shape), value.stride(), value.device, data))
    if not (dataclasses.is_dataclass(value) and type(value).__module__.startswith("fuser.runtime.")):
        raise UnsupportedError(f"this program holds a {type(value).__name__}, which cannot be saved")
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    # A field at its default is left out, unless it is a device, which the reader may want to change.
    kept = ((field.name, item) for field, item in fields if isinstance(item, torch.device) or item != field.default)
    return {TAG: type(value).__name__} | {name: _encode(item) for name, item in kept}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) is list else value


class _List(list[Any]):
    """A list that has been decoded, and so is not to become a tuple."""


def _decode(records: Mapping[str, Any], device: torch.device | None, found: dict[str, Any]) -> Any:
    """One object, whose own objects are decoded already."""
    fields = {name: _tuples(value) for name, value in found.items()}
    if TAG not in fields:
        return fields
    match kind := fields.pop(TAG), fields.get("value"):
        case str(), _ if kind in records:
            for name, value in fields.items():
                if name not in _checks(records[kind]):
                    raise unknown_here(f"a {kind} has the field {name!r:.60}")
                if not _checks(records[kind])[name](value):
                    raise ValueError(f"a {kind} cannot have {name} = {value!r:.60}")
            return records[kind](**fields)
        case "float" | "complex", str(text):
            return float(text) if kind == "float" else complex(text)
        case "list", tuple(items):
            return _List(items)
        case "dict", tuple(pairs):
            return dict(pairs)
        case "torch", str(name) if isinstance(constant := vars(torch).get(name), _TORCH_CONSTANTS):
            return constant
        case "device", str(name):
            return device or torch.device(name)
        case "operator", str(name):
            return find_operator(name)
        case "tensor", (torch.dtype() as dtype, shape, strides, torch.device() as place, str(data)):
            raw = torch.tensor(bytearray(base64.b64decode(data)), dtype=torch.uint8)
            return raw.view(dtype).to(place).as_strided(shape, strides)
        case "torch", str(name):
            raise UnsupportedError(f"it holds a torch.{name:.60}, which this version of PyTorch lacks")
        case str(), _ if kind not in _KINDS:
            raise unknown_here(f"it holds a {kind!r:.60}")
    raise ValueError(f"cannot read {found!r:.100}")


@functools.cache
def _checks(record: type) -> dict[str, Callable[[Any], bool]]:
    return {name: _check(annotation) for name, annotation in typing.get_type_hints(record).items()}


def _check(annotation: Any) -> Callable[[Any], bool]:
    """Tells whether a value has the annotated type. The records in it have been checked already."""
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
