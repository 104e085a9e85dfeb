"""Turns a `Code` into a callable: builds it, caches the binary, and loads it. Triton is imported only on demand."""

from fuser.runtime.toolchain.binary import Binary, BuildError
from fuser.runtime.toolchain.counting import counters
from fuser.runtime.toolchain.gpu import Gpu, active_gpu, resources
from fuser.runtime.toolchain.interpreter import DeviceAssertError
from fuser.runtime.toolchain.native import c_compiler, c_flags
from fuser.runtime.toolchain.parallel import run_parallel, running
from fuser.runtime.toolchain.toolchain import Toolchain, batches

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
