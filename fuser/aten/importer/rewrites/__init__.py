"""Rewrites of single ATen ops, which make up for attention being a library call.

They are tied to how those calls are made, so they are not passes on our graph, and a built graph does not get them.
Those that must come before autograd are in `fuser.frontend.dynamo.rewrites`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.aten.importer.rewrites import decoding

# By the op's name. Each function gives the op's results, or None where it does not apply.
REWRITES: dict[str, Sequence[Callable[..., Any]]] = {
    **dict.fromkeys(decoding.OPS, (decoding.fold_groups,)),
}
