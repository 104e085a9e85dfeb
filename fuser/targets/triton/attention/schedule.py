"""Choose how a GPU walks attention.

    parallel for each point of the batch axes, and each tile of rows:
        load the rows' own operands, once
        find the steps that the masks can show
        for each of those steps, with several steps' loads in flight:
            scores = own @ walked
            compute the weights; raise `top`, and rescale the sums
            sums += weights @ values
        do the closing effects, on the sums

Where tiles are too few to fill the chip, as when one token attends to a long cache, the steps are split into shares:

    parallel for each tile, and each share:
        as above, over this share of the steps that the masks can show; then write the sums to a workspace
        if no other share of this tile is still running:
            merge the shares' sums, in the order of the shares, and do the closing effects
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

from fuser.graph.formulas import folded, to_formula
from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR
from fuser.loops.buckets import Questions
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.triton.attention.forms import FlashForm, FlashForms
from fuser.targets.triton.attention.tiles import (
    LEAST,
    LOW,
    LOWEST,
    SHARED_ROWS,
    TALL,
    FlashTiling,
    Room,
    ScoreTile,
    tilings,
)
from fuser.targets.triton.chips import Chip
from fuser.targets.triton.schedule import power_of_two
from fuser.targets.triton.schedules.tileable import NARROW

DYNAMIC_WIDTHS = 64, 128  # Heads of a dynamic width get tiles for each of these. Wider ones are covered in turns.
PROGRAMS = 4  # A split aims at so many for each multiprocessor, since the rows of a cache differ in length.
SHORTEST_SHARE = 256  # positions
MOST_SHARES = 64
OPERANDS_PER_PARTIAL = 16  # The operands have at least so many bytes for each byte of partial sums written or read.
RIVALS = 4
OTHER_RIVALS = ScoreTile(128, 128, 8), ScoreTile(64, 128, 4)


@dataclass(frozen=True)
class FlashSchedule:
    form: FlashForm
    tiling: FlashTiling
    room: Room
    aligned: frozenset[Buffer]
    wide: bool = False  # It has 64-bit indices.
    shares: Size = 1

    @property
    def label(self) -> str:
        return f"{'' if self.shares == 1 else 'split_'}attention{self.tiling.tile.rows}x{self.tiling.tile.step}"

    @property
    def kernel(self) -> KernelIR:
        return self.form.kernel

    @property
    def row_tiles(self) -> Size:
        return ceildiv(extent_of(self.form.rows), self.tiling.tile.rows)

    @property
    def column_tiles(self) -> Size:
        """More than one only where the columns are too many for a tile. Each then computes the scores again."""
        shared = (axes for axes in self.form.column_groups if self.tiling.columns(axes).repeats)
        return functools.reduce(sizes.maximum, (ceildiv(extent_of(axes), self.tiling.widest) for axes in shared), 1)

    @property
    def tiles(self) -> Size:
        return sizes.product([extent_of(self.form.walk.batch), self.row_tiles, self.column_tiles])

    @property
    def most_tiles(self) -> int:
        """Of a split. Tiles of few rows wait for memory, so it takes more of them to fill the chip."""
        return self.room.chip.multiprocessors * (PROGRAMS if self.tiling.tile.rows == LEAST else 1) // 2

    @property
    def rows_in_a_tile(self) -> Size:
        return sizes.minimum(extent_of(self.form.rows), self.tiling.tile.rows)

    @property
    def walked_bytes(self) -> Size:
        """Of the operands, at each position of the walk."""
        distinct = {each.identity: (ref, each.width) for ref, each in self.form.operands.items()}.values()
        return sizes.total(sizes.mul(extent_of(axes), self.form.operand_type(ref).itemsize) for ref, axes in distinct)

    @property
    def heads_together(self) -> Size:
        """How many points of the batch axes have walked operands that fit in half of L2, as `order.py` needs."""
        of_a_head = sizes.maximum(sizes.mul(extent_of(self.form.walk.walked), self.walked_bytes), 1)
        fitting = sizes.floordiv(self.room.chip.l2_bytes // 2, of_a_head)
        return sizes.maximum(sizes.minimum(fitting, extent_of(self.form.walk.batch)), 1)


def choose_for_attention(forms: FlashForms, chip: Chip, ask: Questions) -> list[FlashSchedule]:
    """Sizes and pointers that allow no vectors, and 64-bit indices, are rare. They get one tile for all sizes."""
    form, rows = forms.plain, extent_of(forms.plain.rows)
    if ask.at_most(sizes.mul(extent_of(form.walk.batch), rows), 0):
        return []
    wide = not _is_narrow(form, ask)
    has_vectors = ask.aligned(forms.buffers) and ask.divisible(forms.widths_to_divide, forms.lanes)
    dynamic, multiples = None, forms.widths_to_divide if has_vectors else ()
    if has_vectors and not wide:
        widths = [extent_of(axes) for axes in form.widths if sizes.is_symbolic(extent_of(axes))]
        dynamic = next((most for most in DYNAMIC_WIDTHS if ask.at_most(widths, most)), None)
    is_usual = dynamic is not None
    if is_usual and not isinstance(rows, int) and ask.at_most(rows, LEAST):
        rows = LEAST
    elif is_usual and ask.divisible(forms.lengths_to_divide, forms.lanes):
        multiples += forms.lengths_to_divide
    form = forms.dividing(multiples)
    room = Room(form, chip, has_vectors)
    tiling = next(tilings(form, _tiles(form, chip, rows), dynamic, room))
    schedule = FlashSchedule(form, tiling, room, forms.buffers if has_vectors else frozenset(), wide)
    return [_shared_out(schedule, ask) if is_usual else schedule]


def _is_narrow(form: FlashForm, ask: Questions) -> bool:
    """Proofs about these long expressions are slow, and seldom succeed. So the launch compares them."""
    doubtful = (each for each in form.index_numbers if form.kernel.facts.interval(each)[1] > NARROW)
    comparisons = (folded("<=", to_formula(each), NARROW) for each in sorted(doubtful, key=sizes.show))
    return ask.holds(folded("and", *comparisons))


def _tiles(form: FlashForm, chip: Chip, rows: Size) -> list[ScoreTile]:
    """The best first. Under a narrow window, a taller tile would compute more scores that are hidden."""
    # The two kernels of backward share a launch only if their warps agree, so both take eight.
    tall = TALL[1:] if len(form.walk.inner) > 1 else TALL
    programs = sizes.mul(extent_of(form.walk.batch), ceildiv(rows, tall[0].rows))
    is_small = isinstance(programs, int) and programs < chip.multiprocessors
    tiles = [
        *(() if is_small or form.is_narrow_window else tall),
        *LOW,
        *(() if chip.has_warp_groups else SHARED_ROWS),
        *LOWEST,
    ]
    most_rows, longest = (max(power_of_two(size, tall[0].rows), LEAST) for size in (rows, form.length))
    return [tile._replace(step=min(tile.step, longest)) for tile in tiles if tile.rows <= most_rows]


def _shared_out(schedule: FlashSchedule, ask: Questions) -> FlashSchedule:
    form, tiling = schedule.form, schedule.tiling
    columns = sum(sum(tiling.columns(form.operands[each.ref].width).widths) for each in form.outer)
    rows = extent_of(form.rows)
    rows = min(rows, tiling.tile.rows) if isinstance(rows, int) else tiling.tile.rows
    partial_bytes = 2 * 4 * rows * (columns + len(form.walk.sums) + 1)
    operand_bytes = sizes.mul(extent_of(form.walk.walked), schedule.walked_bytes)
    most = sizes.minimum(
        sizes.floordiv(form.length, SHORTEST_SHARE), sizes.floordiv(operand_bytes, OPERANDS_PER_PARTIAL * partial_bytes)
    )
    is_worth_it = folded(">", to_formula(most), 1), folded("<=", to_formula(schedule.tiles), schedule.most_tiles)
    if not ask.holds(folded("and", *is_worth_it)):
        return schedule
    wanted = sizes.minimum(sizes.floordiv(2 * schedule.most_tiles, schedule.tiles), MOST_SHARES)
    return replace(schedule, shares=sizes.minimum(wanted, most))


def rivals_for_attention(schedule: FlashSchedule) -> list[FlashSchedule]:
    """Always `RIVALS` of them, so that the members of a pack have equally many. The schedule itself fills any gaps.

    A split keeps its rows, since its counters and its shares were chosen for that many tiles.
    """
    chosen = schedule.tiling
    tiles = [
        tile
        for tile in dict.fromkeys([*OTHER_RIVALS, *TALL, *LOW, *LOWEST])
        if tile != chosen.tile
        and (tile.rows == chosen.tile.rows or (schedule.shares == 1 and min(tile.rows, chosen.tile.rows) >= 64))
    ]
    fitting = filter(schedule.room.holds, (replace(chosen, tile=tile) for tile in tiles))
    staged = filter(schedule.room.holds, [replace(chosen, stages=2 if chosen.stages > 2 else 3)])
    nearest = sorted(fitting, key=lambda each: abs(each.tile.step - chosen.tile.step))
    others = itertools.chain(staged, nearest, itertools.repeat(chosen))
    return [replace(schedule, tiling=tiling) for tiling in itertools.islice(others, RIVALS)]
