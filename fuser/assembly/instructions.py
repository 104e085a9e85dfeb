"""Which of the executor's instructions a call becomes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fuser.graph.calls import is_contained
from fuser.graph.ir import Node, Value
from fuser.runtime.program.records import (
    AfterCheck,
    Call,
    Collective,
    Copy,
    Depth,
    Instruction,
    NewStack,
    Pop,
    Print,
    Push,
    Result,
    Wait,
)
from fuser.runtime.python.support.conversions import to_plain
from fuser.runtime.python.support.users_kernel import UsersLaunch

_WAIT = "_c10d_functional.wait_tensor.default"


def instruction_for(
    node: Node,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    results: tuple[Result, ...],
    name: Callable[[Value], str],
) -> Instruction:
    """`args`, `kwargs` and `results` are the call's, in the program's names."""
    attrs, line = node.attrs, node.origin.line
    op, device = attrs["op"], to_plain(attrs["device"])
    match op:
        case "print":
            return Print(args[0], args[1:], kwargs, line, device)
        case "barrier":
            return AfterCheck(args[0].formula)
        case "new_stack":
            return NewStack(results[0].name)
        case "push":
            return Push(args[0].formula, args[1:], line, device)
        case "pop":
            return Pop(args[0].formula, attrs["form"], results, line, device)
        case "depth":
            return Depth(args[0].formula, results[0].name)

    aliased = (each for each in node.inputs for result in node.outputs if result.base and each.memory is result.memory)
    fields: dict[str, Any] = {
        **{"op": op, "args": args, "kwargs": kwargs, "results": results, "line": line, "hints": node.origin.hints},
        "device": device,
        **{key: attrs[key] for key in ("ordered", "barrier", "synchronises")},
        "writes": tuple(name(node.inputs[position]) for position in attrs["writes"]),
        "base": next(map(name, aliased), ""),
        "contained": is_contained(node),
    }
    if "kernel" in attrs:
        return UsersLaunch(**fields, kernel=attrs["kernel"])
    if op == _WAIT:  # It returns its operand, though its schema does not say so.
        (started,) = node.inputs
        start = started.memory.node
        holds = tuple(map(name, start.inputs)) if start and _is_collective(start) else ()
        fields |= {"base": name(started), "ordered": not holds}
        return Wait(**fields, holds=holds)
    if _is_collective(node):
        return Collective(**fields, group=args[-1] if isinstance(args[-1], str) else "")
    if op == "aten._to_copy.default" and (node.inputs[0].device.type == "cpu") != (node.output.device.type == "cpu"):
        fields["synchronises"] = not kwargs.get("non_blocking")
        return Copy(**fields, to_host=node.output.device.type == "cpu")
    return Call(**fields)


def _is_collective(node: Node) -> bool:
    """A collective that writes in place does not count. It stays an ordinary call, and keeps its order."""
    op = node.attrs["op"] if node.op == "call" else ""
    return op.startswith("_c10d_functional.") and op != _WAIT and not node.attrs["barrier"]
