"""Scatters. A scatter writes each element to the place that some gather, slice or the like would read it from.

That reading is kept as a route: its steps in order, from the place of an element of the source to one of the target.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.runtime.errors import CompilerError
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Shape

Step = tuple[
    str, Shape, Shape, tuple[tuple[str, Any], ...]
]  # the op, its result's shape, its operand's, its attributes


def _steps(read: Value, target: Value) -> Iterator[tuple[Step, tuple[Value, ...]]]:
    """Each with the tensors of indices that it takes. Only those may send two elements to one place."""
    while read is not target:
        node = read.node
        if node is None or node.op in ("window", "concat") or set(node.attrs.get("steps", ())) - {1}:
            raise CompilerError(f"cannot write through {read.op}")
        yield (node.op, read.shape, node.inputs[0].shape, tuple(node.attrs.items())), node.inputs[1:]
        read = node.inputs[0]


def scatter(
    b: Emitter, x: Value, place: Callable[[Value], Value], source: Callable[[Shape], Value], combine: str = ""
) -> Value:
    """`x`, but for the elements that `place` reads from it. `source` gives theirs, for the shape that they make.

    `combine` is "sum", "max" or "min", for a type of 32 or 64 bits. With none, the old elements are replaced.
    """
    slot = Value(x.dtype, ShapeOrData(x.shape), x.device)
    read = place(slot)
    if 0 in read.shape:
        return x
    steps, values = list(_steps(read, slot)), b.relabel(b.cast(source(read.shape), x.dtype), read.shape)
    route, indices = tuple(step for step, _ in steps), [index for _, taken in steps for index in taken]
    inner = values.node
    if inner and inner.op == "scatter" and not combine and not indices and inner.inputs[0] is place(x):
        # A write to a view, which functionalisation has made a write to a copy of the view and then one of that.
        route, combine, (*indices, values) = inner.attrs["route"] + route, inner.attrs["combine"], inner.inputs[1:]
    return b.pure("scatter", [x, *indices, values], x.shape, route=route, combine=combine)
