"""Make the cost of adding into a table follow the rows that are touched, and not the size of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fuser.graph.calls import add_empty, is_contained
from fuser.graph.ir import Graph, Node, Value
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.graph.uses import Users, users_of
from fuser.passes.prices import Prices
from fuser.passes.rewriting import Examples, Rewriter, likely
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Shape

_CASTS = ("cast", "narrow")


def add_into_scatters(graph: Graph) -> None:
    """Turn `product + scatter_add(zeros, rows)` into `scatter_add(product, rows)`, which needs no table of zeros.

    That is the gradient of an embedding table that is also the last layer's weight.
    """
    users, b = users_of(graph), Rewriter(graph)
    for node in graph.nodes:
        if node.op == "add" and (found := _embedding_gradient_and_product(node, users)):
            scatter, product = found
            b.origin, dtype = scatter.origin, scatter.output.dtype
            total = b.pure("scatter", [b.cast(product, dtype), *scatter.inputs[1:]], product.shape, **scatter.attrs)
            b.redefine(node.output, b.narrow(total, product.dtype))
        else:
            b.keep(node)
    graph.nodes = b.graph.nodes


def _embedding_gradient_and_product(add: Node, users: Users) -> tuple[Node, Value] | None:
    for gradient, product in (add.inputs, add.inputs[::-1]):
        summed = gradient.node.inputs[0] if gradient.node and gradient.op == "narrow" else gradient
        scatter = summed.node
        if scatter is None or scatter.op != "scatter" or scatter.origin.op != "embedding_dense_backward":
            continue
        is_product = product.op == "contract" or (product.node and product.op == "call" and is_contained(product.node))
        has_no_other_use = all(len(users[value]) == 1 for value in (summed, gradient, product))
        if is_product and has_no_other_use and scatter.inputs[0].op == "full" and gradient.dtype == product.dtype:
            return scatter, product
    return None


def widen_touched_rows(graph: Graph, prices: Prices, examples: Examples) -> None:
    """A scatter combines in 32 bits, so a narrower table is first converted whole, and afterwards converted back.

    Where few of its rows are touched, convert only those. For `table.index_add(0, index, source)`:

        owner[index[i]] = max(owner[index[i]], i)    equal indices agree on one position; the rest is never read
        total[i] = widen(table[index[i]]) + source[i]
        total[owner[index[i]]] += source[i]    only where i is not the owner, so only for an index that repeats
        table[index[i]] = narrow(total[owner[index[i]]])    equal indices write equal rows

    Each row is still summed in 32 bits and rounded once, however often its index repeats.
    """
    if not any(node.op == "scatter" for node in graph.nodes):
        return
    users, b = users_of(graph), Rewriter(graph)
    rewritten: set[Value] = set()
    for node in graph.nodes:
        node.inputs = tuple(_without_round_trip(value, rewritten) for value in node.inputs)
        scatter = _widened_scatter(node, users)
        if scatter and _pays(scatter, node.output.dtype, prices, examples):
            b.origin = scatter.origin
            b.redefine(node.output, _in_touched_rows(b, scatter, node.output.dtype))
            rewritten.add(node.output)
        else:
            b.keep(node)
    graph.nodes = b.graph.nodes


def _without_round_trip(value: Value, rounded: set[Value]) -> Value:
    """A write in place is rounded by a cast to float32 and back. That does nothing to one of the `rounded` values."""
    if value.node and value.op == "cast" and (widening := value.node.inputs[0].node) and widening.op == "cast":
        (source,) = widening.inputs
        if source in rounded and source.dtype == value.dtype and widening.output.dtype == torch.float32:
            return source
    return value


def _widened_scatter(narrowing: Node, users: Users) -> Node | None:
    """The scatter in `narrow(scatter(widen(table), ...))`, if its route is one gather and then only movement."""
    if narrowing.op not in _CASTS or (scatter := narrowing.inputs[0].node) is None or scatter.op != "scatter":
        return None
    wide, dtype, steps = scatter.inputs[0], narrowing.output.dtype, [step[0] for step in scatter.attrs["route"]]
    is_zero = wide.node is not None and wide.op == "full" and wide.node.attrs["value"] == 0
    is_widened = wide.node is not None and wide.op == "cast" and wide.node.inputs[0].dtype == dtype
    fits = (
        (is_zero or is_widened)
        and scatter.attrs["combine"]
        and dtype.itemsize < wide.dtype.itemsize == 4
        and dtype.is_floating_point == wide.dtype.is_floating_point
        and steps[:1] == ["gather"]
        and steps.count("gather") == 1
        and len(users[scatter.output]) == 1
    )
    return scatter if fits else None


def _row_axes(scatter: Node) -> list[int]:
    """The axes of the source that run along a row: the table follows them, and no index changes along them."""
    followed = dict(scatter.attrs["route"][0][3])["axes"]
    axes = {axis for axis in followed if axis is not None}
    for index in scatter.inputs[1:-1]:
        repeated: set[int] = set()
        while index.node and index.op in ("broadcast", "cast"):
            repeated.update(axis for axis, step in enumerate(index.node.attrs.get("steps", ())) if step == 0)
            index = index.node.inputs[0]
        axes &= repeated
    return sorted(axes)


def _pays(scatter: Node, dtype: torch.dtype, prices: Prices, examples: Examples) -> bool:
    """Compares the bytes that each way moves beyond the additions themselves."""
    table, source, row_axes = scatter.inputs[0], scatter.inputs[-1], _row_axes(scatter)
    indices = likely(sizes.product(_with_ones(source.shape, row_axes)), examples)
    for_owners = 40 * indices + 2 * prices.launch_bytes  # Each index is read and its owner touched four times.
    for_rows = 2 * (dtype.itemsize + table.dtype.itemsize) * likely(source.numel, examples)
    return for_owners + for_rows < 2 * table.dtype.itemsize * likely(table.numel, examples)


def _with_ones(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _in_touched_rows(b: Rewriter, scatter: Node, dtype: torch.dtype) -> Value:
    (wide, *indices, source), route = scatter.inputs, scatter.attrs["route"]
    assert wide.node is not None
    row_axes = _row_axes(scatter)
    order = [*(axis for axis in range(source.rank) if axis not in row_axes), *row_axes]
    owners = _owners(b, scatter, row_axes)
    list_shape = owners.numel, *(source.shape[axis] for axis in row_axes)

    def as_list(rows: Value) -> Value:
        """With one row for each index, along the first axis."""
        return b.reshape(b.permute(rows, order), list_shape)

    if wide.op == "full":
        table, old = b.full(wide.shape, 0, dtype, wide.device), b.full(list_shape, 0, wide.dtype, wide.device)
    else:
        table = read = wide.node.inputs[0]
        for op, shape, _, attrs in reversed(route):
            read = b.pure(op, [read, *indices] if op == "gather" else [read], shape, **dict(attrs))
        old = b.cast(as_list(read), wide.dtype)

    slots = b.broadcast(b.reshape(owners, _with_ones(list_shape, range(1, len(list_shape)))), list_shape)
    # Finding the owners has checked the indices. So reads by owner need no check, and a write to -1 is skipped.
    by_owner: dict[str, Any] = {"axes": (None, *range(1, len(list_shape))), "failure": None}
    others = b.where(b.eq(owners, b.reshape(b.iota(owners.numel, owners.device), owners.shape)), -1, owners)
    others = b.broadcast(b.reshape(others, _with_ones(list_shape, range(1, len(list_shape)))), list_shape)
    combine = scatter.attrs["combine"]
    own = b.apply(REDUCTIONS[combine].combine, old, as_list(source))
    totals = _scatter(b, own, [others], as_list(source), by_owner, combine)
    new = b.reshape(b.pure("gather", [totals, slots], list_shape, **by_owner), [source.shape[axis] for axis in order])
    new = b.cast(b.permute(new, [order.index(axis) for axis in range(source.rank)]), dtype)
    return b.pure("scatter", [table, *indices, new], table.shape, route=route, combine="")


def _owners(b: Rewriter, scatter: Node, row_axes: Sequence[int]) -> Value:
    """For each row of the source, the position of the last row that goes to the same place."""
    _, source_shape, table_shape, gather = scatter.attrs["route"][0]
    attrs, device = dict(gather), scatter.output.device
    shape = _with_ones(source_shape, row_axes)
    places = _with_ones(table_shape, [dim for dim, axis in enumerate(attrs["axes"]) if axis in row_axes])
    indices = list(scatter.inputs[1:-1])
    for axis in row_axes:
        indices = [b.slice(index, axis, 0, 1) for index in indices]
    positions = b.reshape(b.iota(sizes.product(shape), device), shape)
    owner = add_empty(b, Value(torch.int64, ShapeOrData(places), device, sizes.contiguous_strides(places)))
    owner = _scatter(b, owner, indices, b.full(shape, 0, torch.int64, device), attrs, "")
    owner = _scatter(b, owner, indices, positions, attrs, "max")
    return b.pure("gather", [owner, *indices], shape, **attrs)


def _scatter(
    b: Rewriter, table: Value, indices: Sequence[Value], source: Value, gather: dict[str, Any], combine: str
) -> Value:
    """To the places from which a gather with these indices and attributes would read."""
    route = (("gather", source.shape, table.shape, tuple(gather.items())),)
    return b.pure("scatter", [table, *indices, source], table.shape, route=route, combine=combine)
