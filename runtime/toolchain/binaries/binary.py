"""What a build gives: a `Binary`, which is plain data with no machine's paths in it, or a `BuildError`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fuser.runtime.errors import CompilerError, UnsupportedError

_NO_ROOM = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "File size limit", "No usable temporary")


@dataclass(frozen=True)
class Binary:
    name: str
    target: str
    image: bytes = field(repr=False)  # a cubin, a shared library, or the interpreter's source
    ptx: str = field(default="", repr=False)
    ttgir: str = field(default="", repr=False)
    metadata: dict[str, int] = field(default_factory=dict)  # Triton's launch and scratch fields


class BuildError(CompilerError):
    """Generated source that a compiler refused. The file at `path` stays there."""

    def __init__(self, name: str, path: Path, message: str) -> None:
        super().__init__(name, path, message)
        self.name, self.path, self.message = name, path, message

    def __str__(self) -> str:
        return f"kernel {self.name} failed to compile. Its source is in {self.path}\n{self.message}"


@contextmanager
def needing_room() -> Iterator[None]:
    """Report a full disk as an `UnsupportedError`, and not as a bug, whether Python or a compiler met it."""
    try:
        yield
    except (OSError, BuildError) as error:
        if not (reason := next((each for each in _NO_ROOM if each in str(error)), None)):
            raise
        raise UnsupportedError(
            f"fuser cannot build a kernel, since there is no room for temporary files ({reason}). "
            "Free some space, or set TMPDIR to a folder that has some."
        ) from None
