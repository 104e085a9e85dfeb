"""An attention kernel, seen as a schedule needs it.

    for each point of the batch axes, and each row:
        for each position along the walked axes:
            for each inner product: sum `own * walked` over its depth
            compute the weights from those, with masks and biases
            top = max(top, ...), and rescale the sums that were taken under the old top
            for each sum: add a term
            for each outer product, and each of its columns: add `weight * value`
            do the inner effects
        for each point of some column axes: do the closing effects, which may use `top`, the sums and the outer products

In forward and for the queries' gradient, the rows are queries and the walk is over keys. For the gradients of keys and
values it is the other way round. Query heads that share their keys are just more rows.

Inside the walk, a use of `top` means the maximum so far. Each op in `rescaled` is a sum of multiples of
`exp(x - max(top, least))`, where `least` is the least finite float. So when that maximum grows from `old` to `new`, the
sum is multiplied by `exp(old - new)`. Two shares of a walk are merged in the same way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fuser.kernel.ir import KernelIR, Reduce, Ref
from fuser.kernel.products import Product
from fuser.symbolic.index import Axis


class OuterProduct(NamedTuple):
    ref: Ref
    weight: Ref  # It varies along batch axes, rows and the walk.
    value: Ref  # It varies along batch axes, the walk and `columns`.
    columns: tuple[Axis, ...]


@dataclass(frozen=True)
class Walk:
    """Each tuple of axes is in the kernel's order. Only `walked` is never empty."""

    kernel: KernelIR
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    walked: tuple[Axis, ...]
    inner: tuple[Product, ...]  # Each has one pair: an operand of the rows, and one of the walk.
    outer: tuple[OuterProduct, ...]
    top: Ref | None
    sums: tuple[Ref, ...]
    rescaled: frozenset[Ref]  # among the sums and the outer products
    inner_effects: tuple[Ref, ...]  # checks, stores and scatters that add
    closing_effects: Mapping[tuple[Axis, ...], tuple[Ref, ...]]  # by the column axes that they vary along


def as_walk(kernel: KernelIR) -> Walk:
    varies, walked = kernel.varies, kernel.walked

    def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(set(axes), key=kernel.axes.index))

    def union(refs: Iterable[Ref]) -> frozenset[Axis]:
        return frozenset[Axis]().union(*(varies[ref] for ref in refs))

    inner, weighted = [], {}
    for ref, op in kernel.contracts.items():
        ((a, b),) = op.pairs
        if op.axes == walked:
            weighted[ref] = (a, b) if not kernel.contracts.keys().isdisjoint(kernel.needed_for([a])) else (b, a)
        else:
            inner.append(Product(ref, ((b, a) if varies[a] & walked else (a, b),), in_order(op.axes)))
    reductions = {ref: op for ref, op in enumerate(kernel.body) if isinstance(op, Reduce)}
    top = next((ref for ref, op in reductions.items() if op.kind == "max"), None)
    inner_effects = [ref for ref in kernel.effects if varies[ref] & walked]
    terms = {ref: op.args[0] for ref, op in reductions.items()} | {ref: pair[0] for ref, pair in weighted.items()}

    outside = union([*terms.values(), *inner_effects]) - walked  # the batch axes and the rows
    rows = outside - union([*(each.pairs[0][1] for each in inner), *(value for _, value in weighted.values())])
    closing: dict[tuple[Axis, ...], tuple[Ref, ...]] = {}
    columns = {ref: varies[ref] - outside for ref in weighted}
    for effect in (ref for ref in kernel.effects if ref not in inner_effects):
        own = in_order(varies[effect] - outside)
        closing[own] = (*closing.get(own, ()), effect)
        columns |= {ref: columns[ref].union(own) for ref in kernel.needed_for([effect]) if ref in weighted}
    return Walk(
        kernel,
        in_order(outside - rows),
        in_order(rows),
        in_order(walked),
        tuple(inner),
        tuple(OuterProduct(ref, *pair, in_order(columns[ref])) for ref, pair in weighted.items()),
        top,
        tuple(ref for ref in reductions if ref != top),
        frozenset(ref for ref, term in terms.items() if top in kernel.needed_for([term])),
        tuple(inner_effects),
        closing,
    )
