"""Evaluate attention's ops on tiles, with the few instructions for each score that its speed depends on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import torch

from fuser.graph.formulas import to_formula
from fuser.graph.primitives.elementwise import LOG2_E
from fuser.kernel.ir import Apply, Assert, Below, Cast, Constant, Load, Position, Ref, Store
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import (
    Convert,
    Divide,
    Expr,
    HostValue,
    Lane,
    Literal,
    Primitive,
    Read,
    TileAxis,
    all_of,
    converted,
    where,
)
from fuser.symbolic.index import Index, extent_of
from fuser.symbolic.sizes import Size, exact_quotient
from fuser.targets.triton.attention.forms import Axes, FlashForm, is_a_count, needed_by
from fuser.targets.triton.scope import TileScope

_ON_INTEGERS = {"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "quotient", "fmod", "select"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class ScoreScope(TileScope):
    def __init__(self, form: FlashForm, build: NestBuilder, wide: bool) -> None:
        """`wide` says that indices have 64 bits."""
        super().__init__(form.kernel, build)
        self.form, self.small = form, frozenset() if wide else form.small_integers

    def at(self, axes: Axes, position: Expr, mask: Expr | None = None) -> Self:
        """An inner scope, in which `position` numbers the points of `axes`."""
        scope = self.inner()
        for axis in reversed(axes[1:]):
            quotient = self.build.let("quotient", Divide(position, axis.extent))
            # Triton sees which lanes are contiguous through a remainder, but not through a subtraction.
            digit = position % axis.extent if position.tile else position - quotient * axis.extent
            scope.bind(axis, self.build.let(str(axis), digit), mask)
            position = quotient
        for axis in axes[:1]:
            scope.bind(axis, position, mask)
        return scope

    def along(self, axes: Axes, start: Expr, lanes: TileAxis, is_inside: bool = False) -> Self:
        """An inner scope, in which `axes` lie along `lanes`. `start` is a multiple of their width."""
        extent, position = extent_of(axes), self.build.let(lanes.name, start + Lane(lanes))
        return self.at(axes, position, None if is_inside else self.build.let(f"{lanes.name}_mask", position < extent))

    def tiled(self, axes: Axes, start: Expr, lanes: TileAxis) -> Self:
        """As `along`, for a tile that starts inside the axes."""
        return self.along(axes, start, lanes, exact_quotient(extent_of(axes), lanes.width) is not None)

    def value(self, ref: Ref) -> Expr:
        self.evaluate([ref])
        return self.known[ref]

    def hoist_from_walk(self) -> None:
        """Evaluate what the scores' terms need that is the same for every step."""
        for ref in self.missing(self.form.terms):
            op = self.kernel.body[ref]
            if ref not in self.form.from_products and all(each in self.known for each in (*op.uses, *op.index.axes)):
                self.evaluate([ref])

    def load(self, op: Load) -> Expr:
        """An address that is the same in all lanes is that of the first, which is never padding."""
        read = super().load(op)
        is_scalar = isinstance(read, Read) and not read.offset.tile and not op.args
        return self.build.read(op.buffer, self.index(op.index)) if is_scalar else read

    def operand(self, ref: Ref) -> Expr:
        """Of a product. It is zero in the lanes that lie past the end of any axis."""
        op, inside = self.kernel.body[ref], all_of(*dict.fromkeys(self.masks.values()))
        zero = Literal(0, op.dtype)
        if isinstance(op, Load) and not op.buffer.by_value and not op.args and inside is not None:
            self.evaluate(op.uses)
            return self.build.let("operand", self.build.read(op.buffer, self.index(op.index), inside, zero))
        return self.build.let("operand", where(inside, self.value(ref), zero))

    # Effects

    def once(self, effect: Ref) -> Expr | None:
        """True in just one of the lanes and programs that have the same element of an effect."""
        varies = self.kernel.varies[effect]
        repeated = [axis for axis in (*self.form.rows, *self.kernel.axes) if axis in self.known and axis not in varies]
        return all_of(self.mask(varies), *(self.known[axis].equals(0) for axis in dict.fromkeys(repeated)))

    def do(self, effects: Iterable[Ref], mask: Expr | None) -> None:
        """As `perform`, but only where `mask` is true, and with no element written twice."""
        for ref in sorted(effects, key=lambda ref: isinstance(self.kernel.body[ref], Store)):
            op = self.kernel.body[ref]
            self.evaluate(needed_by(op))
            if isinstance(op, Assert):
                self.build.ensure(self.passes(ref), op.failure)
            elif isinstance(op, Store):
                self.store(op, self.known[op.args[0]], self.writes(ref, mask), self.tile(self.kernel.varies[ref]))

    def passes(self, check: Ref) -> Expr:
        value, inside = self.value(self.kernel.body[check].args[0]), self.mask(self.kernel.varies[check])
        return value if inside is None else value | Primitive("not", (inside,))

    def writes(self, store: Ref, mask: Expr | None) -> Expr | None:
        own = (self.value(ref) for ref in self.kernel.body[store].args[1:2] if not self._is_true(ref))
        return all_of(self.once(store), mask, *own)

    def _is_true(self, ref: Ref) -> bool:
        return isinstance(op := self.kernel.body[ref], Constant) and op.value is True

    # Cheaper arithmetic

    def exponential(self, exponent: Expr) -> Expr:
        """Of a number that is not positive."""
        if self.form.is_rough and exponent.dtype == torch.float32:
            return Primitive("exp2", (self.build.let("exponent", exponent * float(LOG2_E)),), rough=True)
        return Primitive("exp_nonpositive", (self.build.let("exponent", exponent),))

    def _expression(self, ref: Ref) -> Expr:
        op, small = self.kernel.body[ref], self.small
        match op:
            case Position() if is_a_count(op):
                return self._count(op.index)
            case Below() if (weight := op.index.coefficient(walked := self.form.walked[-1])) in (1, -1):
                # With a row's terms on one side and the position on the other, a score takes no addition.
                rest, position = op.index - Index.of(walked) * weight - op.limit, self.known[walked]
                return position < self.index(rest * -1) if weight == 1 else self.index(rest) < position
            case Cast(args=(operand,)) if op.dtype == torch.float32 and (exact := self._before_rounding(operand)):
                return Convert(Convert(exact, torch.bfloat16), op.dtype)  # The printer has one instruction for the two.
            case Cast(args=(operand,)) if operand in small and op.dtype.is_floating_point:
                return Convert(self._narrow(operand), op.dtype)
            case Apply(name="add" | "sub" as name, args=(scaled, bias)) if self._is_biased(scaled, bias):
                addend = self.known[bias] if name == "add" else Primitive("neg", (self.known[bias],))
                return Primitive("fma", (*(self.known[arg] for arg in self.kernel.body[scaled].args), addend))
            case Apply(name=name, args=args) if name in _ON_INTEGERS | _COMPARISONS:
                condition, numbers = (args[:1], args[1:]) if name == "select" else ((), args)
                if small.issuperset(numbers) and (ref in small or name in _COMPARISONS):
                    result = Primitive(name, (*map(self.known.__getitem__, condition), *map(self._narrow, numbers)))
                    return converted(result, op.dtype)
            case Apply(name="exp_nonpositive", args=(exponent,)):
                return self.exponential(self.known[exponent])
            case Apply(name="tanh", args=(operand,)) if self.form.is_rough and ref in self.form.for_each_score:
                return Primitive("tanh", (self.known[operand],), rough=True)
        return super()._expression(ref)

    def _is_biased(self, scaled: Ref, bias: Ref) -> bool:
        """Whether they are scaled scores and a bias for each. Forward and backward agree, and so round alike."""
        form, op = self.form, self.kernel.body[scaled]
        is_scaled = isinstance(op, Apply) and op.name == "mul" and any(arg in self.kernel.contracts for arg in op.args)
        is_for_each = form.varies_along(bias, form.rows) and form.varies_along(bias, form.walk.walked)
        return form.is_rough and is_scaled and is_for_each and op.dtype == torch.float32

    def _before_rounding(self, ref: Ref) -> Expr | None:
        op = self.kernel.body[ref]
        return self.known[op.args[0]] if isinstance(op, Cast) and op.dtype == torch.bfloat16 else None

    def _narrow(self, ref: Ref) -> Expr:
        """Triton cancels this conversion against the one that made the int64."""
        return self.build.let("narrow", Convert(self.known[ref], torch.int32))

    def _count(self, index: Index) -> Expr:
        """The terms along the walk come last, so that the sum of the others can move out of the loop."""
        total = _int64(index.constant)
        for atom, weight in sorted(index.terms, key=lambda term: term[0] in self.form.walked):
            total = total + converted(self.index(Index(((atom, 1),))), torch.int64) * _int64(weight)
        return total


def _int64(size: Size) -> Expr:
    return Literal(size, torch.int64) if isinstance(size, int) else HostValue(to_formula(size), torch.int64)
