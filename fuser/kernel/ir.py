"""A kernel: straight-line SSA over named axes. An op is referred to by its position in the body.

Nothing here says how the axes are walked. A value varies along some of them, and a reduction takes some away.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import torch

from fuser.graph.primitives.dtypes import short_name
from fuser.groups.buffer import Buffer
from fuser.runtime.program.records import Failure
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index, Indirect
from fuser.symbolic.sizes import Scalar, Size, show

Ref: TypeAlias = int


@dataclass(frozen=True, kw_only=True)
class Op:
    dtype: torch.dtype
    args: tuple[Ref, ...] = ()
    index: Index = field(default_factory=Index)

    @cached_property
    def uses(self) -> tuple[Ref, ...]:
        return (*self.args, *(atom.value for atom in self.index.atoms if isinstance(atom, Indirect)))


@dataclass(frozen=True, kw_only=True)
class Constant(Op):
    """A number, or an expression that the host computes."""

    value: Scalar = field(compare=False)
    spelled: str  # tells 0.0 from -0.0


@dataclass(frozen=True, kw_only=True)
class Position(Op):
    """The index, as an int64 value."""


@dataclass(frozen=True, kw_only=True)
class Below(Op):
    """Whether the index is less than `limit`."""

    limit: Size


@dataclass(frozen=True, kw_only=True)
class Load(Op):
    """Its argument, if it has one, is a mask: where that is false nothing is read and the result is garbage."""

    buffer: Buffer


@dataclass(frozen=True, kw_only=True)
class Cast(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class Bitcast(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class Apply(Op):
    """An elementwise primitive. Only `select` takes half-precision operands."""

    name: str
    rough: bool = False


@dataclass(frozen=True, kw_only=True)
class Reduce(Op):
    kind: str
    axes: frozenset[Axis]
    before: bool = False  # In a split kernel: over the earlier shares of the row only.


@dataclass(frozen=True, kw_only=True)
class Scan(Op):
    """A running reduction over all the reduced axes, in the order of its index. A second argument starts it off."""

    kind: str


@dataclass(frozen=True, kw_only=True)
class Part(Op):
    """One component of a reduction that has several."""

    position: int


@dataclass(frozen=True, kw_only=True)
class Assert(Op):
    failure: Failure


@dataclass(frozen=True, kw_only=True)
class Store(Op):
    buffer: Buffer


@dataclass(frozen=True, kw_only=True)
class Scatter(Store):
    """Its arguments are a value, a mask, and the value's position in the source, which tells equal writes apart.

    Points that differ along an axis with a term of its own in the index never write to one place. Others may.
    """

    kind: str  # how it combines with what is there; "" replaces that


@dataclass(frozen=True, kw_only=True)
class Partial(Store):
    """Stores its argument combined over the axes that its index lacks, as far as this program or task covers them."""

    kind: str


@dataclass(frozen=True)
class KernelIR:
    """Most reductions are over `reduced`, a row. Any others cross the rows: see `fuser.kernel.crossing`."""

    name: str
    axes: tuple[Axis, ...]
    reduced: frozenset[Axis]
    body: tuple[Op, ...]
    facts: Facts
    reach: frozenset[Size]  # no offset or index is larger than the greatest of these
    elements: Mapping[Buffer, Size] = field(compare=False)  # of each buffer

    @cached_property
    def varies(self) -> list[frozenset[Axis]]:
        """For each op, the axes that its value depends on."""
        found: list[frozenset[Axis]] = []
        for op in self.body:
            axes = op.index.axes.union(*(found[ref] for ref in op.uses))
            axes = axes.union(self.axes) if isinstance(op, Partial) else axes
            found.append(axes - op.axes if isinstance(op, Reduce) else axes)
        return found

    @cached_property
    def crossed(self) -> frozenset[Axis]:
        others = (op.axes for op in self.body if isinstance(op, Reduce) and op.axes != self.reduced)
        return next(others, frozenset())

    def along(self, index: Index) -> frozenset[Axis]:
        """The axes that an index depends on, through indirect values too."""
        return index.axes.union(*(self.varies[atom.value] for atom in index.atoms if isinstance(atom, Indirect)))

    @property
    def accesses(self) -> list[Load | Store]:
        return [op for op in self.body if isinstance(op, Load | Store) and not op.buffer.by_value]

    @property
    def scans(self) -> list[Ref]:
        return [ref for ref, op in enumerate(self.body) if isinstance(op, Scan)]

    @property
    def effects(self) -> list[Ref]:
        return [ref for ref, op in enumerate(self.body) if isinstance(op, Store | Assert)]

    @cached_property
    def overwritten(self) -> frozenset[Buffer]:
        """The buffers that are both read and written."""
        read = {op.buffer for op in self.body if isinstance(op, Load)}
        return frozenset(op.buffer for op in self.body if isinstance(op, Store) and op.buffer in read)

    def needed_for(self, roots: Iterable[Ref], known: Callable[[Ref], bool] = lambda ref: False) -> list[Ref]:
        """In order, the ops that must run to have `roots`, given the `known` ones."""
        needed, pending = set(), list(roots)
        while pending:
            if (ref := pending.pop()) not in needed and not known(ref):
                needed.add(ref)
                pending += self.body[ref].uses
        return sorted(needed)

    def with_axes(self, axes: Iterable[Axis], reduced: Iterable[Axis], move: Callable[[Index], Index]) -> KernelIR:
        reduced = frozenset(reduced)
        crossed = frozenset[Axis]().union(*(move(Index.of(axis)).axes for axis in self.crossed))
        body = (
            replace(op, axes=reduced if op.axes == self.reduced else crossed)
            if isinstance(op, Reduce)
            else replace(op, index=move(op.index))
            for op in self.body
        )
        return replace(self, axes=tuple(axes), reduced=reduced, body=tuple(body))

    def __str__(self) -> str:
        """Its name is left out: this is what it does."""
        loops = (f"{'reduce ' * (axis in self.reduced)}{axis} < {show(axis.extent)}" for axis in self.axes)
        across = f" across {', '.join(str(axis) for axis in self.axes if axis in self.crossed)}"
        ops = (
            f"  v{ref}: {short_name(op.dtype)} = {_describe(op)}"
            + across * (isinstance(op, Reduce) and op.axes != self.reduced)
            for ref, op in enumerate(self.body)
        )
        return "\n".join([f"kernel({', '.join(loops)}):", *ops])


def _describe(op: Op) -> str:
    args = [f"v{ref}" for ref in op.args]
    match op:
        case Constant():
            return op.spelled
        case Position():
            return str(op.index)
        case Below():
            return f"{op.index} < {show(op.limit)}"
        case Load() | Store():
            args.insert(0, f"{op.buffer.name}[{op.index}]")
        case Part():
            args.append(str(op.position))
        case Assert():
            args.append(op.failure.exception)
        case Apply(rough=True):
            args.append("rough")
    name = op.name if isinstance(op, Apply) else op.kind if isinstance(op, Reduce) else type(op).__name__.lower()
    if isinstance(op, Scan | Scatter | Partial):
        args += [op.kind or "replace", *[str(op.index)] * isinstance(op, Scan)]
    return f"{name}({', '.join(args)})"
