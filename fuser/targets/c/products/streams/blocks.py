"""What the two directions of streaming share: their unit of work, and the walk over its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR, Load, Ref
from fuser.kernel.tiling import runs_along
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Expr, Extent, Operand, number_of
from fuser.loops.ir import LoopKind, Prefetch
from fuser.symbolic.index import Axis
from fuser.targets.c.products.decoding import VectorScope
from fuser.targets.c.products.spans import BlockScope, Span

MOST_REGISTERS = 32
SPARE_REGISTERS = 8  # for the weights and what they are computed from. The others each serve one row of one stream.


class Weights(NamedTuple):
    """The right operands of one product, as a kernel of their own."""

    kernel: KernelIR
    values: Sequence[Ref]  # as float32, one for each pair of operands
    checks: Sequence[Ref]

    @property
    def roots(self) -> list[Ref]:
        return [*self.values, *self.checks]

    def streamed(self, axis: Axis) -> list[Load]:
        return [op for op in self.kernel.body if isinstance(op, Load) and runs_along(op, axis) and not op.args]


class RowBuffer(NamedTuple):
    """Scratch memory with a line of float32 for each row."""

    buffer: Buffer
    pitch: int

    def read(self, build: NestBuilder, row: Expr, start: Expr, lane: Operand = 0) -> Expr:
        return build.read(self.buffer, row * self.pitch + start + lane)

    def write(self, build: NestBuilder, value: Expr, row: Expr, start: Expr, lane: Operand = 0) -> None:
        build.write(self.buffer, row * self.pitch + start + lane, value)

    def add(self, build: NestBuilder, value: Expr, row: Expr, start: Expr, lane: Operand = 0) -> None:
        self.write(build, self.read(build, row, start, lane) + value, row, start, lane)


@dataclass(frozen=True)
class StreamBlock:
    """The work of one product, on a run of columns and a block of the depth."""

    task: BlockScope
    rows: Span
    columns: Span
    depth: Span
    weights: Weights
    lefts: Sequence[RowBuffer]  # for each pair of operands: the block's terms
    sums: RowBuffer  # the run's columns

    def each_row(self, step: int = 1) -> Iterator[int]:
        """The code for each row is written out. Where their number varies, it lies behind a branch."""
        with ExitStack() as branches:
            for row in range(0, self.rows.most, step):
                if row > 0 and number_of(self.rows.length) is None:
                    branches.enter_context(self.task.build.when(Extent(row) < self.rows.length))
                yield row


@contextmanager
def each_sum(build: NestBuilder, rows: Span, columns: Span) -> Iterator[tuple[Expr, Expr]]:
    with (
        build.loop("row", 0, rows.length) as row,
        build.loop("column", 0, columns.length, 1, LoopKind.VECTOR) as column,
    ):
        yield row, column


def with_positions(scope: VectorScope, other: BlockScope, axes: Sequence[Axis]) -> VectorScope:
    inner = scope.inner()
    for axis in axes:
        inner.bind(axis, other.known[axis])
    return inner


def prefetch(scope: VectorScope, load: Load, ahead: Expr) -> None:
    """`scope` is at a vector, and `ahead` is counted in elements from what its first lane reads."""
    if not (offset := scope.first_offset(load)).tile:
        scope.build.add(Prefetch(load.buffer, offset + ahead))
