"""Programs to JSON and back. Whatever JSON lacks is an object with one key, which names its type."""

from __future__ import annotations

import base64
import dataclasses
import json
from typing import Any

import torch

from runtime import code, program
from runtime.errors import UnsupportedError
from runtime.program import Program

_RECORDS: dict[str, Any] = {
    name: value for module in (code, program) for name, value in vars(module).items() if dataclasses.is_dataclass(value)
}


def to_json(program: Program) -> str:
    return json.dumps(_encode(program), allow_nan=False)


def from_json(text: str) -> Program:
    return _decode(json.loads(text))


def _encode(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return {"float": repr(value)}
        case complex():
            return {"complex": repr(value)}
        case tuple():
            return [_encode(item) for item in value]
        case list():
            return {"list": _encode(tuple(value))}
        case dict():
            return {"dict": _encode(tuple(value.items()))}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
        case torch.Tensor():
            # Kernels address a constant by its strides, so all the memory that it spans is kept.
            span = value.numel() and 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
            memory = value.detach().as_strided((span,), (1,)).resolve_conj().resolve_neg().cpu()
            data = memory.view(torch.uint8).numpy().tobytes()
            layout = value.dtype, tuple(value.shape), value.stride(), value.device
            return {"tensor": _encode((*layout, base64.b64encode(data).decode()))}
    if _RECORDS.get(name := type(value).__name__) is type(value):
        return {name: [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]}
    raise UnsupportedError(f"this program holds a {name}, which cannot be saved")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = _decode(content)
    if kind == "torch":
        return getattr(torch, content)
    if kind == "tensor":
        dtype, shape, strides, device, data = content
        raw = torch.tensor(bytearray(base64.b64decode(data)), dtype=torch.uint8)
        return raw.view(dtype).to(device).as_strided(shape, strides)
    if kind in _RECORDS:
        return _RECORDS[kind](*content)
    return {"float": float, "complex": complex, "list": list, "dict": dict, "device": torch.device}[kind](content)
