"""What a build gives: a `Binary`, which is plain data with no machine's paths in it, or a `BuildError`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from runtime.errors import CompilerError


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
