"""Turn a tile of inner products into weights.

    for each score: compute it, and keep it
    raise each row's top
    for each score: compute the weights, and add the terms of the sums
    do the inner effects

With rows in the lanes, each of the two loops first stages what it combines the scores with.
A tile of weights takes the place of a tile that is no longer needed, so that little has to stay in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.kernel.ir import Apply, Constant, KernelIR, Ref
from fuser.loops.expressions import Expr
from fuser.targets.c.attention.effects import InnerEffects
from fuser.targets.c.attention.schedule import from_products
from fuser.targets.c.attention.staging import Staging
from fuser.targets.c.attention.tiles import Rectangle, ScratchSlot, TileBuilder, TileStep, as_lanes
from fuser.targets.c.attention.totals import Totals
from fuser.targets.c.products.spans import BlockScope

COSTLY = 8  # as an exponential is


class Weighing:
    def __init__(self, build: TileBuilder, products: Mapping[Ref, ScratchSlot], totals: Totals) -> None:
        self.build, self.schedule, self.products, self.totals = build, build.schedule, dict(products), totals
        walk, ops = self.schedule.walk, self.schedule.kernel.body
        self.effects = InnerEffects(build)
        self.terms = {ref: ops[ref].args[0] for ref in walk.sums}
        kept = [*(product.weight for product in walk.outer), *self.effects.operands]
        kept += [] if self.schedule.rows_in_lanes else self.terms.values()
        self.score = None if walk.top is None else ops[walk.top].args[0]
        wanted = [*kept, *self.terms.values()]
        first = self._before_a_costly_op(wanted) if self.score is None else [self.score]
        self.scored = self._placed(first, self.products, self._read_by(wanted, [*first, *products]))
        self.weighed = self._placed(kept, self.scored, still_needed=kept)  # the tiles at the end

    def _before_a_costly_op(self, roots: list[Ref]) -> list[Ref]:
        """The last costly op that another needs, such as a soft cap's tanh, if there is one.

        It gets a loop of its own, since a processor cannot overlap the iterations of one very long chain.
        """
        kernel, scores = self.schedule.kernel, from_products(self.schedule.walk)

        def costly(refs: Iterable[Ref]) -> list[Ref]:
            ops = ((ref, kernel.body[ref]) for ref in kernel.needed_for(refs) if ref in scores)
            return [ref for ref, op in ops if isinstance(op, Apply) and ELEMENTWISE[op.name].cost >= COSTLY]

        return costly(used for ref in costly(roots) for used in kernel.body[ref].uses)[-1:]

    def _read_by(self, roots: list[Ref], given: Iterable[Ref]) -> set[Ref]:
        kernel, known = self.schedule.kernel, {*given, self.schedule.walk.top}
        needed = kernel.needed_for(roots, known.__contains__)
        return {*roots, *(used for ref in needed for used in kernel.body[ref].uses)}

    def _placed(
        self, refs: Iterable[Ref], tiles: Mapping[Ref, ScratchSlot], still_needed: Iterable[Ref]
    ) -> dict[Ref, ScratchSlot]:
        """The tiles that there are after a step that adds `refs` to `tiles`."""
        placed, spare = dict(tiles), [ref for ref in tiles if ref not in still_needed]
        for ref in (ref for ref in refs if ref not in placed):
            dtype = self.schedule.kernel.body[ref].dtype
            old = next((each for each in spare if each in placed and placed[each].dtype == dtype), None)
            placed[ref] = self.build.tile("weights", dtype) if old is None else placed.pop(old)
        return placed

    def write(self, scope: BlockScope, tile: Rectangle, is_inside: Expr) -> None:
        """`is_inside` tells whether all of the tile lies between each row's own bounds."""
        build, totals, top = self.build, self.totals, self.schedule.walk.top
        step = functools.partial(self._step, scope, tile, is_inside)
        step(self.products, self.scored, {})
        given = dict(self.scored)
        if top is not None and self.score is not None:
            totals.raise_top(totals.maximum_of(self.scored[self.score], tile))
            given[top] = totals.slots[top]
        if self.schedule.rows_in_lanes:
            parts = {ref: build.for_rows("part", totals.slots[ref].dtype) for ref in self.terms}
            for part in parts.values():
                build.fill(part.buffer, totals.lanes, 0)
            step(given, self.weighed, {part: self.terms[ref] for ref, part in parts.items()})
            for ref, part in parts.items():
                totals.add(ref, part)
        else:
            step(given, self.weighed, {})
            for ref, term in self.terms.items():
                totals.fold_rows("sum", self.weighed[term], tile, totals.slots[ref].buffer)
        self.effects.write(scope, tile, {ref: self.weighed[ref] for ref in self.effects.operands})

    def _step(
        self, scope: BlockScope, tile: Rectangle, is_inside: Expr,
        given: Mapping[Ref, ScratchSlot], after: Mapping[Ref, ScratchSlot], sums: Mapping[ScratchSlot, Ref],
    ) -> None:  # fmt: skip
        """One loop over the scores. If it needs a mask that gave the bounds, it has a copy without, for the inside."""
        build, schedule, masks = self.build, self.schedule, self.schedule.skipping.inside
        written = {slot: ref for ref, slot in after.items() if ref not in given}
        roots, combined = [*written.values(), *sums.values()], {slot: ("add", ref) for slot, ref in sums.items()}

        def write(kernel: KernelIR) -> None:
            if schedule.rows_in_lanes:
                known = {**given, **Staging(build, scope, kernel, tile).stage(roots, given)}
                TileStep(kernel, known, written, combined=combined).write(scope, as_lanes(build, tile), True)
            else:
                TileStep(kernel, given, written).write(scope, tile, False)

        if masks.keys().isdisjoint(schedule.kernel.needed_for(roots, given.__contains__)):
            write(schedule.kernel)
            return
        with build.when(is_inside):
            write(_with_masks_known(schedule.kernel, masks))
        with build.otherwise():
            write(schedule.kernel)


def _with_masks_known(kernel: KernelIR, masks: Mapping[Ref, bool]) -> KernelIR:
    """Every op keeps its ref."""
    constants = {ref: Constant(dtype=torch.bool, value=truth, spelled=repr(truth)) for ref, truth in masks.items()}
    return replace(kernel, body=tuple(constants.get(ref, op) for ref, op in enumerate(kernel.body)))
