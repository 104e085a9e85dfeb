"""Replace a write in place that would lose its target's strides. `aten/tracing/written_layouts.py` says why."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from fuser.aten.tracing.written_layouts import loses_its_layout, write_
from fuser.frontend.dynamo.nodes import example_of
from fuser.frontend.dynamo.regions import Region


def through_a_copy(node: fx.Node) -> Region | None:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    if node.op not in ("call_method", "call_function") or not node.args:
        return None
    if not loses_its_layout(name, example_of(node.args[0])):
        return None

    def method(target: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(target, name)(*args, **kwargs)

    op: Callable[..., Any] = node.target if callable(node.target) else method

    def written_(args: Any, kwargs: Any) -> list[Any]:
        return [write_(op, *args, **kwargs)]

    return Region([node], [node], written_, (node.args, node.kwargs))
