"""How a GPU's tiles touch memory and advance a scan."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel.ir import KernelIR, Load, Ref, Scan, Scatter, Sort, Store, UserScan
from fuser.loops.accumulators import Accumulator
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, HostValue, Lane, Literal, Prefix, Tile, all_of, converted, where
from fuser.loops.ir import Combine, Order
from fuser.loops.scope import LoopScope
from fuser.targets.triton.decoding import shortcuts_of


class TileScope(LoopScope):
    def __init__(self, kernel: KernelIR, build: NestBuilder, converts_float8: bool = False) -> None:
        super().__init__(kernel, build)
        self.shortcuts = shortcuts_of(kernel, converts_float8)

    def missing(self, roots: Iterable[Ref]) -> list[Ref]:
        if not self.shortcuts:
            return super().missing(roots)
        needed, pending = set(), list(roots)
        while pending:
            if (ref := pending.pop()) not in needed and ref not in self.known:
                needed.add(ref)
                pending += self.shortcuts.get(ref, self.kernel.body[ref]).uses
        return sorted(needed)

    def _expression(self, ref: Ref) -> Expr:
        if shortcut := self.shortcuts.get(ref):
            return shortcut.expression({used: self.known[used] for used in shortcut.uses})
        return super()._expression(ref)

    def load(self, op: Load) -> Expr:
        if op.buffer.by_value:
            passed = dtypes.wide(op.dtype) if op.dtype.is_floating_point else torch.int64
            return converted(HostValue(("item", op.buffer.name), passed), op.dtype)
        axes = self.kernel.along(op.index).union(*(self.kernel.varies[ref] for ref in op.args))
        mask = all_of(self.mask(axes), *(self.known[ref] for ref in op.args))
        return self.build.read(op.buffer, self.index(op.index), mask)

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        kind = op.kind if isinstance(op, Scatter) else ""
        self.build.write(op.buffer, self.index(op.index), value, mask, tile=tile, kind=kind, atomic=bool(kind))

    def scan(self, op: Scan, carry: Expr | None) -> Expr:
        """In a loop, each tile goes on from the total of those before it."""
        accumulator, over = Accumulator(self.build, op.kind, op.dtype), self.tile(self.kernel.reduced)
        (terms,) = accumulator.padded([self.known[op.args[0]]], self.mask(self.kernel.reduced))
        terms = self.build.let("terms", terms)
        result = self.build.let("running", Prefix(op.kind, terms, over) if over else terms)
        if carry is not None:
            result = self.build.let("running", accumulator.combine(carry, result))
            accumulator.merge([carry], accumulator.fold([terms], over))
        return result

    def user_scan(self, ref: Ref, op: UserScan) -> dict[int, Expr]:
        """In a loop, each tile goes on from the last lane of the one before."""
        build, over = self.build, self.tile(self.kernel.reduced)
        if not over:
            return super().user_scan(ref, op) if ref in self.states else dict(enumerate(self.terms_of(op)))
        terms, types = self.terms_of(op), op.combiner.types
        earlier, later = ([build.local(name, dtype) for dtype in types] for name in ("earlier", "later"))
        with build.apart() as body:
            results = self.combined(op.combiner, dict(enumerate(earlier)), later)
        scanned = [build.local("scanned", dtype, over.union(*(x.tile for x in terms))) for dtype in types]
        build.add(Combine(scanned, terms, over, [*earlier, *later], body, list(results.values())))
        if ref not in self.states:
            return dict(enumerate(scanned))
        _, along_row, _ = self.kernel.axes
        running = self.resumed(ref, op, scanned, self.starts[along_row])
        is_last = all_of(*(Lane(axis).equals(axis.width - 1) for axis in over))
        for position, state in self.states[ref].items():
            nothing = Literal(-0.0 if types[position].is_floating_point else 0, types[position])  # It changes no sum.
            build.assign(state, build.fold("sum", where(is_last, running[position], nothing), over))
        return running

    def sort(self, op: Sort) -> dict[int, Expr]:
        """The tile holds the whole row."""
        (over,), value, mask = self.tile(self.kernel.reduced), self.known[op.args[0]], self.mask(self.kernel.reduced)
        parts = (("ordered", op.dtype), ("places", torch.int32))
        results = [self.build.local(name, dtype, value.tile | {over}) for name, dtype in parts]
        self.build.add(Order(results, value, mask, over, op.descending))
        return dict(enumerate(results))
