"""The iteration space that a FusionOp or a group runs in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sympy

from fuser.graph.ir import Node
from fuser.graph.primitives.movement import Point
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, unflattened_axes
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Scalar


@dataclass(frozen=True)
class Space:
    """`alignment` places each anchor in the loops: a store's result, or a reduction's operand."""

    reduced: frozenset[Axis]
    alignment: Mapping[Any, Point]  # by node, or in a group by value

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """In order of first appearance, outer before inner within a dimension."""
        places = (index for point in self.alignment.values() for index in point)
        return tuple(dict.fromkeys(axis for index in places for axis in unflattened_axes(index)))

    def along(self, route: Route) -> Space:
        alignment = {key: tuple(map(route, point)) for key, point in self.alignment.items()}
        return Space(frozenset(route.axes(self.reduced)), alignment)

    def with_sizes(self, mapping: Mapping[sympy.Expr, Scalar]) -> Space:
        reduced = (Axis(axis.number, sizes.substitute(axis.extent, mapping)) for axis in self.reduced)
        alignment = {key: tuple(index.with_sizes(mapping) for index in point) for key, point in self.alignment.items()}
        return Space(frozenset(axis for axis in reduced if axis.extent != 1), alignment)


class Outlined(NamedTuple):
    """The body of an `attention` op: stores and assignments that a pass has already placed in one space.

    A reduction is placed by its operand, as usual, and a product that is not the scores by the index that it sums over.
    """

    anchors: tuple[Node, ...]
    space: Space

    def __repr__(self) -> str:
        return f"<{len(self.anchors)} writes over {len(self.space.axes)} axes>"
