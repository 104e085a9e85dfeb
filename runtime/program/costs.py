"""Find which steps a kernel would launch for given arguments, and their costs, without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula, evaluate, names_in
from fuser.runtime.program.records import Choice, Kernel, Variant


class AlignedAddress(NamedTuple):
    """Stands in for a tensor. A kernel's conditions ask only for its address, to test its alignment."""

    value: int = 0

    def data_ptr(self) -> int:
        return self.value


class Cost(NamedTuple):
    """One launch, with the cost model's estimate of the bytes that it moves."""

    code: Code | None  # None for a library's product
    grid: tuple[int, ...]
    bytes: int


def way_through(kernel: Kernel, arguments: Sequence[object]) -> tuple[tuple[Formula, ...], Variant] | None:
    """The conditions that lead to the variant for these arguments, and that variant.

    None if a condition needs an argument that is None.
    """
    values = dict(zip(kernel.parameters, arguments, strict=True))
    conditions: list[Formula] = []
    tree = kernel.buckets
    while isinstance(tree, Choice):
        if any(values[name] is None for name in names_in(tree.condition)):
            return None
        holds = evaluate(tree.condition, values)
        conditions.append(tree.condition if holds else ("not", tree.condition))
        tree = tree.then if holds else tree.otherwise
    return tuple(conditions), tree


def launched_by(kernel: Kernel, arguments: Sequence[object], delegates: Mapping[str, Kernel]) -> list[Cost]:
    values, way = dict(zip(kernel.parameters, arguments)), way_through(kernel, arguments)
    assert way is not None
    found = [
        Cost(step.code, tuple(evaluate(each, values) for each in step.grid), evaluate(step.bytes, values))
        for step in way[1].steps
    ]
    found += (Cost(None, (), evaluate(product.bytes, values)) for product in way[1].products)
    for each in way[1].delegates:
        found += launched_by(delegates[each.kernel], [evaluate(it, values) for it in each.arguments], delegates)
    return found
