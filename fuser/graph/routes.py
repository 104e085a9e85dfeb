"""Scatters. A scatter writes each element to the place that some gather, slice or the like would read it from.

For example, `index_copy` is `index_select` run backwards. The read is kept as a route: its steps, in order from an
element of the scatter's source to that element's place in the target.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.runtime.errors import CompilerError
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Shape

# An op, its result's shape, its operand's shape and its attributes.
Step = tuple[str, Shape, Shape, tuple[tuple[str, Any], ...]]


def _steps(read: Value, target: Value) -> Iterator[tuple[Step, tuple[Value, ...]]]:
    """Each step, with the tensors of indices that it takes. Only those may send two elements to one place."""
    while read is not target:
        node = read.node
        if node is None or node.op in ("window", "concat") or set(node.attrs.get("steps", ())) - {1}:
            raise CompilerError(f"cannot write through {read.op}")
        yield (node.op, read.shape, node.inputs[0].shape, tuple(node.attrs.items())), node.inputs[1:]
        read = node.inputs[0]


def _trial_read(b: Emitter, stand_in: Value, place: Callable[[Value], Value]) -> Value:
    """`place(stand_in)`. The nodes that compute its indices stay in the graph, and those that read do not."""
    first = len(b.graph.nodes)
    read = place(stand_in)
    made, reading = b.graph.nodes[first:], {stand_in}
    del b.graph.nodes[first:]
    for node in made:
        if reading.isdisjoint(node.inputs):
            b.graph.nodes.append(node)
        else:
            reading.update(node.outputs)
    return read


def scatter(
    b: Emitter, x: Value, place: Callable[[Value], Value], source: Callable[[Shape], Value], combine: str = ""
) -> Value:
    """`x` with new values for the elements that `place(x)` reads. `source` is given that read's shape, and makes them.

    `combine` is "sum", "max" or "min", for a type of 32 or 64 bits. With none, the old elements are replaced.
    """
    stand_in = Value(x.dtype, ShapeOrData(x.shape), x.device)
    read = _trial_read(b, stand_in, place)
    if 0 in read.shape:
        return x
    steps, values = list(_steps(read, stand_in)), b.relabel(b.cast(source(read.shape), x.dtype), read.shape)
    route, indices = tuple(step for step, _ in steps), [index for _, taken in steps for index in taken]
    inner = values.node
    if inner and inner.op == "scatter" and not combine and not indices and inner.inputs[0] is place(x):
        # Tracing turns `x[0].index_copy_(...)` into a scatter to a copy of `x[0]` and then one to `x`. Join the two.
        route, combine, (*indices, values) = inner.attrs["route"] + route, inner.attrs["combine"], inner.inputs[1:]
    return b.pure("scatter", [x, *indices, values], x.shape, route=route, combine=combine)
