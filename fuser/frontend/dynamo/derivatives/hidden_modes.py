"""Find what Dynamo's trace of a user's backward function hides from a higher derivative.

It traces with gradients off, so the graph is the same with `torch.no_grad` and without, and another function's `apply`
is just that function's forward. Only the source still shows those.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import sys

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
        if name := _hidden_name(path, source, int(line)):
            return f"uses {name}"
    return None


@functools.lru_cache(maxsize=256)
def _hidden_name(path: str, source: str, line: int) -> str | None:
    """In the innermost function around that line, or in its decorators. It may be under another name."""
    tree = ast.parse(source)
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    around = [each for each in functions if each.lineno <= line <= (each.end_lineno or line)]
    names = set().union(*map(_names_in, around[-1:]))
    modules = (each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("__file__") == path)
    imported = {name for each in modules for name in names if _is_a_mode(vars(each).get(name))}
    return min(names & _aliases(tree) | imported, default=None)


def _names_in(tree: ast.AST) -> set[str]:
    return {getattr(part, "attr", getattr(part, "id", "")) for part in ast.walk(tree)}


def _aliases(tree: ast.AST) -> set[str]:
    """The hidden names, and those that a file binds to one: by an import, an assignment, or a function that yields."""
    found, bindings = set(_HIDDEN), list[tuple[set[str], set[str]]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.asname:
            bindings.append(({node.asname}, {node.name}))
        elif isinstance(node, ast.Assign) and _is_a_name(node.value):
            bindings.append((set().union(*map(_names_in, node.targets)) - {"", "self", "ctx"}, _names_in(node.value)))
        elif isinstance(node, ast.FunctionDef) and any(isinstance(each, ast.Yield) for each in ast.walk(node)):
            bindings.append(({node.name}, _names_in(node)))
    while more := {name for names, given in bindings if given & found for name in names} - found:
        found |= more
    return found


def _is_a_name(value: ast.expr) -> bool:
    """Such as `torch.no_grad`, or that called with constants."""
    if isinstance(value, ast.Call):
        return all(isinstance(each, ast.Constant) for each in value.args) and _is_a_name(value.func)
    return isinstance(value, ast.Name | ast.Attribute)


def _is_a_mode(value: object) -> bool:
    """Whether it is one of the hidden things, or a context manager that uses one."""
    code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isfunction(value) else None
    if code and code.co_flags & inspect.CO_GENERATOR:
        return not _HIDDEN.isdisjoint(code.co_names)
    return (
        getattr(value, "__name__", "") if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__
    ) in _HIDDEN
