"""The disk cache. A file appears whole or not at all, and is checked when read, so processes need no lock.

binaries/KEY             the SHA-256 of the rest, a line of JSON with the fields of a `Binary`, and its image
programs/KEY.N           the SHA-256 of the rest, and a traced graph's programs
files/NAME.DIGEST.EXT    sources and shared libraries, for the tools that need a path

Past its limit, the files that were used longest ago are deleted. Any file may go at any moment, and any write may fail,
so nothing relies on finding here what it has just written.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import threading
import uuid
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from fuser.runtime.errors import UsageError
from fuser.runtime.toolchain.binaries.binary import Binary

DEFAULT_MEGABYTES = 4096
KINDS = {"binaries": "kernels", "programs": "programs", "files": "sources and libraries"}  # by subfolder
_OURS = re.compile(r"(\w+\.)?[0-9a-f]{16,}(\.\w+)?")  # No other file is ever deleted, whatever the folder.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NAME_LIMIT = 150  # with the digest and extension, under the 255 bytes that file systems allow

_room: dict[Path, int] = {}  # the bytes that this process may yet write to a folder
_unwritable: set[Path] = set()  # the folders that have been warned of
_unwritable_lock = threading.Lock()


class File(NamedTuple):
    used: float
    size: int
    path: Path


class DiskCache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = Path(folder or os.environ.get("FUSER_CACHE_DIR") or _users_cache()).expanduser().absolute()

    def read(self, kind: str, key: str) -> bytes | None:
        """None if the entry is missing or damaged."""
        entry = _read(self.folder / kind / key)
        checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return body if checksum == _checksum(key, body) else None

    def write(self, kind: str, key: str, body: bytes) -> None:
        self._write(Path(kind, key), _checksum(key, body) + body)

    def get(self, key: str) -> Binary | None:
        if (body := self.read("binaries", key)) is None:
            return None
        fields, _, image = body.partition(b"\n")
        return Binary(image=image, **json.loads(fields))

    def put(self, key: str, binary: Binary) -> None:
        fields = asdict(binary)
        image = fields.pop("image")
        self.write("binaries", key, json.dumps(fields).encode() + b"\n" + image)

    def files(self) -> list[File]:
        """The most recently used first."""
        found = []
        for path in (each for kind in KINDS for each in _listed(self.folder / kind) if _OURS.fullmatch(each.name)):
            with suppress(OSError):  # Another process may be pruning.
                found.append(File((status := path.stat()).st_mtime, status.st_size, path))
        return sorted(found, reverse=True)

    def prune(self, limit: int) -> None:
        """Delete the least recently used files, until at most `limit` bytes are left."""
        for _, size, path in self.files():
            if (limit := limit - size) < 0:
                with suppress(OSError):
                    path.unlink()

    def file(self, name: str, extension: str, content: bytes) -> Path:
        """The path of a file that holds `content` and outlives the process, if the folder can be written."""
        relative = Path("files", f"{name[:_NAME_LIMIT]}.{hashlib.sha256(content).hexdigest()[:16]}{extension}")
        if _read(self.folder / relative) != content:
            self._write(relative, content)
        return self.folder / relative

    def _write(self, relative: Path, content: bytes) -> None:
        # Listing the files takes time. So prune to 7/8 of the limit, and not again until this process has written 1/8.
        if (room := _room.get(self.folder, 0) - len(content)) < 0:
            room = (limit := size_limit()) // 8
            self.prune(limit - room - len(content))
        _room[self.folder] = room
        try:
            _write_atomically(self.folder / relative, content)
        except OSError as error:
            # If the folder was deleted just now, only this entry is lost, and that is worth no warning.
            if not (isinstance(error, FileNotFoundError | FileExistsError) and _can_be_made(self.folder)):
                self._warn(error)

    def _warn(self, error: OSError) -> None:
        with _unwritable_lock:
            if self.folder not in _unwritable:
                _unwritable.add(self.folder)
                warnings.warn(
                    f"fuser cannot write to its cache folder {self.folder} ({error.strerror}), so the next process "
                    "will compile these kernels again. Set FUSER_CACHE_DIR to a folder that can be written.",
                    RuntimeWarning,
                    stacklevel=1,
                )


def size_limit() -> int:
    given = os.environ.get("FUSER_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not given.isdecimal() or not int(given):
        raise UsageError(f"FUSER_CACHE_MB is {given!r}; expected a whole number of megabytes, at least 1")
    return int(given) << 20


def _users_cache() -> str:
    import platformdirs  # here, so that a checkout runs without it when FUSER_CACHE_DIR is set

    return platformdirs.user_cache_dir("fuser")


def program_identity(program: str) -> tuple[str, int, int] | None:
    """What changes when a program or a file is replaced, found without running or reading it."""
    path = os.path.realpath(shutil.which(program) or program)
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _read(path: Path) -> bytes:
    """Empty if the file cannot be read. Reading updates its modification time, which `prune` takes as its last use."""
    content = b""
    with suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    return content


def _listed(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _can_be_made(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    return nearest == folder or os.access(nearest, os.W_OK)


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # tempfile's mode 0600 would shut out a cache's other users
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
