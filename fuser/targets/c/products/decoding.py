"""Compute a product's operand in registers, a vector at a time. No code here knows any one format of weights.

A value that differs between lanes only through a code of 4 bits, such as `(code - zero) * scale`, has just 16 values
for each scale. So those are computed once, by the user's own ops and with their roundings, and then looked up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import Apply, Assert, Bitcast, Cast, Constant, KernelIR, Load, Ref, Store
from fuser.kernel.ranges import Range, ranges_of
from fuser.kernel.tiling import runs_along
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    Address,
    Convert,
    Divide,
    Expr,
    Extent,
    Lane,
    Literal,
    Lookup,
    Primitive,
    Spread,
    Tile,
    converted,
    number_of,
    where,
)
from fuser.loops.ir import LoopKind
from fuser.loops.scope import LoopScope
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, Index, Indirect, Quotient
from fuser.targets.c.products.spans import BlockScope, Span, each_position, each_run, write_rectangle
from fuser.targets.c.vectors import (
    HALF_LANES,
    IN_REGISTER,
    LANES,
    MOST_LANES,
    REGISTER,
    SMALL_INTEGERS,
    conversion_form,
    primitive_form,
)

ENTRIES = 16  # of a table that a `Lookup` reads
LEAST_SAVED, COSTLY = 2, 6  # ops that a lookup must replace, where it is one instruction and where it is several
SHORT_GROUPS = 2, 4, 8
MOST_UNROLLED = 2 * MOST_LANES  # A run of a group's length is too short for a loop.


class Tabulated(NamedTuple):
    """Along some axis, `value` varies only through `code`, which lies in `codes`."""

    value: Ref
    code: Ref
    codes: Range
    is_costly: bool  # Looking it up pays even where that takes several instructions.


def tabulated(kernel: KernelIR, roots: Sequence[Ref], axis: Axis) -> list[Tabulated]:
    """The last float32 values that `roots` need which are best looked up."""
    ranges, found = ranges_of(kernel.body), list[Tabulated]()

    def is_safe_for_any_code(ref: Ref) -> bool:
        """A gather with no check may count on the codes that occur."""
        places = (atom for atom in kernel.body[ref].index.atoms if isinstance(atom, Indirect))
        return all(
            (known := ranges[place.value]) and known.low >= 0 and kernel.facts.less(known.high, place.extent)
            for place in places
        )

    def table_for(value: Ref) -> Tabulated | None:
        for code in kernel.needed_for([value]):
            codes = ranges[code]
            if codes and codes.high - codes.low < ENTRIES and kernel.body[code].dtype in SMALL_INTEGERS:
                between = [ref for ref in kernel.needed_for([value], code.__eq__) if axis in kernel.varies[ref]]
                is_through_code = not any(axis in kernel.body[ref].index.axes for ref in between)
                if is_through_code and len(between) >= LEAST_SAVED and all(map(is_safe_for_any_code, between)):
                    reads = any(isinstance(kernel.body[ref], Load) for ref in between)
                    return Tabulated(value, code, codes, reads or len(between) >= COSTLY)
        return None

    def is_found(ref: Ref) -> bool:
        return any(ref == each.value for each in found)

    for ref in reversed(kernel.needed_for(roots)):
        if kernel.body[ref].dtype == torch.float32 and ref in kernel.needed_for(roots, is_found):
            found += filter(None, [table_for(ref)])
    return found[::-1]


def reads_whole_vectors(kernel: KernelIR, load: Ref, axis: Axis) -> bool:
    op = kernel.body[load]
    return runs_along(op, axis) and axis not in kernel.along(op.index - Index.of(axis))


def gains_from_explicit_vectors(kernel: KernelIR, axis: Axis) -> bool:
    """Whether a pointwise kernel reads a narrow type along `axis`, and all its ops that vary have vector forms."""
    varying = [op for op, axes in zip(kernel.body, kernel.varies) if axis in axes]

    def has_vector_form(op: object) -> bool:
        match op:
            case Load(args=()):
                return runs_along(op, axis) or axis not in op.index.axes
            case Store():
                return runs_along(op, axis)
            case Assert():
                return True
            case Apply():
                return primitive_form(op.name, kernel.body[op.args[-1]].dtype) is not None
            case Cast() | Bitcast():
                return conversion_form(kernel.body[op.args[0]].dtype, op.dtype, isinstance(op, Bitcast)) is not None
        return False

    is_narrow = any(isinstance(op, Load) and op.dtype.itemsize < 4 for op in varying)
    return is_narrow and all(map(has_vector_form, varying))


class VectorScope(BlockScope):
    """One axis may have a position for each lane of `REGISTER`."""

    along: Axis | None = None
    first: Expr  # its position in the first lane
    is_aligned = False  # `first` is a multiple of the number of lanes.

    @staticmethod
    def inside(outer: BlockScope, kernel: KernelIR) -> VectorScope:
        """It knows the positions of `outer`'s axes."""
        scope = VectorScope(kernel, outer.build)
        scope.known = outer.for_kernel(kernel).known
        return scope

    def _offset(self, op: Load | Store) -> Expr:
        """It ends in `+ lane` if the lanes' elements are consecutive."""
        if self.along and runs_along(op, self.along):
            return self.first_offset(op) + Lane(REGISTER)
        return self.index(op.index) - self.origins.get(op.buffer, Extent(0))

    def first_offset(self, op: Load | Store) -> Expr:
        """That of the first lane. The op's index runs along the vector."""
        assert self.along
        return self.index(op.index - Index.of(self.along)) + self.first - self.origins.get(op.buffer, Extent(0))

    def twice(self, load: Ref, half: int) -> Expr:
        """Half 0 or 1 of a load's consecutive elements, in both halves of a vector."""
        op = self.kernel.body[load]
        assert isinstance(op, Load)
        offset = self.first_offset(op) + HALF_LANES * half + Lane(REGISTER) % HALF_LANES
        return self.build.let("twice", self.build.read(op.buffer, offset))

    def load(self, op: Load) -> Expr:
        if op.args:
            return self.build.read(op.buffer, self._offset(op), self.known[op.args[0]])
        for place in (atom for atom, weight in op.index.terms if isinstance(atom, Indirect) and weight == 1):
            code = self.known[place.value]
            is_table = op.dtype == torch.float32 and place.extent == ENTRIES and code.dtype in SMALL_INTEGERS
            if is_table and code.tile and not (start := self.index(op.index - Index.of(place))).tile:
                return Lookup(self.build.address(op.buffer, start), code)
        return self._load_of_groups(op) or self.build.read(op.buffer, self._offset(op))

    def _load_of_groups(self, op: Load) -> Expr | None:
        """If it reads one element for each short group of lanes, such as a scale: those, each spread over its lanes."""
        if not self.along or not self.is_aligned:
            return None
        for length in SHORT_GROUPS:
            group = Quotient(Index.of(self.along), length)
            step = op.index.coefficient(group)
            if step != 0 and self.along not in self.kernel.along(rest := op.index - Index.of(group) * step):
                first = self.build.let("group", self.index(rest) + Divide(self.first, length) * step)
                vector: Expr = Spread(self.build.read(op.buffer, first), IN_REGISTER)
                for lane in range(length, MOST_LANES, length):
                    later = self.build.read(op.buffer, first + sizes.mul(step, lane // length))
                    joined = where(Convert(Lane(REGISTER), torch.int32) < lane, vector, later)
                    vector = self.build.let("groups", where(Extent(lane) < LANES, joined, vector))
                return vector
        return None

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        self.build.write(op.buffer, self._offset(op), value, mask)

    def _expression(self, ref: Ref) -> Expr:
        return LoopScope._expression(self, ref)  # with none of the hints that a vectoriser needs


class _HoistingScope(VectorScope):
    def _expression(self, ref: Ref) -> Expr:
        """A group's scale is often a float16, which a processor converts in one instruction only as a vector."""
        op = self.kernel.body[ref]
        if isinstance(op, Cast) and (half := self.known[op.args[0]]).dtype == torch.float16 and not half.tile:
            return Convert(Spread(half, IN_REGISTER), op.dtype)
        return super()._expression(ref)


class Decoder:
    """Evaluates `roots` along a span's last axis. `scope` places all other axes, so what is shared is evaluated now."""

    def __init__(
        self, scope: VectorScope, roots: Sequence[Ref], span: Span, tables: Sequence[Tabulated], scratch: ExitStack
    ) -> None:
        self.roots, self.axis, self.scalars = roots, span.axes[-1], scope
        self.vectors = _HoistingScope(scope.kernel, scope.build)
        self.vectors.known, self.vectors.origins = scope.known.new_child(), scope.origins
        self.vectors.is_aligned = len(span.axes) == 1 and sizes.exact_quotient(span.unit, MOST_LANES) is not None
        self.vectors.hoist(roots, out_of=[self.axis])
        self.tables = {each: self._fill(each, scratch) for each in tables}

    def _fill(self, tabulated: Tabulated, scratch: ExitStack) -> Address:
        """Entry i is for the code that leaves i when divided by 16."""
        build, (value, code, (low, high), _) = self.vectors.build, tabulated
        table = scratch.enter_context(build.scratch("table", torch.float32, ENTRIES, on_stack=True))
        with build.loop("entry", 0, ENTRIES, LANES, LoopKind.UNROLLED) as first:
            codes = Convert(Lane(REGISTER), torch.int32) + Convert(first, torch.int32)
            if (low, high) != (0, ENTRIES - 1):
                codes = Primitive("and", (codes - low, Literal(ENTRIES - 1, torch.int32))) + low
                codes = Primitive("minimum", (build.let("codes", codes), Literal(high, torch.int32)))
            entries = self.vectors.inner()
            entries.define(code, converted(codes, entries.kernel.body[code].dtype))
            entries.evaluate([value])
            build.write(table, first + Lane(REGISTER), entries.known[value])
        return build.address(table, Extent(0))

    def vector_at(self, first: Expr) -> VectorScope:
        scope = self.vectors.inner()
        scope.along, scope.first = self.axis, first
        scope.bind(self.axis, first + Lane(REGISTER))
        for (value, code, _, is_costly), table in self.tables.items():
            scope.evaluate([code := _unmasked(scope.kernel, code)])
            found: Expr = Lookup(table, scope.known[code])
            if not is_costly:  # The C compiler keeps one of the two.
                scope.evaluate([value])
                found = where(LANES.equals(ENTRIES), found, scope.known[value])
            scope.define(value, found)
        scope.evaluate(self.roots)
        return scope

    def scalar_at(self, position: Expr) -> VectorScope:
        scope = self.scalars.inner()
        scope.bind(self.axis, position)
        scope.evaluate(self.roots)
        return scope


def _unmasked(kernel: KernelIR, code: Ref) -> Ref:
    """A lookup reads only a code's low bits, so `x` serves for `x & 15`."""
    op = kernel.body[code]
    if isinstance(op, Apply) and op.name == "and":
        mask = kernel.body[op.args[1]]
        return op.args[0] if isinstance(mask, Constant) and mask.value == ENTRIES - 1 else code
    return code


def in_whole_vectors(build: NestBuilder, span: Span, length: Expr) -> Expr:
    """How much of one of a span's runs fills vectors."""
    return length if has_no_tail(span) else build.let("in_vectors", length & -MOST_LANES)


def has_no_tail(span: Span) -> bool:
    """Whether each of its runs fills vectors."""
    extent = span.axes[-1].extent
    is_cut_well = any(sizes.exact_quotient(span.unit, each) is not None for each in (MOST_LANES, extent))
    return is_cut_well and sizes.exact_quotient(extent, MOST_LANES) is not None


@contextmanager
def each_vector(build: NestBuilder, start: Expr, length: Expr) -> Iterator[Expr]:
    """Gives the position of each vector's first lane. `length` is a multiple of `MOST_LANES`."""
    is_short = (number_of(length) or MOST_UNROLLED + 1) <= MOST_UNROLLED
    with build.loop("done", 0, length, LANES, LoopKind.UNROLLED if is_short else LoopKind.SERIAL) as done:
        yield build.let("position", start + done)


def walk_run(
    scopes: Sequence[VectorScope], roots: Sequence[Ref], span: Span, start: Expr, length: Expr,
    use: Callable[[Sequence[VectorScope], Expr, Expr], None],
) -> None:  # fmt: skip
    """Evaluate `roots` along one of a span's runs, in all the scopes side by side: in vectors, and the rest one by one.

    `use` is given the scopes that have the values, the first lane's position, and the lanes' numbers.
    """
    build, axis = scopes[0].build, span.axes[-1]
    whole, tables = in_whole_vectors(build, span, length), tabulated(scopes[0].kernel, roots, axis)
    with ExitStack() as scratch:
        decoders = [Decoder(scope, roots, span, tables, scratch) for scope in scopes]
        with each_vector(build, start, whole) as first:
            use([decoder.vector_at(first) for decoder in decoders], first, Lane(REGISTER))
        if not has_no_tail(span):
            with build.loop("leftover", start + whole, start + length) as position:
                use([decoder.scalar_at(position) for decoder in decoders], position, Extent(0))


def stage_rectangle(
    task: BlockScope, kernel: KernelIR, outer: Span, inner: Span, origins: Mapping[Buffer, Expr]
) -> None:
    """As `write_rectangle`, but with explicit vectors where those are faster. It writes only scratch memory."""
    if not inner.axes or not gains_from_explicit_vectors(kernel, inner.axes[-1]):
        write_rectangle(task, kernel, outer, inner, origins)
        return
    scope, effects = VectorScope.inside(task, kernel), kernel.effects
    scope.origins = origins
    with each_position(scope, outer) as (line, _), each_run(line, inner) as (run, start, length):
        walk_run([run], effects, inner, start, length, lambda scopes, *_: scopes[0].perform(effects))
