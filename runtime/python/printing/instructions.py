"""The Python statements for each kind of instruction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuser.runtime.program.formula import checked_name, to_python
from fuser.runtime.program.records import (
    AfterCheck,
    Allocate,
    Block,
    Call,
    Compute,
    Conform,
    Depth,
    Feed,
    If,
    Launch,
    NewStack,
    Pop,
    Print,
    Push,
    Require,
    Result,
    View,
    While,
)
from fuser.runtime.python.autograd import attention_seeds
from fuser.runtime.python.printing.kernels import KernelPrinter
from fuser.runtime.python.printing.source import PythonSource, as_sizes, as_tuple
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.python.support.operators import find_operator
from fuser.runtime.python.support.stack import ProgramStack
from fuser.runtime.python.support.users_kernel import UsersLaunch
from fuser.torch_private import running


class InstructionPrinter:
    def __init__(self, source: PythonSource, kernels: KernelPrinter) -> None:
        self.source, self.kernels = source, kernels

    def print(self, instruction: Any, blocks: Sequence[str] = (), known: dict[str, str] | None = None) -> None:
        """Memory for the results is already allocated. `blocks` names the functions printed for its blocks."""
        line, hold, argument = self.source.line, self.source.hold, self.source.argument
        match instruction:
            case Compute(name, value):
                line(f"{checked_name(name)} = {to_python(value)}")
            case Require(condition, _, shown, sources):
                values = f"{as_sizes(shown)}, {as_sizes(value for _, value in sources)}"
                line(f"if not {to_python(condition)}: checks.refuse({hold(instruction)}, {values})")
            case Launch(kernel, arguments):
                self.kernels.launch(kernel, arguments, known)
            case Allocate() | AfterCheck():
                pass
            case View(result, base, offset):
                start = "" if offset == 0 else f", {to_python(('+', ('offset', base), offset))}"
                layout = f"{as_sizes(result.shape)}, {as_sizes(result.strides)}{start}"
                line(f"{checked_name(result.name)} = {checked_name(base)}.as_strided({layout})")
            case Conform():
                self.conform(instruction)
            case UsersLaunch(args=args, results=results, kernel=launch):
                self.assign(results, f"{hold(launch)}({self.arguments(args, {})})")
            case Call(op, args, kwargs, results):
                self.assign(results, f"{hold(find_op(op), op)}({self.arguments(args, kwargs)})")
            case Print(template, args, kwargs):
                line(f"print({hold(template)}.format(*{argument(args)}, **{argument(kwargs)}))")
            case NewStack(name):
                line(f"{checked_name(name)} = {hold(ProgramStack)}()")
            case Push(stack, values):
                line(f"{checked_name(stack)}.entries.append({argument(values)})")
            case Pop(stack, form, results):
                self.assign(results, f"{checked_name(stack)}.pop({hold(form)})")
            case Depth(stack, name):
                line(f"{checked_name(name)} = len({checked_name(stack)})")
            case If(condition, then, otherwise, results):
                first, second = map(self.enter, blocks, (then, otherwise))
                self.assign(results, f"{first} if {to_python(condition)} else {second}")
            case While():
                self.loop(instruction, *blocks)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        argument = self.source.argument
        if kwargs.keys() == {"out"}:
            return ", ".join([*map(argument, args), f"out={argument(kwargs['out'])}"])
        return ", ".join([*map(argument, args), *([f"**{argument(kwargs)}"] if kwargs else [])])

    def assign(self, results: Sequence[Result], value: str) -> None:
        line = self.source.line
        if len(results) > 1:
            line(f"returned = {value}")
        for each in results:
            path = "".join(f"[{self.source.argument(key)}]" for key in each.path)
            line(f"{checked_name(each.name)} = {'returned' if len(results) > 1 else f'({value})'}{path}")
        if len(results) != 1:
            line("del returned" if results else value)

    def conform(self, instruction: Conform) -> None:
        tensor, hold = instruction.tensor, self.source.hold
        name, shape, strides = checked_name(tensor.name), as_sizes(tensor.shape), as_sizes(tensor.strides)
        differs = f"{name}.stride() != {strides} or {name}.shape != {shape}"
        differs += f" or {name}.dtype is not {hold(to_torch(tensor.dtype))}"
        repair = f"checks.conform({name}, {shape}, {strides}, {hold(instruction)})"
        if isinstance(instruction, Feed):
            differs += f" or {name}.device != {hold(to_torch(tensor.device))} or {name}.is_neg()"
            repair = f"checks.feed({name}, {shape}, {strides}, {hold(instruction)})"
        self.source.line(f"if {differs}: {name} = {repair}")

    def enter(self, function: str, block: Block, carried: Sequence[str] = ()) -> str:
        return f"{function}({', '.join([*carried, *map(self.source.argument, block.captured)])})"

    def loop(self, loop: While, condition: str, body: str) -> None:
        source = self.source
        initial = as_tuple(map(source.argument, loop.initial))
        source.line(f"carried = {initial}")
        if loop.history:
            source.line("history = []")
        with source.under(f"while {self.enter(condition, loop.condition, ['*carried'])}[0]"):
            source.line(f"carried = {self.enter(body, loop.body, ['*carried'])}")
            if loop.history:
                source.line("history.append(carried)")
        if loop.history:
            self.assign(loop.results, "checks.stacked(history or [carried])")
        else:
            self.assign(loop.results, f"checks.apart(carried, {initial}, {source.hold(loop.owns)})")
        source.line("del carried, history" if loop.history else "del carried")


# PyTorch's own bindings parse their arguments in two thirds of the time that an overload takes.
_BINDINGS = {f"aten.{name}.out": getattr(torch, name) for name in ("mm", "addmm", "bmm", "baddbmm")}


def find_op(name: str) -> Callable[..., Any]:
    """The quickest way to call the op of this name."""
    op = find_operator(name)
    call = _BINDINGS.get(name) or running.without_wrapper(op)
    if name in attention_seeds.READERS:
        return attention_seeds.with_seeds_placed(call, [each.name for each in running.schema_of(op).arguments])
    return call
