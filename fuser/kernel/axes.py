"""Give a kernel its best loops: no division, no needless mask, as few axes as can be, and in memory order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel.body import Body
from fuser.kernel.ir import Below, Contract, KernelIR, Load, Reduce, Ref, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Indirect, unflattened_axes
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Size, exact_quotient, typical

MOST_UNROLLED_OPS = 1200  # Compile time grows with this; a padded 7x7 window fits.
MOST_PIECES = 32
MANY_SCANS = 4  # With so many, vectors across the rows repay reading memory out of order.
MOST_PRODUCTS = 4  # in one kernel. Their accumulators share the registers, so more would make tiles too small.


def tidy_loops(kernel: KernelIR) -> KernelIR:
    for step in (remove_divisions, merge_axes, unroll_concatenations, unroll_small_reduction, merge_axes, order_axes):
        kernel = step(kernel)
    return kernel


def tidy_attention(kernel: KernelIR) -> KernelIR:
    """Axes are split only for the products' operands, as where heads share keys. A mask keeps its divisions."""
    inner = {ref for ref, op in kernel.contracts.items() if op.axes != kernel.walked}
    operands = (arg for op in kernel.contracts.values() for arg in op.args)
    needed = (refs for arg in operands if inner.isdisjoint(refs := kernel.needed_for([arg])))
    route = Route(kernel.facts, kernel.axes)
    route.remove_divisions([kernel.body[ref].index for refs in needed for ref in refs])
    return order_axes(merge_axes(follow(kernel, route)))


def follow(kernel: KernelIR, route: Route) -> KernelIR:
    return kernel.with_axes(route.axes(kernel.axes), route)


def remove_divisions(kernel: KernelIR) -> KernelIR:
    route = Route(kernel.facts, kernel.axes)
    route.remove_divisions([op.index for op in kernel.body if not op.index.is_affine])
    return follow(kernel, route)


def merge_axes(kernel: KernelIR) -> KernelIR:
    indices = {index for op in kernel.body for index in op.index.nested()}
    kinds = [kernel.reduced, kernel.crossed, *(op.axes for op in kernel.contracts.values())]
    for outer, inner in itertools.permutations(kernel.axes, 2):
        if all((outer in axes) == (inner in axes) for axes in kinds) and all(
            index.coefficient(outer) == sizes.mul(index.coefficient(inner), inner.extent) for index in indices
        ):
            route = Route(kernel.facts, kernel.axes)
            route.send(outer, Index())
            route.send(inner, Index.of(route.new_axis(sizes.mul(outer.extent, inner.extent))))
            return merge_axes(follow(kernel, route))
    return kernel


def by_weight(kernel: KernelIR) -> list[Load | Store]:
    """The accesses, those that move the most first."""

    def weight(op: Load | Store) -> tuple[int, bool]:
        return math.prod(typical(axis.extent) for axis in kernel.along(op.index)), isinstance(op, Store)

    return sorted(kernel.accesses, key=weight, reverse=True)


def order_axes(kernel: KernelIR) -> KernelIR:
    """They are numbered in that order too, so that kernels which do the same print the same.

    A row that is sorted comes innermost, wherever it lies in memory.
    """
    accesses = by_weight(kernel)

    def stride(op: Load | Store, axis: Axis) -> float:
        """An axis that only picks an index from a tensor counts as the dimension that the index runs along."""
        indirect = (
            abs(typical(weight))
            for atom, weight in op.index.terms
            if isinstance(atom, Indirect) and axis in kernel.varies[atom.value]
        )
        return abs(typical(op.index.coefficient(axis))) or min(indirect, default=0) or math.inf

    def strides(axis: Axis) -> list[float]:
        return [stride(op, axis) for op in accesses]

    ordered, route = sorted(kernel.axes, key=strides, reverse=True), Route(kernel.facts, ())
    if kernel.sorts or len(kernel.scans) >= MANY_SCANS:
        ordered.sort(key=lambda axis: (axis in kernel.reduced) == bool(kernel.sorts))
    for ref in kernel.scans[:1]:  # It must be walked in its own order.
        walk = iter(unflattened_axes(kernel.body[ref].index))
        ordered = [next(walk) if axis in kernel.reduced else axis for axis in ordered]
    route.mapping = {axis: Index.of(route.new_axis(axis.extent)) for axis in ordered}
    return follow(replace(kernel, axes=tuple(ordered)), route)


def crossing_axis(kernel: KernelIR) -> Axis | None:
    """The axis along which some large operand is contiguous, if that is not the innermost one."""
    for op in kernel.accesses:
        if kernel.axes and abs(typical(op.index.coefficient(kernel.axes[-1]))) >= 8:
            for axis in kernel.axes[:-1]:
                if op.index.coefficient(axis) == 1:
                    return axis
    return None


def unroll(kernel: KernelIR, axes: Sequence[Axis]) -> KernelIR:
    """Write the body once for each point of some small static axes."""
    body = Body(kernel.facts)
    points = list(itertools.product(*(range(axis.extent) for axis in axes)))
    moved: dict[tuple[int, ...], dict[Ref, Ref]] = {point: {} for point in points}
    for ref, op in enumerate(kernel.body):
        if not isinstance(op, Reduce | Contract):
            for point in points:
                moved[point][ref] = body.copy(op, moved[point], {axis: Index((), i) for axis, i in zip(axes, point)})
            continue
        rows: dict[tuple[int, ...], Ref] = {}
        row_of = {point: tuple(i for i, axis in zip(point, axes) if axis not in op.axes) for point in points}
        rest = op.axes.difference(axes)
        if isinstance(op, Contract):
            for point, row in row_of.items():
                terms = [moved[other][arg] for other in points if row_of[other] == row for arg in op.args]
                if rest == op.axes and not op.transformed:  # Its strips still serve, as they would not for Winograd.
                    moved[point][ref] = body.add(replace(op, args=tuple(terms)))
                else:
                    moved[point][ref] = body.contract(terms, rest, op.tf32, op.rounding)
            continue
        for point, row in row_of.items():
            term = moved[point][op.args[0]]
            rows[row] = body.compute(REDUCTIONS[op.kind].combine, rows[row], term) if row in rows else term
        if op.kind == "sum" and op.dtype.is_floating_point and not rest:  # A sum starts from 0.0, so is never -0.0.
            rows = {row: body.compute("add", total, body.constant(0, op.dtype)) for row, total in rows.items()}
        for point, row in row_of.items():
            moved[point][ref] = body.add(replace(op, args=(rows[row],), axes=rest)) if rest else rows[row]
    reduced = kernel.reduced.difference(axes) or kernel.crossed.difference(axes)
    return body.finish(replace(kernel, axes=tuple(axis for axis in kernel.axes if axis not in axes), reduced=reduced))


def unroll_pieces(kernel: KernelIR, axis: Axis, piece: Size) -> KernelIR:
    """Shorten an axis to one piece, and do all the pieces at each of its points."""
    route = Route(kernel.facts, kernel.axes)
    outer, _ = route.split(axis, piece)
    return unroll(follow(kernel, route), [outer])


def unroll_concatenations(kernel: KernelIR, contracted: bool = False) -> KernelIR:
    """Where masks cut an axis into equal pieces, unroll those: the masks then fold away.

    With `contracted` it unrolls only the axes that products sum over, which a target decides. Without, the others.
    """
    for axis in (axis for axis in kernel.axes if (axis in kernel.contracted) == contracted):
        cuts = {op.limit for op in kernel.body if isinstance(op, Below) and op.index == Index.of(axis)}
        if not cuts or (kernel.scans and axis in kernel.reduced):
            continue
        piece = min(cuts, key=typical)
        if kernel.crossed and piece == 1:  # With the axis gone, late effects could not be told from the others.
            continue
        if piece == 1 and any(op.axes == {axis} for op in kernel.contracts.values()):  # It must stay a product.
            continue
        count = exact_quotient(axis.extent, piece)
        if not isinstance(count, int) or count < 2 or any(exact_quotient(cut, piece) is None for cut in cuts):
            continue
        if count <= min(max(len(cuts) + 1, 4), MOST_PIECES):
            unrolled = unroll_pieces(kernel, axis, piece)
            if len(unrolled.body) <= MOST_UNROLLED_OPS and len(unrolled.contracts) <= MOST_PRODUCTS:
                return unroll_concatenations(unrolled, contracted)
    return kernel


def unroll_small_reduction(kernel: KernelIR) -> KernelIR:
    """A window, or a few rows, is best summed by one thread. A contiguous row is not, unless it is tiny."""
    axes = [axis for axis in kernel.axes if axis in kernel.reduced]
    count = sizes.product(axis.extent for axis in axes)
    if (
        not axes
        or kernel.scans
        or kernel.crossed
        or not isinstance(count, int)
        or count * len(kernel.body) > MOST_UNROLLED_OPS
    ):
        return kernel
    near = {
        axis
        for op in by_weight(kernel)[:1]
        for axis in kernel.axes
        if 0 < abs(typical(op.index.coefficient(axis))) <= 4
    }
    most = 4 if near <= kernel.reduced else 64 if near & kernel.reduced else 9  # rows; sliding windows; columns
    return unroll(kernel, axes) if count <= most else kernel


def unroll_short_axis(kernel: KernelIR) -> KernelIR:
    """An innermost axis too short for a vector is written out, so that vectors can run along the next."""
    if len(kernel.axes) < 2 or not isinstance(count := kernel.axes[-1].extent, int):
        return kernel
    return unroll(kernel, kernel.axes[-1:]) if count <= 4 and count * len(kernel.body) <= MOST_UNROLLED_OPS else kernel
