"""Put what the scores are combined with into slots, for a tile whose rows are in the lanes.

The loops over the scores then read only scratch memory, in whole vectors, and have no 64-bit positions to compute.

    a value of the row alone                      is computed once for each row
    one of the row minus the position             once for each diagonal: a causal mask, a distance, a relative bias
    one that lies in memory along the positions   is copied, and transposed
    any other                                     is computed with vectors along the rows
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import torch

from fuser.kernel.ir import Apply, Cast, KernelIR, Load, Ref
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Extent
from fuser.loops.ir import Microkernel
from fuser.symbolic import sizes
from fuser.symbolic.index import Index
from fuser.targets.c.attention.schedule import WalkSchedule, from_products
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, TileStep, in_whole_vectors
from fuser.targets.c.products.spans import BlockScope


def is_diagonal(schedule: WalkSchedule, kernel: KernelIR, refs: Iterable[Ref], *indices: Index) -> bool:
    """Whether these values and these indices stay the same when the row and the position both go up by one."""
    needed = kernel.needed_for(refs)
    if not schedule.rows_in_lanes or len(schedule.rows) != 1 or not kernel.contracts.keys().isdisjoint(needed):
        return False
    parts = (part for whole in (*indices, *(kernel.body[ref].index for ref in needed)) for part in whole.nested())
    return all(sizes.add(part.coefficient(*schedule.rows), part.coefficient(schedule.along)) == 0 for part in parts)


def diagonals_of(tile: Rectangle) -> Rectangle:
    """One point of each diagonal: the first position, with the rows continued backwards."""
    rows, positions = tile
    extra = positions.length - 1
    longer = rows._replace(start=rows.start - extra, length=rows.length + extra, most=rows.most + positions.most)
    return Rectangle(longer, positions._replace(length=Extent(1)))


class Staging:
    """For one loop over one tile."""

    def __init__(self, build: TileBuilder, scope: BlockScope, kernel: KernelIR, tile: Rectangle) -> None:
        self.build, self.schedule, self.scope, self.kernel, self.tile = build, build.schedule, scope, kernel, tile
        self.from_products = from_products(self.schedule.walk)

    def stage(self, roots: Iterable[Ref], given: Mapping[Ref, ScratchSlot]) -> dict[Ref, ScratchSlot]:
        """Returns the slots that the `roots` need beside the `given` ones."""
        build, kernel, tile, staged = self.build, self.kernel, self.tile, {}
        of_rows, diagonal, straight, turned = (dict[ScratchSlot, Ref]() for _ in range(4))
        for ref in self._wanted(roots, given):
            dtype = kernel.body[ref].dtype
            if self.schedule.along not in kernel.varies[ref]:
                of_rows[slot := build.for_rows("of_row", dtype)] = ref
            elif is_diagonal(self.schedule, kernel, [ref]):
                diagonal[slot := build.for_diagonals("diagonals", dtype)] = ref
            elif len(tile.rows.axes) > 1 or self._lies_along_positions(ref):
                turned[build.tile("unturned", dtype, rows_in_lanes=False)], slot = ref, build.tile("staged", dtype)
            else:
                straight[slot := build.tile("staged", dtype)] = ref
            staged[ref] = slot
        first_position = Rectangle(tile.rows, tile.across._replace(length=Extent(1)))
        TileStep(kernel, given, of_rows).write(self.scope, tile, True, first_position)
        TileStep(kernel, given, diagonal).write(self.scope, tile, True, diagonals_of(tile))
        TileStep(kernel, {**given, **self._random_bits(straight.values())}, straight).write(self.scope, tile, True)
        TileStep(kernel, given, turned).write(self.scope, tile, False)
        for slot, ref in turned.items():
            build.transpose(staged[ref], slot, Extent(0), in_whole_vectors(tile.rows.length), tile.across.length)
        return staged

    def _random_bits(self, roots: Iterable[Ref]) -> dict[Ref, ScratchSlot]:
        """Those of a dropout, which a microkernel makes from a tile of counters."""
        build, kernel, found = self.build, self.kernel, {}
        for ref in kernel.needed_for(roots):
            if isinstance(op := kernel.body[ref], Apply) and op.name == "philox" and not kernel.varies[op.args[0]]:
                (seed, counter), scope = op.args, self.scope.for_kernel(kernel)
                found[ref] = slot = build.tile("random", op.dtype)
                TileStep(kernel, {}, {slot: counter}).write(self.scope, self.tile, True)
                scope.evaluate([seed])
                counters, count = build.address(slot.buffer, Extent(0)), self.tile.across.length * slot.step
                build.add(Microkernel("philox", op.dtype, (counters, scope.known[seed], count)))
        return found

    def _wanted(self, roots: Iterable[Ref], known: Collection[Ref]) -> list[Ref]:
        """The values of the rows that the loop over the scores uses, and does not compute itself."""
        kernel, top = self.kernel, self.schedule.walk.top
        needed = kernel.needed_for(roots := list(roots), known.__contains__)
        of_rows = {top, *known}
        for ref in needed:
            op = kernel.body[ref]
            of_rows.update([ref] if op.index.axes.intersection(self.tile.rows.axes) or of_rows & {*op.uses} else [])
        in_loop = kernel.needed_for(roots, lambda ref: ref in known or not self._stays_in_the_loop(ref))
        used = {*roots, *(used for ref in in_loop for used in kernel.body[ref].uses)}
        return [ref for ref in needed if ref in used and ref in of_rows and ref not in in_loop]

    def _stays_in_the_loop(self, ref: Ref) -> bool:
        """In `relative_bias + padding_mask`, the two are staged apart, so that the first is found by diagonals."""
        if ref in self.from_products:
            return True
        kernel, op = self.kernel, self.kernel.body[ref]
        is_arithmetic = isinstance(op, Apply | Cast) and all(kernel.body[arg].dtype != torch.int64 for arg in op.args)
        if not is_arithmetic or not op.dtype.is_floating_point or is_diagonal(self.schedule, kernel, [ref]):
            return False
        return self._is_of_both(ref) and any(
            self._is_of_both(arg) and (is_diagonal(self.schedule, kernel, [arg]) or self._stays_in_the_loop(arg))
            for arg in op.args
        )

    def _is_of_both(self, ref: Ref) -> bool:
        varies = self.kernel.varies[ref]
        return self.schedule.along in varies and not varies.isdisjoint(self.tile.rows.axes)

    def _lies_along_positions(self, ref: Ref) -> bool:
        ops = (self.kernel.body[each] for each in self.kernel.needed_for([ref]) if self._is_of_both(each))
        return any(isinstance(op, Load) and runs_along(op, self.schedule.along) for op in ops)
