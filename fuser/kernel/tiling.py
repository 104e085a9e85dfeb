"""Reshape a kernel's axes for a GPU: a short innermost axis for a thread's vector, and one for each tile dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.groups.buffer import Buffer
from fuser.kernel.axes import follow
from fuser.kernel.ir import Below, KernelIR, Load, Op, Position, Reduce, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Atom, Axis, Index, Quotient, absolute, divide, magnitude, unflatten
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Size, exact_quotient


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

    kernel = kernel.with_axes(map(axis, kernel.axes), map(axis, kernel.reduced), move)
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
    reduced = [axis for axis, run in zip(flat, runs) if kernel.reduced.intersection(run)]
    return kernel.with_axes(flat, reduced, route), flat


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


class Shifted(NamedTuple):
    kernel: KernelIR
    lanes: int
    buffers: frozenset[Buffer]  # They must be aligned.
    start: Index  # the place in its row of the first lane: zero or less
    length: Size  # of a row


def shifted_to_vectors(kernel: KernelIR) -> Shifted | None:
    """Walk rows of any length in aligned vectors, from the one that holds a row's first element.

    The kernel's axes are x, r and a lane of extent 1. All that it reads and writes along r must be at one index.
    """
    x, r, _ = kernel.axes
    along = [op for op in kernel.accesses if r in kernel.along(op.index)]
    needs_whole_vectors = any(isinstance(op, Reduce) and op.kind == "moments" for op in kernel.body)
    if len({op.index for op in along}) != 1 or needs_whole_vectors or kernel.scans:
        return None
    base, widths = along[0].index - Index.of(r), {op.dtype.itemsize for op in along}
    if (
        r in kernel.along(base)
        or not base.is_affine
        or base.terms[1:]
        or not kernel.facts.at_most(0, base.coefficient(x))
    ):
        return None
    lanes, route = 16 // min(widths - {1} or widths), Route(kernel.facts, kernel.axes)
    vector, lane = route.new_axis(sizes.floordiv(sizes.add(r.extent, 2 * lanes - 2), lanes)), route.new_axis(lanes)
    start = divide(base, lanes, kernel.facts) * lanes - base
    route.send(r, start + Index.of(vector) * lanes + Index.of(lane))
    moved = kernel.with_axes([x, vector, lane], [vector, lane], route)
    return Shifted(moved, lanes, frozenset(op.buffer for op in along), start, r.extent)
