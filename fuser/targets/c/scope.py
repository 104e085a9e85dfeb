"""How a CPU's loops touch memory and advance a scan."""

from __future__ import annotations

import torch

from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.kernel.ir import Load, Partial, Scan, Scatter, Store
from fuser.kernel.tiling import runs_along
from fuser.loops.expressions import Convert, Expr, Lane, Primitive, Tile, converted
from fuser.loops.scope import LoopScope


class LaneScope(LoopScope):
    def load(self, op: Load) -> Expr:
        offset = self.index(op.index)
        if not op.args:
            return self.build.read(op.buffer, offset)
        mask, innermost = self.known[op.args[0]], self.kernel.axes[-1:]
        if not any(runs_along(op, axis) for axis in innermost):
            # GCC 12 miscompiles conditional loads that interleave, so only contiguous ones are left conditional.
            return self.build.read(op.buffer, offset, mask, clamped=True)
        if innermost[0] not in self.kernel.varies[op.args[0]]:
            # GCC vectorises a conditional load only if the condition seems to differ between lanes.
            (lanes,) = self.tile(innermost)
            mask = Convert(Lane(lanes), torch.int32) < Convert(mask, torch.int32) * (1 << 30)
        return self.build.read(op.buffer, offset, mask)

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
