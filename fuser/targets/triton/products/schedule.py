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

import functools
from dataclasses import dataclass, replace

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.products.forms import ProductForm, ProductForms
from fuser.targets.triton.products.tiles import LARGE, SMALL, WARPS, Tiling, shallower, tilings
from fuser.targets.triton.schedule import power_of_two
from fuser.targets.triton.schedules.tileable import Tileable

FEW = 16  # rows or columns. A dynamic count up to this gets a narrow tile.
RIVALS = 4
BAND = 8  # tiles. Those of a band are taken column by column: see `writer.py`.
# Loading a row or a column of a tile's operands from L2 takes about as long as multiplying for so many of its elements.
LOADING = 64
# A program of 8 warps has a multiprocessor to itself, whose tensor cores idle while it does the effects. Each element
# that it moves then costs about so many multiplications. Two programs of 4 warps hide that for each other.
FINISHING = 300
ALONE = 1.25  # how much longer a program takes if it has too few warps beside it to fill its waits
SHORTEST_SHARE = 512  # terms
MOST_SHARES = 128
OPERANDS_PER_PARTIAL = 10  # The operands have at least so many bytes for each byte of partial sums written or read.


@dataclass(frozen=True)
class DotSchedule:
    form: ProductForm
    tiling: Tiling
    aligned: frozenset[Buffer]
    chip: Chip
    wide: bool = False  # It has 64-bit indices.
    fitting: tuple[Tiling, ...] = ()  # all that `tiling` was chosen from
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
    def band(self) -> int:
        """How many tiles high a band is. With few tiles across, the programs that run together span several rows."""
        if isinstance(self.column_tiles, int) and self.column_tiles <= 2 * BAND:
            return 1
        return min(self.row_tiles, BAND) if isinstance(self.row_tiles, int) else BAND

    @property
    def full_chip(self) -> int:
        """How many programs fill the chip. A split has at most half as many tiles."""
        return self.chip.multiprocessors * WARPS // self.tiling.shape.warps


def choose_for_products(forms: ProductForms, indices: Tileable, ask: Questions) -> list[DotSchedule]:
    """Pointers and sizes that allow no vectors are rare, and so are 64-bit indices. They get few variants."""
    products = forms.products
    if ask.at_most(extent_of([*products.batch, *products.rows, *products.columns]), 0):
        return []
    wide = not indices.is_narrow(ask, forms.form(False, False).kernel)
    is_aligned = ask.aligned(forms.buffers)
    is_divisible = is_aligned and ask.divisible(forms.to_divide, forms.lanes)
    is_swapped, most_columns = _sides(forms.form(is_divisible, False), ask if is_divisible and not wide else None)
    form, aligned = forms.form(is_divisible, is_swapped), forms.buffers if is_aligned else frozenset()
    fitting = tuple(tilings(form, most_columns, forms.chip, is_aligned))
    schedules = [DotSchedule(form, tiling, aligned, forms.chip, wide, fitting) for tiling in fitting]
    best = min(schedules, key=_time)
    if wide:
        return [best]
    if isinstance(extent_of(form.kernel.axes), int):
        return [min((_shared_out(each, ask) for each in schedules), key=_time)]
    if isinstance(best.tiles, int):
        return [_shared_out(best, ask)]
    small = next((each for each in schedules if each.tiling.shape not in LARGE), schedules[-1])
    if best is small or not is_aligned or ask.at_most(best.tiles, forms.chip.multiprocessors * 3 // 4):
        return [_shared_out(small, ask)]
    return [best]


def rivals_of(schedule: DotSchedule) -> list[DotSchedule]:
    """What autotuning tries beside it: other shares if it is split, the next best tiles, and shallower blocks.

    There are always `RIVALS`, so that packed kernels' rivals line up. Any that is lacking is the schedule itself.
    """
    whole, tiling = replace(schedule, shares=1), schedule.tiling
    others = sorted((replace(whole, tiling=each) for each in schedule.fitting if each != tiling), key=_time)
    shares = [] if schedule.shares == 1 else [whole, replace(schedule, shares=sizes.mul(schedule.shares, 2))]
    found = [*[*shares, *others][: RIVALS - 1], replace(schedule, tiling=shallower(schedule.form, tiling))]
    return found + [schedule] * (RIVALS - len(found))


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


def _time(schedule: DotSchedule) -> float:
    """In multiplications. With dynamic sizes, it is for each element of a product that has a great many tiles."""
    (rows, columns, warps), form = schedule.tiling.shape, schedule.form
    of_a_tile = 0
    for loop in form.loops:
        loading = LOADING * (len(loop.operands(0)) * rows + len(loop.operands(1)) * columns)
        multiplying = len(loop.pairs) * max(rows, SMALL[0].rows) * columns
        of_a_tile += sizes.typical(extent_of(loop.axes)) * (loading + multiplying)
    if warps > 4:
        of_a_tile += FINISHING * len(form.whole_tile_accesses) * rows * columns
    if isinstance(schedule.tiles, int):
        shares = schedule.shares if isinstance(schedule.shares, int) else 1
        closing = 0 if shares == 1 else 2 * FINISHING * shares * len(form.sums) * rows * columns
        on_each = -(-schedule.tiles * shares // schedule.chip.multiprocessors)
        return (on_each if on_each * warps >= WARPS else on_each * ALONE) * of_a_tile / shares + closing
    counts = (schedule.row_tiles, rows), (schedule.column_tiles, columns)
    down, across = (count if isinstance(count, int) else 1 / side for count, side in counts)
    return down * across * of_a_tile


def _shared_out(schedule: DotSchedule, ask: Questions) -> DotSchedule:
    form = schedule.form
    depth = sizes.total(extent_of(loop.axes) for loop in form.loops if not loop.is_scaled)  # Only these are split.
    if ask.at_most(depth, 2 * SHORTEST_SHARE - 1) or not ask.at_most(schedule.tiles, schedule.full_chip // 2):
        return schedule
    operands = sizes.total(form.operand_bytes(number, side) for number in range(len(form.loops)) for side in (0, 1))
    sums = sum(form.kernel.body[each.products[0]].dtype.itemsize for each in form.sums)
    partials = sizes.mul(2 * sums, extent_of([*form.batch, form.rows, form.columns]))  # of one share
    affordable = sizes.floordiv(operands, sizes.mul(OPERANDS_PER_PARTIAL, partials))
    if ask.at_most(affordable, 1):
        return schedule
    wanted = sizes.floordiv(schedule.full_chip, schedule.tiles)
    limits = affordable, sizes.floordiv(depth, SHORTEST_SHARE), MOST_SHARES
    return replace(schedule, shares=functools.reduce(sizes.minimum, limits, wanted))
