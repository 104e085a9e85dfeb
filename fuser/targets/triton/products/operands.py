"""Compute the tiles of a product's operands, for one block of the depth at a time.

An operand's tile is [rows, terms] or [terms, columns]. Its terms may come in groups that share a load, as 32 weights
share a scale. The tile is then [rows or columns, groups, terms of a group], so that a shared element is loaded once.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from fuser.kernel.ir import Load, Op, Ref
from fuser.loops.expressions import Divide, Expanded, Expr, Lane, Literal, Matrix, Read, TileAxis, where
from fuser.symbolic import sizes
from fuser.symbolic.index import extent_of
from fuser.targets.triton.products.forms import ProductForm
from fuser.targets.triton.products.room import DotBlock
from fuser.targets.triton.products.sums import DepthLoop, loads_of
from fuser.targets.triton.scope import TileScope


class OperandScope(TileScope):
    """A load that is itself an operand fills the whole tile, so that Triton can copy it straight to shared memory."""

    lines: TileAxis
    operands: Container[Op] = ()  # those loads
    has_padding: bool = False  # The last block reaches past the end of the depth.

    def load(self, op: Load) -> Expr:
        read = super().load(op)
        if op not in self.operands or not isinstance(read, Read):
            return read
        offset = read.offset if self.lines in read.tile else read.offset + Lane(self.lines) * 0
        return self.build.read(read.buffer, offset, read.mask, Literal(0, op.dtype) if self.has_padding else None)


class OperandSide:
    """The left or the right operands of one loop. Making it writes what does not vary along the depth."""

    def __init__(
        self, form: ProductForm, loop: DepthLoop, block: DotBlock, side: int, lines: TileAxis,
        placed: Callable[[int, TileAxis], OperandScope], own_terms: tuple[Expr, Expr] | None = None,
    ) -> None:  # fmt: skip
        """`placed` makes a scope in which this side's rows or columns lie along the given lanes."""
        self.kernel, self.side, self.refs, self.checks = form.kernel, side, loop.operands(side), loop.checks[side]
        self.axes, self.group, self.depth = form.depths[loop.axes], form.group(loop.axes), extent_of(loop.axes)
        self.own_terms = own_terms
        self.is_whole = not own_terms and sizes.exact_quotient(self.depth, block.terms) is not None
        self.shared = [ref for ref in loads_of(self.kernel, self.refs) if self.axes[-1] not in self.kernel.varies[ref]]
        self.lines, self.terms = lines, [TileAxis("term", block.terms, 1 - side)]
        if self.shared:
            # A shared load gets a tile of its own, with two dimensions. Triton pipelines no other form of it.
            own_lines, self.groups = (
                TileAxis(lines.name, lines.width, 0),
                TileAxis("group", block.terms // self.group, 1),
            )
            self.of_groups = placed(side, own_lines)
            self.lines = TileAxis(lines.name, lines.width, 0, rank=3)
            self.terms = [TileAxis("group", self.groups.width, 1, rank=3), TileAxis("term", self.group, 2, rank=3)]
        self.scope = placed(side, self.lines)
        masked = [ref for ref in self.refs if self.axes[0] in self.kernel.varies[ref] and ref not in self.shared]
        self.scope.operands = [op for ref in masked if isinstance(op := self.kernel.body[ref], Load)]
        self.scope.lines, self.scope.has_padding = self.lines, not self.is_whole
        self.scope.hoist([*self.refs, *self.checks], out_of=self.axes)

    def operands(self, first: Expr) -> dict[Ref, Matrix]:
        """For the block that starts at the term or group `first`. They are zero past the end of the depth."""
        scope, found = self.scope.inner(), {}
        inside = self._place_in_groups(scope, first) if self.shared else self._place_terms(scope, first)
        scope.perform(self.checks)
        scope.evaluate(self.refs)
        for ref in self.refs:
            op, value = self.kernel.body[ref], scope.known[ref]
            if op not in scope.operands:
                value = scope.build.let("operand", where(inside, value, Literal(0, op.dtype)))
            lines, terms = frozenset([self.lines]), frozenset(self.terms)
            found[ref] = Matrix(value, terms, lines) if self.side else Matrix(value, lines, terms)
        return found

    # Each of these returns the mask of the terms that exist.

    def _place_terms(self, scope: TileScope, first: Expr) -> Expr | None:
        let = scope.build.let
        term = let("term", first * self.group + Lane(self.terms[0]))
        if self.own_terms:
            mask: Expr | None = let("term_mask", (self.own_terms[0] - 1 < term) & (term < self.own_terms[1]))
        else:
            mask = None if self.is_whole else let("term_mask", term < self.depth)
        if self.group == 1:
            scope.bind(self.axes[0], term, mask)
        else:
            scope.bind(self.axes[0], let("group", Divide(term, self.group)), mask)
            scope.bind(self.axes[1], let("term", term % self.group))
        return mask

    def _place_groups(self, scope: TileScope, first: Expr, lanes: TileAxis) -> Expr | None:
        group = scope.build.let("group", first + Lane(lanes))
        mask = None if self.is_whole else scope.build.let("group_mask", group < self.axes[0].extent)
        scope.bind(self.axes[0], group, mask)
        return mask

    def _place_in_groups(self, scope: TileScope, first: Expr) -> Expr | None:
        of_groups, expanded = self.of_groups.inner(), (self.lines, self.terms[0])
        self._place_groups(of_groups, first, self.groups)
        of_groups.evaluate(self.shared)
        for ref in self.shared:
            value = of_groups.known[ref]
            scope.define(ref, Expanded(value, frozenset(expanded[axis.position] for axis in value.tile)))
        scope.bind(self.axes[1], scope.build.let("term", Lane(self.terms[1])))
        return self._place_groups(scope, first, self.terms[0])
