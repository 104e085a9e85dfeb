"""Reshape a kernel's axes for a GPU: a short innermost axis for a thread's vector, and one for each tile dimension."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.groups.buffer import Buffer
from fuser.kernel.axes import follow
from fuser.kernel.ir import Below, KernelIR, Load, Op, Position, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Atom, Axis, Index, Quotient, absolute, divide, magnitude, unflatten
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Size, exact_quotient

VECTOR_BYTES = 16


def vector_lanes(buffers: Iterable[Buffer]) -> int:
    """How many elements of the narrowest buffer fill a vector. Single bytes, often a mask, count only when alone."""
    widths = {buffer.dtype.itemsize for buffer in buffers}
    return VECTOR_BYTES // min(widths - {1} or widths) if widths else 1


def runs_along(op: Op, axis: Axis) -> bool:
    """Whether the op's index goes up by one with each step of `axis`."""
    nested = any(axis in atom.numerator.axes for atom in op.index.atoms if isinstance(atom, Quotient))
    return op.index.coefficient(axis) == 1 and not nested


def _steps(op: Op, axis: Axis) -> list[Size]:
    """The sizes that decide where each run along `axis` starts, or is cut off."""
    starts = [op.index.constant, *(weight for atom, weight in op.index.terms if atom != axis)]
    return [*starts, op.limit] if isinstance(op, Below) else starts


def sizes_to_divide(kernel: KernelIR, axis: Axis) -> list[Size]:
    """What must be a multiple of a vector's length for vectors along `axis` to be whole and aligned.

    Constant strides are left out: one operand's odd stride need not slow the others. So are multiples of other entries.
    """
    found = [axis.extent]
    ops = [op for op in kernel.body if isinstance(op, Load | Store | Below)]
    steps = {size for op in ops if runs_along(op, axis) for size in _steps(op, axis)}
    for size in sorted(filter(sizes.is_symbolic, steps), key=lambda size: (abs(sizes.typical(size)), sizes.show(size))):
        if all(exact_quotient(size, known) is None for known in found):
            found.append(size)
    return found


def assume_multiples(kernel: KernelIR, multiples: Sequence[Size], length: int) -> KernelIR:
    """Write each multiple of one of `multiples` with its factor `length` in plain sight, where Triton can use it."""
    bases = [size for size in multiples if exact_quotient(size, length) is None]

    def exposed(size: Size) -> Size:
        for base in bases:
            if (rest := exact_quotient(size, base)) is not None:
                return sizes.product([rest, length, sizes.floordiv(base, length)])
        return size

    def axis(old: Axis) -> Axis:
        return Axis(old.number, exposed(old.extent))

    def atom(old: Atom) -> Atom:
        if isinstance(old, Quotient):
            return Quotient(move(old.numerator), old.divisor)
        return axis(old) if isinstance(old, Axis) else old

    def move(index: Index) -> Index:
        return Index(tuple((atom(old), exposed(weight)) for old, weight in index.terms), exposed(index.constant))

    kernel = kernel.with_axes(map(axis, kernel.axes), move)
    body = (replace(op, limit=exposed(op.limit)) if isinstance(op, Below) else op for op in kernel.body)
    return replace(kernel, body=tuple(body))


def split_lanes(kernel: KernelIR, length: int) -> KernelIR:
    """Split `length` lanes off the innermost axis, whose extent is visibly a multiple of it."""
    route = Route(kernel.facts, kernel.axes)
    _, lane = route.split(kernel.axes[-1], length)
    kernel = follow(kernel, route)

    def same_for_all_lanes(op: Op) -> bool:
        if not (isinstance(op, Below) and runs_along(op, lane)):
            return False
        return all(exact_quotient(size, length) is not None for size in _steps(op, lane))

    body = (replace(op, index=op.index - Index.of(lane)) if same_for_all_lanes(op) else op for op in kernel.body)
    return replace(kernel, body=tuple(body))


def flatten_axes(kernel: KernelIR, runs: Sequence[Sequence[Axis]]) -> tuple[KernelIR, list[Axis]]:
    """Make one axis of each run. An operand that is contiguous over a whole run needs no division afterwards."""
    route = Route(kernel.facts, kernel.axes)
    flat = [route.new_axis(sizes.product(axis.extent for axis in run)) for run in runs]
    for axis, run in zip(flat, runs):
        route.mapping |= zip(run, unflatten(Index.of(axis), [part.extent for part in run], kernel.facts))
    return kernel.with_axes(flat, route), flat


def index_numbers(kernel: KernelIR) -> set[Size]:
    """Bounds on the numbers that the kernel's index type must hold.

    An offset may wrap around on its way to a result that fits. What is divided or compared may not.
    """
    found: set[Size] = set()
    for op in kernel.body:
        for index in op.index.nested():
            given = [
                index.constant,
                *(weight for _, weight in index.terms),
                *([op.limit] if isinstance(op, Below) else []),
            ]
            found.update(absolute(size, kernel.facts) for size in given)
            if index is not op.index or isinstance(op, Below | Position):
                found.add(magnitude(index, kernel.facts))
    return found


def join_for_vectors(kernel: KernelIR, lanes: int) -> KernelIR:
    """Join the two innermost axes, if vectors of `lanes` elements fit their product and not the innermost alone.

    For example, 32 groups of 10 channels become 320 channels. An operand that goes by the group then needs a division,
    so this is done only if the largest operands are contiguous over both axes.
    """
    if len(kernel.axes) < 2 or kernel.scans or kernel.crossed:
        return kernel
    *others, outer, inner = kernel.axes
    both = sizes.mul(outer.extent, inner.extent)
    if not isinstance(both, int) or both % lanes or inner.extent % lanes == 0:
        return kernel
    large = kernel.largest_accesses
    if (
        (outer in kernel.reduced) != (inner in kernel.reduced)
        or not large
        or not all(runs_along(op, inner) and op.index.coefficient(outer) == inner.extent for op in large)
        or any(isinstance(op, Store) and (outer in op.index.axes) != (inner in op.index.axes) for op in kernel.body)
        or any(op.index.depth for op in kernel.body)
    ):
        return kernel
    return flatten_axes(kernel, [*([axis] for axis in others), [outer, inner]])[0]


class AlignedRows(NamedTuple):
    """Rows of any length, as a run of aligned vectors between a short head and a short tail."""

    kernel: KernelIR  # over x, a vector and a lane. It does not cover the heads and tails.
    plain: KernelIR  # the same ops, over x, r and a lane of extent 1
    buffers: frozenset[Buffer]  # They must be aligned.
    head: Index  # how many elements of a row come before its first aligned vector

    @property
    def lanes(self) -> int:
        return int(self.kernel.axes[-1].extent)


def aligned_rows(kernel: KernelIR) -> AlignedRows | None:
    """The kernel's axes are x, r and a lane of extent 1. Its largest operands must all be at one index."""
    x, r, _ = kernel.axes
    large = [op for op in kernel.accesses if kernel.along(op.index) >= Index.of(x).axes | {r}]
    if len({op.index for op in large}) != 1 or kernel.scans:
        return None
    start, buffers = large[0].index - Index.of(r), frozenset(op.buffer for op in large)
    is_masked = any(isinstance(op, Load) and op.args for op in large)
    if r in kernel.along(start) or not start.is_affine or is_masked:
        return None
    lanes, route = vector_lanes(buffers), Route(kernel.facts, kernel.axes)
    if isinstance(r.extent, int) and r.extent < 2 * lanes:
        return None
    vector, lane = route.new_axis(sizes.floordiv(r.extent, lanes)), route.new_axis(lanes)
    head = divide(start + (lanes - 1), lanes, kernel.facts) * lanes - start
    route.send(r, head + Index.of(vector) * lanes + Index.of(lane))
    return AlignedRows(kernel.with_axes([x, vector, lane], route), kernel, buffers, head)
