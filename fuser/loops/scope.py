"""Place a kernel's ops in a nest: evaluate them at the positions that the enclosing loops give to its axes."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Self

import torch

from fuser.graph.formulas import to_formula
from fuser.graph.primitives import dtypes
from fuser.kernel import combiners
from fuser.kernel.ir import (
    Apply,
    Assert,
    Below,
    Bitcast,
    Cast,
    Combiner,
    Constant,
    KernelIR,
    Load,
    Part,
    Position,
    Ref,
    Scan,
    Sort,
    Store,
    UserScan,
)
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    INDEX,
    SCALAR,
    Convert,
    Divide,
    Expr,
    Extent,
    HostValue,
    Literal,
    Primitive,
    Tile,
    all_of,
    converted,
    where,
)
from fuser.runtime.errors import CompilerError
from fuser.symbolic import sizes
from fuser.symbolic.index import Atom, Axis, Index, Indirect, Quotient


class LoopScope:
    """What is known at one depth of a nest. An op is evaluated once, and inner scopes see its value.

    So a schedule hoists an op out of a loop by evaluating it in the outer scope first. A target's subclass says how
    memory is touched and how a scan advances.
    """

    def __init__(self, kernel: KernelIR, build: NestBuilder) -> None:
        self.kernel, self.build = kernel, build
        self.known: ChainMap[Hashable, Expr] = ChainMap()  # ops by their refs, atoms, and parts of reductions
        self.masks: dict[Axis, Expr] = {}  # false in the lanes that lie past an axis's end
        self.starts: dict[Axis, Expr] = {}  # the position of each axis in the tile's first lane
        self.carries: dict[Ref, Expr] = {}  # for each scan, the variable that holds its total so far
        self.states: dict[Ref, Mapping[int, Expr]] = {}  # the same for each `UserScan`, by the position of a term

    def inner(self) -> Self:
        scope = copy.copy(self)
        scope.known, scope.masks, scope.starts = self.known.new_child(), dict(self.masks), dict(self.starts)
        return scope

    def for_kernel(self, kernel: KernelIR) -> Self:
        """An inner scope for another kernel over the same axes. It knows their positions, and no values."""
        scope = self.inner()
        scope.kernel, scope.known = (
            kernel,
            ChainMap({key: at for key, at in self.known.items() if isinstance(key, Axis)}),
        )
        return scope

    def bind(self, axis: Axis, position: Expr, mask: Expr | None = None) -> None:
        self.known[axis] = position
        if mask is not None:
            self.masks[axis] = mask

    def mask(self, axes: Iterable[Axis]) -> Expr | None:
        wanted = set(axes)
        return all_of(*(mask for axis, mask in self.masks.items() if axis in wanted))

    def tile(self, axes: Iterable[Axis]) -> Tile:
        return SCALAR.union(*(self.known[axis].tile for axis in axes if axis in self.known))

    def index(self, index: Index) -> Expr:
        total: Expr = Extent(0)
        for atom, weight in index.terms:
            total = total + self._atom(atom) * weight
        return total + index.constant

    def _atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Indirect) and atom not in self.known:
            self.known[atom] = self.build.let("place", Convert(self.known[atom.value], INDEX))
        elif isinstance(atom, Quotient) and atom not in self.known:
            self.known[atom] = self.build.let("quotient", Divide(self.index(atom.numerator), atom.divisor))
        return self.known[atom]

    # Values

    def missing(self, roots: Iterable[Ref]) -> list[Ref]:
        """In order, the ops that `roots` need and that have no value here yet."""
        return self.kernel.needed_for(roots, self.known.__contains__)

    def evaluate(self, roots: Iterable[Ref]) -> None:
        """Give a value to each root, and to all that it needs. Effects are left to `perform`."""
        for ref in self.missing(roots):
            if not isinstance(self.kernel.body[ref], Store | Assert):
                self.define(ref, self._expression(ref))

    def hoist(self, roots: Iterable[Ref], out_of: Iterable[Axis], but: Iterable[Ref] = ()) -> None:
        """Evaluate what `roots` need that does not vary along some axes, other than the ops in `but`."""
        axes, skipped = set(out_of), set(but)
        self.evaluate(r for r in self.missing(roots) if r not in skipped and self.kernel.varies[r].isdisjoint(axes))

    def define(self, ref: Ref, value: Expr) -> None:
        self.known[ref] = self.build.let(f"v{ref}", value)

    def read_back(self, stores: Iterable[Ref]) -> None:
        """Take from memory the values that earlier stores put there, so that they are not computed again."""
        for op in (self.kernel.body[ref] for ref in stores):
            assert isinstance(op, Store)
            self.define(op.args[0], self.load(Load(dtype=op.dtype, index=op.index, buffer=op.buffer)))

    def _expression(self, ref: Ref) -> Expr:
        op = self.kernel.body[ref]
        match op:
            case Apply():
                return Primitive(op.name, tuple(self.known[arg] for arg in op.args), op.rough)
            case Load():
                return self.load(op)
            case Cast() | Bitcast():
                return Convert(self.known[op.args[0]], op.dtype, keeps_bits=isinstance(op, Bitcast))
            case Constant() if sizes.is_symbolic(op.value):
                formula = to_formula(op.value)
                is_converted = op.dtype.is_floating_point and dtypes.of_scalar(op.value) == torch.int64
                return HostValue(("float", formula) if is_converted else formula, op.dtype)
            case Constant():
                return Literal(op.value, op.dtype)
            case Position():
                return converted(self.index(op.index), torch.int64)
            case Below():
                return self.index(op.index) < op.limit
            case Part():
                return converted(self.known[op.args[0], op.position], op.dtype)
            case UserScan() | Sort():
                parts = self.user_scan(ref, op) if isinstance(op, UserScan) else self.sort(op)
                self.known.update(((ref, position), part) for position, part in parts.items())
                return Extent(0)  # Only its parts are used.
            case Scan():
                return self.scan(op, self.carries.get(ref))
        raise CompilerError(f"{self.kernel.name} uses v{ref} before the sweep that reduces it")

    # Scans with the user's function

    def start_user_scans(self, needed: Iterable[Ref], in_tiles: bool = False) -> None:
        """Before the loop along a row. A walk of single elements carries only the terms that its results need."""
        self.states = {}
        for ref in needed:
            if isinstance(op := self.kernel.body[ref], UserScan):
                tile, types = self.tile(self.kernel.varies[ref] - self.kernel.reduced), op.combiner.types
                carried = range(len(types)) if in_tiles else combiners.carried_terms(self.kernel, ref)
                self.states[ref] = {i: self.build.variable("state", Literal(0, types[i]), tile) for i in carried}

    def terms_of(self, op: UserScan) -> list[Expr]:
        return [self.build.let("term", converted(self.known[x], t)) for x, t in zip(op.args, op.combiner.types)]

    def combined(self, combiner: Combiner, earlier: Mapping[int, Expr], later: Sequence[Expr]) -> dict[int, Expr]:
        """The results for those terms that `earlier` has."""
        scope, given = LoopScope(combiner.kernel, self.build), [*map(earlier.get, range(len(later))), *later]
        scope.known.update((ref, x) for ref, x in zip(combiner.parameters, given) if ref is not None and x is not None)
        scope.evaluate(combiner.results[i] for i in earlier)
        return {i: scope.known[combiner.results[i]] for i in earlier}

    def resumed(self, ref: Ref, op: UserScan, terms: Sequence[Expr], start: Expr) -> dict[int, Expr]:
        """`terms`, which start at this position of a row, combined with all before them."""
        is_first, combined = (
            self.build.let("is_first", start.equals(0)),
            self.combined(op.combiner, self.states[ref], terms),
        )
        return {i: self.build.let("running", where(is_first, terms[i], each)) for i, each in combined.items()}

    def user_scan(self, ref: Ref, op: UserScan) -> dict[int, Expr]:
        """The row's elements are reached one at a time, and in order."""
        running = self.resumed(ref, op, self.terms_of(op), self.index(op.index))
        for position, state in self.states[ref].items():
            self.build.assign(state, running[position])
        return running

    # Effects

    def perform(self, effects: Iterable[Ref]) -> None:
        """Checks come before writes."""
        effects = sorted(effects, key=lambda ref: isinstance(self.kernel.body[ref], Store))
        self.evaluate(effects)
        for ref in effects:
            op, axes = self.kernel.body[ref], self.kernel.varies[ref]
            value, inside = self.known[op.args[0]], self.mask(axes)
            if isinstance(op, Assert):
                self.build.ensure(value if inside is None else value | Primitive("not", (inside,)), op.failure)
            elif isinstance(op, Store):
                own_mask = self.known[op.args[1]] if len(op.args) > 1 else None
                self.store(op, value, all_of(inside, own_mask), self.tile(axes))

    # What differs between targets

    def load(self, op: Load) -> Expr:
        raise NotImplementedError

    def store(self, op: Store, value: Expr, mask: Expr | None, tile: Tile) -> None:
        raise NotImplementedError

    def scan(self, op: Scan, carry: Expr | None) -> Expr:
        raise NotImplementedError

    def sort(self, op: Sort) -> dict[int, Expr]:
        raise NotImplementedError
