"""A kernel that is being scheduled, with the forms of it that schedules ask for. Each form is made once."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuser.graph.formulas import folded, to_formula
from fuser.groups.buffer import Buffer
from fuser.kernel import regrouping, tiling
from fuser.kernel.ir import KernelIR
from fuser.kernel.online import fold_dependent_reductions
from fuser.loops.buckets import Questions, greatest
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.targets.triton.chips import Chip

NARROW = 2**31 - 2**23  # the greatest 32-bit offset. It leaves room for the last tile, or the last share, to overhang.


def _buffers_along(kernel: KernelIR, axis: Axis) -> frozenset[Buffer]:
    return frozenset(op.buffer for op in kernel.accesses if tiling.runs_along(op, axis))


def widest_vector(kernel: KernelIR, position: int = -1) -> int:
    """How many elements along an axis make 16 bytes."""
    return tiling.vector_lanes(_buffers_along(kernel, kernel.axes[position])) if kernel.axes else 1


class Tileable:
    def __init__(self, kernel: KernelIR, chip: Chip, is_brief: bool = False) -> None:
        """If `is_brief`, schedules ask few questions, since this kernel's variants multiply with another's."""
        self.kernel, self.chip, self.is_brief = kernel, chip, is_brief
        self.reach = greatest(kernel.reach, kernel.facts)
        self.flattened = functools.cache(self._flatten)
        self.aligned_rows = functools.cache(lambda looped: tiling.aligned_rows(self.flattened(1, looped)))
        self.sweep_by_sweep = functools.cache(self._sweep_by_sweep)
        self._index_numbers = functools.cache(tiling.index_numbers)

    @functools.cached_property
    def joined(self) -> Tileable:
        """With its two innermost axes as one, where that gives wider vectors."""
        kernel = tiling.join_for_vectors(self.kernel, widest_vector(self.kernel))
        return self if kernel is self.kernel else Tileable(kernel, self.chip, self.is_brief)

    @functools.cached_property
    def can_regroup(self) -> bool:
        return regrouping.can_regroup(self.kernel)

    def _sweep_by_sweep(self, *later: Axis) -> Sequence[Tileable]:
        return [Tileable(kernel, self.chip, is_brief=True) for kernel in regrouping.sweep_by_sweep(self.kernel, later)]

    def is_narrow(self, ask: Questions, scheduled: KernelIR) -> bool:
        """Whether 32-bit indices will do for a form of the kernel.

        A reshape's division can make numbers far greater than any offset.
        """
        if not ask.fits(self.reach, NARROW):
            return False
        if not any(op.index.depth for op in self.kernel.body):
            return True
        # Proofs about these long expressions are slow, and seldom succeed. So the launch compares them.
        numbers = sorted(self._index_numbers(scheduled) - self.kernel.reach, key=sizes.show)
        doubtful = (to_formula(number) for number in numbers if self.kernel.facts.interval(number)[1] > NARROW)
        return ask.hopes(folded("and", *(folded("<=", number, NARROW) for number in doubtful)))

    def vector(self, ask: Questions, position: int = -1) -> tuple[int, frozenset[Buffer]]:
        """How many elements along an axis a thread moves at once, and the buffers that must be aligned for that."""
        widest = widest_vector(self.kernel, position)
        for length in (length for length in (16, 8, 4, 2) if length <= widest):
            axis = self.kernel.axes[position]
            wanted, buffers = tiling.sizes_to_divide(self.kernel, axis), _buffers_along(self.kernel, axis)
            may_ask = length == widest or not self.is_brief or not sizes.symbols_of(tuple(wanted))
            if may_ask and ask.divisible(wanted, length):
                return (length, buffers) if ask.aligned(buffers) else (1, frozenset())
        return 1, frozenset()

    def with_lanes(self, lanes: int, looped: bool) -> tuple[KernelIR, tuple[Axis, ...], tuple[Axis, ...]]:
        """The kernel, its outer axes, and the axis of its vector if that has several lanes."""
        kernel = fold_dependent_reductions(self.kernel) if looped else self.kernel
        if lanes == 1:
            return kernel, kernel.axes, ()
        kernel = tiling.assume_multiples(kernel, tiling.sizes_to_divide(kernel, kernel.axes[-1]), lanes)
        kernel = tiling.split_lanes(kernel, lanes)
        return kernel, kernel.axes[:-1], kernel.axes[-1:]

    def _flatten(self, lanes: int, looped: bool) -> KernelIR:
        """The kernel over three axes: x, which is not reduced, r, which is, and the lanes. Any may have extent 1."""
        kernel, outer, lane = self.with_lanes(lanes, looped)
        runs = [[axis for axis in outer if (axis in kernel.reduced) == reduced] for reduced in (False, True)]
        return tiling.flatten_axes(kernel, [*runs, lane])[0]
