"""Finds a kernel in memory or on disk, or has its target compile it. A process compiles each kernel at most once."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fuser.runtime.errors import UsageError
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary, BuildError, needing_room
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.runtime.toolchain.binaries.counting import counters
from fuser.runtime.toolchain.c import native
from fuser.runtime.toolchain.triton import gpu, interpreter

_FORMAT = 1  # raise it when the cache's entries or the meaning of a `Binary` change


class Compiler(Protocol):
    """What the modules `native`, `gpu` and `interpreter` each provide."""

    EXTENSION: str

    def fingerprint(self, code: Code) -> object:
        """All that changes the binary besides `code`, as a value with a stable repr. It runs no compiler."""

    def build(self, code: Code, path: Path) -> Binary:
        """`path` holds the source."""

    def load(self, code: Code, binary: Binary, cache: DiskCache) -> Callable[..., Any]: ...


@dataclass
class _Kernel:
    key: str
    binary: Binary | None = None
    launcher: Callable[..., Any] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


# Keyed by the cache folder too, so that every kernel that is used with a folder gets written to it.
_kernels: dict[tuple[Path, str], _Kernel] = {}


def _unlock_kernels() -> None:
    """A thread that was building one does not exist in a forked child."""
    for kernel in _kernels.values():
        kernel.lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_kernels)


class Toolchain:
    def __init__(self, cache_dir: Path | None = None) -> None:
        self._cache = DiskCache(cache_dir)

    def build(self, code: Code) -> Binary:
        """Counts as one compilation or one cache hit. Needs no GPU."""
        kernel = self._kernel(code)
        with kernel.lock:
            return self._build(code, kernel)

    def note(self, key: str, choice: int) -> None:
        """Keep what autotuning found, for later processes."""
        self._cache.put(key, Binary("", "", b"", metadata={"choice": choice}))

    def recall(self, key: str) -> int | None:
        found = self._cache.get(key)
        return found.metadata["choice"] if found else None

    def build_batch(self, codes: Sequence[Code]) -> None:
        """Build one of `batches`. The C kernels that are not cached yet take one run of the compiler together."""
        built = self._build_joined(codes) if len(codes) > 1 else ()
        for code in codes:
            if code not in built:
                self.build(code)

    def _build_joined(self, codes: Sequence[Code]) -> list[Code]:
        """Returns the kernels that it built. After a failure it returns none, and each is then built alone."""
        kernels = {code: self._kernel(code) for code in codes}
        with ExitStack() as locks, suppress(BuildError), needing_room():
            for kernel in sorted(kernels.values(), key=lambda each: each.key):
                locks.enter_context(kernel.lock)
                kernel.binary = kernel.binary or self._cache.get(kernel.key)
            missing = [code for code in codes if kernels[code].binary is None]
            if len(missing) > 1:
                library = native.joined(missing)
                binary = native.build(library, self.source_path(library), missing, self._objects(library))
                for code in missing:
                    kernels[code].binary = binary
                    counters.count_compilation()
                    self._cache.put(kernels[code].key, binary)
                return missing
        return []

    def load(self, code: Code) -> Callable[..., Any]:
        """The launcher, which is not counted if the kernel has been built.

        For Triton it is `launch(grid_x, grid_y, *args)`, with tensors for pointers.
        For C it is `launch(threads, *args)`, with addresses for pointers, and returns the function's status.
        """
        kernel = self._kernel(code)
        with kernel.lock:
            if kernel.launcher is None:
                kernel.launcher = _compiler_for(code).load(
                    code, kernel.binary or self._build(code, kernel), self._cache
                )
            return kernel.launcher

    def source_path(self, code: Code) -> Path:
        """Where to read the source, or to set a breakpoint in it."""
        return self._cache.file(code.name, _compiler_for(code).EXTENSION, code.source.encode())

    def _kernel(self, code: Code, *how: str) -> _Kernel:
        key = hashlib.sha256(repr((_FORMAT, code, _compiler_for(code).fingerprint(code), *how)).encode()).hexdigest()
        return _kernels.setdefault((self._cache.folder, key), _Kernel(key))

    def _build(self, code: Code, kernel: _Kernel) -> Binary:
        kernel.binary = kernel.binary or self._cache.get(kernel.key)
        if kernel.binary is None:
            with needing_room():
                if code.links:
                    kernel.binary = native.build(code, self.source_path(code), (), self._objects(code))
                else:
                    kernel.binary = _compiler_for(code).build(code, self.source_path(code))
            counters.count_compilation()
            self._cache.put(kernel.key, kernel.binary)
        else:
            counters.count_hit()
        return kernel.binary

    def _objects(self, code: Code) -> list[Binary]:
        return [self.build_object(link) for link in native.links_of(code)]

    def build_object(self, code: Code, flags: Sequence[str] = (), is_counted: bool = False) -> Binary:
        """An object file of C, which is cached as a kernel is."""
        entry = self._kernel(code, "object", *flags)
        with entry.lock, needing_room():
            entry.binary = entry.binary or self._cache.get(entry.key)
            count = counters.count_hit if entry.binary else counters.count_compilation
            if entry.binary is None:
                entry.binary = native.build_object(code, self.source_path(code), flags)
                self._cache.put(entry.key, entry.binary)
            if is_counted:
                count()
            return entry.binary


def batches(codes: Iterable[Code], workers: int) -> list[list[Code]]:
    """Jobs for `build_batch`. Each Triton kernel is a job, and the C kernels are divided among the workers."""
    codes = list(codes)
    in_c = list({each.name: each for each in codes if each.target == "cpu"}.values())
    count = min(len(in_c), workers * -(-len(in_c) // (workers * native.MOST_JOINED)))
    dealt = set(in_c)
    return [*([each] for each in codes if each not in dealt), *(in_c[first::count] for first in range(count))]


def _compiler_for(code: Code) -> Compiler:
    if code.target.partition("-")[0] == "cpu":
        return native
    if code.target == "interpreter":
        return interpreter
    if re.fullmatch(r"sm_\d+", code.target):
        return gpu
    raise UsageError(f'cannot build for target {code.target!r}: expected "cpu", "interpreter" or a GPU such as "sm_90"')
