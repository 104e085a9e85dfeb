"""Which tile each program takes. Programs start in the order of their numbers.

The tiles of one head are neighbours, so that they find its keys in L2. Under a causal mask, the last rows take the
longest, and one that started late would keep the chip waiting. And a mask in memory that heads share should be
read once for many of them. So in those two cases the order is:

    for each section of heads, whose keys fit in L2 together:
        for each tile of rows, the one with the most work first:
            for each head of the section
"""

from __future__ import annotations

from typing import NamedTuple

from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Divide, Expr, Extent, where
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.symbolic.sizes import Size
from fuser.targets.triton.attention.schedule import FlashSchedule


class TilePlace(NamedTuple):
    head: Expr  # the number of its point of the batch axes
    row_tile: Expr
    column_tile: Expr


def place_of(program: Expr, schedule: FlashSchedule, build: NestBuilder) -> TilePlace:
    def divided(name: str, number: Expr, divisor: Size) -> tuple[Expr, Expr]:
        if divisor == 1:
            return number, Extent(0)
        quotient = build.let(name, Divide(number, divisor))
        return quotient, build.let("rest", number - quotient * divisor)

    form, row_tiles = schedule.form, schedule.row_tiles
    tile, column_tile = divided("tile", program, schedule.column_tiles)
    if not (form.is_triangle or form.shared_by_heads) or row_tiles == 1:
        return TilePlace(*divided("head", tile, row_tiles), column_tile)
    heads, together = extent_of(form.walk.batch), schedule.heads_together
    section, within = divided("section", tile, sizes.mul(row_tiles, together))
    turn, head = divided("turn", within, together)
    if (left_over := sizes.mod(heads, together)) != 0:  # The last section has fewer heads.
        last_turn, last_head = divided("turn", within, sizes.maximum(left_over, 1))
        is_whole = build.let("is_whole", section < sizes.floordiv(heads, together))
        turn, head = where(is_whole, turn, last_turn), where(is_whole, head, last_head)
    # A mask in memory is probably causal. Only the gradients of keys and values have two outer products.
    grows = form.varies_along(form.skipping.end, form.rows) if form.is_triangle else len(form.outer) == 1
    row_tile = Extent(sizes.sub(row_tiles, 1)) - turn if grows else turn
    return TilePlace(build.let("head", section * together + head), build.let("row_tile", row_tile), column_tile)
