"""How a kernel's `Step` is launched. That is all of the printed source that depends on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from fuser.runtime.native.printing.formulas import Scope, array, to_c
from fuser.runtime.native.printing.source import Function, string
from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Failure, Step

_SCALARS = {
    **{f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 32, 64)},
    "fp32": "float",
    "fp64": "double",
}
_STATUSES = {"IndexError": "FUSER_INDEX_ERROR", "RuntimeError": "FUSER_RUNTIME_ERROR"}


class Launcher(Protocol):
    target: str
    device_type: str  # as fuser.h calls it

    def launch(self, function: Function, step: Step, scope: Scope) -> None:
        """The function has a parameter `origin`, which is the text for a failure's `fuser_error.origin`."""

    def definitions(self) -> str:
        """What the device's part of the runtime expects to find. It is asked for after all the launches."""


def c_type_of(parameter: Parameter) -> str:
    return "void *" if parameter.type.startswith("*") else _SCALARS[parameter.type]


def argument(parameter: Parameter, formula: Formula, scope: Scope) -> str:
    match formula:
        case ("address", str(name)) | str(name) if parameter.type.startswith("*"):
            return array(name, scope).data
        case int() if not parameter.type.startswith("fp") and abs(formula) >= 1 << 63:
            return f"{formula % (1 << 64)}u"
        case int() if parameter.type.startswith("fp"):
            formula = float(formula)
    return f"{'(double)' if parameter.type.startswith('fp') else ''}{to_c(formula, scope).text}"


def failure_fields(failure: Failure) -> str:
    """The initialiser of an `fz_failure`."""
    return f"{{{_STATUSES[failure.exception]}, {string(failure.message)}}}"


def symbol_of(kernel: str, instruction_set: str) -> str:
    return f"{kernel}_{instruction_set}"


class CpuLauncher:
    """A launch is a call through a table, of which there is one for each instruction set."""

    target, device_type = "cpu", "FUSER_CPU"

    def __init__(self, codes: Sequence[Code], instruction_sets: Sequence[str]) -> None:
        self.codes, self.instruction_sets = codes, instruction_sets
        self.numbers = {code.name: number for number, code in enumerate(codes)}

    def launch(self, function: Function, step: Step, scope: Scope) -> None:
        arguments = [argument(*each, scope) for each in zip(step.code.parameters, step.arguments, strict=True)]
        call = self._call("run->kernels", step.code, ["&run->crew", *arguments])
        with function.under(f"/* {step.code.name} */"):
            function.line(f"const int status = {call};")
            if step.failures:
                fields = ", ".join(map(failure_fields, step.failures))
                function.line(f"static const fz_failure failures[] = {{{fields}}};")
            failures = "failures" if step.failures else "NULL"
            function.line(f"if (status) fz_raise_for_kernel(run, status, {failures}, origin);")

    def _call(self, table: str, code: Code, arguments: Sequence[str]) -> str:
        types = ", ".join(["fz_crew *", *map(c_type_of, code.parameters)])
        return f"((int (*)({types})){table}[{self.numbers[code.name]}])({', '.join(arguments)})"

    def definitions(self) -> str:
        lines = []
        for each in self.instruction_sets:
            symbols = [symbol_of(code.name, each) for code in self.codes]
            lines += [f"void {symbol}(void);" for symbol in symbols]
            lines.append(f"static const fz_kernel kernels_for_{each}[] = {{{', '.join([*symbols, 'NULL'])}}};")
        builds = [f"{{{string(each)}, kernels_for_{each}}}" for each in self.instruction_sets]
        lines.append(f"const fz_build fz_builds[] = {{{', '.join([*builds, '{0}'])}}};")
        for number, code in enumerate(self.codes):
            names = [f"a{i}" for i in range(len(code.parameters))]
            declared = "".join(f", {c_type_of(each)} {name}" for each, name in zip(code.parameters, names))
            call = self._call("fz_pytorchs_kernels", code, ["&(fz_crew){.threads = threads}", *names])
            lines.append(f"static int for_pytorch_{number}(int threads{declared}) {{ return {call}; }}")
        functions = [f"(fz_kernel)for_pytorch_{number}" for number in range(len(self.codes))]
        lines.append(f"const fz_kernel fz_for_pytorch[] = {{{', '.join([*functions, 'NULL'])}}};")
        return "\n".join(lines)
