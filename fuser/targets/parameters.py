"""The parameters of a function that is being printed. It takes only those that it uses."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from fuser.graph.formulas import to_formula
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.groups.buffer import Buffer
from fuser.loops.expressions import HostValue, IndexType
from fuser.runtime.program.code import Parameter
from fuser.runtime.program.formula import Formula
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

NAME = "KERNEL_NAME"  # It stands in until the source is whole, since a function's name ends in its digest.


def unique_name(stem: str, *content: object) -> str:
    return f"{stem}_{hashlib.sha256(repr(content).encode()).hexdigest()[:8]}"


class Parameters:
    """Each method returns the text that stands for a value, and remembers the formula by which the host supplies it."""

    def __init__(self, index_bits: int) -> None:
        self.index_bits = index_bits
        self._pointers: dict[str, tuple[Parameter, Formula]] = {}
        self._scalars: dict[Hashable, tuple[Parameter, Formula]] = {}

    def signature(self) -> tuple[tuple[Parameter, ...], tuple[Formula, ...]]:
        ordered = [*(self._pointers[name] for name in sorted(self._pointers)), *self._scalars.values()]
        return tuple(parameter for parameter, _ in ordered), tuple(formula for _, formula in ordered)

    def pointer(self, buffer: Buffer, formula: Formula, aligned: bool = False) -> str:
        self._pointers[buffer.name] = Parameter(buffer.name, f"*{SPELLINGS[buffer.dtype].signature}", aligned), formula
        return buffer.name

    def _scalar(self, formula: Formula, type_: str) -> str:
        new = Parameter(f"n{len(self._scalars)}", type_), formula
        return self._scalars.setdefault((formula, type_), new)[0].name

    def _index(self, formula: Formula) -> str:
        return self._scalar(formula, f"i{self.index_bits}")

    def host_value(self, value: HostValue) -> str:
        if isinstance(value.dtype, IndexType):
            return self._index(value.formula)
        return self._scalar(value.formula, SPELLINGS[value.dtype].signature)

    def size(self, size: Size) -> str:
        """A constant factor stays in the source, where the target's compiler can see the divisibility."""
        if isinstance(size, int):
            return str(size) if abs(size) < 1 << 31 else self._index(size)
        factor = sizes.constant_factor(size)
        name = self._index(to_formula(sizes.floordiv(size, factor)))
        return name if factor == 1 else f"({name} * {self.size(factor)})"

    def reciprocal(self, divisor: Size) -> str:
        """Two arguments: the multiplier and the shift that stand in for a division."""
        formulas = ("multiplier", to_formula(divisor), self.index_bits), ("shift", to_formula(divisor))
        return ", ".join(map(self._index, formulas))
