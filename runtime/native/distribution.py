"""The files that go with a target's library, for a program in C: the header and the weights."""

from __future__ import annotations

import hashlib
import itertools
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from fuser.runtime.archive import tensors
from fuser.runtime.archive.manifest import Weight
from fuser.runtime.errors import UnsupportedError

INTERFACE = 1  # FUSER_VERSION in the header
SOURCES = Path(__file__).with_name("include")

_NO_CHECKSUM = "00000000"


def header() -> str:
    return (SOURCES / "fuser.h").read_text()


def weights_file(contents: Mapping[str, memoryview], weights: Sequence[Weight]) -> list[bytes | memoryview]:
    """The pieces of the file that `fuser_open` maps. `contents` has every weight's bytes, by key.

    It is a safetensors file. Its header starts with `opening(weights)`, and then has the CRC-32 of all that follows.
    """
    if given := [each.names[0] for each in weights if each.is_blank and each.key in contents]:
        raise UnsupportedError(f"the state {given[0]!r} starts as zeros, and has no place in a file of weights")
    metadata = {"fuser": _digest(weights), "crc32": _NO_CHECKSUM}
    head, *data = tensors.pieces(contents, weights, metadata)
    start = 8 + len(opening(weights))
    rest = head[start + len(_NO_CHECKSUM) :]
    checksum = 0
    for piece in itertools.chain([rest], data):
        checksum = zlib.crc32(piece, checksum)
    return [b"".join([head[:start], f"{checksum:08x}".encode(), rest]), *data]


def opening(weights: Sequence[Weight]) -> str:
    """How a weights file's header starts. It tells a library that the weights lie where it expects them."""
    return f'{{"__metadata__":{{"fuser":"{_digest(weights)}","crc32":"'


def _digest(weights: Sequence[Weight]) -> str:
    weights = [each for each in weights if not each.is_blank]
    offsets = tensors.offsets(weights)
    layout = [(each.key, each.dtype.name, each.stored_shape, each.order, offsets[each.key]) for each in weights]
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]
