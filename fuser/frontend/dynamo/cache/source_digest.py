"""A digest of fuser's own source. The cache uses it as fuser's version, since a checkout changes between releases."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

PACKAGE = Path(__file__).parents[3]


def source_files(package: Path = PACKAGE) -> list[Path]:
    """In a checkout `runtime` and `symbolic` are symbolic links, which `Path.rglob` would not follow."""
    walked = os.walk(package, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walked for name in names if name.endswith((".py", ".h")))


def source_digest(package: Path = PACKAGE) -> str:
    digest = hashlib.sha256()
    for path in source_files(package):
        digest.update(path.read_bytes())
    return digest.hexdigest()
