"""Follow elements through reshapes and transposes, so that differently laid out values can be compared and combined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Node, Value
from fuser.graph.primitives.elementwise import ELEMENTWISE
from fuser.graph.primitives.movement import MOVEMENT, Point
from fuser.symbolic import index as indexing
from fuser.symbolic.index import Axis, Index, extent_of, unflattened_axes
from fuser.symbolic.route import Route
from fuser.symbolic.sizes import Shape


class Placed(NamedTuple):
    """A value, with the position in each of its dimensions as an index over some shared axes."""

    value: Value
    at: Point


def is_pointwise(node: Node) -> bool:
    return node.op in ELEMENTWISE or node.op in ("cast", "narrow")


def keeps_elements(node: Node) -> bool:
    """Whether each element of its operand goes to exactly one place."""
    return node.op in ("reshape", "permute") or (node.op == "broadcast" and set(node.attrs["steps"]) <= {1})


def axes_of(at: Iterable[Index]) -> list[Axis]:
    """Outermost first."""
    return [axis for index in at for axis in unflattened_axes(index)]


def settled(at: Point, route: Route) -> Point | None:
    """`at` with no divisions, for which `route` may split axes. None if there is no such way."""
    route.remove_divisions(at)
    at = tuple(map(route, at))
    return at if all(index.is_affine for index in at) else None


def in_result(node: Node, at: Point, route: Route) -> Point | None:
    """Where an operand's element `at` is in the result of a node that is pointwise or keeps elements."""
    if node.op == "reshape":
        return settled(indexing.reshape(at, node.inputs[0].shape, node.output.shape, route.facts), route)
    return tuple(at[axis] for axis in node.attrs["axes"]) if node.op == "permute" else at


def in_operand(node: Node, at: Point, route: Route) -> Point:
    """Where the result's element `at` comes from, for a node that is pointwise or a movement. It may have divisions."""
    if node.op not in MOVEMENT:
        return at
    return MOVEMENT[node.op](at, node.attrs, node.output.shape, node.inputs[0].shape, route.facts)


def rearranged(b: Emitter, placed: Placed, to: Point, shape: Shape) -> Value:
    """The value's elements laid out as `to` says. They are repeated along any axis that the value lacks."""
    have, wanted = axes_of(placed.at), axes_of(to)
    x = b.relabel(placed.value, [extent_of(unflattened_axes(index)) for index in placed.at])
    if [axis for axis in wanted if axis in have] != have:
        x = b.reshape(x, [axis.extent for axis in have])
        x = b.permute(x, [have.index(axis) for axis in wanted if axis in have])
    if len(have) < len(wanted):
        x = b.reshape(x, [axis.extent if axis in have else 1 for axis in wanted])
        steps = tuple(int(axis in have) for axis in wanted)
        x = b.pure("broadcast", [x], [axis.extent for axis in wanted], steps=steps)
    return b.relabel(b.reshape(x, [extent_of(unflattened_axes(index)) for index in to]), shape)
