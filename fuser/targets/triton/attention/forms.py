"""The forms of an attention kernel that its schedules work on. Each form is made once."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from fuser.graph.primitives import dtypes
from fuser.kernel import tiling
from fuser.kernel.attention.patterns import exponential_of, relative_lookup_of, scaling_of
from fuser.kernel.attention.positions import range_with_positions
from fuser.kernel.attention.skipping import Skipping, skipping_of
from fuser.kernel.attention.walk import Walk, as_walk
from fuser.kernel.ir import Below, Contract, KernelIR, Load, Op, Position, Reduce, Ref, Scatter
from fuser.kernel.ranges import Range
from fuser.symbolic import sizes
from fuser.symbolic.index import Atom, Axis, Index, extent_of, magnitude
from fuser.symbolic.sizes import Size, typical
from fuser.targets.triton.schedules.tileable import NARROW

Axes: TypeAlias = tuple[Axis, ...]  # They share one dimension of a tile, with the last fastest.

LONG = (
    64  # An innermost walked axis shorter than this would leave its tiles part empty, so it is joined with the others.
)
NARROW_WINDOW = 512  # positions


class WalkedOperand(NamedTuple):
    """A product's operand that varies along the walk."""

    ref: Ref
    width: Axes  # the depth of an inner product, or the columns of an outer one
    identity: Hashable  # It is equal for two that have the same elements, as keys do in the queries' gradient.


class FlashForm:
    """The walk's axes, as the dimensions of tiles. A loop around the others takes the `looped` ones."""

    def __init__(self, kernel: KernelIR) -> None:
        self.skipping = skipping = _best_skipping(as_walk(kernel))
        self.walk, self.kernel = walk, kernel = skipping.walk, skipping.walk.kernel
        self.bounds = [ref for ref in (skipping.first, skipping.end) if ref is not None]
        bounding = frozenset[Axis]().union(*(kernel.varies[ref] for ref in self.bounds))
        # With a query's heads side by side, a tile has the fewest different positions, and so skips the most.
        self.rows: Axes = tuple(sorted(walk.rows, key=lambda axis: axis not in bounding)) or (Axis(-1, 1),)
        cut = -1 if self.bounds or typical(walk.walked[-1].extent) >= LONG else 0
        self.looped, self.walked = walk.walked[:cut], walk.walked[cut:]

        self.exponential = exponential_of(walk)
        self.scaling = scaling_of(walk, skipping.inside) if self.is_rough else None
        self.lookup = relative_lookup_of(walk) if len(self.walked) == 1 else None

        self.outer = [each for each in walk.outer if not kernel.varies[each.value].isdisjoint(each.columns)]
        self.of_one_column = [each for each in walk.outer if each not in self.outer]  # They are plain sums.
        self.column_groups = _joined(kernel, [*(each.columns for each in self.outer), *walk.closing_effects])
        self.operands = {each.ref: self._walked(each.pairs[0][1], each.axes) for each in walk.inner}
        self.operands |= {each.ref: self._walked(each.value, self.columns_of(each.columns)) for each in self.outer}
        shared = frozenset[Axis]().union(*(op.index.axes for op in self.shared_by_heads))
        self.batch: Axes = tuple(sorted(walk.batch, key=lambda axis: axis not in shared))  # Its readers are neighbours.

    def _walked(self, ref: Ref, width: Axes) -> WalkedOperand:
        kernel, needed = self.kernel, self.kernel.needed_for([ref])
        same: dict[Atom, Index] = {axis: Index.of(Axis(-2 - n, axis.extent)) for n, axis in enumerate(width)}
        ops = (
            replace(op, args=tuple(map(needed.index, op.args)), index=op.index.replace(same, kernel.facts))
            for op in map(kernel.body.__getitem__, needed)
        )
        return WalkedOperand(ref, width, (*ops, *same.values()))

    def columns_of(self, axes: Iterable[Axis]) -> Axes:
        """The group that has these column axes."""
        return next((group for group in self.column_groups if not set(group).isdisjoint(axes)), ())

    @property
    def widths(self) -> list[Axes]:
        return list(dict.fromkeys([*(each.axes for each in self.walk.inner), *self.column_groups]))

    @property
    def length(self) -> Size:
        return extent_of(self.walked)

    def varies_along(self, ref: Ref | None, axes: Iterable[Axis]) -> bool:
        return ref is not None and not self.kernel.varies[ref].isdisjoint(axes)

    def operand_type(self, product: Ref) -> torch.dtype:
        return self.kernel.body[self.kernel.body[product].args[0]].dtype

    @functools.cached_property
    def terms(self) -> list[Ref]:
        """All that is computed for each score, apart from the products."""
        walk, kernel = self.walk, self.kernel
        reduced = (kernel.body[ref].args[0] for ref in (walk.top, *walk.sums) if ref is not None)
        effects = (each for ref in walk.inner_effects for each in needed_by(kernel.body[ref]))
        return [*reduced, *(each.weight for each in walk.outer), *(each.value for each in self.of_one_column), *effects]

    @functools.cached_property
    def for_each_score(self) -> list[Ref]:
        """The ops that `terms` need, and that vary along the walk."""
        needed = self.kernel.needed_for(self.terms, lambda ref: ref in self.kernel.contracts or ref == self.walk.top)
        return [ref for ref in needed if self.varies_along(ref, self.walk.walked)]

    @functools.cached_property
    def from_products(self) -> frozenset[Ref]:
        """The products and reductions, and all that is computed from them."""
        found = set[Ref]()
        for ref, op in enumerate(self.kernel.body):
            found.update([ref] if isinstance(op, Contract | Reduce) or not found.isdisjoint(op.uses) else [])
        return frozenset(found)

    @functools.cached_property
    def is_rough(self) -> bool:
        """Whether the hardware's approximate functions will do, since eager would round the scores to 16 bits."""
        return all(self.operand_type(each.ref) in dtypes.HALVES for each in self.walk.inner)

    @property
    def restarts(self) -> bool:
        """Whether it learns only after the walk that it should have skipped nothing."""
        return _needs_top(self.skipping)

    @property
    def is_triangle(self) -> bool:
        """Whether the work of a row grows or shrinks steadily with its position, as under a causal mask."""
        return sum(self.varies_along(ref, self.rows) for ref in self.bounds) == 1

    @functools.cached_property
    def shared_by_heads(self) -> list[Load]:
        """The masks and biases in memory that have an element for each score, and that several heads read."""
        ops = (self.kernel.body[ref] for ref in self.for_each_score if self.varies_along(ref, self.rows))
        loads = (op for op in ops if isinstance(op, Load) and op.index.is_affine)
        return [op for op in loads if not op.index.axes.issuperset(self.walk.batch)]

    @property
    def is_narrow_window(self) -> bool:
        """A guess, from the constants of its masks."""
        masks = [self.kernel.body[ref] for ref in self.skipping.inside]
        limits = (abs(typical(op.limit)) if isinstance(op, Below) else NARROW_WINDOW for op in masks)
        return len(self.bounds) == 2 and sum(limits) <= NARROW_WINDOW

    @functools.cached_property
    def small_integers(self) -> frozenset[Ref]:
        """The int64s that fit in 32 bits, where indices do."""
        body, ranges, int32 = self.kernel.body, list[Range | None](), Range(1 - 2**31, 2**31 - 1)
        for op in body:
            ranges.append(range_with_positions(op, ranges, self.kernel.facts, 1 << 61 if is_a_count(op) else NARROW))
        fitting = (ref for ref, each in enumerate(ranges) if each and each.within(int32))
        return frozenset(ref for ref in fitting if body[ref].dtype == torch.int64)

    @functools.cached_property
    def index_numbers(self) -> set[Size]:
        """Bounds on all that an index must hold. The number of scores is not among them, and may be far greater."""
        kernel = self.kernel
        ops = map(_as_computed, kernel.body)
        offsets = (magnitude(op.index, kernel.facts) for op in kernel.accesses)
        extents = (extent_of(axes) for axes in ((*self.walk.batch, *self.rows), self.walked, *self.widths))
        return tiling.index_numbers(replace(kernel, body=tuple(ops))).union(offsets, extents)


def needed_by(effect: Op) -> tuple[Ref, ...]:
    """A scatter that adds has no use for its elements' numbers."""
    return (*effect.args[:2], *effect.uses[len(effect.args) :]) if isinstance(effect, Scatter) else effect.uses


def is_a_count(op: Op) -> bool:
    """Whether it is a position with strides, such as a score's number for dropout. Those are computed in 64 bits."""
    return isinstance(op, Position) and any(weight not in (1, -1) for _, weight in op.index.terms)


def _as_computed(op: Op) -> Op:
    """With the index that a `ScoreScope` needs in the index type."""
    if is_a_count(op):
        return replace(op, index=Index(tuple((atom, 1) for atom, _ in op.index.terms)))
    return replace(op, index=op.index - op.limit) if isinstance(op, Below) else op


def _needs_top(skipping: Skipping) -> bool:
    return skipping.regular is not None and skipping.walk.top in skipping.walk.kernel.needed_for([skipping.regular])


def _best_skipping(walk: Walk) -> Skipping:
    """Only the innermost walked axis can have bounds, so each is tried in that place."""
    tried = []
    for axis in reversed(walk.walked):
        tried.append(skipping_of(replace(walk, walked=(*(each for each in walk.walked if each != axis), axis))))
    found = next((each for each in tried if each.inside), tried[0])
    skips = found.inside or found.hidden is not None
    if not skips or (walk.inner_effects and _needs_top(found)):  # A second walk would do the effects twice.
        return Skipping(walk, None, None, {}, None, None)
    return found


def _joined(kernel: KernelIR, groups: Iterable[Axes]) -> list[Axes]:
    """Groups that have an axis in common become one."""
    found: list[set[Axis]] = []
    for group in filter(None, map(set, groups)):
        found = [*(each for each in found if not each & group), group.union(*(each for each in found if each & group))]
    return [tuple(axis for axis in kernel.axes if axis in group) for group in found]


class FlashForms:
    """Loads are vectors only if their buffers are aligned, and if the sizes that space their rows are divisible."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.plain = kernel, FlashForm(kernel)
        form, walked = self.plain, self.plain.walked[-1]
        innermost = [axes[-1] for axes in (form.rows, form.walked, *form.widths)]
        running = [(op, axis) for op in kernel.accesses for axis in innermost if tiling.runs_along(op, axis)]
        self.buffers = frozenset(op.buffer for op, _ in running)
        self.lanes = tiling.vector_lanes(self.buffers)
        self.widths_to_divide = self._to_divide(axis for _, axis in running if axis not in (form.rows[-1], walked))
        # A length is seldom divisible. It matters only for a mask in memory, or for keys that are stored transposed.
        in_a_tile = {*form.rows, *(axis for axes in form.widths for axis in axes)}
        matrices = (op for op, axis in running if axis == walked and isinstance(op, Load) and op.index.axes & in_a_tile)
        self.lengths_to_divide = self._to_divide(walked for _ in matrices)
        self.dividing = functools.cache(self._dividing)

    def _to_divide(self, axes: Iterable[Axis]) -> tuple[Size, ...]:
        wanted = (size for axis in dict.fromkeys(axes) for size in tiling.sizes_to_divide(self.kernel, axis))
        return tuple(filter(sizes.is_symbolic, dict.fromkeys(wanted)))

    def _dividing(self, multiples: tuple[Size, ...]) -> FlashForm:
        return FlashForm(tiling.assume_multiples(self.kernel, multiples, self.lanes)) if multiples else self.plain
