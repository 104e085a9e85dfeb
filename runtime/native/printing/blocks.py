"""Print a block's instructions as C statements. The blocks of a branch or a loop are printed where they run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fuser.runtime.native.printing import formulas
from fuser.runtime.native.printing.formulas import Scope, array, as_number, to_c
from fuser.runtime.native.printing.kernels import KernelFunctions
from fuser.runtime.native.printing.memory import array_of, bytes_of
from fuser.runtime.native.printing.source import Array, Function, Number, Unprintable, Value, dtype_of, string
from fuser.runtime.plan.arena_checker import check_arenas
from fuser.runtime.plan.arenas import Arena, plan_arenas
from fuser.runtime.plan.listing import origin_of
from fuser.runtime.plan.tasks import Enter, Leave, Plan, Task
from fuser.runtime.program.formula import checked_name
from fuser.runtime.program.records import (
    AfterCheck,
    Allocate,
    Block,
    Call,
    Compute,
    Conform,
    If,
    Kernel,
    Launch,
    Require,
    Result,
    Tensor,
    Use,
    View,
    While,
)
from fuser.runtime.program.values import DType

_ITEM, _CLONE, _RANDINT = "aten._local_scalar_dense.default", "aten.clone.default", "aten.randint.low"


def draws_a_seed(instruction: object) -> bool:
    """Whether it is the call by which fuser's random ops get their seed."""
    if not isinstance(instruction, Call) or instruction.op != _RANDINT or not instruction.kwargs.keys() <= {"device"}:
        return False
    return list(instruction.args) == [-(1 << 63), (1 << 63) - 1, []]


def is_printable(call: Call) -> bool:
    return draws_a_seed(call) or (call.op in (_ITEM, _CLONE) and not call.kwargs)


class ProgramPrinter:
    """What the blocks of one program share."""

    def __init__(self, function: Function, kernels: Mapping[str, Kernel], printer: KernelFunctions) -> None:
        self.function, self.kernels, self.printer, self.memory = function, kernels, printer, printer.memory
        self.arenas = itertools.count()
        self.after_task: Callable[[Task], None] = lambda task: None

    def block(self, plan: Plan, scope: Scope, given: Mapping[str, str] | None = None) -> list[Value | None]:
        """Returns its outputs. `given` has the address of each result that has memory already."""
        return _BlockStatements(self, scope, given or {}).print(plan)

    def conformed(self, given: str, tensor: Tensor, label: str, scope: Scope) -> Array:
        """`given` points to a `fuser_tensor`."""
        wanted = array_of(tensor, "", scope)
        operands = f"{self.memory.new_cell()}, {given}, {string(label)}, {dtype_of(tensor.dtype)}, {wanted.layout}"
        return wanted._replace(
            data=self.function.let(checked_name(tensor.name), "char *", f"fz_conform(run, {operands})")
        )

    def named(self, name: str, number: Number) -> Number:
        return number._replace(text=self.function.let(checked_name(name), number.c_type, number.text))


class _BlockStatements:
    def __init__(self, program: ProgramPrinter, scope: Scope, given: Mapping[str, str]) -> None:
        self.program, self.function, self.memory = program, program.function, program.memory
        self.scope, self.addresses = dict(scope), dict(given)

    def print(self, plan: Plan) -> list[Value | None]:
        planned = plan_arenas(plan, self.addresses)
        check_arenas(planned, self.addresses)
        for task in planned.tasks:
            try:
                if task.number in planned.arenas:
                    self.lay_out(planned.arenas[task.number])
                for tensor in task.access.allocates:
                    operand = planned.overwrites.get(tensor.name)
                    self.define(tensor, array(operand, self.scope).data if operand else self.addresses[tensor.name])
                self.instruction(task)
            except Unprintable as error:
                error.line = error.line or getattr(task.instruction, "line", "")
                raise
            self.program.after_task(task)
        end = planned.tasks[-1].instruction
        assert isinstance(end, Leave)
        return [None if each is None else self.value(each) for each in end.outputs]

    def lay_out(self, arena: Arena) -> None:
        """All the memory is provided before any kernel that uses some, so that running out of it changes nothing."""
        self.addresses |= self.memory.lay_out(self.function, next(self.program.arenas), arena.places, self.scope)
        for tensor in arena.leaving:
            memory = f"fz_cell(run, {self.memory.new_cell()}, {bytes_of(tensor, self.scope)})"
            self.addresses[tensor.name] = self.function.let(checked_name(tensor.name), "char *", memory)

    def define(self, tensor: Tensor, data: str) -> None:
        data = data if data.isidentifier() else self.function.let(checked_name(tensor.name), "char *", data)
        self.scope[tensor.name] = array_of(tensor, data, self.scope)

    def value(self, argument: Any) -> Value:
        if isinstance(argument, Use):
            return formulas.value_of(argument.formula, self.scope)
        if isinstance(argument, bool | int | float):
            return formulas.literal(argument)
        raise Unprintable(f"a result that is a {type(argument).__name__}")

    def instruction(self, task: Task) -> None:
        line, scope, program = self.function.line, self.scope, self.program
        match instruction := task.instruction:
            case Enter() | Leave() | Allocate() | AfterCheck():
                pass
            case Compute(name, formula):
                scope[name] = program.named(name, to_c(formula, scope))
            case Require():
                line(formulas.requirement(instruction, scope))
            case Launch(kernel, arguments):
                line(program.printer.call(kernel, program.kernels, arguments, scope, string(origin_of(task))))
            case View(result, base, offset):
                skipped = "" if offset == 0 else f" + {to_c(('*', offset, result.dtype.itemsize), scope).text}"
                self.define(result, array(base, scope).data + skipped)
            case Conform(tensor, label):
                if (found := array(tensor.name, scope)) != array_of(tensor, found.data, scope):
                    scope[tensor.name] = program.conformed(found.record, tensor, label, scope)
            case Call() if is_printable(instruction):
                scope |= {each.name: self.called(instruction, each.name) for each in instruction.results}
            case If():
                self.bind(instruction.results, self.branch(instruction, *task.blocks))
            case While(history=False):
                self.bind(instruction.results, self.loop(instruction, *task.blocks))
            case _:
                raise Unprintable(f"the instruction {type(instruction).__name__}")

    def called(self, call: Call, name: str) -> Value:
        if call.op == _ITEM:
            return self.program.named(name, as_number(self.value(call.args[0])))
        cell, name = self.memory.new_cell(), checked_name(name)
        if draws_a_seed(call):
            return Array(self.function.let(name, "char *", f"fz_draw_seed(run, {cell})"), DType("int64"))
        source = array(call.args[0].formula, self.scope)
        return source._replace(data=self.function.let(name, "char *", f"fz_clone(run, {cell}, {source.record})"))

    # Control flow. What a block gives to the one around it goes through variables.

    def bind(self, results: Sequence[Result], values: Sequence[Value | None]) -> None:
        self.scope |= {each.name: value for each in results if (value := values[int(each.path[0])]) is not None}

    def enter(self, block: Block, plan: Plan, carried: Sequence[Value | None] = ()) -> list[Value | None]:
        arguments = zip(block.parameters, [*carried, *map(self.value, block.captured)], strict=True)
        return self.program.block(plan, {name: value for name, value in arguments if value is not None})

    def variables(self, like: Sequence[Value | None]) -> list[Value | None]:
        return [each and _rebuilt(each, (self.function.name("v0") for _ in itertools.count())) for each in like]

    def assign(self, variables: Sequence[Value | None], values: Sequence[Value | None]) -> None:
        """All at once, since a loop's values may change places."""
        if list(map(_form, variables)) != list(map(_form, values)):
            raise Unprintable("a branch or a loop whose values change their types")
        pairs = zip(_parts(variables), _parts(values))
        held = [(name, self.function.let("next0", *part)) for (_, name), part in pairs]
        self.function.line(" ".join(f"{name} = {value};" for name, value in held))

    def branch(self, branch: If, then: Plan, otherwise: Plan) -> list[Value | None]:
        """The results stay in the blocks' own cells."""
        function, declarations = self.function, len(self.function.lines)
        function.line("")
        with function.under(f"if ({to_c(branch.condition, self.scope).text})"):
            outputs = self.enter(branch.then, then)
            self.assign(results := self.variables(outputs), outputs)
        with function.under("else"):
            self.assign(results, self.enter(branch.otherwise, otherwise))
        function.lines[declarations] += _declarations(results)
        return results

    def loop(self, loop: While, condition: Plan, body: Plan) -> list[Value | None]:
        """Each carried tensor has a cell, which trades its memory for that of the body's result after each round."""
        function, initial = self.function, [self.value(each) for each in loop.initial]
        function.line(_declarations(carried := self.variables(initial)))
        self.assign(carried, initial)
        cells = {place: self.memory.new_cell() for place, each in enumerate(initial) if isinstance(each, Array)}
        with function.under("for (;;)"):
            goes_on, *_ = self.enter(loop.condition, condition, carried)
            assert goes_on is not None
            function.line(f"if (!{as_number(goes_on).text}) break;")
            first = self.memory.cells
            self.assign(carried, self.enter(loop.body, body, carried))
            tensors = {place: each for place, each in enumerate(carried) if isinstance(each, Array)}
            for place, tensor in tensors.items():
                function.line(f"fz_carry(run, {cells[place]}, {tensor.data}, {first}, {self.memory.cells});")
        for place, tensor in tensors.items():  # Every result is new memory.
            if place not in loop.owns and isinstance(start := initial[place], Array):
                clone = f"fz_clone(run, {cells[place]}, {tensor.record})"
                function.line(f"if ({tensor.data} == {start.data}) {tensor.data} = {clone};")
        return carried


def _form(value: Value | None) -> object:
    return (value.dtype, len(value.shape)) if isinstance(value, Array) else value and value.kind


def _parts(values: Sequence[Value | None]) -> Iterator[tuple[str, str]]:
    """The type and the text of each expression in them."""
    for value in values:
        if isinstance(value, Array):
            yield "char *", value.data
            yield from (("int64_t", each) for each in (*value.shape, *value.strides))
        elif value is not None:
            yield value.c_type, value.text


def _rebuilt(value: Value, texts: Iterator[str]) -> Value:
    if isinstance(value, Number):
        return value._replace(text=next(texts))
    rank = len(value.shape)
    return Array(next(texts), value.dtype, tuple(itertools.islice(texts, rank)), tuple(itertools.islice(texts, rank)))


def _declarations(variables: Sequence[Value | None]) -> str:
    return " ".join(f"{c_type} {name};" for c_type, name in _parts(variables))
