"""How a CPU's loops touch memory and advance a scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Apply, Load, Part, Partial, Ref, Scan, Scatter, Store
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Convert, Expr, Lane, MachineConstant, Primitive, Tile, converted
from fuser.loops.scope import LoopScope
from fuser.symbolic.index import Index

UNSEEN_ZERO = MachineConstant("unseen_zero")  # The C compiler cannot tell its value.
LEAST_UNSEEN_STRIDE = 128


class LaneScope(LoopScope):
    sorted_rows: Mapping[Ref, Sequence[Buffer]] = {}  # for each sort, scratch memory for its values and their places

    def _offset_of(self, op: Load) -> Expr:
        """GCC takes neighbouring loads at a stride that is a power of two for one interleaved load, and shuffles all
        the elements between. At a stride of 512, that takes it minutes to compile."""
        for axis in self.kernel.axes[-1:]:
            stride = op.index.coefficient(axis)
            is_far = isinstance(stride, int) and stride >= LEAST_UNSEEN_STRIDE and stride.bit_count() == 1
            if is_far and sum(each.buffer == op.buffer for each in self.kernel.accesses) > 1:
                lane = Index.of(axis)
                return self.index(op.index - lane * stride) + self.index(lane) * (UNSEEN_ZERO + stride)
        return self.index(op.index)

    def load(self, op: Load) -> Expr:
        offset = self._offset_of(op)
        if not op.args:
            return self.build.read(op.buffer, offset)
        mask, innermost = self.known[op.args[0]], self.kernel.axes[-1:]
        if not any(runs_along(op, axis) for axis in innermost):
            # GCC 12 miscompiles conditional loads that interleave, so only contiguous ones are left conditional.
            return self.build.read(op.buffer, offset, mask, clamped=True)
        return self.build.read(op.buffer, offset, self._as_if_varying(op.args[0]))

    def _expression(self, ref: Ref) -> Expr:
        op, innermost = self.kernel.body[ref], self.kernel.axes[-1:]
        if isinstance(op, Part) and (rows := self.sorted_rows.get(op.args[0])):
            return self.build.read(rows[op.position], self.index(self.kernel.body[op.args[0]].index))
        if isinstance(op, Apply) and op.name == "select" and self.kernel.varies[ref].intersection(innermost):
            choices = (self.kernel.body[arg] for arg in op.args[1:])
            # GCC moves a load into the branch that uses it, and so makes it conditional.
            if any(
                isinstance(choice, Load) and not choice.args and runs_along(choice, *innermost) for choice in choices
            ):
                return Primitive("select", (self._as_if_varying(op.args[0]), *(self.known[arg] for arg in op.args[1:])))
        return super()._expression(ref)

    def _as_if_varying(self, condition: Ref) -> Expr:
        """GCC vectorises a conditional load only if the condition seems to differ between lanes."""
        mask, innermost = self.known[condition], self.kernel.axes[-1]
        if innermost in self.kernel.varies[condition] or not self.tile([innermost]):
            return mask
        (lanes,) = self.tile([innermost])
        return Convert(Lane(lanes), torch.int32) < Convert(mask, torch.int32) * (1 << 30)

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        """One task makes all the writes that could collide, so none is atomic."""
        kind = op.kind if isinstance(op, Scatter | Partial) else ""
        self.build.write(op.buffer, self.index(op.index), value, mask, tile=tile, kind=kind)

    def scan(self, op: Scan, carry: Expr | None) -> Expr:
        """The row's elements are reached one at a time, and in order."""
        assert carry is not None
        term = converted(self.known[op.args[0]], carry.dtype)
        self.build.assign(carry, Primitive(REDUCTIONS[op.kind].combine, (term, carry), carried=True))
        return Convert(carry, op.dtype)
