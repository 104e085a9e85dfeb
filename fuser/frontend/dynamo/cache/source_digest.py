"""A digest of fuser's own source. The cache uses it as fuser's version, since a checkout changes between releases."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from fuser import runtime, symbolic

# The last two are inside the first in an installed copy. In a checkout they are beside it, and are reached by links.
FOLDERS = Path(__file__).parents[3], Path(runtime.__file__).parent, Path(symbolic.__file__).parent


def source_files(folders: Sequence[Path] = FOLDERS) -> list[Path]:
    """Each file once, in the same order wherever the folders lie."""
    found: dict[Path, None] = {}
    for folder in reversed(folders):  # The inner ones first, so that `fuser` adds only the files that are its own.
        found |= dict.fromkeys(sorted(path for path in folder.resolve().rglob("*") if path.suffix in (".py", ".h")))
    return list(found)


def source_digest(folders: Sequence[Path] = FOLDERS) -> str:
    digest = hashlib.sha256()
    for path in source_files(folders):
        digest.update(path.read_bytes())
    return digest.hexdigest()
