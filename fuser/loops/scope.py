"""Place a kernel's ops in a nest: evaluate them at the positions that the enclosing loops give to its axes."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Hashable, Iterable
from typing import Self

import torch

from fuser.graph.formulas import to_formula
from fuser.graph.primitives import dtypes
from fuser.kernel.ir import (
    Apply,
    Assert,
    Below,
    Bitcast,
    Cast,
    Constant,
    KernelIR,
    Load,
    Part,
    Position,
    Ref,
    Scan,
    Store,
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
                return self.known[op.args[0], op.position]
            case Scan():
                return self.scan(op, self.carries.get(ref))
        raise CompilerError(f"{self.kernel.name} uses v{ref} before the sweep that reduces it")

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
