"""Run a program.

The instructions are printed once as one straight-line Python function, and each kernel's buckets as another, so a call
does only integer arithmetic, allocation and launches. All state is in local variables: any number of threads may call.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from runtime import checks, formula
from runtime.code import Code
from runtime.formula import Formula, checked_name, to_python
from runtime.program import (
    Call,
    Choice,
    Compute,
    Conform,
    Instruction,
    Launch,
    Program,
    Require,
    Tensor,
    Use,
    Variant,
    View,
    defines,
    reads,
    uses_in,
)
from runtime.toolchain import Toolchain
from runtime.torch_private import allocator, find_op


class Executor:
    def __init__(self, program: Program, toolchain: Toolchain | None = None, *, trust_inputs: bool = False) -> None:
        """`trust_inputs` is for a caller that has checked their types and layouts itself, as Dynamo's guards do."""
        self.program = program
        self.only_kernels = not any(isinstance(each, Call | View) for each in program.instructions)
        printer = _Printer(program, toolchain or Toolchain())
        printer.print_program(trust_inputs)
        self.source = "\n".join(printer.lines)
        self._origins = printer.origins
        self._namespace = printer.namespace
        exec(compile(self.source, "<fuser program>", "exec"), self._namespace)
        self._run = self._namespace["run"]

    def __call__(self, *args: Any) -> list[Any]:
        return self.consume(list(args))

    def consume(self, args: list[Any]) -> list[Any]:
        """Empties `args`, so that an input which nothing else holds is freed after its last use."""
        try:
            return self._run(args)
        except Exception as error:
            frame = error.__traceback__ and error.__traceback__.tb_next
            if frame and (origin := self._origins.get(frame.tb_lineno)):
                error.add_note(origin)
            raise


def last_uses(program: Program) -> list[list[str]]:
    """For each instruction, the values that die with it."""
    owned = {each.name for each in program.inputs}
    owned.update(name for instruction in program.instructions for name in defines(instruction))
    owned -= set(uses_in(program.outputs))
    dying = []
    for instruction in reversed(program.instructions):
        dying.append(sorted(owned.intersection([*reads(instruction), *defines(instruction)])))
        owned.difference_update(dying[-1])
    return dying[::-1]


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _sizes(sizes: Iterable[Formula] | None) -> str:
    return _tuple(map(to_python, sizes or ()))


class _Printer:
    def __init__(self, program: Program, toolchain: Toolchain) -> None:
        self.program, self.toolchain = program, toolchain
        self.lines: list[str] = []
        self.origins: dict[int, str] = {}
        self.namespace: dict[str, Any] = {**formula.NAMESPACE, "checks": checks, "torch": torch}
        self.namespace |= {checked_name(name): value for name, value in program.constants.items()}
        self._held: dict[Any, str] = {}
        self._kernels = {name: f"kernel_{number}" for number, name in enumerate(program.kernels)}

    def hold(self, value: Any, key: Any = None) -> str:
        """A global name for an object. Users' text reaches the source in no other way."""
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
                return _tuple(map(self.argument, value))
            case dict():
                return f"{{{', '.join(f'{self.argument(k)}: {self.argument(v)}' for k, v in value.items())}}}"
        return self.hold(value)

    def allocate(self, tensor: Tensor) -> str:
        empty = self.hold(allocator(tensor.device), tensor.device)
        layout = f"{_sizes(tensor.shape)}, {_sizes(tensor.strides)}, {self.hold(tensor.dtype)}"
        return f"{checked_name(tensor.name)} = {empty}({layout})"

    def conform(self, tensor: Tensor, what: str) -> str:
        name, shape, strides = checked_name(tensor.name), _sizes(tensor.shape), _sizes(tensor.strides)
        repair = f"{name} = checks.conform({name}, {shape}, {strides}, {self.hold(what)})"
        return f"if {name}.stride() != {strides} or {name}.shape != {shape}: {repair}"

    # Kernels

    def launcher(self, code: Code) -> str:
        """A global that loads the variant when first called, and then is the variant."""
        name = self.hold(None, code.name)

        def load_and_launch(*args: Any) -> Any:
            launch = self.namespace[name] = self.toolchain.load(code)
            return launch(*args)

        self.namespace[name] = load_and_launch
        return name

    def buckets(self, tree: Choice | Variant) -> Iterator[str]:
        """Each branch returns, so that only the `then` side nests."""
        while isinstance(tree, Choice):
            yield f"if {to_python(tree.condition)}:"
            yield from (f"    {line}" for line in self.buckets(tree.then))
            tree = tree.otherwise
        yield from map(self.allocate, tree.workspaces)
        for step in tree.steps:
            launch, arguments = self.launcher(step.code), ", ".join(map(to_python, step.grid + step.arguments))
            if step.code.target == "cpu":
                yield f"status = {launch}(torch.get_num_threads(), {arguments})"
                yield f"if status: checks.fail({self.hold(step.failures)}, status)"
            elif step.code.target == "interpreter" and step.failures:
                yield f"with checks.as_in_eager({self.hold(step.failures)}): {launch}({arguments})"
            else:
                yield f"{launch}({arguments})"
        yield from (f"{self._kernels[each.kernel]}{_sizes(each.arguments)}" for each in tree.delegates)
        yield "return"

    # The program

    def instruction(self, instruction: Instruction) -> Iterator[str]:
        match instruction:
            case Compute(name, value):
                yield f"{checked_name(name)} = {to_python(value)}"
            case Require(condition, _, shown, sources):
                values = f"{_sizes(shown)}, {_sizes(value for _, value in sources)}"
                yield f"if not {to_python(condition)}: checks.refuse({self.hold(instruction)}, {values})"
            case View(result, base, offset):
                start = "" if offset == 0 else f", {to_python(('+', ('offset', base), offset))}"
                layout = f"{_sizes(result.shape)}, {_sizes(result.strides)}{start}"
                yield f"{checked_name(result.name)} = {checked_name(base)}.as_strided({layout})"
            case Launch(kernel, arguments, results):
                lines = [*map(self.allocate, results), f"{self._kernels[kernel]}{_sizes(arguments)}"]
                device = self.program.kernels[kernel].device
                if device.type == "cuda" and device != self.main_gpu:
                    lines = [f"with torch.cuda.device({device.index:d}):", *(f"    {line}" for line in lines)]
                yield from lines
            case Call(op, args, kwargs, results):
                given = [*map(self.argument, args), *([f"**{self.argument(kwargs)}"] if kwargs else [])]
                call = f"{self.hold(find_op(op), op)}({', '.join(given)})"
                if len(results) == 1 and not results[0].path:
                    yield f"{checked_name(results[0].name)} = {call}"
                else:
                    yield f"returned = {call}"
                    for each in results:
                        path = "".join(f"[{self.argument(key)}]" for key in each.path)
                        yield f"{checked_name(each.name)} = returned{path}"
                    yield "del returned"
            case Conform(tensor, label):
                yield self.conform(tensor, label)

    @functools.cached_property
    def main_gpu(self) -> torch.device | None:
        """Made current for the whole call, rather than for each launch."""
        return next((each.device for each in self.program.kernels.values() if each.device.type == "cuda"), None)

    def prologue(self, trust_inputs: bool) -> Iterator[str]:
        inputs = self.program.inputs
        checked = [each for each in inputs if (each.expected or each.number) and not trust_inputs]
        if not trust_inputs:
            yield f"if len(args) != {len(inputs)}: checks.check_count({self.hold(inputs)}, args)"
        yield f"{_tuple(checked_name(each.name) for each in inputs)} = args"
        yield "args.clear()"
        for each in checked:
            check = "check_tensor" if each.expected else "check_number"
            yield f"{each.name} = checks.{check}({each.name}, {self.hold(each)})"
        instructions: list[Instruction] = [*self.program.symbols, *(() if trust_inputs else self.program.ranges)]
        for instruction in instructions:
            yield from self.instruction(instruction)
        yield from (self.conform(each.expected, f"argument {each.label!r}") for each in checked if each.expected)

    def print_program(self, trust_inputs: bool) -> None:
        for name, kernel in self.program.kernels.items():
            self.lines.append(f"def {self._kernels[name]}({', '.join(map(checked_name, kernel.parameters))}):")
            self.lines += [f"    {line}" for line in self.buckets(kernel.buckets)]
        self.lines.append("def run(args):")
        self.lines += [f"    {line}" for line in self.prologue(trust_inputs)]
        indent = "    "
        if self.main_gpu is not None:
            self.lines.append(f"    with torch.cuda.device({self.main_gpu.index:d}):")
            indent *= 2
        for instruction, dying in zip(self.program.instructions, last_uses(self.program)):
            for line in self.instruction(instruction):
                self.lines.append(indent + line)
                self.origins[len(self.lines)] = _origin(instruction)
            if dying:
                self.lines.append(f"{indent}del {', '.join(dying)}")
        self.lines.append(f"{indent}return {self.argument(list(self.program.outputs))}")


def _origin(instruction: Instruction) -> str:
    match instruction:
        case Launch(kernel=name, line=line) | Call(op=name, line=line):
            return f"while fuser ran {name}" + (f", from {line}" if line else "")
    return ""
