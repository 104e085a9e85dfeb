"""OpLoweringGroup: all that it takes to lower one kernel, and nothing that ties it to a graph.

A group is immutable and complete before it goes to a worker. Its values, axes and symbols are numbered in order of
appearance, so identical layers give equal text, and the text's digest is the kernel's name.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import sympy
import torch

from fuser.graph.ir import Node, Value
from fuser.graph.primitives.dtypes import short_name
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.primitives.movement import MOVEMENT
from fuser.groups.buffer import Buffer
from fuser.groups.space import Space
from fuser.runtime.errors import CompilerError
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.index import Atom, Axis, Index
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Scalar, Shape, Size, show

OPS_IN_A_NAME = 5


class GroupOp(NamedTuple):
    op: str
    inputs: tuple[int, ...]
    attrs: Mapping[str, Any]
    result: int


class Argument(NamedTuple):
    value: int
    buffer: Buffer
    strides: Shape


class SymbolSource(NamedTuple):
    """The argument and dimension that supply a symbol. One that is no argument's size is supplied on its own."""

    argument: str
    dimension: int


@dataclass(frozen=True, eq=False)
class OpLoweringGroup:
    label: str  # the user's ops that it covers
    device: torch.device
    arguments: tuple[Argument, ...]
    ops: tuple[GroupOp, ...]
    dtypes: tuple[torch.dtype, ...]
    shapes: Mapping[int, ShapeOrData]
    space: Space
    facts: Facts
    text: str = field(init=False)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shapes", MappingProxyType(dict(self.shapes)))
        object.__setattr__(self, "text", "\n".join(self._lines()))
        object.__setattr__(self, "name", f"fn_{self.label}_{hashlib.sha256(self.text.encode()).hexdigest()[:10]}")

    def shape(self, value: int) -> Shape:
        if value not in self.shapes:
            raise CompilerError(f"group fn_{self.label} has no shape for its value v{value}")
        return self.shapes[value].shape

    @property
    def kind(self) -> Kind:
        return max(KIND_OF[op.op] for op in self.ops)

    @property
    def is_attention(self) -> bool:
        """Whether it reduces or multiplies the result of a product. One that sums a single term is plain arithmetic."""
        placed = {op.op for op in self.ops if op.result in self.space.alignment}
        has_sums = any(op.op == "contract" and self.shape(op.inputs[0])[-1] != 1 for op in self.ops)
        return "contract" in placed or ("reduce" in placed and has_sums)

    @property
    def loop_ranges(self) -> tuple[Size, ...]:
        return tuple(axis.extent for axis in self.space.axes)

    @property
    def reduce_axes(self) -> tuple[int, ...]:
        return tuple(loop for loop, axis in enumerate(self.space.axes) if axis in self.space.reduced)

    @cached_property
    def symbol_sources(self) -> Mapping[sympy.Symbol, SymbolSource | None]:
        sources: dict[sympy.Symbol, SymbolSource | None] = {}
        for each in self.arguments:
            for dimension, size in enumerate(self.shape(each.value)):
                if isinstance(size, sympy.Symbol):
                    sources.setdefault(size, SymbolSource(each.buffer.name, dimension))
        mentions = [
            *(self.shape(value) for value in range(len(self.dtypes))),
            *(each.strides for each in self.arguments),
        ]
        for mention in dict.fromkeys([*mentions, *(tuple(op.attrs.values()) for op in self.ops)]):
            # s9 comes before s10, so that a canonical group lists its symbols in the order of the original's.
            for symbol in sorted(sizes.symbols_of(mention), key=lambda each: (len(show(each)), show(each))):
                sources.setdefault(symbol, None)
        return sources

    def clone(self, mapping: Mapping[sympy.Expr, Scalar], facts: Facts | None = None) -> OpLoweringGroup:
        """A group with its own, substituted, expressions, and so with its own name."""

        def attrs(op: GroupOp) -> dict[str, Any]:
            return dict(zip(op.attrs, sizes.substitute(tuple(op.attrs.values()), mapping)))

        return replace(
            self,
            arguments=tuple(each._replace(strides=sizes.substitute(each.strides, mapping)) for each in self.arguments),
            ops=tuple(op._replace(attrs=attrs(op)) for op in self.ops),
            shapes={value: known.substitute(mapping) for value, known in self.shapes.items()},
            space=self.space.with_sizes(mapping),
            facts=self.facts if facts is None else facts,
        )

    def canonical(self) -> OpLoweringGroup:
        """With its symbols renamed s0, s1, ... in the order of `symbol_sources`."""
        names = {
            old: (sizes.symbol if old.is_integer else sizes.float_symbol)(f"s{number}")
            for number, old in enumerate(self.symbol_sources)
        }
        facts = self.facts.renamed(names)
        # Dynamo promises that a size is at least 2. A kernel gains nothing by that, and without it can serve 1 too.
        ranges = frozenset((symbol, (1 if low == 2 else low, high)) for symbol, (low, high) in facts.ranges)
        return self.clone(names, replace(facts, ranges=ranges))

    def _lines(self) -> Iterator[str]:
        def typed(value: int) -> str:
            return f"v{value}: {short_name(self.dtypes[value])}[{', '.join(map(show, self.shape(value)))}]"

        reduce_axes = self.reduce_axes
        loops = zip(self.space.axes, self.loop_ranges)
        yield f"on {self.device}, over " + ", ".join(
            f"{'reduce ' * (i in reduce_axes)}{axis} < {show(n)}" for i, (axis, n) in enumerate(loops)
        )
        for symbol in (each for each in self.symbol_sources if each.is_integer):
            (low, high), divisor = self.facts.interval(symbol), self.facts.divisor_of(symbol)
            yield f"{low} <= {show(symbol)} <= {high}" + f", a multiple of {divisor}" * (divisor > 1)
        for value, buffer, strides in self.arguments:
            yield f"{buffer.name} is {typed(value)}, " + (
                "by value" if buffer.by_value else f"strides {_spell(strides)}"
            )
        for op in self.ops:
            operands = [*(f"v{value}" for value in op.inputs), *(f"{k}={_spell(v)}" for k, v in op.attrs.items())]
            place = self.space.alignment.get(op.result)
            at = f" at [{', '.join(map(str, place))}]" if place else ""
            yield f"{typed(op.result)} = {op.op}({', '.join(operands)}){at}"


def _spell(value: Any) -> str:
    return f"[{', '.join(map(_spell, value))}]" if isinstance(value, tuple) else show(value)


def covered_nodes(anchors: Sequence[Node]) -> list[Node]:
    """The anchors, each after the pure ops that it takes in."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for value in node.inputs:
            if value.node and not value.is_buffer and value.node not in found:
                visit(value.node)
        found[node] = None

    for anchor in anchors:
        visit(anchor)
    return list(found)


def _label(nodes: Iterable[Node]) -> str:
    working = (node.origin.op for node in nodes if node.op not in (*MOVEMENT, "full", "store") and node.origin.op)
    names = list(dict.fromkeys(re.sub(r"\W", "", name, flags=re.ASCII).strip("_") for name in working))
    return "_".join(names[:OPS_IN_A_NAME]) or "copy"


def make_group(
    anchors: Sequence[Node], space: Space, written: Sequence[Value], facts: Facts
) -> tuple[OpLoweringGroup, list[Value]]:
    """The group of some stores and assignments, with the graph's buffer for each of its arguments.

    Its expressions are read from the graph now, so call this after the last change to it. Of the stores' results,
    only those in `written` go to memory.
    """
    nodes = covered_nodes(anchors)
    device = anchors[0].output.device
    made = {node.output for node in nodes}
    read = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
    number = {value: i for i, value in enumerate([*read, *(node.output for node in nodes)])}
    buffers = [Buffer(f"in{i}", value.dtype, by_value=value.device != device) for i, value in enumerate(read)]
    buffers += [Buffer(f"out{i}", value.dtype, fresh=True) for i, value in enumerate(written)]
    values = [*read, *written]

    axes = {old: Axis(i, old.extent) for i, old in enumerate(space.axes)}
    renumbered: dict[Atom, Index] = {old: Index.of(new) for old, new in axes.items()}
    alignment = {
        number[node.output]: tuple(index.replace(renumbered, facts) for index in space.alignment[node])
        for node in nodes
        if node in space.alignment
    }
    group = OpLoweringGroup(
        label=_label(nodes),
        device=device,
        arguments=tuple(Argument(number[v], buffer, v.strides or ()) for v, buffer in zip(values, buffers)),
        ops=tuple(GroupOp(n.op, tuple(number[v] for v in n.inputs), n.attrs, number[n.output]) for n in nodes),
        dtypes=tuple(value.dtype for value in number),
        shapes={i: ShapeOrData(value.shape) if value.is_buffer else value.sizes for value, i in number.items()},
        space=Space(frozenset(axes[axis] for axis in space.reduced), alignment),
        facts=facts,
    )
    return group, values
