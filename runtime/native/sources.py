"""The C files that a library is compiled from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.runtime.native.distribution import SOURCES
from fuser.runtime.native.printing.launches import symbol_of

_COMMON = "errors.c", "arithmetic.c", "operands.c", "copies.c", "memory.c", "weights.c", "model.c"
CPU = "cpu.c", "team.c"
GPU = "driver.c", "gpu.c", "gpu_graphs.c", "gpu_calls.c"


def _read(names: Iterable[str]) -> str:
    return "\n".join((SOURCES / name).read_text() for name in names)


def with_headers(source: str) -> str:
    """For the printed executor. Only the functions of fuser.h are exported."""
    interface = f"#pragma GCC visibility push(default)\n{_read(['fuser.h'])}#pragma GCC visibility pop"
    return "\n".join(["#define _GNU_SOURCE", interface, _read(["kernel.h", "runtime.h"]), source])


def runtime(device: Sequence[str]) -> list[str]:
    """The parts that are the same for every model. `device` names the files for its kind of processor."""
    return [with_headers(_read(_COMMON)), with_headers(_read(device))]


def for_instruction_set(source: str, kernels: Iterable[str], instruction_set: str) -> str:
    """The source of some kernels, or of functions that they link, with symbols that no other build of them has."""
    renamed = "".join(f"#define {name} {symbol_of(name, instruction_set)}\n" for name in kernels)
    return f'#define FZ_BUILD "_{instruction_set}"\n{renamed}{_read(["kernel.h"]) if renamed else ""}{source}'
