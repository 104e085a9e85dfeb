"""Python source that is being written, and the objects that it refers to.

A user's string is never printed into the source. Like any other object, it is held in a global.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula, checked_name, to_python
from fuser.runtime.program.records import Tensor, Use
from fuser.runtime.python.support import checks, huge_pages
from fuser.runtime.python.support.conversions import to_torch
from fuser.torch_private.running import allocator, reinterpret


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def as_sizes(sizes: Iterable[Formula] | None) -> str:
    return as_tuple(map(to_python, sizes or ()))


def as_names(names: Iterable[str]) -> str:
    return as_tuple(map(checked_name, names))


class PythonSource:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origin = ""  # what an error in the next lines is to be blamed on
        self.origins: dict[int, str] = {}
        self.namespace: dict[str, Any] = {**formula.NAMESPACE, "checks": checks, "torch": torch}
        self.namespace["reinterpret"] = reinterpret
        self._held: dict[Any, str] = {}
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)
        self.origins[len(self.lines)] = self.origin

    @contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer

    def hold(self, value: Any, key: Any = None) -> str:
        """A global name for an object."""
        name = self._held.setdefault(key or id(value), f"_{len(self._held)}")
        self.namespace.setdefault(name, value)
        return name

    def argument(self, value: Any) -> str:
        match value:
            case Use():
                return to_python(value.formula)
            case None | bool() | int():
                return repr(value)
            case list():
                return f"[{', '.join(map(self.argument, value))}]"
            case tuple():
                return as_tuple(map(self.argument, value))
            case dict():
                return f"{{{', '.join(f'{self.argument(k)}: {self.argument(v)}' for k, v in value.items())}}}"
        return self.hold(to_torch(value))

    def allocate(self, tensor: Tensor) -> None:
        empty = self.hold(allocator(to_torch(tensor.device)), ("allocator", tensor.device))
        if tensor.device.type == "cpu" and tensor.weight >= huge_pages.LEAST_BYTES and huge_pages.IS_AVAILABLE:
            empty = self.hold(huge_pages.empty_strided)
        layout = f"{as_sizes(tensor.shape)}, {as_sizes(tensor.strides)}, {self.hold(to_torch(tensor.dtype))}"
        self.line(f"{checked_name(tensor.name)} = {empty}({layout})")

    def run(self) -> None:
        exec(compile("\n".join(self.lines), "<fuser program>", "exec"), self.namespace)
