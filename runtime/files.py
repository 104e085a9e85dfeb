"""Write a user's file whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from runtime.errors import UsageError

FileName: TypeAlias = str | os.PathLike[str]


def path_of(name: FileName) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"expected a file's path, but was given a {type(name).__name__}")
    return Path(os.path.expanduser(name))


def existing(name: FileName) -> Path:
    """A file that has something in it."""
    path = path_of(name)
    if not os.path.isfile(path):
        raise UsageError(f"{name}: {'it is not a file' if os.path.exists(path) else 'there is no such file'}")
    if not path.stat().st_size:
        raise UsageError(f"{name}: the file is empty")
    return path


def writable(name: FileName) -> Path:
    """Where `name` leads, if a file can be put there."""
    path = Path(os.path.realpath(path_of(name)))
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{name}: cannot write it, since it is not a file")
    if not os.path.isdir(path.parent):
        raise UsageError(f"{name}: cannot write it, since there is no folder {path.parent}")
    return path


@contextmanager
def replacing(name: FileName) -> Iterator[BinaryIO]:
    """An earlier file stays whole until the block has ended, and after that for whoever has it mapped."""
    path = writable(name)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"{name}: cannot write it: {error.strerror or error}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
