"""Take a value apart into the things that it is a product of, looking through casts and movement."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from fuser.graph.ir import Node, Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.movement import Point
from fuser.passes.attention.places import Placed, axes_of, in_operand, settled
from fuser.passes.attention.scores import Scores, Side

MOST_DEPTH = 32


class FactorRole(enum.Enum):
    TIMES = "it multiplies"
    OVER = "it divides"
    NEGATED = "the sign changes; its value means nothing"
    ZERO_IF = "where it is true the product is 0, even if another factor is NaN"


class Factor(NamedTuple):
    role: FactorRole
    placed: Placed


class Factoring:
    """A **row factor** is the same all along `side`, so it can be moved out of a sum along that. Only those divide."""

    def __init__(self, scores: Scores, side: Side) -> None:
        self.scores, self.side = scores, side
        # A second product rounds its weights anyway. A cast to fewer bytes than that is the user's own wish.
        self.fewest_bytes = min((x.operand.dtype.itemsize for x in scores.exits if x.node.op == "contract"), default=4)

    def is_of_the_row(self, placed: Placed) -> bool:
        return placed.value.op == "full" or self.scores.axes(self.side).isdisjoint(axes_of(self.scores.now(placed.at)))

    def identity(self, factor: Factor) -> Hashable:
        """Equal for factors that have the same number at each point."""
        value, at = factor.placed
        if value.node and value.op == "full":
            return factor.role, value.node.attrs["value"]
        return factor.role, value, self.scores.now(at)

    def source(self, placed: Placed, may_round: bool = True) -> Placed:
        """What it is a rearranged or converted copy of. Only with `may_round` does a cast to fewer bits count."""
        while node := placed.value.node:
            if node.op in ("reshape", "permute") or (node.op == "broadcast" and set(node.attrs["steps"]) <= {0, 1}):
                at = settled(in_operand(node, self.scores.now(placed.at), self.scores.route), self.scores.route)
            else:
                is_harmless = may_round and node.outputs[0].dtype.itemsize >= self.fewest_bytes
                at = placed.at if _converts(node, is_harmless) else None
            if at is None:
                break
            placed = Placed(node.inputs[0], at)
        return placed

    def of(self, placed: Placed, depth: int = 0) -> Iterator[Factor]:
        value, at = placed = self.source(placed)
        node = value.node
        if node is None or depth > MOST_DEPTH or self.is_of_the_row(placed) or not value.dtype.is_floating_point:
            yield Factor(FactorRole.TIMES, placed)
        elif node.op == "mul":
            yield from (factor for operand in node.inputs for factor in self.of(Placed(operand, at), depth + 1))
        elif (split := self._row_factor(node, at)) is not None:
            yield split[0]
            yield from self.of(Placed(split[1], at), depth + 1)
        else:
            yield Factor(FactorRole.TIMES, placed)

    def _row_factor(self, node: Node, at: Point) -> tuple[Factor, Value] | None:
        """If the node applies one to some operand: the factor, and that operand."""
        match node.op, node.inputs:
            case "neg", (operand,):
                return Factor(FactorRole.NEGATED, Placed(operand, ())), operand
            case "div", (operand, divisor):
                factor = Factor(FactorRole.OVER, self.source(Placed(divisor, at)))
            case "select", (condition, Value(node=Node(op="full", attrs={"value": 0})), operand):
                factor = Factor(FactorRole.ZERO_IF, self.source(Placed(condition, at)))
            case _:
                return None
        return (factor, operand) if self.is_of_the_row(factor.placed) else None


def _converts(node: Node, may_round: bool) -> bool:
    if node.op != "cast":
        return node.op == "narrow"
    old, new = node.inputs[0].dtype, node.output.dtype
    if not new.is_floating_point or new in dtypes.QUARTERS or old in dtypes.QUARTERS:
        return False
    return may_round if old == torch.bool else old.is_floating_point and (may_round or new.itemsize > old.itemsize)
