"""How a `Step` is launched on a GPU, and the cubins as part of the library's source."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.runtime.errors import CompilerError
from fuser.runtime.native.printing.formulas import Scope, to_c
from fuser.runtime.native.printing.launches import argument, c_type_of, failure_fields
from fuser.runtime.native.printing.source import Function, string
from fuser.runtime.native.strided_copy import strided_copy
from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.program.records import COUNTERS, Step
from fuser.runtime.toolchain.binaries.binary import Binary

_NO_SCRATCH = ["&(void *){NULL}"] * 2  # Triton gives every kernel two such pointers after its own.
_NEVER_SET = "global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"  # by our kernels
_FIRST_SPECIFIC = 90  # From this GPU on, PTX runs on no later one.


class GpuLauncher:
    device_type = "FUSER_CUDA"

    def __init__(self, target: str, codes: Sequence[Code]) -> None:
        self.target, self.codes = target, [strided_copy(target), *codes]
        self.numbers = {each.name: number for number, each in enumerate(self.codes)}
        self.counters = 0  # the most that one launch needs

    def launch(self, function: Function, step: Step, scope: Scope) -> None:
        self.counters = max(self.counters, step.counters)
        given = {each.report: f"(int64_t)&marks[{place}]" for place, each in enumerate(step.failures)}
        given[COUNTERS] = "fz_counters(run)"
        values = [
            f"&({c_type_of(parameter)}){{{given.get(formula) or argument(parameter, formula, scope)}}}"
            for parameter, formula in zip(step.code.parameters, step.arguments, strict=True)
        ]
        sizes = "".join(map(_bytes_of, step.code.parameters)) + "8" * len(_NO_SCRATCH)
        grid = ", ".join(to_c(each, scope).text for each in step.grid)
        with function.under(f"/* {step.code.name} */"):
            if step.failures:
                fields = ", ".join(map(failure_fields, step.failures))
                function.line(f"static const fz_failure failures[] = {{{fields}}};")
                function.line(f"int32_t *const marks = fz_marks(run, {len(step.failures)}, failures, origin);")
            function.line(f"void *arguments[] = {{{', '.join([*values, *_NO_SCRATCH])}}};")
            function.line(f"fz_launch(run, {self.numbers[step.code.name]}, {grid}, arguments, {string(sizes)});")

    def definitions(self) -> str:
        return f"const fz_gpu fz_this_gpu = {{{_capability(self.target)}, {self.counters}, {len(self.codes)}}};"


def print_cubins(binaries: Sequence[Binary]) -> str:
    """Of a launcher's `codes`. It is a source of its own, so that the executor can be compiled beside the kernels."""
    lines, rows = [], []
    for number, each in enumerate(binaries):
        if unusual := [name for name in _NEVER_SET if each.metadata[name]]:
            raise CompilerError(f"Triton gave kernel {each.name} a {unusual[0]}, which a library cannot supply")
        lines.append(f"static const _Alignas(16) char cubin_{number}[] = {string(each.image)};")
        ptx = string(each.ptx) if _capability(each.target) < _FIRST_SPECIFIC else "NULL"
        launch = f"{32 * each.metadata['num_warps']}, {each.metadata['shared']}"
        rows.append(f"    {{{string(each.name)}, {launch}, cubin_{number}, {ptx}}},")
    return "\n".join([*lines, "const fz_gpu_kernel fz_gpu_kernels[] = {", *rows, "};\n"])


def _bytes_of(parameter: Parameter) -> str:
    return "8" if parameter.type.startswith("*") else str(int(parameter.type.lstrip("fiup")) // 8)


def _capability(target: str) -> int:
    return int(target.removeprefix("sm_"))
