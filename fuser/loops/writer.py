"""The outline of every schedule, which targets fill in.

A row is all the points of a kernel's reduced axes, at one point of the others. A pointwise kernel has no sweeps.

    parallel for each tile of rows:
        for each sweep:
            walk the row, updating the sweep's reductions and doing its writes
            finish those reductions
        do the closing effects, which happen once for a row

Where rows are too few to keep every worker busy, each row is split into shares, and each sweep is a launch:

    parallel for each tile of rows, and each share:
        combine the partial results that earlier launches left, in the order of their shares
        walk this share
        write its partial results

If the last sweep reduces, one more launch combines its partial results and does the closing effects.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel import sweeps
from fuser.kernel.ir import KernelIR, Partial, Reduce, Ref
from fuser.kernel.sweeps import RowSweep, SplitPhase
from fuser.loops.accumulators import Accumulator, RunningState, accumulator_for
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, all_of, converted
from fuser.loops.ir import Nest
from fuser.loops.scope import LoopScope
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, flatten
from fuser.symbolic.sizes import Size

ScopeT = TypeVar("ScopeT", bound=LoopScope)


def nests_of_sweeps(
    kernel: KernelIR, label: str, shares: Size, writer: Callable[[SplitPhase | None], NestWriter]
) -> list[Nest]:
    """One nest, or one for each phase if rows are split into several shares."""
    if shares == 1:
        return [writer(None).whole(label)]
    return [writer(phase).phase(f"{label}_stage{n}", phase) for n, phase in enumerate(sweeps.phases_of(kernel))]


class NestWriter(ABC, Generic[ScopeT]):
    """Writes one nest: call either `whole` or `phase`, once."""

    def __init__(self, kernel: KernelIR, row_axes: Sequence[Axis], shares: Size) -> None:
        """`row_axes` tell the rows apart."""
        self.kernel, self.row_axes, self.shares = kernel, row_axes, shares
        self.build = NestBuilder(kernel.elements)
        self.share: Expr | None = None  # the number of the share that this worker walks, once `each_row` has set it

    def whole(self, label: str) -> Nest:
        with self.each_row(is_shared=False) as row:
            for sweep in sweeps.sweeps_of(self.kernel):
                self.finish(row, self.walk(row, sweep, ()))
            self.close(row)
        return self.nest(label, visits_rows=True)

    def phase(self, label: str, phase: SplitPhase) -> Nest:
        with self.each_row(is_shared=phase.running is not None) as row:
            if earlier := [ref for sweep in phase.finished for ref in sweep.reductions]:
                self.finish(row, self.combine_shares(row, earlier))
            if phase.running:
                stored = sweeps.worth_reading_back(self.kernel, phase.finished, phase.running)
                self.write_partials(row, self.walk(row, phase.running, stored))
            if phase.closes and sweeps.closing_effects(self.kernel):
                with nullcontext() if self.share is None else self.build.when(self.share.equals(0)):
                    self.close(row.inner())
        return self.nest(label, visits_rows=phase.running is not None)

    # Reductions

    def reduction(self, ref: Ref) -> Reduce | Partial:
        op = self.kernel.body[ref]
        assert isinstance(op, Reduce | Partial)
        return op

    def accumulator(self, ref: Ref) -> Accumulator:
        op = self.reduction(ref)
        return accumulator_for(self.build, op.kind, op.dtype)

    def totaller(self, ref: Ref) -> Accumulator:
        """The accumulator of a whole row's or share's state."""
        op = self.reduction(ref)
        return accumulator_for(self.build, op.kind, self.type_of_total(op))

    def type_of_total(self, op: Reduce | Partial) -> torch.dtype:
        return op.dtype

    def finish(self, row: ScopeT, states: Mapping[Ref, RunningState]) -> None:
        for ref, state in states.items():
            for position, result in enumerate(self.totaller(ref).finish(state)):
                row.known[ref, position] = self.build.let(f"v{ref}", converted(result, self.kernel.body[ref].dtype))
            row.known[ref] = row.known[ref, 0]

    # Partial results. Each part of a reduction's state has a workspace, of shape [shares, rows].

    def _workspaces(self, ref: Ref) -> list[Buffer]:
        totaller, rows = self.totaller(ref), sizes.product(axis.extent for axis in self.row_axes)
        names = (f"partial{ref}{position}" for position in range(len(totaller.empty)))
        buffers = [Buffer(name, totaller.dtype, fresh=True, workspace=True) for name in names]
        self.build.lengths.update(dict.fromkeys(buffers, sizes.mul(self.shares, rows)))
        return buffers

    def _place(self, row: ScopeT, share: Expr) -> Expr:
        return share * sizes.product(axis.extent for axis in self.row_axes) + row.index(flatten(self.row_axes))

    def write_partials(self, row: ScopeT, states: Mapping[Ref, RunningState]) -> None:
        assert self.share is not None
        for ref, state in states.items():
            for buffer, part in zip(self._workspaces(ref), state):
                self.build.write(buffer, self._place(row, self.share), part, row.mask(self.row_axes))

    def read_partials(self, row: ScopeT, ref: Ref, share: Expr, mask: Expr | None = None) -> RunningState:
        """The state that a share left, or the empty one where `mask` is false."""
        place = row.inner()
        for axis in self.row_axes:
            if axis not in self.kernel.varies[ref] and axis in row.starts:  # Its result must then have no such lanes.
                place.known[axis] = row.starts[axis]
                place.masks.pop(axis, None)
        mask = all_of(place.mask(self.row_axes), mask)
        offset, others = self._place(place, share), self.totaller(ref).empty
        return [
            self.build.let("part", self.build.read(buffer, offset, mask, None if mask is None else other))
            for buffer, other in zip(self._workspaces(ref), others)
        ]

    # What a target fills in

    @abstractmethod
    def each_row(self, is_shared: bool) -> AbstractContextManager[ScopeT]:
        """Open the parallel loops, and give the row axes their positions. If `is_shared`, set `self.share` too."""

    @abstractmethod
    def walk(self, row: ScopeT, sweep: RowSweep, stored: Sequence[Ref]) -> dict[Ref, RunningState]:
        """Run a sweep over the row or this worker's share, and return each reduction's state for all of that.

        `stored` are stores of earlier launches, whose values it should read back.
        """

    @abstractmethod
    def combine_shares(self, row: ScopeT, reductions: Sequence[Ref]) -> dict[Ref, RunningState]:
        """Merge what `read_partials` gives for every share."""

    @abstractmethod
    def close(self, row: ScopeT) -> None:
        """Do the closing effects."""

    @abstractmethod
    def nest(self, label: str, visits_rows: bool) -> Nest:
        """What has been written. A nest that visits no rows only combines partial results."""
