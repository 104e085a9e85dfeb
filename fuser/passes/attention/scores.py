"""Find one attention's scores in a graph, place them all on the same axes, and list the ways in which they are used."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fuser.graph.ir import Node, Phase, Value
from fuser.graph.primitives.movement import Point
from fuser.graph.uses import Users
from fuser.passes.attention.places import Placed, axes_of, in_operand, in_result, is_pointwise, keeps_elements, settled
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Axis, Index
from fuser.symbolic.route import Route


class Side(enum.Enum):
    """Of the first product's result."""

    ROWS = -2
    COLUMNS = -1


class Exit(NamedTuple):
    """A node that takes scores, and whose result is something else."""

    node: Node
    position: int  # of the operand that is scores
    side: Side | None  # that it sums or maximises along, if it does just that

    @property
    def operand(self) -> Value:
        return self.node.inputs[self.position]


class Misplaced(Exception):
    """Some value would be needed at two places at once, as in `scores + scores.mT`, or is not a tile's product."""

    def __init__(self, node: Node) -> None:
        self.node = node


def is_marked(node: Node) -> bool:
    return node.op == "contract" and "scores" in node.attrs


def computed_from(products: Collection[Node], nodes: Iterable[Node]) -> set[Value]:
    """The products' results, and all that `nodes` compute from those element by element.

    Backward's sum of two layers' gradients for a shared bias is left out, since it would join their scores into one.
    """
    first: dict[Value, Node | None] = {}  # for each, a product of forward's that it comes from
    for node in nodes:
        if node in products:
            first[node.output] = None if node.origin.phase is Phase.BACKWARD else node
        elif not first.keys().isdisjoint(node.inputs) and (is_pointwise(node) or keeps_elements(node)):
            sources = [source for operand in node.inputs if (source := first.get(operand))]
            if not (node.op == "add" and node.origin.phase is Phase.BACKWARD and len(set(sources)) > 1):
                first[node.output] = next(iter(sources), None)
    return set(first)


class Scores:
    """All that is connected to the product `first` among `candidates`, which `computed_from` has given."""

    def __init__(self, first: Node, candidates: Collection[Value], users: Users, facts: Facts) -> None:
        axes = [Axis(number, size) for number, size in enumerate(first.output.shape)]
        self.first, self.route = first, Route(facts, axes)
        self._places = {first.output: tuple(map(Index.of, axes))}
        pending = [first.output]
        while pending:
            value = pending.pop()
            assert value.node is not None
            operands = value.node.inputs if value.op != "contract" else ()
            for operand in (operand for operand in operands if operand in candidates):
                at = settled(in_operand(value.node, self.at(value), self.route), self.route)
                pending += self._place(operand, at, value.node)
            for user in users.get(value, ()):
                if user.op != "contract" and user.outputs and user.outputs[0] in candidates:
                    pending += self._place(user.output, in_result(user, self.at(value), self.route), user)
        self.products = [value.node for value in self._places if value.node and value.op == "contract"]
        for product in self.products:
            if {frozenset(axes_of(self.at(product.output)[dim:][:1])) for dim in (-2, -1)} != set(map(self.axes, Side)):
                raise Misplaced(product)
        leaving = (user for value in self._places for user in users.get(value, ()))
        self.exits = [
            self._exit(node)
            for node in dict.fromkeys(leaving)
            if node.op == "contract" or not any(map(self.__contains__, node.outputs))
        ]

    def _place(self, value: Value, at: Point | None, blamed: Node) -> list[Value]:
        """Returns the value if it is new."""
        if at is None or (value in self._places and self.at(value) != at):
            raise Misplaced(blamed)
        is_new, self._places[value] = value not in self._places, at
        return [value] if is_new else []

    def __contains__(self, value: Value) -> bool:
        return value in self._places

    @property
    def values(self) -> Collection[Value]:
        return self._places.keys()

    def at(self, value: Value) -> Point:
        return self.now(self._places[value])

    def now(self, at: Point) -> Point:
        """`at` over the present axes. Following a reshape may have split some since it was found."""
        return tuple(map(self.route, at))

    def placed(self, value: Value) -> Placed:
        return Placed(value, self.at(value))

    def axes(self, side: Side) -> frozenset[Axis]:
        return frozenset(axes_of([self.at(self.first.output)[side.value]]))

    def _exit(self, node: Node) -> Exit:
        positions = [position for position, operand in enumerate(node.inputs) if operand in self]
        found = Exit(node, positions[-1], None)
        is_a_reduction = (
            node.op == "reduce" and node.attrs["kind"] in ("sum", "max") and node.output.dtype.is_floating_point
        )
        if len(positions) > 1 or not (is_a_reduction or node.op == "contract"):
            return found
        taken = frozenset(axes_of([self.at(found.operand)[dim] for dim in dimensions_taken(found)]))
        return found._replace(side=next((side for side in Side if taken and self.axes(side) == taken), None))

    def result_of(self, exit_: Exit, column: Index) -> Placed:
        """For an exit with a side. `column` is the position along the dimension that a product's other operand adds."""
        at, taken = self.at(exit_.operand), dimensions_taken(exit_)
        if exit_.node.op == "reduce":
            return Placed(exit_.node.output, tuple(index for dim, index in enumerate(at) if dim not in taken))
        return Placed(exit_.node.output, tuple(column if dim in taken else index for dim, index in enumerate(at)))


def dimensions_taken(exit_: Exit) -> Sequence[int]:
    """Those of its operand that a reduction or a product takes away."""
    return exit_.node.attrs["axes"] if exit_.node.op == "reduce" else [exit_.operand.rank - 1 - exit_.position]
