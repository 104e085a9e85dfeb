"""Turns a `Code` into a callable: builds it, caches the binary, and loads it. Triton is imported only on demand."""

from runtime.toolchain.binary import Binary, BuildError
from runtime.toolchain.counting import counters
from runtime.toolchain.gpu import Gpu, active_gpu, resources
from runtime.toolchain.interpreter import DeviceAssertError
from runtime.toolchain.native import c_compiler, c_flags
from runtime.toolchain.parallel import run_parallel, running
from runtime.toolchain.toolchain import Toolchain, batches

__all__ = [
    "Binary",
    "BuildError",
    "DeviceAssertError",
    "Gpu",
    "Toolchain",
    "active_gpu",
    "batches",
    "c_compiler",
    "c_flags",
    "counters",
    "resources",
    "run_parallel",
    "running",
]
