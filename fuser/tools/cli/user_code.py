"""Import the user's own Python, named as a file or as a module."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from fuser.runtime.archive import files
from fuser.runtime.errors import FuserError, UsageError


@contextmanager
def not_exiting(name: str) -> Iterator[None]:
    """If the user's script calls `sys.exit()`, fuserc would end with status 0 and no file. Make that an error."""
    try:
        yield
    except SystemExit as end:
        if end.code:
            raise
        raise FuserError(f"{name}: it called sys.exit") from None


def imported(name: str) -> ModuleType:
    """As under `python`, a file can import its neighbours, and a module is also looked for in this folder."""
    if not name.lower().endswith(".py"):
        sys.path.append(os.getcwd())
        try:
            if all(part.isidentifier() for part in name.split(".")):
                return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
        raise UsageError(f"{name}: there is no such module; a file's name must end in .py")
    path = files.existing(name).resolve()
    if known := next((m for m in [*sys.modules.values()] if _file_of(m) == str(path)), None):
        return known
    sys.path.insert(0, str(path.parent))
    # A file called, say, random.py must not take the place of the module that has the name.
    label = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else f"fuserc_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(label, str(path))
    spec = importlib.util.spec_from_file_location(label, path, loader=loader)
    assert spec is not None
    module = sys.modules[label] = importlib.util.module_from_spec(spec)
    with not_exiting(name):
        loader.exec_module(module)
    return module


def _file_of(module: object) -> object:
    """Avoids `getattr`, which would make a lazy module load itself."""
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None
