"""Checks, stores and scatters inside the walk.

A check is remembered, and made after the walk, since an assertion in a loop keeps Triton from loading ahead.

A table's gradient adds nearly all of a row's scores into a few places, such as the bucket for keys that are far behind.
An atomic addition for each score would take far longer than the products. So each row keeps a running total:

    for each step:
        total += the row's terms that go to its current place
        if any term of the tile goes elsewhere:
            add those terms and the totals to memory
            total = 0, and the row's current place becomes that of its last term
    add the totals to memory

Where a row's place is known to be the same for many steps, those steps only add to its total.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

from fuser.kernel.ir import Assert, Ref, Scatter
from fuser.loops.expressions import INDEX, Convert, Expr, Lane, Literal, Primitive, where
from fuser.targets.triton.attention.forms import needed_by
from fuser.targets.triton.attention.lanes import FlashLanes
from fuser.targets.triton.attention.scope import ScoreScope


class _RunningTotal(NamedTuple):
    place: Expr  # an offset in the table, or -1 for none
    total: Expr


class StepEffects:
    def __init__(self, rows: ScoreScope, lanes: FlashLanes) -> None:
        """Declares what the walk carries."""
        self.form, self.kernel, self.build = rows.form, rows.kernel, rows.build
        self.step, self.mask = lanes.across, lanes.is_first_of_columns
        self.passed: dict[Ref, Expr] = {}
        self.totals: dict[Ref, _RunningTotal] = {}
        for ref in self.form.walk.inner_effects:
            op, tile = self.kernel.body[ref], frozenset([lanes.row])
            if isinstance(op, Assert):
                self.passed[ref] = self.build.variable("passed", Literal(1, torch.int32), tile)
            elif isinstance(op, Scatter) and op.kind == "sum" and not op.index.coefficient(self.form.walked[-1]):
                place = self.build.variable("place", _nowhere(), tile)
                self.totals[ref] = _RunningTotal(place, self.build.variable("total", Literal(0, op.dtype), tile))

    def settle(self, rows: ScoreScope) -> list[Ref]:
        """Before some steps: the scatters for which `rows` already knows each row's one place. Start totals there."""
        steady = []
        for ref, (place, total) in self.totals.items():
            op = self.kernel.body[ref]
            if all(each in rows.known for each in (*needed_by(op)[1:], *op.index.axes)):
                self._add_to_memory(ref, place, total)
                self.build.assign(place, where(rows.writes(ref, self.mask), rows.index(op.index), _nowhere()))
                self.build.assign(total, Literal(0, op.dtype))
                steady.append(ref)
        return steady

    def take(self, scores: ScoreScope, steady: Collection[Ref] = ()) -> None:
        for ref, passed in self.passed.items():
            passes = self.build.let("passes", Convert(scores.passes(ref), torch.int32))
            self.build.assign(
                passed, Primitive("and", (passed, self.build.fold("min", passes, passes.tile & {self.step})))
            )
        for ref, (_, total) in self.totals.items():
            if ref in steady:
                terms = scores.value(self.kernel.body[ref].args[0])
                self.build.assign(total, total + self.build.fold("sum", terms, frozenset([self.step])))
            else:
                self._add(scores, ref)
        scores.do((ref for ref in self.form.walk.inner_effects if ref not in {*self.passed, *self.totals}), self.mask)

    def finish(self) -> None:
        for ref, passed in self.passed.items():
            op = self.kernel.body[ref]
            assert isinstance(op, Assert)
            self.build.ensure(passed.equals(1), op.failure)
        for ref, (place, total) in self.totals.items():
            self._add_to_memory(ref, place, total)

    def _add(self, scores: ScoreScope, ref: Ref) -> None:
        build, op, (place, total), along = self.build, self.kernel.body[ref], self.totals[ref], frozenset([self.step])
        scores.evaluate(needed_by(op))
        term, zero = scores.known[op.args[0]], Literal(0, op.dtype)
        target = build.let("target", where(scores.writes(ref, self.mask), scores.index(op.index), _nowhere()))
        stays = build.let("stays", target.equals(place))
        build.assign(total, total + build.fold("sum", where(stays, term, zero), along))
        elsewhere = build.let("elsewhere", where(stays, _nowhere(), target))
        with build.when(_nowhere() < build.fold("max", elsewhere, elsewhere.tile)):
            last = build.fold("max", where(Lane(self.step).equals(self.step.width - 1), target, _nowhere()), along)
            moves = build.let("moves", target.equals(last) & Primitive("not", (stays,)))
            self._add_to_memory(ref, build.let("elsewhere", where(moves, _nowhere(), elsewhere)), term)
            self._add_to_memory(ref, place, total)
            build.assign(total, build.fold("sum", where(moves, term, zero), along))
            build.assign(place, last)

    def _add_to_memory(self, ref: Ref, place: Expr, term: Expr) -> None:
        op = self.kernel.body[ref]
        assert isinstance(op, Scatter)
        self.build.write(op.buffer, place, term, _nowhere() < place, kind="sum", atomic=True)


def _nowhere() -> Expr:
    return Convert(Literal(-1, torch.int64), INDEX)
