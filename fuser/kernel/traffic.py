"""The bytes that a launch moves to and from memory, as a formula over its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fuser.graph.formulas import folded, to_formula
from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR
from fuser.runtime.program.formula import Formula
from fuser.symbolic import sizes
from fuser.symbolic.index import Index

Footprints = Mapping[Buffer, Formula]


def footprints(kernel: KernelIR) -> dict[Buffer, Formula]:
    """The bytes of each buffer that it touches: one element for each address that it forms, but no more than all."""
    indices: dict[Buffer, dict[Index, None]] = {}
    for op in kernel.accesses:
        indices.setdefault(op.buffer, {})[op.index] = None

    def elements(buffer: Buffer) -> Formula:
        formed = sizes.total(sizes.product(axis.extent for axis in kernel.along(each)) for each in indices[buffer])
        whole = kernel.elements[buffer]
        return to_formula(whole) if formed == whole else folded("min", to_formula(formed), to_formula(whole))

    counts = {buffer: elements(buffer) for buffer in indices}
    transformed = (op.transformed for op in kernel.contracts.values() if op.transformed)
    read_whole = (*transformed, *([kernel.groups.ends] if kernel.groups else []))
    counts |= {buffer: to_formula(kernel.elements[buffer]) for buffer in read_whole}
    return {buffer: folded("*", count, buffer.dtype.itemsize) for buffer, count in counts.items()}


def total(buffers: Iterable[Buffer], known: Footprints) -> Formula:
    return folded("+", 0, *(known[each] for each in buffers))


def missed(again: Formula, programs: Formula, resident: int, l2_bytes: int) -> Formula:
    """How many of the bytes that programs read `again` miss L2. All do, if the resident programs' data exceeds it."""
    held = folded("*", again, folded("min", programs, resident))
    return folded("if", folded(">", held, folded("*", programs, l2_bytes)), again, 0) if again != 0 else 0
