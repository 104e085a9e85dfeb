"""The loop IR: how a kernel is walked. A `Nest` is the code of one launch.

A kernel says what is computed. A schedule turns it into nests, in which every choice has been made: loops, tiles,
masks, accumulators and staging. A printer only spells what it finds.

A statement on tiles acts on all their lanes. A `For` over an axis's lanes runs its body for one lane at a time, and a
name that is defined inside it holds that lane's value alone.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from fuser.groups.buffer import Buffer
from fuser.loops.expressions import Expr, Extent, Lane, Local, Tile, TileAxis
from fuser.runtime.program.records import Failure
from fuser.symbolic.sizes import Size


@dataclass(eq=False)
class Let:
    """Names a value, which never changes."""

    local: Local
    value: Expr


@dataclass(eq=False)
class Declare:
    """Makes a variable, which a loop can carry. With no initial value, it must be assigned before it is used."""

    local: Local
    value: Expr | None


@dataclass(eq=False)
class Assign:
    local: Local
    value: Expr


@dataclass(eq=False)
class Fold:
    """Names the reduction of a tile over some axes. The value is first broadcast along any of them that it lacks."""

    local: Local
    kind: str  # a key of `REDUCTIONS`
    value: Expr
    over: Tile


@dataclass(eq=False)
class Combine:
    """Names the running combinations of some tiles along some axes, which are neighbours in the tile.

    `body` combines two tuples of scalars. It sees only its `parameters`: the earlier tuple, and then the later.
    """

    locals: Sequence[Local]
    values: Sequence[Expr]
    over: Tile
    parameters: Sequence[Local]
    body: list[Stmt]
    results: Sequence[Expr]


@dataclass(eq=False)
class Order:
    """Names a tile sorted along its last axis, and each value's former lane. Lanes where `mask` is false go last."""

    locals: Sequence[Local]
    value: Expr
    mask: Expr | None
    over: TileAxis
    descending: bool


@dataclass(eq=False)
class Write:
    """Stores a value from each lane of `tile` where `mask` is true."""

    buffer: Buffer
    offset: Expr
    value: Expr
    mask: Expr | None
    tile: Tile
    kind: str = ""  # the reduction by which it combines with what is there; "" replaces that
    atomic: bool = False


@dataclass(eq=False)
class Ensure:
    """The launch fails if the condition is false in any lane."""

    condition: Expr
    failure: Failure


@dataclass(eq=False)
class Barrier:
    """The threads that share a tile all finish their earlier reads and writes."""


@dataclass(eq=False)
class Prefetch:
    """A hint. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(eq=False)
class Scratch:
    """Memory that belongs to one worker while `body` runs. On the stack, its length is a constant."""

    buffer: Buffer
    length: Size
    on_stack: bool
    body: list[Stmt] = field(default_factory=list)


@dataclass(eq=False)
class Stage:
    """Copies a block of an operand to scratch memory, transposed.

    For each r below `rows` and c below `columns`, `target[start + r * pitch + c] = source[offset + c * stride + r]`.
    """

    target: Buffer
    pitch: int
    source: Buffer
    offset: Expr
    stride: Expr
    rows: Expr
    columns: Expr
    start: Expr = field(default_factory=lambda: Extent(0))


@dataclass(eq=False)
class Microkernel:
    """Calls a routine of the target's own, on a block of elements of `dtype`."""

    name: str
    dtype: torch.dtype
    arguments: Sequence[Expr]


class LoopKind(enum.Enum):
    SERIAL = "for"
    UNROLLED = "unrolled for"  # It is serial, and the target's compiler can tell that it has at most 8 iterations.
    VECTOR = "vector for"  # Its iterations are independent, and one worker runs them.
    PARALLEL = "parallel for"  # Its iterations are shared among the launch's workers: programs, or threads.


@dataclass(eq=False)
class For:
    """Counts from `start` towards `end`, which is left out.

    `digits` spell the counter as a point of a grid, the last fastest. Each is a name, and how many values it takes.
    With a `run`, the body takes several iterations at once, which differ only in the last digit. That is a name for
    how many it takes, and the most that it can.
    """

    kind: LoopKind
    counter: Local | Lane
    start: Expr
    end: Expr
    step: Expr
    digits: Sequence[tuple[Local, Size]] = ()
    body: list[Stmt] = field(default_factory=list)
    run: tuple[Local, int] | None = None
    stages: int = 1  # So many iterations' reads may be in flight at once. The body writes nothing that it reads.

    @property
    def carried(self) -> list[Local]:
        """The variables from outside that its body assigns."""
        inside = list(walk(self.body))
        own = {statement.local for statement in inside if isinstance(statement, Declare)}
        return list(dict.fromkeys(s.local for s in inside if isinstance(s, Assign) and s.local not in own))


@dataclass(eq=False)
class When:
    condition: Expr
    then: list[Stmt] = field(default_factory=list)
    otherwise: list[Stmt] = field(default_factory=list)


Stmt: TypeAlias = (
    Let | Declare | Assign | Fold | Combine | Order | Write | Ensure | Barrier | Prefetch | Scratch | Stage
    | Microkernel | For | When
)  # fmt: skip


@dataclass(eq=False)
class Nest:
    label: str
    body: list[Stmt]
    grid: Sequence[Size]  # how many iterations each of its parallel loops has, outermost first
    reads: Sequence[Buffer]  # Scratch memory is in neither.
    writes: Sequence[Buffer]
    workspaces: Mapping[Buffer, Size]  # the buffers that pass values between launches, with their lengths
    failures: Sequence[Failure]
    index_bits: int = 64
    rank: int = 1  # how many dimensions its tiles have
    aligned: frozenset[Buffer] = frozenset()  # to 16 bytes
    may_alias: bool = True  # whether two of its buffers may be the same memory
    work: Size = 0  # how many elements it visits, which tells whether threads are worth waking


def blocks_of(statement: Stmt) -> tuple[list[Stmt], ...]:
    if isinstance(statement, When):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For | Scratch) else ()


def walk(block: Sequence[Stmt]) -> Iterator[Stmt]:
    """Every statement, outer before inner."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)


def operands_of(statement: Stmt) -> list[Expr]:
    """The expressions that a statement evaluates itself."""
    if isinstance(statement, Microkernel):
        return list(statement.arguments)
    if isinstance(statement, Combine):
        return list(statement.values)
    return [
        value for name, value in vars(statement).items() if isinstance(value, Expr) and name not in ("local", "counter")
    ]
