"""The safetensors member. The library reads and writes only whole files, and would copy every tensor to do it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fuser.runtime.archive.manifest import Weight
from fuser.runtime.errors import UsageError

ALIGNMENT = 64  # a cache line, which is what matrix libraries want
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip


def _described(dtype: torch.dtype, shape: Iterable[int], start: int) -> dict[str, Any]:
    """A type that the format lacks is stored as its bytes."""
    name, stored = (_TYPES[dtype], [*shape]) if dtype in _TYPES else ("U8", [*shape, dtype.itemsize])
    return {"dtype": name, "shape": stored, "data_offsets": [start, start + math.prod(shape) * dtype.itemsize]}


def pieces(tensors: Mapping[str, torch.Tensor]) -> list[Any]:
    """The header and each tensor's own memory. The format allows no gaps, so those of odd sizes come last."""
    keys = sorted(tensors, key=lambda key: (-math.gcd(tensors[key].nbytes, ALIGNMENT), key))
    header, end = {}, 0
    for key in keys:
        header[key] = _described(tensors[key].dtype, tensors[key].shape, end)
        end += tensors[key].nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    flat = (tensors[key].as_strided((tensors[key].numel(),), (1,)).cpu() for key in keys)
    return [len(text).to_bytes(8, "little") + text, *(each.view(torch.uint8).numpy() for each in flat)]


def most_bytes(weights: Iterable[Weight]) -> int:
    return _MOST_HEADER_BYTES + sum(math.prod(each.shape) * each.dtype.itemsize for each in weights)


def mapped(memory: torch.Tensor, weights: Iterable[Weight]) -> dict[str, torch.Tensor]:
    """Views of `memory`, each with a storage of its own, as a model's weights have."""
    length = int.from_bytes(memory[:8].numpy(), "little")
    header, data = json.loads(memory[8 : 8 + length].numpy().tobytes()), memory[8 + length :]
    found = {}
    for weight in weights:
        match isinstance(header, dict) and header.get(weight.key):
            case None:
                continue
            case {"data_offsets": [int(start), int(end)]} as stored if 0 <= start <= end <= len(
                data
            ) and stored == _described(weight.dtype, weight.stored_shape, start):
                raw = torch.from_numpy(data[start:end].numpy()) if end > start else torch.empty(0, dtype=torch.uint8)
                found[weight.key] = raw.view(weight.dtype).view(weight.stored_shape)
            case _:
                raise UsageError(f"the file is damaged: the weight {weight.key!r} is not stored as its manifest says")
    return found
