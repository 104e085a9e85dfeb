"""The expressions of the loop IR.

An expression is a scalar, or a tile: one value for each lane of some `TileAxis`es. Operands are broadcast, so an
expression's tile axes are those of all its operands. Python's operators build expressions, as in `start + lane < end`.
"""

from __future__ import annotations

import enum
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.groups.buffer import Buffer
from fuser.runtime.program.formula import Formula
from fuser.symbolic.sizes import Size


class IndexType(enum.Enum):
    """The type of positions and offsets. A nest says whether it has 32 bits or 64."""

    INDEX = "index"


INDEX = IndexType.INDEX
ValueType: TypeAlias = torch.dtype | IndexType
Tile: TypeAlias = "frozenset[TileAxis]"
SCALAR: Tile = frozenset()


@dataclass(eq=False)
class TileAxis:
    """One dimension of a tile: `width` lanes that are worked on side by side.

    Two axes may have the same `position` among a tile's dimensions, if no value has both.
    """

    name: str
    width: int
    position: int = 0
    used: Expr | None = None  # If given, only so many lanes are worked on. A target without this uses masks.
    rank: int = 0  # If given, a tile with this axis has so many dimensions, and not as many as the nest's others.


class Expr:
    dtype: ValueType
    tile: Tile = SCALAR

    def __post_init__(self) -> None:
        for operand in self.operands:
            if operand.tile:
                self.tile = self.tile | operand.tile

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def __add__(self, other: Operand) -> Expr:
        return _binary("+", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return _binary("-", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return _binary("*", self, other)

    def __floordiv__(self, other: Operand) -> Expr:
        return _binary("/", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return _binary("%", self, other)

    def __and__(self, other: Operand) -> Expr:
        return _binary("&", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _binary("|", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _binary("<", self, other)

    def equals(self, other: Operand) -> Expr:
        return _binary("==", self, other)


Operand: TypeAlias = "Expr | float | Size"


@dataclass(eq=False)
class Literal(Expr):
    value: float
    dtype: torch.dtype


@dataclass(eq=False)
class Extent(Expr):
    """An index that is known before the launch: a number, or an expression over the kernel's sizes."""

    size: Size
    dtype = INDEX


@dataclass(eq=False)
class HostValue(Expr):
    """Any other scalar that the host computes and passes."""

    formula: Formula
    dtype: ValueType


@dataclass(eq=False)
class MachineConstant(Expr):
    """An index that only the target's compiler knows, such as how many lanes the processor's vectors have."""

    name: str
    dtype = INDEX


@dataclass(eq=False)
class Local(Expr):
    """A name that a statement defines. No two in a nest are spelled alike."""

    name: str
    dtype: ValueType
    tile: Tile = SCALAR


@dataclass(eq=False)
class Lane(Expr):
    """The number of each lane of an axis: 0, 1, 2 and so on."""

    axis: TileAxis
    dtype = INDEX

    def __post_init__(self) -> None:
        self.tile = frozenset([self.axis])


@dataclass(eq=False)
class IndexOp(Expr):
    """Arithmetic on two indices, or logic on two masks. `%` and `/`, which only C has, take no negative operand."""

    symbol: str  # a key of `_INDEX_OPS`
    left: Expr
    right: Expr
    dtype: ValueType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.left, self.right


@dataclass(eq=False)
class Divide(Expr):
    """The quotient of an index that is not negative, by a positive size."""

    numerator: Expr
    divisor: Size
    dtype = INDEX

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.numerator,)


@dataclass(eq=False)
class Primitive(Expr):
    """A row of `ELEMENTWISE`."""

    name: str
    operands: tuple[Expr, ...] = ()
    rough: bool = False  # The cheaper form will do.
    carried: bool = False  # It updates a value that a loop carries, so its latency matters most.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = torch.bool if ELEMENTWISE[self.name].typing is Typing.COMPARE else self.operands[-1].dtype


@dataclass(eq=False)
class Convert(Expr):
    value: Expr
    dtype: ValueType
    keeps_bits: bool = False

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class BitField(Expr):
    """The float `bias_in(dtype) + ((byte ^ flipped) >> shift & mask)`: the bias, with the field as its fraction."""

    byte: Expr  # taken as unsigned
    flipped: int
    shift: int
    mask: int  # less than the bias, and than `256 >> shift`
    dtype: torch.dtype

    @staticmethod
    def bias_in(dtype: torch.dtype) -> int:
        """The power of two whose last bit is worth 1."""
        return round(1 / torch.finfo(dtype).eps)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.byte,)


@dataclass(eq=False)
class Read(Expr):
    """An element of a buffer. Where `mask` is false the result is `other`, or garbage if that is not given."""

    buffer: Buffer
    offset: Expr
    mask: Expr | None = None
    other: Expr | None = None
    clamped: bool = False  # A masked lane reads element 0, in place of nothing.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = self.buffer.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(operand for operand in (self.offset, self.mask, self.other) if operand is not None)


@dataclass(eq=False)
class Address(Expr):
    """Where an element of a buffer lies. Only a `Microkernel` or a `Lookup` takes one."""

    buffer: Buffer
    offset: Expr
    dtype = INDEX

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.offset,)


@dataclass(eq=False)
class Lookup(Expr):
    """One of the 16 elements from `table` on, picked by the low four bits of an integer."""

    table: Address
    code: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype = self.table.buffer.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.table, self.code


@dataclass(eq=False)
class Spread(Expr):
    """A scalar, in every lane of a tile."""

    value: Expr
    over: Tile

    def __post_init__(self) -> None:
        self.dtype, self.tile = self.value.dtype, self.over

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class Prefix(Expr):
    """For each lane, the reduction of `value` up to and including that lane. The axes are neighbours in the tile."""

    kind: str
    value: Expr
    over: Tile

    def __post_init__(self) -> None:
        self.dtype, self.tile = self.value.dtype, self.value.tile | self.over

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class HalfOfTile(Expr):
    """The first or the second half of a tile's lanes along `axis`. They become the lanes of `half`."""

    value: Expr
    axis: TileAxis
    half: TileAxis
    is_second: bool

    def __post_init__(self) -> None:
        self.dtype, self.tile = self.value.dtype, self.value.tile - {self.axis} | {self.half}

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class Expanded(Expr):
    """A tile with more dimensions, of size 1, after its own. `tile` has an axis for each of the value's."""

    value: Expr
    tile: Tile = SCALAR

    def __post_init__(self) -> None:
        self.dtype = self.value.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


class Matrix(NamedTuple):
    """A tile as an operand of `Dot`. The value is broadcast along any of these axes that it lacks.

    It is transposed if its rows come after its columns among the tile's dimensions. Several axes on one side are
    neighbours in the tile, and count as one, with the last fastest.
    """

    value: Expr
    rows: Tile
    columns: Tile

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(axis.width for axis in self.rows), math.prod(axis.width for axis in self.columns)


@dataclass(eq=False)
class Dot(Expr):
    """`addend + left @ right`, summed in at least 32 bits. `rows` and `columns` are the result's two dimensions.

    Operands are matched by width, so the result's axes need not be theirs. For example, attention's scores are
    `Dot(Matrix(q, {query}, {e}), Matrix(k, {e}, {key}), query, score)`, where `e` is the second dimension of both `q`
    and `k`, and `score` is as wide as `key`. Every lane counts: padding along the depth must be zero in both operands.
    """

    left: Matrix
    right: Matrix
    rows: TileAxis
    columns: TileAxis
    addend: Expr | None = None
    tf32: bool = False  # Float32 operands may be cut to 10 bits of fraction.

    def __post_init__(self) -> None:
        assert isinstance(self.left.value.dtype, torch.dtype)
        self.dtype, self.tile = dtypes.working(self.left.value.dtype), frozenset([self.rows, self.columns])

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.left.value, self.right.value, *([] if self.addend is None else [self.addend])


_INDEX_OPS: dict[str, Any] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "%": operator.mod, "&": operator.and_, "|": operator.or_,
    "<": operator.lt, "==": operator.eq, "min": min, "max": max, "/": operator.floordiv,
}  # fmt: skip
_PRIMITIVES = {"+": "add", "-": "sub", "*": "mul", "<": "lt", "==": "eq"}


def index(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else Extent(value)


def number_of(value: Expr) -> int | None:
    """Of an index that is a constant."""
    return value.size if isinstance(value, Extent) and isinstance(value.size, int) else None


def _binary(symbol: str, left: Expr, other: Operand) -> Expr:
    if isinstance(left.dtype, torch.dtype) and left.dtype != torch.bool:
        return Primitive(_PRIMITIVES[symbol], (left, other if isinstance(other, Expr) else Literal(other, left.dtype)))
    right, compares = index(other), symbol in ("<", "==")
    a, b = number_of(left), number_of(right)
    if a is not None and b is not None:
        result = _INDEX_OPS[symbol](a, b)
        return Literal(result, torch.bool) if compares else Extent(result)
    if (b == 0 and symbol in "+-") or (symbol == "*" and (b == 1 or a == 0)):
        return left
    if a == 0 and symbol == "+":
        return right
    return IndexOp(symbol, left, right, torch.bool if compares else left.dtype)


def least(a: Expr, b: Operand) -> Expr:
    return _binary("min", a, b)


def greatest(a: Expr, b: Operand) -> Expr:
    return _binary("max", a, b)


def all_of(*masks: Expr | None) -> Expr | None:
    """None stands for a mask that is always true."""
    result = None
    for mask in masks:
        if mask is not None:
            result = mask if result is None else result & mask
    return result


def negated(mask: Expr) -> Expr:
    return Primitive("not", (mask,))


def where(mask: Expr | None, value: Expr, other: Expr) -> Expr:
    return value if mask is None else Primitive("select", (mask, value, other))


def converted(value: Expr, dtype: ValueType) -> Expr:
    return value if value.dtype == dtype else Convert(value, dtype)
