"""What primitives check of their data as they run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fuser.graph.ir import Node, Value
from fuser.runtime.program.records import Failure
from fuser.symbolic.sizes import Shape, Size


class ValueCheck(NamedTuple):
    """Every element of `value` must be an index below `size`. If `size` is None, every element must be true."""

    value: Value
    size: Size | None
    failure: Failure


def checks_of(node: Node) -> Iterator[ValueCheck]:
    indices = iter(node.inputs[1:])
    if node.op == "checked":
        yield ValueCheck(_before_broadcasting(node.inputs[1]), None, node.attrs["failure"])
    elif node.op == "gather" and node.attrs["failure"] is not None:
        yield from _of_gather(node.attrs, node.inputs[0].shape, indices)
    for op, _, operand_shape, attrs in node.attrs.get("route", ()):
        if op == "gather":
            yield from _of_gather(dict(attrs), operand_shape, indices)


def _of_gather(attrs: Mapping[str, Any], shape: Shape, indices: Iterator[Value]) -> Iterator[ValueCheck]:
    for axis, size in zip(attrs["axes"], shape):
        if axis is None and (index := next(indices)) and attrs["failure"]:
            yield ValueCheck(_before_broadcasting(index), size, attrs["failure"])


def _before_broadcasting(value: Value) -> Value:
    while value.node and value.op in ("broadcast", "reshape"):
        value = value.node.inputs[0]
    return value
