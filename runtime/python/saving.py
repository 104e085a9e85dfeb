"""`runtime/program/serial.py` for records that hold PyTorch tensors as constants."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from fuser.runtime.program import serial
from fuser.runtime.python.support.conversions import tensor_bytes, to_plain, to_torch

T = TypeVar("T")


def to_json(record: Any) -> str:
    return serial.to_json(record, convert=_plain_form)


def from_json(text: str | bytes, kind: type[T], device: torch.device | None = None) -> T:
    """With a `device`, every device that the text names is read as that one."""
    return serial.from_json(text, kind, None if device is None else to_plain(device), make_tensor=to_torch)


def _plain_form(value: Any) -> Any:
    return tensor_bytes(value) if isinstance(value, torch.Tensor) else to_plain(value)
