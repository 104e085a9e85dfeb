"""A kernel: straight-line SSA over named axes. An op is referred to by its position in the body.

Nothing here says how the axes are walked. A value varies along some of them, and a reduction takes some away.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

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
    """Reduces its argument over its own `axes`.

    The kinds of `fuser.kernel.online` have several results, which `Part`s pick out. Given as many arguments as that,
    one of those kinds merges earlier results in place of elements.
    """

    kind: str
    axes: frozenset[Axis]
    before: bool = False  # In a split kernel: over the earlier shares of the row only.


class Rounding(enum.IntEnum):
    """When eager rounds a product's sum to its operands' type. A kernel need not, but a library that it calls does."""

    NEVER = 0
    LATE = 1  # after the rest of the user's op, such as adding a bias
    AT_ONCE = 2


class Groups(NamedTuple):
    """Each point of a grouped product's batch axis has a stretch of its rows, or of its depth, to itself.

    Group `g` runs from `ends[g - 1]`, or 0, to `ends[g]`. Rows that are in no group have sums of zero.
    """

    ends: Buffer
    ragged: str  # "rows" or "depth"
    failure: Failure  # for an end that is before its group's start


@dataclass(frozen=True, kw_only=True)
class Contract(Op):
    """A matrix product's element: the sum over its own `axes` of `a * b`, for each pair `a, b` of its arguments.

    To the rest of the kernel it is like a load, since nothing else loops over those axes.
    """

    axes: frozenset[Axis]
    tf32: bool = False
    rounding: Rounding = Rounding.NEVER
    strip: int = 0  # If not 0, its weight lies in strips of so many columns: see `fuser.passes.strips`.
    is_coded: bool = False  # Its weight is computed from strips: see `fuser.passes.coded_strips`.
    transformed: Buffer | None = None  # Winograd's weights, which a schedule may use. It is those that lie in strips.
    groups: Groups | None = None

    @property
    def pairs(self) -> list[tuple[Ref, Ref]]:
        return list(zip(self.args[::2], self.args[1::2]))


@dataclass(frozen=True, kw_only=True)
class Scan(Op):
    """A running reduction over the axes of its index, in that index's order. A second argument is its first value."""

    kind: str


@dataclass(frozen=True)
class Combiner:
    """The function of a scan's or a recurrence's step, as a kernel with no axes. `kernel/combiners.py` makes one."""

    kernel: KernelIR = field(compare=False)
    types: tuple[torch.dtype, ...]  # of its results
    parameters: tuple[Ref | None, ...]  # its loads, or None for an unused one. A scan's earlier terms come first.
    results: tuple[Ref, ...]
    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class UserScan(Scan):
    """A scan of several terms at once, whose results `Part`s pick out. It starts from the first elements."""

    combiner: Combiner
    kind: str = "user"


@dataclass(frozen=True, kw_only=True)
class Sort(Scan):
    """Its row in order, with NaN as the greatest value. Its `Part`s are the values, and the places that they came from.

    Only the first `count` are defined. The kind "stable" keeps equal values in their order. Any order of those will
    do for "unstable", and for the two kinds of `topk`, "top" and "unordered top".
    """

    descending: bool
    count: Size
    most: int  # A GPU holds a whole row in one tile, and so is promised that none is longer than this.


@dataclass(frozen=True, kw_only=True)
class Part(Op):
    """One component of a reduction or a scan that has several."""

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


class Derivation(enum.Enum):
    """How a kernel was made from another. The value starts the names of the workspaces that it is divided through."""

    NONE = ""
    ALONG_ROWS = "along"  # the first of a crossing kernel's two parts
    ACROSS_ROWS = "across"  # the second
    REGROUPED = "regrouped"
    AROUND_A_LIBRARY = "library"  # the work before or after products that a library does


@dataclass(frozen=True)
class KernelIR:
    """A row is all the points of the `reduced` axes, at one point of the others.

    Most reductions are over a row. Any others cross the rows: see `fuser.kernel.crossing`. The `axes` also include
    those that products sum over: see `fuser.kernel.products`.
    """

    name: str
    axes: tuple[Axis, ...]
    reduced: frozenset[Axis]
    body: tuple[Op, ...]
    facts: Facts
    reach: frozenset[Size]  # no offset or index is larger than the greatest of these
    elements: Mapping[Buffer, Size] = field(compare=False)  # of each buffer
    derivation: Derivation = Derivation.NONE
    is_recurrent: bool = False  # See `fuser.kernel.recurrences`.

    @cached_property
    def varies(self) -> list[frozenset[Axis]]:
        """For each op, the axes that its value depends on."""
        found: list[frozenset[Axis]] = []
        for op in self.body:
            axes = op.index.axes.union(*(found[ref] for ref in op.uses))
            axes = axes.union(self.axes) if isinstance(op, Partial) else axes
            found.append(axes - op.axes if isinstance(op, Reduce | Contract) else axes)
        return found

    @cached_property
    def crossed(self) -> frozenset[Axis]:
        others = (op.axes for op in self.body if isinstance(op, Reduce) and op.axes != self.reduced)
        return next(others, frozenset())

    @cached_property
    def contracts(self) -> dict[Ref, Contract]:
        return {ref: op for ref, op in enumerate(self.body) if isinstance(op, Contract)}

    @cached_property
    def contracted(self) -> frozenset[Axis]:
        return frozenset[Axis]().union(*(op.axes for op in self.contracts.values()))

    @cached_property
    def walked(self) -> frozenset[Axis]:
        """Those along which it reduces or multiplies a product's result. If there are any, it is attention."""
        scores = set[Ref]()
        for ref, op in enumerate(self.body if self.contracts else ()):
            if isinstance(op, Reduce | Contract) and not scores.isdisjoint(op.args):
                return op.axes
            scores.update([ref] if isinstance(op, Contract) or not scores.isdisjoint(op.uses) else [])
        return frozenset()

    def along(self, index: Index) -> frozenset[Axis]:
        """The axes that an index depends on, through indirect values too."""
        return index.axes.union(*(self.varies[atom.value] for atom in index.atoms if isinstance(atom, Indirect)))

    @property
    def accesses(self) -> list[Load | Store]:
        return [op for op in self.body if isinstance(op, Load | Store) and not op.buffer.by_value]

    @property
    def largest_accesses(self) -> list[Load | Store]:
        """Those that vary along every axis."""
        return [op for op in self.accesses if self.along(op.index) == set(self.axes)]

    @property
    def scans(self) -> list[Ref]:
        return [ref for ref, op in enumerate(self.body) if isinstance(op, Scan)]

    @property
    def user_scans(self) -> dict[Ref, UserScan]:
        return {ref: op for ref, op in enumerate(self.body) if isinstance(op, UserScan)}

    @property
    def sorts(self) -> dict[Ref, Sort]:
        return {ref: op for ref, op in enumerate(self.body) if isinstance(op, Sort)}

    @property
    def groups(self) -> Groups | None:
        return next((op.groups for op in self.contracts.values()), None)

    @property
    def is_alone(self) -> bool:
        """Whether it is a grouped or a recurrent product. Its axes are then a batch, rows, columns and a depth."""
        return self.is_recurrent or self.groups is not None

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

    def with_axes(self, axes: Iterable[Axis], move: Callable[[Index], Index]) -> KernelIR:
        """The same work over new axes. `move` turns an index over the old axes into one over the new."""
        images = {axis: move(Index.of(axis)).axes for axis in self.axes}

        def moved(old: frozenset[Axis]) -> frozenset[Axis]:
            # Where a row's start depends on the row, the image of a reduced axis also mentions axes that are not.
            others = (image for axis, image in images.items() if axis not in old)
            return frozenset[Axis]().union(*(images[axis] for axis in old)).difference(*others)

        body = (
            replace(op, axes=moved(op.axes)) if isinstance(op, Reduce | Contract) else replace(op, index=move(op.index))
            for op in self.body
        )
        return replace(self, axes=tuple(axes), reduced=moved(self.reduced), body=tuple(body))

    def __str__(self) -> str:
        """Its name is left out, so that kernels which do the same have the same text."""
        roles = dict.fromkeys(self.reduced, "reduce ") | dict.fromkeys(self.contracted, "contract ")
        loops = (f"{roles.get(axis, '')}{axis} < {show(axis.extent)}" for axis in self.axes)
        return "\n".join([f"kernel({', '.join(loops)}):", *(f"  {self.line(ref)}" for ref in range(len(self.body)))])

    def line(self, ref: Ref) -> str:
        return f"v{ref}: {short_name(self.body[ref].dtype)} = {_describe(self.body[ref])}"


def _listed(axes: Iterable[Axis]) -> str:
    return ", ".join(map(str, sorted(axes, key=lambda axis: axis.number)))


def _describe(op: Op) -> str:
    name, args = type(op).__name__.lower(), [f"v{ref}" for ref in op.args]
    match op:
        case Constant():
            return op.spelled
        case Position():
            return str(op.index)
        case Below():
            return f"{op.index} < {show(op.limit)}"
        case Reduce():
            return f"{op.kind}({', '.join(args)}) over {_listed(op.axes)}"
        case Contract():
            terms = " + ".join(f"v{left} * v{right}" for left, right in op.pairs)
            terms += ", tf32" * op.tf32 + f", {'coded ' * op.is_coded}strips of {op.strip}" * bool(op.strip)
            terms += f", {op.groups.ragged} grouped by {op.groups.ends.name}" if op.groups else ""
            return f"contract({terms}{f' in {op.transformed.name}' if op.transformed else ''}) over {_listed(op.axes)}"
        case Apply():
            name, args = op.name, [*args, "rough"] if op.rough else args
        case Scatter() | Partial():
            args = [f"{op.buffer.name}[{op.index}]", *args, op.kind or "replace"]
        case Load() | Store():
            args = [f"{op.buffer.name}[{op.index}]", *args]
        case UserScan():
            args += [op.combiner.text, str(op.index)]
        case Sort():
            args += [op.kind, "down" if op.descending else "up", f"{show(op.count)} of {op.most}", str(op.index)]
        case Scan():
            args += [op.kind, str(op.index)]
        case Part():
            args.append(str(op.position))
        case Assert():
            args.append(op.failure.exception)
    return f"{name}({', '.join(args)})"
