"""Choose how a GPU walks a kernel that has products.

    parallel for each point of the batch axes, and each tile of rows and columns:
        for each loop of `sums.py`:
            for each block of its depth, with several blocks' loads in flight:
                compute a tile of each operand, with zeros past the end of the depth
                sum += left @ right
        do the effects, on the sums

Where tiles are too few to fill the chip, the depth is split into shares:

    parallel for each tile, and each share:
        as above, over this share of each depth; then write the sums to a workspace
        if no other share of this tile is still running:
            add up the shares' sums, in the order of the shares, and do the effects

Tensor cores take at least 64 rows at once, but as few as 8 columns, and only the left operand can come from registers.
So the sides are swapped if the rows are few, or if only the right operand is computed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.products.forms import ProductForm, ProductForms
from fuser.targets.triton.products.tiles import LARGE, SMALL, Shape, Tiling, fitted, last_resort
from fuser.targets.triton.schedule import power_of_two
from fuser.targets.triton.schedules.tileable import Tileable

FEW = 16  # rows or columns. A dynamic count up to this gets a narrow tile.
# Loading a row or a column of a tile's operands from L2 takes about as long as multiplying for so many of its elements.
LOADING = 64
PROGRAMS = 2  # A split aims at so many for each multiprocessor.
SHORTEST_SHARE = 512  # terms
MOST_SHARES = 128
OPERANDS_PER_PARTIAL = 16  # The operands have at least so many bytes for each byte of partial sums written or read.


@dataclass(frozen=True)
class DotSchedule:
    form: ProductForm
    tiling: Tiling
    aligned: frozenset[Buffer]
    chip: Chip
    wide: bool = False  # It has 64-bit indices.
    shares: Size = 1

    @property
    def label(self) -> str:
        return f"{'' if self.shares == 1 else 'split_'}product{self.tiling.shape.rows}x{self.tiling.shape.columns}"

    @property
    def kernel(self) -> KernelIR:
        return self.form.kernel

    @property
    def row_tiles(self) -> Size:
        return ceildiv(self.form.rows.extent, self.tiling.shape.rows)

    @property
    def column_tiles(self) -> Size:
        return ceildiv(self.form.columns.extent, self.tiling.shape.columns)

    @property
    def tiles(self) -> Size:
        return sizes.product([extent_of(self.form.batch), self.row_tiles, self.column_tiles])

    @property
    def most_tiles(self) -> int:
        """Of a split."""
        return self.tiles if isinstance(self.tiles, int) else self.chip.multiprocessors


def choose_for_products(forms: ProductForms, indices: Tileable, ask: Questions) -> list[DotSchedule]:
    """Sizes and pointers that allow no vectors, and 64-bit indices, are rare. They get one tile for all sizes."""
    products, chip = forms.products, forms.chip
    if ask.at_most(extent_of([*products.batch, *products.rows, *products.columns]), 0):
        return []
    wide = not indices.is_narrow(ask, forms.form(False, False).kernel)
    is_aligned = ask.aligned(forms.buffers)
    is_divisible = is_aligned and ask.divisible(forms.to_divide, forms.lanes)
    form = forms.form(is_divisible, False)
    is_swapped, most_columns = _sides(form, ask if is_divisible and not wide else None)
    form = forms.form(is_divisible, is_swapped)
    aligned = forms.buffers if is_aligned else frozenset()
    shapes = [shape for shape in (*LARGE, *SMALL) if shape.columns <= max(most_columns, FEW)]
    tilings = [tiling for shape in shapes if (tiling := fitted(form, _cut(shape, most_columns), chip, is_aligned))]
    schedules = [DotSchedule(form, tiling, aligned, chip, wide) for tiling in tilings or [last_resort(form)]]
    if isinstance(schedules[0].tiles, int):
        schedule = min(schedules, key=_time)
    else:
        schedule = next((each for each in schedules if each.tiling.shape not in LARGE), schedules[-1])
        large = min(schedules, key=_time)
        if large.tiling.shape in LARGE and is_aligned and (wide or not ask.at_most(large.tiles, chip.multiprocessors)):
            return [large]
    return [schedule if wide else _shared_out(schedule, ask)]


def _sides(form: ProductForm, ask: Questions | None) -> tuple[bool, int]:
    """Whether to swap the sides, and the most columns that a tile then has any use for."""
    rows, columns, widest = form.rows.extent, form.columns.extent, LARGE[0].columns
    known = [(size, is_rows) for is_rows, size in ((False, columns), (True, rows)) if isinstance(size, int)]
    if known and min(known)[0] <= FEW:
        return min(known)[1], power_of_two(min(known)[0], widest)
    for is_rows, size in ((True, rows), (False, columns)):
        if ask and ask.at_most(size, FEW):
            return is_rows, FEW
    if known and min(known)[0] < SMALL[0].rows:
        return min(known)[1], power_of_two(min(known)[0], widest)
    left, right = (any(form.is_computed(number, side) for number in range(len(form.loops))) for side in (0, 1))
    is_swapped = right and not left
    return is_swapped, power_of_two(rows if is_swapped else columns, widest)


def _cut(shape: Shape, most_columns: int) -> Shape:
    return shape._replace(columns=min(shape.columns, max(most_columns, 8)))


def _time(schedule: DotSchedule) -> float:
    """For each term, in no particular unit. With dynamic sizes, it is that of a product with a great many tiles."""
    (rows, columns, _), form = schedule.tiling.shape, schedule.form
    pairs, lefts, rights = (
        sum(map(count, form.loops))
        for count in (
            lambda loop: len(loop.pairs),
            lambda loop: len(loop.operands(0)),
            lambda loop: len(loop.operands(1)),
        )
    )
    of_a_tile = pairs * max(rows, SMALL[0].rows) * columns + LOADING * (lefts * rows + rights * columns)
    if isinstance(schedule.tiles, int):
        return -(-schedule.tiles // schedule.chip.multiprocessors) * of_a_tile
    counts = (schedule.row_tiles, rows), (schedule.column_tiles, columns)
    down, across = (count if isinstance(count, int) else 1 / side for count, side in counts)
    return down * across * of_a_tile


def _shared_out(schedule: DotSchedule, ask: Questions) -> DotSchedule:
    form, (rows, columns, _) = schedule.form, schedule.tiling.shape
    operand_bytes = sizes.total(
        sizes.floordiv(sizes.mul(extent_of(loop.axes), load.itemsize * (lines if load.has_lines else 1)), load.group)
        for number, loop in enumerate(form.loops)
        for side, lines in enumerate((rows, columns))
        for load in form.loads(number, side)
    )
    partial_bytes = 2 * rows * columns * sum(form.kernel.body[each.products[0]].dtype.itemsize for each in form.sums)
    depth = sizes.total(extent_of(loop.axes) for loop in form.loops)
    most = sizes.minimum(
        sizes.floordiv(depth, SHORTEST_SHARE), sizes.floordiv(operand_bytes, OPERANDS_PER_PARTIAL * partial_bytes)
    )
    multiprocessors = schedule.chip.multiprocessors
    if ask.at_most(most, 1) or not ask.at_most(schedule.tiles, multiprocessors):
        return schedule
    wanted = sizes.minimum(sizes.floordiv(PROGRAMS * multiprocessors, schedule.tiles), MOST_SHARES)
    return replace(schedule, shares=sizes.minimum(wanted, most))
