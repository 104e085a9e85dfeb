"""Build kernels side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

from fuser.runtime.errors import CompilerError
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain import BuildError, Toolchain, batches, running


def building(described: Mapping[Code, str], workers: int) -> AbstractContextManager[object]:
    """A context manager, during which the kernels are built on other threads. `described` is for messages."""
    jobs = [partial(_build, batch, described) for batch in batches(described, workers)]
    return running(jobs, workers, "fuser: building kernels")


def _build(batch: Sequence[Code], described: Mapping[Code, str]) -> None:
    try:
        Toolchain().build_batch(batch)
    except BuildError as error:
        what = next(described[code] for code in batch if code.name == error.name)
        raise CompilerError(f"cannot build {what}. Its source is in {error.path}\n{error.message}") from error
