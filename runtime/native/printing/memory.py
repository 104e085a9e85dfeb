"""Number a library's arenas and cells, and print the code that lays an arena out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fuser.runtime.native.printing.formulas import Scope, literal, to_c
from fuser.runtime.native.printing.source import Array, Function, Unprintable, sizes
from fuser.runtime.plan.arenas import Tenant, static_bytes
from fuser.runtime.program.records import Tensor


def array_of(tensor: Tensor, data: str, scope: Scope) -> Array:
    if tensor.strides is None:
        raise Unprintable("a tensor that has no strides")
    shape, strides = (tuple(to_c(size, scope).text for size in each) for each in (tensor.shape, tensor.strides))
    return Array(data, tensor.dtype, shape, strides)


def bytes_of(tensor: Tensor, scope: Scope) -> str:
    if (known := static_bytes(tensor)) is not None:
        return literal(known).text
    return f"fz_bytes(run, {tensor.dtype.itemsize}, {len(tensor.shape)}, {array_of(tensor, '', scope).layout})"


class CallMemory:
    """A call runs one program, so programs share their arenas. No two values share a cell."""

    def __init__(self) -> None:
        self.arenas: dict[Hashable, int] = {}
        self.cells = 0

    def new_cell(self) -> int:
        self.cells += 1
        return self.cells - 1

    def lay_out(self, function: Function, arena: Hashable, places: Sequence[Tenant], scope: Scope) -> dict[str, str]:
        """Returns each tensor's address. See `fz_lay_out` for the table."""
        if not places:
            return {}
        numbers, distinct, table = {each.tensor.name: i for i, each in enumerate(places)}, dict[str, int](), []
        for tensor, above in places:
            size = distinct.setdefault(bytes_of(tensor, scope), len(distinct))
            table += [size, len(above), *map(numbers.__getitem__, above)]
        rows, starts = function.name("table0"), function.name("starts0")
        function.line(f"static const int32_t {rows}[] = {{{', '.join(map(str, table))}}};")
        function.line(f"int64_t {starts}[2 * {len(places)}];")
        operands = f"{self.arenas.setdefault(arena, len(self.arenas))}, {len(places)}, {rows}, {sizes(distinct)}"
        memory = function.let("arena0", "char *", f"fz_lay_out(run, {operands}, {starts})")
        return {name: f"({memory} + {starts}[{number}])" for name, number in numbers.items()}
