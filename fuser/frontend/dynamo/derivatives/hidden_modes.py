"""Find what Dynamo's trace of a user's backward function hides from a higher derivative.

It traces with gradients off, so the graph is the same with `torch.no_grad` and without, and another function's `apply`
is just that function's forward. Only the source still shows those.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re

from torch import fx

_HIDDEN = frozenset(["no_grad", "inference_mode", "set_grad_enabled", "is_grad_enabled", "apply"])
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


def hidden_in(node: fx.Node) -> str | None:
    """Why a node of a backward function may differ from eager's under `create_graph=True`, or None."""
    frames = _FRAME.findall(node.stack_trace or "")
    first = next((place for place, frame in enumerate(frames) if frame[2] in ("backward", "vjp")), 0)
    for path, line, _ in frames[first:]:
        if not (source := "".join(linecache.getlines(path))):
            return "has no source to read"
        if name := _hidden_name(source, int(line)):
            return f"uses {name}"
    return None


@functools.lru_cache(maxsize=256)
def _hidden_name(source: str, line: int) -> str | None:
    """In the innermost function around that line, or in its decorators."""
    functions = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef))
    around = [each for each in functions if each.lineno <= line <= (each.end_lineno or line)]
    names = {getattr(part, "attr", getattr(part, "id", "")) for each in around[-1:] for part in ast.walk(each)}
    return min(names & _HIDDEN, default=None)
