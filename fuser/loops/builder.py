"""Write a nest, one statement after another. Loops and branches are `with` blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch

from fuser.groups.buffer import Buffer
from fuser.loops.expressions import (
    INDEX,
    SCALAR,
    Address,
    Expr,
    Extent,
    Lane,
    Local,
    Operand,
    Read,
    Tile,
    TileAxis,
    ValueType,
    index,
)
from fuser.loops.ir import Assign, Declare, Ensure, Fold, For, Let, LoopKind, Nest, Scratch, Stage, Stmt, When, Write
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

Key = TypeVar("Key", bound=Hashable)


class NestBuilder:
    def __init__(self, lengths: Mapping[Buffer, Size]) -> None:
        """`lengths` has an entry for each workspace that the nest may touch."""
        self.lengths = dict(lengths)
        self._block: list[Stmt] = []
        self._names: Counter[str] = Counter()
        self._grid: list[Size] = []
        self._reads: dict[Buffer, None] = {}
        self._writes: dict[Buffer, None] = {}
        self._scratch: set[Buffer] = set()
        self._failures: dict[Failure, None] = {}

    def finish(self, label: str, **traits: Any) -> Nest:
        reads, writes = (
            [buffer for buffer in used if buffer not in self._scratch] for used in (self._reads, self._writes)
        )
        workspaces = {buffer: self.lengths[buffer] for buffer in (*reads, *writes) if buffer.workspace}
        return Nest(label, self._block, self._grid, reads, writes, workspaces, list(self._failures), **traits)

    def add(self, statement: Stmt) -> None:
        self._block.append(statement)

    def fresh(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def local(self, name: str, dtype: ValueType, tile: Tile = SCALAR) -> Local:
        return Local(self.fresh(name), dtype, tile)

    # Values

    def let(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Local | Extent):
            return value
        return self.copy(name, value)

    def copy(self, name: str, value: Expr) -> Local:
        """Unlike `let`, this names even a variable anew, and so keeps the value that it has now."""
        local = self.local(name, value.dtype, value.tile)
        self.add(Let(local, value))
        return local

    def variable(self, name: str, initial: Expr, tile: Tile = SCALAR) -> Local:
        local = self.local(name, initial.dtype, tile | initial.tile)
        self.add(Declare(local, initial))
        return local

    def assign(self, variable: Expr, value: Expr) -> None:
        assert isinstance(variable, Local)
        self.add(Assign(variable, value))

    def fold(self, kind: str, value: Expr, over: Tile) -> Expr:
        if not over:
            return self.let(f"{kind}_of", value)
        local = self.local(f"{kind}_of", value.dtype, value.tile - over)
        self.add(Fold(local, kind, value, over))
        return local

    # Memory

    def read(
        self, buffer: Buffer, offset: Expr, mask: Expr | None = None, other: Expr | None = None, clamped: bool = False
    ) -> Expr:
        self._reads[buffer] = None
        return Read(buffer, offset, mask, other, clamped)

    def write(
        self,
        buffer: Buffer,
        offset: Expr,
        value: Expr,
        mask: Expr | None = None,
        *,
        tile: Tile = SCALAR,
        kind: str = "",
        atomic: bool = False,
    ) -> None:
        self._writes[buffer] = None
        if kind:
            self._reads[buffer] = None
        tile = tile | offset.tile | value.tile | (SCALAR if mask is None else mask.tile)
        self.add(Write(buffer, offset, value, mask, tile, kind, atomic))

    def address(self, buffer: Buffer, offset: Expr, is_written: bool = False) -> Address:
        (self._writes if is_written else self._reads)[buffer] = None
        return Address(buffer, offset)

    def stage(self, stage: Stage) -> None:
        self._reads[stage.source] = None
        self.add(stage)

    def ensure(self, condition: Expr, failure: Failure) -> None:
        self._failures[failure] = None
        self.add(Ensure(condition, failure))

    # Blocks

    @contextmanager
    def _inside(self, block: list[Stmt]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextmanager
    def apart(self) -> Iterator[list[Stmt]]:
        """Gives the statements that are written inside, in place of adding them to the nest."""
        with self._inside(block := list[Stmt]()):
            yield block

    @contextmanager
    def scratch(self, name: str, dtype: torch.dtype, length: Size, on_stack: bool) -> Iterator[Buffer]:
        buffer = Buffer(self.fresh(name), dtype)
        self._scratch.add(buffer)
        self.add(statement := Scratch(buffer, length, on_stack))
        with self._inside(statement.body):
            yield buffer

    @contextmanager
    def loop(
        self,
        name: str,
        start: Operand,
        end: Operand,
        step: Operand = 1,
        kind: LoopKind = LoopKind.SERIAL,
        stages: int = 1,
    ) -> Iterator[Local]:
        counter = self.local(name, INDEX)
        self.add(loop := For(kind, counter, index(start), index(end), index(step), stages=stages))
        with self._inside(loop.body):
            yield counter

    def parallel(self, name: str, count: Size) -> AbstractContextManager[Local]:
        self._grid.append(count)
        return self.loop(name, 0, count, kind=LoopKind.PARALLEL)

    @contextmanager
    def each_lane(
        self, axis: TileAxis, start: Operand, end: Operand, kind: LoopKind = LoopKind.VECTOR
    ) -> Iterator[Lane]:
        self.add(loop := For(kind, lane := Lane(axis), index(start), index(end), Extent(1)))
        with self._inside(loop.body):
            yield lane

    @contextmanager
    def each_point(
        self,
        name: str,
        counts: Mapping[Key, tuple[str, Size]],
        kind: LoopKind = LoopKind.SERIAL,
        span: tuple[Expr, Expr] | None = None,
    ) -> Iterator[tuple[Local, dict[Key, Expr]]]:
        """Walk a grid, or only the points whose numbers lie in `span`. Each count comes with a name for its digit.

        It gives a point's number, and its digit for each key.
        """
        total = sizes.product(count for _, count in counts.values())
        counter, (start, end) = self.local(name, INDEX), span or (Extent(0), Extent(total))
        digits = {key: self.local(digit, INDEX) for key, (digit, count) in counts.items() if count != 1}
        self.add(loop := For(kind, counter, start, end, Extent(1), [(digits[key], counts[key][1]) for key in digits]))
        if kind is LoopKind.PARALLEL:
            self._grid.append(total)
        with self._inside(loop.body):
            yield counter, {key: digits.get(key, Extent(0)) for key in counts}

    @contextmanager
    def each_run_of_points(
        self, name: str, counts: Mapping[Key, tuple[str, Size]], most: int
    ) -> Iterator[tuple[dict[Key, Expr], Local]]:
        """Share a grid among workers, each of which takes up to `most` neighbours along the last key at once.

        It gives the first point's digits, and how many points there are.
        """
        total, length = sizes.product(count for _, count in counts.values()), self.local("taken", INDEX)
        digits = {key: self.local(digit, INDEX) for key, (digit, _) in counts.items()}
        spelled = [(digits[key], count) for key, (_, count) in counts.items()]
        loop = For(LoopKind.PARALLEL, self.local(name, INDEX), Extent(0), Extent(total), Extent(1), spelled)
        loop.run = length, most
        self.add(loop)
        self._grid.append(total)
        with self._inside(loop.body):
            yield dict(digits), length

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self.add(branch := When(condition))
        with self._inside(branch.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows `when`."""
        branch = self._block[-1]
        assert isinstance(branch, When)
        with self._inside(branch.otherwise):
            yield
