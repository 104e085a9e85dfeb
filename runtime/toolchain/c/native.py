"""The "cpu" target: C, built as a shared library for this machine's processor and called as a built-in function.

A target such as "cpu-avx2" is built for any processor with that instruction set, for saving in a file. Such a library
does not refer to Python, and is called through ctypes. The compiler may then be one for another kind of processor.

A library links no OpenMP runtime. It is handed PyTorch's, since two thread pools would fight over the cores.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.code import Code, c_type_of
from fuser.runtime.toolchain.binaries.binary import Binary, BuildError, needing_room
from fuser.runtime.toolchain.binaries.cache import DiskCache, program_identity
from fuser.runtime.toolchain.c import processors, python_entry
from fuser.torch_private.running import extension_path

EXTENSION = ".c"
MOST_JOINED = 8  # kernels in a library: by then the start of the compiler is under a tenth of its time

_COMMON_FLAGS = (
    "-O2",
    "-fPIC",
    "-fopenmp-simd",
    "-fno-math-errno",  # with the next, lets sqrt and selects vectorise, and changes no value
    "-fno-trapping-math",
    "-ffp-contract=off",  # a multiply and an add round twice, as in eager
    "-fwrapv",  # integer tensors wrap
    "-fno-strict-aliasing",
    "-Werror=implicit-function-declaration",  # otherwise found only when the library is loaded
)
_GCC_FLAGS = (
    "-ftree-loop-vectorize",
    "-fvect-cost-model=dynamic",  # at -O2, gcc skips any loop that needs a remainder
    "-fno-ivopts",  # gcc 12 addresses one array from another's base, and then drops the stores to it as unread
    "-fno-tree-slp-vectorize",  # outside loops, gcc 12 vectorises the maximum of some truth values wrongly
)
_CLANG_FLAGS = ("-fvectorize", "-fslp-vectorize")
_LINK_FLAGS = ("-shared", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
_OBJECT_FLAGS = ("-c", "-fvisibility=hidden")
_OMP_PAUSE_SOFT = 1
_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's runtime has them too


def c_compiler() -> tuple[str, ...]:
    """The command, which may be several words, as in CC="ccache gcc"."""
    chosen = os.environ.get("CC", "").strip()
    for command in [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(command[0]):
            return (program, *command[1:])
    missing = f"CC is {chosen!r}, which was not found" if chosen else "none of cc, gcc and clang is on the PATH"
    raise UnsupportedError(
        f"kernels for the CPU need a C compiler, but {missing}. "
        'Install gcc or clang, or name one in CC, or pass target="interpreter", which is slow but needs none.'
    )


def c_flags(target: str = "cpu") -> list[str]:
    """How `c_compiler()` compiles a kernel. Linking adds `-shared` and `-lm`."""
    return [*_COMMON_FLAGS, *(_CLANG_FLAGS if _is_clang(c_compiler()) else _GCC_FLAGS), *_isa_flags(target)]


def fingerprint(code: Code) -> object:
    compiler = [program_identity(word) or word for word in c_compiler()]
    flags = _COMMON_FLAGS, _GCC_FLAGS, _CLANG_FLAGS, _OBJECT_FLAGS, _isa_flags(code.target)
    return compiler, flags, python_entry.source_for(code), _processor(), platform.libc_ver()


def build(code: Code, path: Path, members: Sequence[Code] = (), objects: Sequence[Binary] = ()) -> Binary:
    """`members` are those that were `joined` to make `code`, and `objects` are its `links`, from `build_object`.

    `path` is only for messages: it may have been deleted.
    """
    entry = "".join(map(python_entry.source_for, members or [code])) if code.target == "cpu" else ""
    return _compile(code, path, f"{code.source}\n{entry}", _LINK_FLAGS, objects)


def links_of(code: Code) -> list[Code]:
    """Each of its `links` as code of its own, which is the same for all kernels of a target that link it."""
    return [unit("linked", code.target, source) for source in code.links]


def build_object(code: Code, path: Path, flags: Sequence[str] = ()) -> Binary:
    """An object file. A library that it is linked into keeps its functions to itself."""
    return _compile(code, path, code.source, (*_OBJECT_FLAGS, *flags))


def unit(kind: str, target: str, source: str) -> Code:
    """Source that is no single kernel."""
    return Code(_named(kind, source), target, source, ())


def _compile(code: Code, path: Path, source: str, flags: Sequence[str], objects: Sequence[Binary] = ()) -> Binary:
    with tempfile.TemporaryDirectory(prefix="fuser-") as folder:
        output = Path(folder, "kernel.o" if "-c" in flags else "kernel.so")
        inputs = [Path(folder, f"{each.name}.o") for each in objects]
        for file, binary in zip(inputs, objects):
            file.write_bytes(binary.image)
        command = [*c_compiler(), *c_flags(code.target), *flags, *map(str, inputs), "-x", "c", "-", "-o", str(output)]
        command += [] if "-c" in flags else ["-lm"]
        _run(command, f"#line 1 {json.dumps(path.name)}\n{source}", code.name, path)
        return Binary(code.name, code.target, output.read_bytes())


def _run(command: Sequence[str], source: str, name: str, path: Path) -> None:
    in_english = os.environ | {"LC_ALL": "C"}  # so that a full disk can be told from a bug
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", env=in_english)
    if result.returncode:
        raise BuildError(name, path, f"{command[0]} exited with {result.returncode}:\n{result.stderr}")


def link(objects: Sequence[Binary]) -> bytes:
    """A shared library that may start threads, and that names no library which it does not use."""
    with tempfile.TemporaryDirectory(prefix="fuser-") as folder:
        inputs = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for file, binary in zip(inputs, objects):
            file.write_bytes(binary.image)
        as_needed = ["-Wl,--as-needed"] if sys.platform == "linux" else []
        command = [*c_compiler(), "-shared", "-pthread", *as_needed, *map(str, inputs), "-lm"]
        _run([*command, "-o", str(output := Path(folder, "model.so"))], "", "library", Path(folder))
        return output.read_bytes()


def joined(codes: Sequence[Code]) -> Code:
    """One library with all of their functions. Starting the compiler costs about as much as a typical kernel."""
    source = "\n".join(each.source for each in codes)
    links = tuple(dict.fromkeys(link for each in codes for link in each.links))
    return Code(_named("library", source), codes[0].target, source, (), links=links)


def _named(kind: str, source: str) -> str:
    return f"{kind}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"


def load(code: Code, binary: Binary, cache: DiskCache) -> Callable[..., int]:
    library = open_library(binary, cache)
    return python_entry.function_in(library, code) if code.target == "cpu" else function_of(code, library)


def open_library(binary: Binary, cache: DiskCache) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(cache.file(binary.name, ".so", binary.image)))
    except OSError:  # The cache has no room, has just been deleted, or is on a disk that runs no code.
        with needing_room(), tempfile.TemporaryDirectory(prefix="fuser-") as folder:
            (path := Path(folder, f"{hashlib.sha256(binary.image).hexdigest()[:16]}.so")).write_bytes(binary.image)
            library = ctypes.CDLL(str(path))
    if openmp := _torch_openmp():
        library.fuser_use_openmp.restype = None
        library.fuser_use_openmp(*openmp)
    return library


def function_of(code: Code, library: ctypes.CDLL) -> Callable[..., int]:
    return prototype_of(code)((code.name, library))


def prototype_of(code: Code) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *(c_type_of(each.type) for each in code.parameters))


def compilers_platform() -> tuple[str, str]:
    """The operating system and the kind of processor that `c_compiler()` builds for, as `platform` spells them."""
    triple = _answer(c_compiler(), "-dumpmachine")
    return "Linux" if "linux" in triple else platform.system(), triple.partition("-")[0] or platform.machine()


@functools.cache
def _answer(compiler: tuple[str, ...], question: str) -> str:
    # In a session of its own, so that Ctrl-C cannot kill it and leave a wrong answer cached.
    return subprocess.run([*compiler, question], capture_output=True, start_new_session=True).stdout.decode("latin-1")


def _is_clang(compiler: tuple[str, ...]) -> bool:
    """The name does not tell: on macOS, gcc is clang."""
    return "clang" in _answer(compiler, "--version")


def _isa_flags(target: str) -> list[str]:
    if target != "cpu":
        return list(processors.instruction_sets(compilers_platform()[1])[target.removeprefix("cpu-")])
    machine = platform.machine()
    if machine == "x86_64":
        # For Intel's processors, compilers default to half of AVX-512's width. PyTorch's own kernels use all of it.
        return ["-march=native", "-mprefer-vector-width=512"]
    # Apple's compiler already assumes its own processors ("arm64"), and older ones refuse `native`.
    return ["-mcpu=native"] if machine == "aarch64" else []


@functools.cache
def _processor() -> list[str]:
    """What `-march=native` means here. It is part of the cache's key, since different machines can share a cache."""
    if sys.platform == "darwin":
        return [subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)]
    fields = r"^(?:vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part)\s*:.*"
    return sorted(set(re.findall(fields, Path("/proc/cpuinfo").read_text(), re.MULTILINE)))


@functools.cache
def _torch_openmp() -> tuple[ctypes.c_void_p, ...]:
    """The addresses of PyTorch's OpenMP functions. A lookup in its extension module covers the libraries it links."""
    library = ctypes.CDLL(extension_path())
    if not all(hasattr(library, name) for name in _OPENMP_FUNCTIONS):
        return ()
    if hasattr(library, "omp_pause_resource_all"):
        # A forked child would wait for ever for the team's threads. Our kernels start them for smaller tensors than
        # eager does, so they are stopped before a fork. Parent and child then each start their own.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _OMP_PAUSE_SOFT))
    return tuple(ctypes.cast(library[name], ctypes.c_void_p) for name in _OPENMP_FUNCTIONS)
