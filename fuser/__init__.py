"""A fusion compiler for PyTorch.

Names are imported when first used, so that `import fuser` loads neither the compiler nor SymPy.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

try:
    from fuser.runtime.errors import CompilerError, FuserError, UnsupportedError, UsageError, naming_missing_packages
    from fuser.runtime.interrupts import interrupted_safely
except ModuleNotFoundError as error:
    if error.name != "fuser.runtime":
        raise
    raise ImportError(
        f"fuser cannot run from {__path__[0]}: `runtime` and `symbolic` there should be symbolic links to the "
        "folders of those names one level up. Links are lost in a zip file, or if git has core.symlinks=false. "
        "Either install fuser with `pip install .` and run your program from another folder, or make the links: "
        "`ln -sf ../runtime ../symbolic fuser/`."
    ) from None

if TYPE_CHECKING:
    from fuser.assembly.statistics import stats
    from fuser.aten.tracing.decompositions import register_decomposition
    from fuser.frontend.builder.builder import Builder
    from fuser.frontend.builder.parser import parse
    from fuser.frontend.builder.program import build
    from fuser.frontend.dynamo.compile import compile
    from fuser.frontend.export.export import export
    from fuser.frontend.generators.compile import compile_generator
    from fuser.frontend.generators.export import export_generator
    from fuser.frontend.loading import load
    from fuser.frontend.quantizing.quantize import quantize
    from fuser.tools.explaining.explain import explain
    from fuser.tools.profiles import profile
    from fuser.tools.verifying.verify import verify

_HOMES = {
    "Builder": "fuser.frontend.builder.builder",
    "build": "fuser.frontend.builder.program",
    "parse": "fuser.frontend.builder.parser",
    "compile": "fuser.frontend.dynamo.compile",
    "compile_generator": "fuser.frontend.generators.compile",
    "explain": "fuser.tools.explaining.explain",
    "export": "fuser.frontend.export.export",
    "export_generator": "fuser.frontend.generators.export",
    "load": "fuser.frontend.loading",
    "profile": "fuser.tools.profiles",
    "quantize": "fuser.frontend.quantizing.quantize",
    "register_decomposition": "fuser.aten.tracing.decompositions",
    "stats": "fuser.assembly.statistics",
    "verify": "fuser.tools.verifying.verify",
}

__all__ = [
    "Builder",
    "CompilerError",
    "FuserError",
    "UnsupportedError",
    "UsageError",
    "build",
    "compile",
    "compile_generator",
    "explain",
    "export",
    "export_generator",
    "load",
    "parse",
    "profile",
    "quantize",
    "register_decomposition",
    "stats",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    with interrupted_safely(), naming_missing_packages(f"fuser.{name}"):
        found = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return found


def __dir__() -> list[str]:
    """`help` asks for each of these, and with no PyTorch only `load` can be imported."""
    has_torch = importlib.util.find_spec("torch") is not None
    return [name for name in __all__ if has_torch or name == "load" or name not in _HOMES]
