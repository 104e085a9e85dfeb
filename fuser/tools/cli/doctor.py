"""`fuserc doctor`. Each check imports what it needs, since that may be the very thing that is broken."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from fuser.runtime.errors import UnsupportedError

TEST_KERNEL = "graph(x: f32[rows, columns]):\n  y = softmax(x)\n  return y"


class Skipped(Exception):
    """The thing checked is absent, and that is not a failure."""


class Diagnosis(NamedTuple):
    name: str
    run: Callable[[], str]  # It returns what it found.
    advice: str


def _within(name: str, version: str, least: tuple[int, int], most: tuple[int, int]) -> str:
    if not least <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= most:
        raise UnsupportedError("{} is {}, but fuser needs {}.{} to {}.{}".format(name, version, *least, *most))
    return version


def _versions() -> str:
    import torch

    found = _within("torch", torch.__version__, (2, 11), (2, 14))
    return f"{found}, on Python {platform.python_version()} and {platform.system()} {platform.machine()}"


def _triton() -> str:
    from fuser.runtime.toolchain.triton.optional_triton import has_triton

    if not has_triton():
        raise Skipped("it is not installed, so there are only CPU kernels")
    from fuser.runtime.toolchain.triton.adapter import compiling

    if compiling.always_interprets():
        raise UnsupportedError("TRITON_INTERPRET is set, so Triton compiles nothing; unset it")
    return _within("Triton", compiling.triton.__version__, (3, 6), (3, 8))


def _backend() -> str:
    if not (found := importlib.metadata.entry_points(group="torch_dynamo_backends", name="fuser")):
        raise UnsupportedError("torch.compile does not know backend='fuser'")
    return f'backend="fuser" is {found["fuser"].value}'


def _options() -> str:
    from fuser.options import Options

    Options.read()
    return ", ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("FUSER_")) or "none set"


def _cache() -> str:
    from fuser.runtime.toolchain.binaries.cache import DiskCache, size_limit

    (folder := DiskCache().folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return f"{folder}, up to {size_limit() >> 20} MiB"


def _compiler() -> str:
    from fuser.runtime.toolchain import c_compiler

    shown = subprocess.run([*c_compiler(), "--version"], capture_output=True, text=True, errors="replace", check=True)
    return f"{c_compiler()[0]}: {shown.stdout.partition(chr(10))[0]}"


def _gpu() -> str:
    import torch

    from fuser.runtime.toolchain import active_gpu

    if not torch.cuda.is_available():
        build = "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds none"
        raise Skipped(f"{build}; if there is one, see that `nvidia-smi` shows it and CUDA_VISIBLE_DEVICES allows it")
    if (gpu := active_gpu()) is None:
        raise UnsupportedError("torch finds a GPU, but it is not NVIDIA's, or Triton is not installed")
    return f"{torch.cuda.get_device_name()}, {gpu.target}, CUDA {torch.version.cuda}"


def _run_kernel(device: str) -> str:
    import torch

    from fuser.frontend.builder.program import build

    x = torch.linspace(-4, 4, 3000, device=device).reshape(3, -1)
    torch.testing.assert_close(build(TEST_KERNEL, target="cpu" if device == "cpu" else "triton")(x), x.softmax(1))
    return "a softmax was built, and gives eager's values"


def _gpu_kernel() -> str:
    import torch

    from fuser.frontend.builder.program import build
    from fuser.runtime.toolchain.triton.optional_triton import has_triton

    if torch.cuda.is_available():
        return _run_kernel("cuda")
    if not has_triton():
        raise Skipped("there is no Triton")
    build("graph(x: f32[8]):\n  y = exp(x)\n  return y", target="sm_90", precompile=True)
    return "one was built for sm_90, and not run"


_REPORT = "If the checks above passed, report this as a bug, with this output."
CHECKS = (
    Diagnosis("torch", _versions, "Run `pip install 'torch>=2.11,<2.15'`. Only a standalone file runs without it."),
    Diagnosis("Triton", _triton, "Install the version that your torch asks for: `pip check` names it."),
    Diagnosis("backend", _backend, "Run `pip install .` in fuser's folder. `fuser.compile` works without that."),
    Diagnosis("variables", _options, "Correct or unset that FUSER_ variable."),
    Diagnosis("cache", _cache, "Set FUSER_CACHE_DIR to a folder that can be written, and FUSER_CACHE_MB to a number."),
    Diagnosis("C compiler", _compiler, "Install gcc or clang, or name one in CC. Triton needs one too."),
    Diagnosis(
        "CPU kernel",
        lambda: _run_kernel("cpu"),
        f"Try another compiler in CC, and a cache on a disk that allows programs. {_REPORT}",
    ),
    Diagnosis(
        "GPU", _gpu, "Triton needs NVIDIA's driver (libcuda.so), a C compiler and Python's headers (python3-dev)."
    ),
    Diagnosis("GPU kernel", _gpu_kernel, f"See that the driver is as new as torch's CUDA. {_REPORT}"),
)


def run(arguments: Namespace) -> None:
    failed = []
    for name, check, advice in CHECKS:
        try:
            status, found = "ok", check()
        except Skipped as reason:
            status, found = "none", str(reason)
        except Exception as error:
            status, found = "FAILED", f"{' '.join(str(error).split())[:400] or repr(error)}\n{'':20}{advice}"
            if "torch" in failed and isinstance(error, ModuleNotFoundError):
                status, found = "none", f"it needs {error.name}"
            else:
                failed.append(name)
        print(f"{status:8}{name:12}{found}", flush=True)
    if failed:
        raise UnsupportedError(f"these checks failed: {', '.join(failed)}")
