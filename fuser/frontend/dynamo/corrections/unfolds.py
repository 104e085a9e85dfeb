"""Replace an `unfold` that is written to by slices. `aten/tracing/written_windows.py` says why."""

from __future__ import annotations

from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.aten.tracing.written_windows import is_written_unfold, unfolded
from fuser.frontend.dynamo.regions import Region


def as_slices(node: fx.Node) -> Region | None:
    if not is_written_unfold(node):
        return None
    line = users_line(node)
    return Region([node], [node], lambda args, kwargs: [unfolded(line, *args, **kwargs)], (node.args, node.kwargs))
