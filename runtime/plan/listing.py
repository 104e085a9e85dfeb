"""A plan as text, for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fuser.runtime.plan.tasks import Enter, Leave, Mode, Plan, Task
from fuser.runtime.program.formula import to_python
from fuser.runtime.program.records import (
    AfterCheck,
    Allocate,
    Call,
    Collective,
    Compute,
    Conform,
    Depth,
    If,
    Instruction,
    Launch,
    NewStack,
    Pop,
    Print,
    Push,
    Require,
    Result,
    Tensor,
    Use,
    View,
    While,
)
from fuser.runtime.program.values import PlainValue


def _joined(items: Iterable[Any]) -> str:
    return ", ".join(map(_spell, items))


def _spell(item: Any) -> str:
    match item:
        case Use(formula):
            return to_python(formula)
        case Tensor(name, dtype, shape):
            return f"{name}: {dtype}[{', '.join(map(to_python, shape))}]"
        case Result(_, name):
            return name
        case PlainValue():
            return str(item)
        case tuple() | list():
            return f"[{_joined(item)}]"
    return repr(item).partition("\n")[0]


def _assigned(results: Iterable[Any], value: str) -> str:
    return f"{_joined(results)} = {value}".removeprefix(" = ")


def _arguments(call: Call | Print) -> str:
    return ", ".join([*map(_spell, call.args), *(f"{key}={_spell(value)}" for key, value in call.kwargs.items())])


def describe(instruction: Instruction | Enter | Leave) -> str:
    match instruction:
        case Compute(name, formula):
            return f"{name} = {to_python(formula)}"
        case Require(condition):
            return f"require {to_python(condition)}"
        case Launch(kernel, arguments, results):
            return _assigned(results, f"launch {kernel}({_joined(map(Use, arguments))})")
        case Allocate(result):
            return f"{_spell(result)} = allocate"
        case View(result, base, offset):
            return f"{_spell(result)} = view {base} from {to_python(offset)}"
        case AfterCheck(after):
            return f"barrier after {after}"
        case Conform(tensor):
            return f"{type(instruction).__name__.lower()} {_spell(tensor)}"
        case Call(op, results=results, out=out):
            kind = type(instruction).__name__.lower()
            return _assigned([out] if out else results, f"{kind} {op}({_arguments(instruction)})")
        case Print(template):
            return f"print {template!r} with ({_arguments(instruction)})"
        case NewStack(name):
            return f"{name} = new stack"
        case Push(stack, values):
            return f"push {_spell(values)} on {stack}"
        case Pop(stack, _, results):
            return _assigned(results, f"pop {stack}")
        case Depth(stack, name):
            return f"{name} = depth of {stack}"
        case If(condition, results=results):
            return _assigned(results, f"if {to_python(condition)}")
        case While(initial, results=results):
            return _assigned(results, f"while, from {_spell(initial)}")
        case Enter(parameters):
            return f"enter ({', '.join(parameters)})"
        case Leave(outputs):
            return f"return {_joined(outputs)}"


def _remarks(task: Task) -> str:
    instruction = task.instruction
    remarks = {
        "after": () if isinstance(instruction, Leave) else [each for each in task.after if each],
        "on": [] if task.mode is Mode.HOST and task.lane == Task.lane else [f"{task.lane} ({task.mode.value})"],
        "hands over to the stream of group": [instruction.group] if isinstance(instruction, Collective) else [],
        "joins": task.joins,
        "waits for": task.waits,
        "shares": task.shares,
        "reuses": task.takes.values(),
        "records": ["an event"] if task.records else [],
        "frees": task.frees,
    }
    return "; ".join(f"{what} {', '.join(map(str, items))}" for what, items in remarks.items() if items)


def listing(plan: Plan, indent: str = "") -> Iterator[str]:
    for task in plan.tasks:
        yield f"{indent}{task.number:>3}  {describe(task.instruction)}  # {_remarks(task)}".removesuffix("  # ")
        if isinstance(task.instruction, If | While):
            titles = ("then", "else") if isinstance(task.instruction, If) else ("condition", "body")
            for title, block, inner in zip(titles, task.instruction.blocks, task.blocks):
                yield f"{indent}     {title}, with {_spell(block.captured)}:"
                yield from listing(inner, indent + "     ")


def origin_of(task: Task) -> str:
    """The note that is added to an error from this task."""
    instruction = task.instruction
    if not hasattr(instruction, "line") or task.access.device is None:
        return ""
    is_named = isinstance(instruction, Launch | Call)
    name = getattr(instruction, "kernel", None) or getattr(instruction, "op", type(instruction).__name__.lower())
    what = name if is_named else f"a {name!r}"
    return f"while fuser ran {what}, from {instruction.line}" if instruction.line else f"while fuser ran {what}"
