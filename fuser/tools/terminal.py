"""Text for a terminal."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable

WIDTH = 120  # where there is no terminal


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def short_line(line: str) -> str:
    """A user's line without its file's folder."""
    return re.sub(r"^(?:(?!:\d+\b).)*/", "", line)


def clipped(lines: Iterable[str]) -> str:
    """The lines, cut to the terminal's width. Control characters, which a user's text may hold, become spaces."""
    width = max(shutil.get_terminal_size((WIDTH, 0)).columns, 80)
    printable = ("".join(each if each.isprintable() else " " for each in line).rstrip() for line in lines)
    return "\n".join(line if len(line) <= width else f"{line[: width - 3]}..." for line in printable)
