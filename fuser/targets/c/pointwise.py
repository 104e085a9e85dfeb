"""Print the effects of a C kernel that lie outside every pass, which for a pointwise kernel are all of them.

The masks of a padding or a concatenation cut an axis into stretches. Each stretch gets its own copy of the loop, in
which they are constants and cost nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.kernel.ir import Below, Load, Op, Ref
from fuser.kernel.tiling import runs_along
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index
from fuser.symbolic.sizes import Size, ceildiv
from fuser.targets.c.writer import CWriter

MOST_TILES = 4  # They live on a worker thread's stack, which can be small.
MOST_COPIED_OPS = 1500  # Compile time grows with this.


def _cut(op: Op, axis: Axis) -> Size | None:
    """The first position at which `op` is false, if it is a mask that depends on `axis` alone."""
    match op:
        case Below(index=Index(terms=((atom, int(step)),))) if atom == axis and step > 0:
            return ceildiv(op.limit, step)
    return None


class PointwisePrinter(CWriter):
    def pointwise(self, effects: Sequence[Ref]) -> None:
        blocked = [axis for axis in self.schedule.counts(reduced=False) if axis in self.schedule.blocks]
        if self.kernel.reduced or not blocked:
            self.over_block(effects, blocked, [])
            return
        copies = MOST_COPIED_OPS // len(self.kernel.body)
        inner = self.ends(blocked[-1], copies)
        self.over_stretches(effects, blocked, inner, copies // (len(inner) + 1))

    def over_stretches(
        self,
        effects: Sequence[Ref],
        blocked: Sequence[Axis],
        inner: Sequence[Size],
        copies: int,
        done: Sequence[Axis] = (),
    ) -> None:
        """Of one outer axis after another, so that the inner loop's reads need no mask."""
        candidates = ((axis, self.ends(axis, copies)) for axis in self.kernel.axes if axis not in (*blocked, *done))
        axis, ends = max(candidates, key=lambda each: len(each[1]), default=(blocked[-1], []))
        if not ends:
            self.over_block(effects, blocked, inner)
            return
        tests = [f"if ({axis} < {self.size(end)}) " for end in ends]
        for stretch, test in enumerate([*tests, ""]):
            with self.scope(f"{'else ' * bool(stretch)}{test}{{", "}"):
                self.assume(axis, ends, stretch)
                self.over_stretches(effects, blocked, inner, copies // (len(ends) + 1), [*done, axis])

    def ends(self, axis: Axis, copies: int) -> list[Size]:
        """Where masks cut `axis`, in order; nowhere, if the order is unknown or the stretches are too many."""
        cuts = {_cut(op, axis) for op in self.kernel.body} - {None}
        ends = sorted(cuts, key=lambda end: (sizes.typical(end), sizes.show(end)))
        ordered = all(self.kernel.facts.at_most(*pair) for pair in itertools.pairwise(ends))
        return ends if ordered and len(ends) < min(copies, 8) else []

    def assume(self, axis: Axis, ends: Sequence[Size], stretch: int) -> None:
        for ref, op in enumerate(self.kernel.body):
            if (cut := _cut(op, axis)) in ends:
                self.names[ref] = str(int(ends.index(cut) >= stretch))

    def over_block(self, effects: Sequence[Ref], blocked: Sequence[Axis], ends: Sequence[Size]) -> None:
        if not blocked:
            self.effects(effects)
            return
        *outer, inner = blocked
        needed = self.kernel.needed_for(effects, self.names.__contains__)
        self.emit(ref for ref in needed if self.kernel.varies[ref].isdisjoint(blocked))
        if outer:
            self.transpose_operands(needed, *blocked)
        with self.each_of_block(outer[0], vectorised=False) if outer else nullcontext():
            self.emit(ref for ref in needed if inner not in self.kernel.varies[ref])
            lanes = [f"fz_clamp({self.size(end)} - {inner}_start, {inner}_length)" for end in ends]
            for stretch, (first, end) in enumerate(itertools.pairwise(["0", *lanes, f"{inner}_length"])):
                with self.simd(end, first):
                    self.names[inner] = f"({inner}_start + lane)"
                    self.assume(inner, ends, stretch)
                    self.effects(effects)

    def transpose_operands(self, refs: Sequence[Ref], across: Axis, inner: Axis) -> None:
        """Copy each operand that is contiguous the other way into a tile, which the loops then read in order."""
        height, width = self.schedule.blocks[across], self.schedule.blocks[inner]
        loads = [(ref, op) for ref in refs if isinstance(op := self.kernel.body[ref], Load) and not op.args]
        crossing = [
            (ref, op) for ref, op in loads if op.index.is_affine and runs_along(op, across) and inner in op.index.axes
        ]
        self.names.update({axis: f"{axis}_start" for axis in (across, inner)})
        for ref, op in crossing[:MOST_TILES]:
            self.headers.append("transpose.h")
            self.line(f"{SPELLINGS[op.dtype].c_memory} tile{ref}[{height}][{width}] __attribute__((aligned(64)));")
            source = f"&{self.address_of(op.buffer)}[{self.index(op.index)}], {self.size(op.index.coefficient(inner))}"
            self.line(
                f"fz_transpose_{8 * op.dtype.itemsize}(tile{ref}, {width}, {source}, {across}_length, {inner}_length);"
            )
            self.names[ref] = f"(tile{ref}[{across}_step][lane]{' != 0' * (op.dtype == torch.bool)})"
