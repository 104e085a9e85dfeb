"""Write a user's file whole or not at all."""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from fuser.runtime.errors import UsageError

FileName: TypeAlias = str | os.PathLike[str]

_DRAFT = ".fuser-{}.partial"
_SECONDS_TO_LOCK = 60  # far longer than a live process takes between making a draft and locking it


def path_of(name: FileName) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"expected a file's path, but was given a {type(name).__name__}")
    return Path(os.path.expanduser(name))


def existing(name: FileName) -> Path:
    """The path, if it is a file that is not empty."""
    path = path_of(name)
    if not os.path.isfile(path):
        raise UsageError(f"{name}: {'it is not a file' if os.path.exists(path) else 'there is no such file'}")
    if not path.stat().st_size:
        raise UsageError(f"{name}: the file is empty")
    return path


def writable(name: FileName) -> Path:
    """The path with links resolved, if a file can be written there."""
    path = Path(os.path.realpath(path_of(name)))
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{name}: cannot write it, since it is not a file")
    if not os.path.isdir(path.parent):
        raise UsageError(f"{name}: cannot write it, since there is no folder {path.parent}")
    return path


@contextmanager
def replacing(name: FileName) -> Iterator[BinaryIO]:
    """Write a draft beside the file, and rename it over the file when the block ends.

    So an earlier file stays whole until then, and stays valid afterwards for whoever has it mapped. The new file gets
    the earlier one's permissions. The draft is locked for as long as it is being written.
    """
    path = writable(name)
    _remove_abandoned_drafts(path.parent)
    draft = path.with_name(_DRAFT.format(uuid.uuid4().hex))
    try:
        replaces = path.exists()
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600 if replaces else 0o666)) as file:
            with suppress(OSError):  # Where the file system has no locks, no draft is taken for abandoned either.
                fcntl.flock(file, fcntl.LOCK_EX)
            if replaces:
                _copy_permissions(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"{name}: cannot write it: {error.strerror or error}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def _copy_permissions(earlier: Path, draft: Path) -> None:
    status = earlier.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(draft, owner, group)
    with suppress(PermissionError):  # Some file systems have no permissions to set.
        shutil.copystat(earlier, draft)
    os.utime(draft)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed process leaves its draft behind, unlocked. A new, empty draft may just not be locked yet."""
    with suppress(OSError):
        for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 32)):
            with suppress(OSError), draft.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    draft.unlink()
