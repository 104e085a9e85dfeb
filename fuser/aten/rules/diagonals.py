"""Diagonals and triangles of matrices."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fuser.aten.rules.registry import RULES, Unfusible, axis_of, lowers, prefer_the_library
from fuser.aten.rules.shapes import stack
from fuser.graph import routes
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape, Size


def _plane(rank: int, dim1: int, dim2: int) -> tuple[int, int]:
    rows, columns = axis_of(dim1, rank), axis_of(dim2, rank)
    if rows == columns:
        raise UsageError(f"a diagonal needs two dimensions, but {dim1} and {dim2} are one and the same")
    return rows, columns


def _corner(b: Emitter, offset: Size) -> tuple[Size, Size]:
    """The row and column where a diagonal starts."""
    return b.facts.maximum(sizes.mul(offset, -1), 0), b.facts.maximum(offset, 0)


def _against_diagonal(b: Emitter, x: Value, comparison: str, offset: Size, plane: tuple[int, int]) -> Value:
    """Compare each element's column with the diagonal's in its row."""
    rows, columns = (b.positions(x, axis) for axis in plane)
    return b.apply(comparison, columns, rows if offset == 0 else b.add(rows, offset))


def _triangle(comparison: str, b: Emitter, x: Value, diagonal: Size = 0) -> Value:
    keep = _against_diagonal(b, x, comparison, diagonal, _plane(x.rank, -2, -1))
    return b.where(keep, x, b.full((), 0, x.dtype, x.device))


RULES["tril"], RULES["triu"] = functools.partial(_triangle, "le"), functools.partial(_triangle, "ge")


def triangle_places(
    b: Emitter, rows: Size, columns: Size, offset: Size, count: Size, upper: bool
) -> tuple[Value, Value]:
    """The row and the column of each of a triangle's `count` elements, row by row.

    A lower triangle's rows grow by one element each, until they are whole. An upper one is a lower one, turned round.
    """
    number, facts = b.iota(count), b.facts
    if upper:
        number, offset = b.sub(sizes.sub(count, 1), number), sizes.sub(sizes.sub(columns, rows), offset)
    top, _ = _corner(b, offset)
    width = facts.maximum(columns, 1)
    shortest = facts.minimum(facts.maximum(sizes.add(offset, 1), 1), width)
    odd, growing = sizes.sub(sizes.mul(2, shortest), 1), sizes.sub(width, shortest)

    def before(row: Value) -> Value:
        return b.shift_right(b.mul(row, b.add(row, odd)), 1)

    # Solve before(row) = number. Rounding may give one row too many or too few.
    wide = b.full((), odd, torch.float64)
    root = b.sqrt(b.add(b.mul(b.cast(number, torch.float64), 8), b.mul(wide, wide)))
    row = b.cast(b.mul(b.sub(root, wide), 0.5), torch.int64)
    row = b.sub(row, b.cast(b.gt(before(row), number), torch.int64))
    row = b.minimum(b.add(row, b.le(before(b.add(row, 1)), number)), growing)
    rest = b.sub(number, before(row))
    row, column = b.add(b.add(row, b.quotient(rest, width)), top), b.fmod(rest, width)
    return (b.sub(sizes.sub(rows, 1), row), b.sub(sizes.sub(columns, 1), column)) if upper else (row, column)


def _lower_count(b: Emitter, rows: Size, columns: Size, offset: Size) -> Size:
    """Row i has i + offset + 1 elements, or none, or all."""

    def triangle(side: Size) -> Size:
        side = b.facts.maximum(side, 0)
        return sizes.floordiv(sizes.mul(side, sizes.add(side, 1)), 2)

    last = sizes.add(rows, offset)
    with_any_columns = sizes.sub(triangle(last), triangle(offset))
    return sizes.sub(with_any_columns, sizes.sub(*(triangle(sizes.sub(each, columns)) for each in (last, offset))))


def _triangle_indices(
    upper: bool, b: Emitter, rows: Size, columns: Size, offset: Size = 0, *, dtype: torch.dtype | None = None, **_: Any
) -> Value:
    if dtype not in (None, torch.int32, torch.int64):
        raise Unfusible("its result is not of a type for indices")
    if b.for_c:
        prefer_the_library(
            b, "on a CPU the library counts through a triangle faster than a kernel solves for each place"
        )
    count = _lower_count(b, rows, columns, sizes.sub(sizes.sub(columns, rows), offset) if upper else offset)
    return b.cast(stack(b, triangle_places(b, rows, columns, offset, count, upper)), dtype or torch.int64)


RULES["tril_indices"] = functools.partial(_triangle_indices, False)
RULES["triu_indices"] = functools.partial(_triangle_indices, True)


def _diagonal_shape(b: Emitter, x: Value, offset: Size, plane: tuple[int, int]) -> Shape:
    room = (sizes.sub(x.shape[axis], start) for axis, start in zip(plane, _corner(b, offset)))
    length = b.facts.maximum(b.facts.minimum(*room), 0)
    return *(size for axis, size in enumerate(x.shape) if axis not in plane), length


@lowers("diagonal", "diagonal_copy")
def diagonal(b: Emitter, x: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    plane = _plane(x.rank, dim1, dim2)
    shape = _diagonal_shape(b, x, offset, plane)
    for axis, start in zip(plane, _corner(b, offset)):
        x = b.slice(x, axis, start, shape[-1])
    others = iter(range(x.rank))
    followed = [x.rank - 2 if axis in plane else next(others) for axis in range(x.rank)]
    return b.gather(x, followed, shape, Failure("IndexError", "a diagonal holds no indices"))


@lowers("diagonal_scatter")
def diagonal_scatter(b: Emitter, x: Value, source: Value, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Value:
    rows, columns = plane = _plane(x.rank, dim1, dim2)
    shape = _diagonal_shape(b, x, offset, plane)
    if source.rank != len(shape):
        raise UsageError(f"cannot write {source.rank} dimensions into a diagonal that has {len(shape)}")
    for pair in zip(source.shape, shape):
        b.require_equal(*pair, "cannot write size {} into a diagonal of size {}")
    if b.for_c and x.op != "full":  # On a CPU, a copy and a few writes are faster than a select between two loads.
        return routes.scatter(b, x, lambda matrix: diagonal(b, matrix, offset, dim1, dim2), lambda shape: source)
    # Pad the source to one element for each column, broadcast it down the rows, and keep it only on the diagonal.
    before = b.facts.minimum(_corner(b, offset)[1], x.shape[columns])
    after = sizes.sub(x.shape[columns], sizes.add(before, shape[-1]))
    line = b.pad(b.relabel(b.cast(source, x.dtype), shape), source.rank - 1, before, after, 0)
    order = [*(axis for axis in range(x.rank) if axis not in plane), rows, columns]
    spread = b.permute(b.reshape(line, [*shape[:-1], 1, line.shape[-1]]), [*map(order.index, range(x.rank))])
    return b.where(_against_diagonal(b, x, "eq", offset, plane), spread, x)


@lowers("diag_embed")
def diag_embed(b: Emitter, x: Value, offset: Size = 0, dim1: int = -2, dim2: int = -1) -> Value:
    plane, side = _plane(x.rank + 1, dim1, dim2), sizes.total([x.shape[-1], *_corner(b, offset)])
    others = iter(x.shape)
    zeros = b.full([side if axis in plane else next(others) for axis in range(x.rank + 1)], 0, x.dtype, x.device)
    return diagonal_scatter(b, zeros, x, offset, *plane)


@lowers("diagonal_backward")
def diagonal_backward(b: Emitter, grad: Value, shape: Shape, offset: Size, dim1: int, dim2: int) -> Value:
    return diagonal_scatter(b, b.full(shape, 0, grad.dtype, grad.device), grad, offset, dim1, dim2)
