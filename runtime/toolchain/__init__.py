"""Turns a `Code` into a callable: builds it, caches the binary, and loads it. Triton is imported only on demand."""

from fuser.runtime.toolchain.binaries.binary import Binary, BuildError
from fuser.runtime.toolchain.binaries.counting import counters
from fuser.runtime.toolchain.c.native import c_compiler, c_flags
from fuser.runtime.toolchain.parallel import counted, run_parallel, running
from fuser.runtime.toolchain.toolchain import Toolchain, batches
from fuser.runtime.toolchain.triton.gpu import Gpu, active_gpu, resources
from fuser.runtime.toolchain.triton.interpreter import DeviceAssertError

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
    "counted",
    "counters",
    "resources",
    "run_parallel",
    "running",
]
