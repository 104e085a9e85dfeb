"""A backward graph as bytes, so that a later process can make its program for other results with no new tracing.

It is a pickle. The cache must be trusted anyway, since it also holds shared libraries.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

from fuser.assembly.launches import Examples
from fuser.passes.partition.recall import Recall
from fuser.passes.partition.requests import BackwardGraph
from fuser.runtime.python.support.users_kernel import UsersKernel
from fuser.symbolic import sizes


def to_bytes(whole: BackwardGraph | Recall, examples: Examples, kernels: Sequence[UsersKernel]) -> bytes:
    """`kernels` are the user's Triton kernels. They are stored by position, and `from_bytes` is given them again."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, UsersKernel):
                return _users_kernel, (kernels.index(item),)
            if isinstance(item, type) and issubclass(item, sizes.HostFunction):  # These classes are made as needed.
                return sizes.host_function, (item.spelling, bool(item.is_integer))
            return NotImplemented

    # The nodes go first, in order, so that the pickler never recurses through a long chain of operands.
    Pickler(file := io.BytesIO()).dump((whole.graph.nodes, whole, dict(examples)))
    return file.getvalue()


def from_bytes(data: bytes, kernels: Sequence[UsersKernel]) -> tuple[Any, Examples]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_kernel = (module, name) == (__name__, _users_kernel.__name__)
            return kernels.__getitem__ if is_kernel else super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()[1:]


def _users_kernel(position: int) -> UsersKernel:
    raise AssertionError("`from_bytes` puts the reader's own kernel here")
