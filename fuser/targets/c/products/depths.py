"""Reshape the axes that products sum over, so that a vector of a packed weight is read once and decoded whole."""

from __future__ import annotations

from dataclasses import replace

from fuser.kernel.axes import MOST_UNROLLED_OPS, by_weight, merge_axes, tidy_loops, unroll, unroll_concatenations
from fuser.kernel.body import Body
from fuser.kernel.ir import Contract, KernelIR, Load, Reduce, Ref
from fuser.kernel.tiling import runs_along
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, unflatten
from fuser.symbolic.route import Route
from fuser.targets.c.vectors import MOST_LANES

MOST_CODES = 8  # in one element of a packed weight


def largest_source(kernel: KernelIR, operand: Ref) -> Load | None:
    needed = {kernel.body[ref] for ref in kernel.needed_for([operand])}
    return next((op for op in by_weight(kernel) if isinstance(op, Load) and op in needed), None)


def for_vectors(kernel: KernelIR) -> KernelIR:
    return _join_short_groups(merge_axes(_unroll_codes(unroll_concatenations(kernel, contracted=True))))


def _operands(kernel: KernelIR) -> list[tuple[Ref, Load, list[Axis]]]:
    """Those whose depth is several axes, each with its largest source and those axes. Winograd's needs its own."""
    return [
        (operand, source, [axis for axis in kernel.axes if axis in op.axes])
        for op in kernel.contracts.values()
        for operand in op.args
        if len(op.axes) > 1 and not op.transformed and (source := largest_source(kernel, operand))
    ]


def _unroll_codes(kernel: KernelIR) -> KernelIR:
    """Unroll an axis that picks one of the codes in a weight's element, as in `word[..., None] >> shifts`."""
    for operand, words, depth in _operands(kernel):
        for axis in (axis for axis in depth if axis in kernel.varies[operand] - kernel.along(words.index)):
            count = axis.extent
            if isinstance(count, int) and count <= MOST_CODES and count * len(kernel.body) <= MOST_UNROLLED_OPS:
                return _unroll_codes(unroll(kernel, [axis]))
    return kernel


def _join_short_groups(kernel: KernelIR) -> KernelIR:
    """Make one axis of a depth's last two, if the last fills no vector. A vector then has several groups' scales."""
    for _, source, (*_, outer, inner) in _operands(kernel):
        is_short = isinstance(inner.extent, int) and inner.extent < MOST_LANES
        if is_short and runs_along(source, inner) and source.index.coefficient(outer) == inner.extent:
            route = Route(kernel.facts, kernel.axes)
            joined = route.new_axis(sizes.mul(outer.extent, inner.extent))
            parts = unflatten(Index.of(joined), (outer.extent, inner.extent), kernel.facts)
            route.mapping |= zip((outer, inner), parts)
            axes = (joined if axis == inner else axis for axis in kernel.axes if axis != outer)
            return _join_short_groups(kernel.with_axes(axes, route))
    return kernel


def as_reduction(kernel: KernelIR) -> KernelIR:
    """The same work as an ordinary sum along rows. All the products must have one depth."""
    body, moved = Body(kernel.facts), dict[Ref, Ref]()
    for ref, op in enumerate(kernel.body):
        if isinstance(op, Contract):
            term = body.contract([moved[arg] for arg in op.args], frozenset(), op.tf32, op.rounding)
            moved[ref] = body.add(Reduce(dtype=op.dtype, args=(term,), kind="sum", axes=op.axes))
        else:
            moved[ref] = body.copy(op, moved)
    return tidy_loops(body.finish(replace(kernel, body=(), reduced=kernel.contracted)))
