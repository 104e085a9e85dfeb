"""The tiles that attention may have, and what each takes of a multiprocessor's registers and shared memory.

The constants come from the registers and shared memory that Triton's builds take. They are not timed on a GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fuser.kernel.ir import Apply, Load, Ref, Store
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import exact_quotient
from fuser.targets.triton.attention.forms import Axes, FlashForm
from fuser.targets.triton.chips import KIB, Chip
from fuser.targets.triton.schedule import WARP, power_of_two

LEAST = 16  # The least side of a matrix that `tl.dot` takes.
MOST_REGISTERS = 198  # by the estimate below, which leaves out the scalars and the statistics of rows
SPARE_BYTES = 4 * KIB  # of shared memory, for barriers and for reductions across warps


class ScoreTile(NamedTuple):
    rows: int
    step: int  # how many positions of the walk it has
    warps: int


# The best first. With 128 rows, L2 can supply the operands as fast as they are multiplied. With four warps, two
# programs fit on a multiprocessor whatever their registers, and one computes its weights while the other multiplies.
TALL = ScoreTile(128, 64, 4), ScoreTile(128, 64, 8), ScoreTile(128, 32, 8), ScoreTile(128, 16, 8)
LOW = ScoreTile(64, 64, 4), ScoreTile(64, 32, 4), ScoreTile(64, 16, 4)
SHARED_ROWS = (ScoreTile(64, 32, 8),)  # Two warps compute the same scores, and share the columns. Not for warp groups.
LOWEST = ScoreTile(32, 32, 4), ScoreTile(32, 16, 4), ScoreTile(16, 64, 4), ScoreTile(16, 32, 4), ScoreTile(16, 16, 4)


class Pieces(NamedTuple):
    """How tiles cover a depth or some columns. For example, 80 takes a piece of 64 and one of 16."""

    widths: tuple[int, ...]
    repeats: bool  # There is one piece, which may not cover all. A loop takes such a depth, and programs share columns.


@dataclass(frozen=True)
class FlashTiling:
    tile: ScoreTile
    stages: int  # how many steps' loads are in flight at once
    deepest: int  # the most that pieces cover of a depth,
    widest: int  # and of columns
    dynamic: int | None  # a bound on all the widths that are dynamic, if one is known

    def depth(self, axes: Axes) -> Pieces:
        return self._pieces(axes, self.deepest)

    def columns(self, axes: Axes) -> Pieces:
        return self._pieces(axes, self.widest)

    def _pieces(self, axes: Axes, most: int) -> Pieces:
        extent = extent_of(axes)
        extent = extent if isinstance(extent, int) else self.dynamic
        if extent is None or extent > most:
            return Pieces((most,), True)
        whole = max(power_of_two(extent, most), LEAST)
        rest = max(power_of_two(extent - whole // 2, most), LEAST)
        return Pieces((whole // 2, rest) if rest < whole // 2 else (whole,), False)


def uses_tensor_cores(form: FlashForm, product: Ref) -> bool:
    return form.operand_type(product).itemsize == 2 or form.kernel.contracts[product].tf32


def tilings(form: FlashForm, tiles: list[ScoreTile], dynamic: int | None, room: Room) -> Iterator[FlashTiling]:
    """Those that fit, the best first. Covering a width in several turns computes scores or loads rows again."""
    limits = [(512, 256), (512, 128), (128, 128), (64, 128), (64, 64)]
    is_unbounded = dynamic is None and not all(isinstance(extent_of(axes), int) for axes in form.widths)
    for deepest, widest in limits[-2:] if is_unbounded else limits:
        for tile in tiles:
            every = (FlashTiling(tile, stages, deepest, widest, dynamic) for stages in (3, 2))
            if fitting := next(filter(room.holds, every), None):
                yield fitting
    yield FlashTiling(LOWEST[-1], 1, 32, 32, dynamic)  # It may spill registers, but needs little shared memory.


@dataclass(frozen=True)
class Room:
    form: FlashForm
    chip: Chip
    has_vectors: bool  # Otherwise each element that is loaded needs an address of its own.

    def holds(self, tiling: FlashTiling) -> bool:
        return self.shared_bytes(tiling) <= self.chip.shared_bytes and self.registers(tiling) <= MOST_REGISTERS

    def _widths(self, tiling: FlashTiling) -> dict[Ref, int]:
        """For each product, the depth or the columns that it has in a tile."""
        inner = {each.ref for each in self.form.walk.inner}
        return {
            ref: sum((tiling.depth if ref in inner else tiling.columns)(operand.width).widths)
            for ref, operand in self.form.operands.items()
        }

    def _walked_loads(self, tiling: FlashTiling) -> list[tuple[int, int]]:
        """The size of an element and the elements in a tile, for each load of the operands that a step makes."""
        form, widths = self.form, self._widths(tiling)
        distinct = {(each.identity, widths[ref]): each for ref, each in form.operands.items()}
        return [
            (op.dtype.itemsize, tiling.tile.step * (width if form.varies_along(ref, operand.width) else 1))
            for (_, width), operand in distinct.items()
            for ref in form.kernel.needed_for([operand.ref])
            if isinstance(op := form.kernel.body[ref], Load) and form.varies_along(ref, form.walked)
        ]

    def _accesses(self) -> list[Load | Store]:
        """Those that have an element for each score."""
        form = self.form
        refs = (ref for ref in (*form.for_each_score, *form.walk.inner_effects) if form.varies_along(ref, form.rows))
        return [op for ref in refs if isinstance(op := form.kernel.body[ref], Load | Store)]

    def shared_bytes(self, tiling: FlashTiling) -> int:
        """An upper bound. Each load has a buffer for each stage, and what is computed passes through one more."""
        form, (rows, step, _), widths = self.form, tiling.tile, self._widths(tiling)
        total = SPARE_BYTES + tiling.stages * sum(size * count for size, count in self._walked_loads(tiling))
        for ref, operand in form.operands.items():
            itemsize = form.operand_type(ref).itemsize
            if itemsize != 2 or not isinstance(form.kernel.body[operand.ref], Load):
                total += step * widths[ref] * itemsize
            if ref in (each.ref for each in form.outer):
                stays_in_registers = itemsize == 2 and rows >= 64 and not self.chip.has_warp_groups
                total += 0 if stays_in_registers else rows * step * itemsize
            else:
                total += rows * widths[ref] * itemsize * (tiling.stages if tiling.depth(operand.width).repeats else 1)
        accesses = self._accesses()
        total += sum(tiling.stages * rows * step * op.dtype.itemsize for op in accesses if isinstance(op, Load))
        total += rows * step * max((max(op.dtype.itemsize, 4) for op in accesses), default=0)
        return total

    def registers(self, tiling: FlashTiling) -> float:
        form, (rows, step, warps), widths = self.form, tiling.tile, self._widths(tiling)
        kernel, threads, is_backward = form.kernel, WARP * warps, len(form.walk.inner) > 1
        has_warp_groups = self.chip.has_warp_groups and rows >= 64
        scores, total, in_passing = rows * step / threads, 0.0, 0.0
        for ref, width in widths.items():
            words, is_outer = kernel.body[ref].dtype.itemsize / 4, ref in (each.ref for each in form.outer)
            operand_words = form.operand_type(ref).itemsize / 4
            total += (rows * width / threads if is_outer else scores) * words
            total += scores * operand_words if is_outer and is_backward else 0  # In forward, weights replace scores.
            if not uses_tensor_cores(form, ref):  # A thread holds all the terms of its own rows and columns.
                depth, across = (step, width) if is_outer else (width, step)
                total += operand_words * depth * (rows * across / threads) ** 0.5 / 2
            elif not has_warp_groups:  # Each warp holds whole rows of its own operand, and a part of the walked one.
                total += 0 if is_outer else max(rows / warps, LEAST) * width / WARP * operand_words
                in_passing = max(in_passing, step * width / WARP * operand_words / 4 if rows >= 128 else 0)
        total += in_passing * (1 if exact_quotient(form.length, step) else 2)  # A partial step needs masks besides.
        for size, count in self._walked_loads(tiling):
            total += count / threads * (size / 8 if self.has_vectors else 2)
        for access in self._accesses():
            address = 1.25 if form.lookup and isinstance(access, Load) else 2  # Scores on a diagonal share theirs.
            total += scores * (access.dtype.itemsize / 4 if access.index.is_affine and self.has_vectors else address)
        for ref in form.for_each_score:
            op, has_rows = kernel.body[ref], form.varies_along(ref, form.rows)
            if isinstance(op, Load) and not has_rows:  # A thread has a quarter of the positions, and holds half.
                total += step / 8 * max(op.dtype.itemsize / 4, 1)
            elif isinstance(op, Apply) and op.name == "philox":
                total += scores / 2
            elif isinstance(op, Apply) and op.name == "tanh":  # Its gradient needs its result.
                total += scores if is_backward else scores / 8
        return total
