"""Make a pattern or a group once for all the places in a graph that compute alike, such as its layers.

Two places are alike if their nodes have the same structure: all that `make_group` reads of them, with each value
replaced by its position.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy

from fuser.fusion.fusion_op import BufferAccess, FusionOp, pattern
from fuser.graph.ir import Node, Value
from fuser.groups.group import OpLoweringGroup, make_group
from fuser.groups.space import Space
from fuser.kernel.ir import KernelIR
from fuser.symbolic.facts import Facts


def _exact(attribute: Any) -> Hashable:
    """As keys, 0.0 and -0.0 would be one number, and NaN would not equal itself."""
    return repr(attribute) if type(attribute) is float else attribute


def _structure(nodes: Sequence[Node], spelled: Callable[[Any], Hashable]) -> tuple[Hashable, dict[Value, int]]:
    """With it comes the position of each value that the nodes read or make."""
    positions: dict[Value, int] = {}
    parts: list[Hashable] = []
    for node in nodes:
        parts += node.op, node.origin.op, len(node.inputs)
        for value in (*node.inputs, *node.outputs):
            if value not in positions:
                positions[value] = len(positions)
                parts += value.dtype, value.device, value.sizes.shape, value.sizes.data, value.strides
            parts.append(positions[value])
        for name, attribute in node.attrs.items():
            parts += name, spelled(attribute)
    return tuple(parts), positions


class _Made(NamedTuple):
    unit: FusionOp
    nodes: Sequence[Node]
    positions: dict[Value, int]


class Maker:
    """In each method, `nodes` are the anchors' `covered_nodes`."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._lowered: dict[str, KernelIR] = {}
        self._patterns: dict[Hashable, _Made] = {}
        self._groups: dict[Hashable, tuple[OpLoweringGroup, list[int]]] = {}

    def pattern(self, anchor: Node, nodes: Sequence[Node]) -> FusionOp:
        floats: dict[sympy.Symbol, str] = {}

        def spelled(attribute: Any) -> Hashable:
            """Which floats are passed in has no bearing on what is read, and each step of a loop may have its own."""
            is_a_float = type(attribute) is sympy.Symbol and not attribute.is_integer
            return floats.setdefault(attribute, f"float {len(floats)}") if is_a_float else _exact(attribute)

        key, positions = _structure(nodes, spelled)
        if (first := self._patterns.get(key)) is None:
            unit = pattern(anchor, self.facts, self._lowered)
            self._patterns[key] = _Made(unit, nodes, positions)
            return unit
        unit, values, ours = first.unit, dict(zip(first.positions, positions)), dict(zip(first.nodes, nodes))
        reads, writes, operands = (
            tuple(BufferAccess(values[buffer], offset) for buffer, offset in accesses)
            for accesses in (unit.reads, unit.writes, unit.operands)
        )
        space = Space(unit.space.reduced, {ours[node]: at for node, at in unit.space.alignment.items()})
        return replace(unit, anchors=(anchor,), space=space, reads=reads, writes=writes, operands=operands)

    def group(
        self, anchors: Sequence[Node], nodes: Sequence[Node], space: Space, written: Sequence[Value]
    ) -> tuple[OpLoweringGroup, list[Value]]:
        """As `make_group`."""
        structure, positions = _structure(nodes, _exact)
        places = tuple((positions.get(node.output), at) for node, at in space.alignment.items())
        key = structure, places, space.reduced, tuple(positions[each] for each in written)
        if (first := self._groups.get(key)) is None:
            group, buffers = make_group(anchors, space, written, self.facts)
            self._groups[key] = group, [positions[each] for each in buffers]
            return group, buffers
        values = list(positions)
        return first[0], [values[position] for position in first[1]]
