"""The safetensors member, as bytes.

The safetensors library is not used here. It reads and writes only whole files, and would copy every tensor to do it.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from fuser.runtime.archive.manifest import Weight
from fuser.runtime.errors import UsageError

ALIGNMENT = 64  # a cache line, which is what matrix libraries want
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
TYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "complex64": "C64", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
}  # fmt: skip


def _header_entry(weight: Weight, start: int) -> dict[str, Any]:
    """A type that safetensors lacks is stored as bytes, with one more dimension for the bytes of an element."""
    dtype, shape = weight.dtype, weight.stored_shape
    name, stored = (TYPES[dtype.name], [*shape]) if dtype.name in TYPES else ("U8", [*shape, dtype.itemsize])
    return {"dtype": name, "shape": stored, "data_offsets": [start, start + weight.nbytes]}


def offsets(weights: Iterable[Weight]) -> dict[str, int]:
    """Where each key's bytes start, after the header, in the order in which they are stored.

    Safetensors allows no padding between tensors. So the weights whose sizes are multiples of `ALIGNMENT` come first,
    which keeps those aligned. Small weights lie together, so that reading one does not map a large one's pages too.
    """
    sizes = {weight.key: weight.nbytes for weight in weights}
    keys = sorted(sizes, key=lambda key: (-math.gcd(sizes[key], ALIGNMENT), sizes[key], key))
    return dict(zip(keys, itertools.accumulate(map(sizes.__getitem__, keys), initial=0)))


def pieces(
    contents: Mapping[str, memoryview], weights: Iterable[Weight], metadata: Mapping[str, str] | None = None
) -> list[bytes | memoryview]:
    """The member, as its header followed by each weight's own memory."""
    by_key = {weight.key: weight for weight in weights if weight.key in contents}
    starts = offsets(by_key.values())
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    header |= {key: _header_entry(by_key[key], start) for key, start in starts.items()}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return [len(text).to_bytes(8, "little") + text, *(contents[key] for key in starts)]


def most_bytes(weights: Iterable[Weight]) -> int:
    """The largest that an undamaged member can be."""
    return _MOST_HEADER_BYTES + sum(weight.nbytes for weight in weights)


def split(member: memoryview, weights: Iterable[Weight]) -> dict[str, memoryview]:
    """The part of the member that holds each weight, by key. Nothing is copied."""
    length = int.from_bytes(member[:8], "little")
    header, data = json.loads(bytes(member[8 : 8 + length])), member[8 + length :]
    found = {}
    for weight in weights:
        match isinstance(header, dict) and header.get(weight.key):
            case None:  # It was left out.
                continue
            case {"data_offsets": [int(start), int(end)]} as stored if 0 <= start <= end <= len(
                data
            ) and stored == _header_entry(weight, start):
                found[weight.key] = data[start:end]
            case _:
                raise UsageError(f"the file is damaged: the weight {weight.key!r} is not stored as its manifest says")
    return found
