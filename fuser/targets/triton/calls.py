"""Write a Triton kernel that calls other kernels as functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.graph.formulas import folded
from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import COUNTERS, Step
from fuser.targets.parameters import unique_name

_COUNTERS = Parameter("", "*i32")


def _as_function(code: Code) -> str:
    """A kernel's source, changed to take its two program ids as its first arguments."""
    source = code.source.replace(f"def {code.name}(", f"def {code.name}(program_0, program_1, ")
    return source.replace("tl.program_id(0)", "program_0").replace("tl.program_id(1)", "program_1")


class Caller:
    def __init__(self, helpers: Sequence[str] = ()) -> None:
        self.helpers = helpers
        self.parameters: dict[tuple[Formula, Parameter], Parameter] = {}
        self.counted = 0

    def argument(self, value: Formula, like: Parameter) -> str:
        key = value, replace(like, name="")
        return self.parameters.setdefault(key, replace(like, name=f"a{len(self.parameters)}")).name

    def integer(self, value: Formula) -> str:
        if isinstance(value, int):
            return f"tl.full((), {value}, tl.int32)"
        return self.argument(value, Parameter("", "i32"))

    def counters(self, count: int) -> str:
        """A pointer to `count` counters that nothing else in the launch uses."""
        self.counted += count
        return f"{self.argument(COUNTERS, _COUNTERS)} + {self.counted - count}"

    def arguments(self, step: Step) -> list[str]:
        pairs = zip(step.arguments, step.code.parameters)
        return [self.counters(step.counters) if value == COUNTERS else self.argument(value, p) for value, p in pairs]

    def call(self, step: Step, *program_ids: str) -> str:
        return f"{step.code.name}({', '.join([*program_ids, *self.arguments(step)])})"

    def step(
        self, label: str, called: Sequence[Step], lines: Sequence[str], grid: tuple[Formula, ...], warps: int
    ) -> Step:
        parameters, codes = tuple(self.parameters.values()), dict.fromkeys(each.code for each in called)
        name = unique_name(label, lines, parameters, warps)
        head = f"@triton.jit\ndef {name}({', '.join(each.name for each in parameters)}):"
        source = "\n\n".join([*map(_as_function, codes), *self.helpers, "\n    ".join([head, *lines]) + "\n"])
        return Step(
            Code(name, called[0].code.target, source, parameters, warps, any(code.asserts for code in codes)),
            grid,
            tuple(value for value, _ in self.parameters),
            tuple(dict.fromkeys(failure for each in called for failure in each.failures)),
            folded("+", *(each.bytes for each in called)),
            self.counted,
        )
