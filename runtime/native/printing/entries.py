"""Print an entry point: a function that chooses its case, and one for each case, from its checks to its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.runtime.archive.manifest import Entry, Operand, Weight
from fuser.runtime.archive.trees import operand_name
from fuser.runtime.native.printing.blocks import ProgramPrinter
from fuser.runtime.native.printing.formulas import requirement, to_c
from fuser.runtime.native.printing.kernels import KernelFunctions
from fuser.runtime.native.printing.opening import Opening
from fuser.runtime.native.printing.source import Array, Function, Number, Unprintable, Value, dtype_of, sizes, string
from fuser.runtime.plan.accesses import access_of, written
from fuser.runtime.plan.folding import Known
from fuser.runtime.plan.planner import plan_program
from fuser.runtime.program.records import Program
from fuser.runtime.program.values import DType

NUMBER_TYPES = {"bool": DType("bool"), "int": DType("int64"), "float": DType("float64")}
_OPERANDS = "const fuser_tensor *const x = run->call->operands;"


class EntryPrinter:
    def __init__(self, kernels: KernelFunctions, opening: Opening, weights: Sequence[Weight]) -> None:
        self.kernels, self.opening, self.memory = kernels, opening, kernels.memory
        self.weights = {each.names[0]: (number, each) for number, each in enumerate(weights)}

    def print(self, name: str, entry: Entry, programs: Sequence[Program]) -> list[str]:
        """The last of the functions has that name."""
        cases = [self.case(number, *each) for number, each in enumerate(zip(entry.cases, programs, strict=True))]
        function = Function()
        function.line(_OPERANDS)
        scope = {operand_name(position): _operand(position, each) for position, each in enumerate(entry.operands)}
        for number, case in enumerate(entry.cases):
            function.line(f"if ({to_c(case.when, scope).text}) {{ {name}_case_{number}(run); return; }}")
        for each in entry.requires:
            function.line(requirement(each, scope))
        function.line('fz_raise(run, FUSER_SIZE_ERROR, "the model was not exported for these sizes");')
        definitions = [each.defined(f"void {name}_case_{number}(fz_run *run)") for number, each in enumerate(cases)]
        return [*definitions, function.defined(f"void {name}(fz_run *run)")]

    def case(self, number: int, entry: Entry, program: Program) -> Function:
        function, count = Function(), len(entry.operands)
        function.line(_OPERANDS)
        held = {
            given.name: self.weights[name] for given, name in zip(program.inputs[count:], entry.weights, strict=True)
        }
        weights: dict[str, Value] = {name: _weight(*each) for name, each in held.items()}
        constant = {name: (n, Known(each.nbytes, each.dtype)) for name, (n, each) in held.items() if not each.is_state}
        program, scope = self.opening.folded(program, constant, {name: weights[name] for name in constant})
        scope |= weights
        printer, first_cell = ProgramPrinter(function, program.kernels, self.kernels), self.memory.cells

        copies = self.check_inputs(printer, entry, program, scope)
        function.line(f"run->call->case_taken = {number};")
        if program.settings.cuda_graphs and self.kernels.launcher.target != "cpu":
            function.line("fz_use_graphs(run);")
        settings = replace(program.settings, log=False, check_values="off")
        outputs = printer.block(plan_program(replace(program, settings=settings), None), scope)
        cells = f"{first_cell}, {self.memory.cells}"
        for line in copies:
            function.line(line)
        for position, output in enumerate(outputs):
            if isinstance(output, Array):
                function.line(f"fz_return_tensor(run, {position}, {output.record}, {cells});")
            elif output is not None:
                place = f"&({'uint8_t' if output.kind == 'bool' else output.c_type}){{{output.text}}}"
                function.line(f"fz_return_number(run, {position}, {dtype_of(NUMBER_TYPES[output.kind])}, {place});")
        function.line(f"fz_hand_over(run, {cells});")
        return function

    def check_inputs(
        self, printer: ProgramPrinter, entry: Entry, program: Program, scope: dict[str, Value]
    ) -> list[str]:
        """In the order of the executor in Python. Returns the statements that copy the written ones back."""
        line, records = printer.function.line, {}
        for position, (given, operand) in enumerate(zip(program.inputs, entry.operands)):
            if operand.is_written:
                line(f"fz_check_apart(run, {position});")
            value = _operand(position, operand)
            scope[given.name] = printer.named(given.name, value) if isinstance(value, Number) else value
            records[given.name] = f"&x[{position}]"
            if isinstance(value, Array) and not given.expected:
                raise Unprintable("an argument that is not a dense tensor")
        for symbol in program.symbols:
            scope[symbol.name] = printer.named(symbol.name, to_c(symbol.formula, scope))
        for each in program.ranges:
            line(requirement(each, scope))
        changed, copies = written(access_of(each, program.kernels) for each in program.instructions), []
        for given in program.inputs:
            found, label = scope[given.name], f"argument {given.label!r}"
            if not given.expected or not isinstance(found, Array):
                continue
            if given.name not in records and _has_the_strides(found, given.expected.strides):
                continue
            record = records.get(given.name, found.record)
            scope[given.name] = fed = printer.conformed(record, given.expected, label, scope)
            if given.name in changed:
                line(f"fz_check_writable(run, {record}, {string(label)}, {sizes(fed.strides)});")
                copies.append(f"fz_copy_back(run, {record}, {fed.data}, {sizes(fed.strides)});")
        return copies


def _operand(position: int, operand: Operand) -> Value:
    given = f"x[{position}]"
    if isinstance(operand.dtype, DType):
        dims = range(len(operand.shape))
        shape = tuple(f"{given}.shape[{dim}]" for dim in dims)
        return Array(f"fz_data(&{given})", operand.dtype, shape, tuple(f"fz_stride(&{given}, {dim})" for dim in dims))
    if operand.dtype == "stack":
        raise Unprintable("a stack")
    return Number(f"fz_{operand.dtype}_at(run, fz_data(&{given}), {given}.dtype)", operand.dtype)


def _weight(number: int, weight: Weight) -> Array:
    return Array(
        f"run->weights[{number}]", weight.dtype, *(tuple(map(str, each)) for each in (weight.shape, weight.strides))
    )


def _has_the_strides(weight: Array, strides: Sequence[object] | None) -> bool:
    pairs = zip(weight.shape, weight.strides, strides or ())
    return "0" in weight.shape or all(size == "1" or found == str(wanted) for size, found, wanted in pairs)
