"""The graph: SSA values and the ops between them.

Fusible ops are pure algebra, and their results have no layout. Memory is explicit, and only these ops touch it:

    store(x)            a new buffer that holds x
    assign(buffer, x)   overwrites a buffer. A pure value that reads the buffer still means its old contents.
                        With a route and indices, it is a scatter done in place.
    view(buffer)        another layout over the same memory
    view(buffer, ...)   the buffer itself, but only after the ops that made the other operands. It orders a buffer's
                        readers after the ops that fill its parts, for example.
    call(buffers...)    an unfused op, or a branch or a loop with its blocks
    attention(buffers...)   one kernel, whose ops are its own: see `fuser.passes.attention`

So merging or simplifying pure ops can never change what aliases what.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch

from fuser.runtime.program.records import NO_HINTS, Hints
from fuser.symbolic.facts import Facts
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Scalar, Shape, Size


class Phase(Enum):
    FORWARD = "forward"
    CHECKPOINTED = "forward, and to be computed again in backward"
    BACKWARD = "backward"


class Origin(NamedTuple):
    """Where a node came from."""

    op: str = ""  # what the user's op is called: "softmax"
    line: str = ""  # "model.py:12: y = x.softmax(-1)"
    floats: tuple[float, ...] = ()  # the op's float arguments, which tracing has made constants
    phase: Phase = Phase.FORWARD
    hints: Hints = NO_HINTS
    reason: str = ""  # for an op that a library could have run: why it is generated


_MAKING_BUFFERS = frozenset(["store", "assign", "view", "call", "attention"])


@dataclass(eq=False, repr=False, slots=True)
class Value:
    dtype: torch.dtype
    sizes: ShapeOrData
    device: torch.device
    strides: Shape | None = None  # None for a pure value, and for a sparse or nested tensor
    base: Value | None = None  # the buffer whose memory this one shares
    node: Node | None = None  # None for inputs and constants
    eager_strides: Shape | None = None  # for a pure value: the layout to prefer if it is stored

    @property
    def shape(self) -> Shape:
        return self.sizes.shape

    @property
    def rank(self) -> int:
        return len(self.sizes.shape)

    @property
    def numel(self) -> Size:
        return self.sizes.numel

    @property
    def op(self) -> str:
        return self.node.op if self.node else "input"

    @property
    def is_buffer(self) -> bool:
        return self.node is None or self.node.op in _MAKING_BUFFERS

    @property
    def memory(self) -> Value:
        """The buffer that owns its memory. Two values may overlap only if this is the same."""
        return self.base.memory if self.base else self

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{self.sizes}>"


@dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    origin: Origin = Origin()  # noqa: RUF009  (immutable)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


@dataclass(frozen=True)
class OperandRef:
    """In a call's arguments: the node's input at this position."""

    position: int


@dataclass(frozen=True)
class Opaque:
    """An input or a call's result that is neither a tensor nor a number, or a constant that is no plain data."""

    name: str


class Stack(Opaque):
    """A built graph's stack, which holds tuples of values."""


@dataclass(frozen=True)
class GraphInput:
    label: str
    value: Value | Scalar | Opaque
    offset: Size = 0  # of a tensor in its storage
    line: str = ""
    declared: Shape | None = None  # its shape before `unify_sizes`, from which the program learns its symbols


@dataclass
class Graph:
    inputs: list[GraphInput] = field(default_factory=list)
    constants: dict[Value | Opaque, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # buffers, scalars and constants
    facts: Facts = field(default_factory=Facts)
    floats: dict[Any, float] = field(default_factory=dict)  # symbols whose values are known
    frozen: dict[Value, bool] = field(default_factory=dict)  # see `freezing.is_frozen`
    # For some views, a pure value with the same elements. It is forgotten once dead nodes are removed.
    viewed: dict[Value, Value] = field(default_factory=dict)
    traced: dict[Any, Any] = field(default_factory=dict)  # for reports: each ATen node's value or scalar, in order


_NESTED = tuple, list, dict


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, _NESTED):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, _NESTED):
                yield from leaves(item)
            else:
                yield item
    else:
        yield tree


def map_leaves(function: Any, tree: Any) -> Any:
    if not isinstance(tree, _NESTED):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    items = [map_leaves(function, item) for item in tree]
    return items if isinstance(tree, list) else tuple(items)
