"""Routes, which carry one iteration space into another.

A route is found by matching strides. If two patterns touch one buffer at offsets `a` and `b`, then axes with the same
coefficient walk the same elements: they are made one axis, after the longer is split to the extent of the shorter.
Transposes, reshapes, and added or dropped dimensions all come down to that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Atom, Axis, Index, axis_to_split, unflattened_axes
from fuser.symbolic.sizes import Size, exact_quotient


class Route:
    """A substitution for axes, built up by splitting and joining them."""

    def __init__(self, facts: Facts, taken: Iterable[Axis]) -> None:
        self.facts = facts
        self.mapping: dict[Atom, Index] = {}
        self._carried: dict[Index, Index] = {}
        self._parts: dict[Axis, list[Axis]] = {}
        self._next = max((axis.number for axis in taken), default=-1) + 1

    def __call__(self, index: Index) -> Index:
        if (found := self._carried.get(index)) is None:
            found = self._carried[index] = index.replace(self.mapping, self.facts)
        return found

    def axes(self, axes: Iterable[Axis]) -> list[Axis]:
        """The axes that `axes` have been split into or joined with, outer parts first."""
        found: list[Axis] = []
        for axis in axes:
            if (parts := self._parts.get(axis)) is None:
                parts = self._parts[axis] = unflattened_axes(self(Index.of(axis)))
            found += parts
        return found

    def new_axis(self, extent: Size) -> Axis:
        self._next += 1
        return Axis(self._next - 1, extent)

    def send(self, axis: Axis, index: Index) -> None:
        """From now on the route replaces `axis` by `index`."""
        self.mapping = {old: new.replace({axis: index}, self.facts) for old, new in self.mapping.items()}
        self.mapping[axis], self._carried, self._parts = index, {}, {}

    def split(self, axis: Axis, extent: Size) -> tuple[Axis, Axis]:
        outer, inner = self.new_axis(sizes.floordiv(axis.extent, extent)), self.new_axis(extent)
        self.send(axis, Index.of(outer) * extent + Index.of(inner))
        return outer, inner

    def remove_divisions(self, indices: Sequence[Index]) -> None:
        while found := next(filter(None, (axis_to_split(self(index), self.facts) for index in indices)), None):
            self.split(*found)

    def match(self, a: Index, b: Index, ours: Sequence[Axis], theirs: Sequence[Axis]) -> None:
        """Join axes of `ours` in `a` with axes of `theirs` in `b`, for as long as their strides agree."""
        while True:
            left, right = set(self.axes(ours)), set(self.axes(theirs))
            pairs = (
                (x, y)
                for x, stride in self(a).terms
                for y, other in self(b).terms
                if stride == other and isinstance(x, Axis) and isinstance(y, Axis)
                if x in left - right and y in right - left
            )
            for x, y in pairs:
                if x.extent == y.extent:
                    self.send(y, Index.of(x))
                elif exact_quotient(x.extent, y.extent) is not None:
                    self.split(x, y.extent)
                elif exact_quotient(y.extent, x.extent) is not None:
                    self.split(y, x.extent)
                else:
                    continue
                break
            else:
                return
