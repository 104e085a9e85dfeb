"""A fusion compiler for PyTorch.

Names are imported when first used, so that `import fuser` loads neither the compiler nor SymPy.
"""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _check_not_hidden(package: str) -> None:
    ours = Path(__file__).resolve().parent.with_name(package)
    found = importlib.util.find_spec(package)
    if found and found.origin and Path(found.origin).resolve().parent != ours:
        raise ImportError(
            f"{found.origin} hides fuser's own package {package!r}, which is in {ours}. "
            "Rename it, or run from a folder that does not hold it."
        )


_check_not_hidden("runtime")
_check_not_hidden("symbolic")

from runtime.errors import CompilerError, FuserError, UnsupportedError, UsageError  # noqa: E402
from runtime.interrupts import interrupted_safely  # noqa: E402

if TYPE_CHECKING:
    from fuser.aot.export import export
    from fuser.builder.builder import Builder
    from fuser.builder.parser import parse
    from fuser.builder.program import build
    from fuser.explaining.explain import explain
    from fuser.frontend.compile import compile
    from fuser.frontend.decompositions import register_decomposition
    from fuser.loading import load
    from fuser.profiles import profile
    from fuser.statistics import stats
    from fuser.verifying.verify import verify

_HOMES = {
    "Builder": "fuser.builder.builder",
    "build": "fuser.builder.program",
    "parse": "fuser.builder.parser",
    "compile": "fuser.frontend.compile",
    "explain": "fuser.explaining.explain",
    "export": "fuser.aot.export",
    "load": "fuser.loading",
    "profile": "fuser.profiles",
    "register_decomposition": "fuser.frontend.decompositions",
    "stats": "fuser.statistics",
    "verify": "fuser.verifying.verify",
}

__all__ = [
    "Builder",
    "CompilerError",
    "FuserError",
    "UnsupportedError",
    "UsageError",
    "build",
    "compile",
    "explain",
    "export",
    "load",
    "parse",
    "profile",
    "register_decomposition",
    "stats",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    with interrupted_safely():
        found = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return found


def __dir__() -> list[str]:
    return __all__
