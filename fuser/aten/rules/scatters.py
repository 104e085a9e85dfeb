"""Writes at positions that tensors hold. Each rule runs a rule of `indexing` backwards, and so checks as that does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fuser.aten.rules import indexing
from fuser.aten.rules.pointwise import copy, floor_divide, isnan
from fuser.aten.rules.registry import Unfusible, axis_of, lowers
from fuser.aten.rules.shapes import expand
from fuser.graph import routes
from fuser.graph.emitter import Emitter, Term, replaced
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Shape, Size

Place = Callable[[Value], Value]
Source = Callable[[Shape], Value]
_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}
FEW_ROWS = 4  # A table this small gets a sum for each row's gradient, since atomics would all hit the same addresses.


def written(b: Emitter, x: Value, place: Place, source: Source, combine: str = "") -> Value:
    """`routes.scatter` for every type.

    Atomics take 32 or 64 bits, so a narrower table is widened; `widen_touched_rows` later limits that to the rows that
    need it. An atomic maximum ignores NaN, so the places that get a NaN are marked by a second scatter.
    """
    if b.must_repeat and (not combine or (combine == "sum" and x.dtype.is_floating_point)):
        raise Unfusible("deterministic algorithms are on, and a GPU's threads write in no fixed order")
    if not combine:
        return routes.scatter(b, x, place, source)
    dtype = dtypes.working(x.dtype)
    wide = b.cast(x, dtype)
    if combine == "sum" or not dtype.is_floating_point or b.for_c:  # C needs no atomics, and its maximum keeps a NaN.
        return b.narrow(routes.scatter(b, wide, place, lambda shape: b.cast(source(shape), x.dtype), combine), x.dtype)

    def numbers(each: Value) -> Value:
        return b.where(isnan(b, each), REDUCTIONS[combine].identity(dtype), each)

    best = routes.scatter(b, numbers(wide), place, lambda shape: numbers(source(shape)), combine)
    any_nan = written(b, isnan(b, x), place, lambda shape: isnan(b, source(shape)), "max")
    return b.narrow(b.where(any_nan, math.nan, best), x.dtype)


def _filled(b: Emitter, x: Value, value: Term) -> Source:
    """A source that is `value`, broadcast to the shape that is written."""
    return lambda shape: copy(b, b.full(shape, 0, x.dtype, x.device), indexing.beside(b, value, x))


def _exactly(b: Emitter, source: Value) -> Source:
    def reshaped(shape: Shape) -> Value:
        b.require_equal(source.numel, math.prod(shape), "the source has {} elements, but {} are written")
        return b.reshape(source, shape)

    return reshaped


def _corner(b: Emitter, x: Value, source: Term) -> Source:
    """`scatter` takes as much of its source as there are indices."""
    if not isinstance(source, Value) or not source.rank:
        return _filled(b, x, source)

    def cut(shape: Shape) -> Value:
        corner = source
        for axis, size in enumerate(shape or (1,)):
            b.require_at_most(size, source.shape[axis], "the index has size {} where the source has only {}")
            corner = b.slice(corner, axis, 0, size)
        return b.reshape(corner, shape)

    return cut


def _reduced(b: Emitter, x: Value, place: Place, source: Source, reduce: str, include_self: bool = True) -> Value:
    if reduce not in _REDUCTIONS:
        raise Unfusible(f"a GPU has no atomic for {reduce!r}")
    combine, zeros = _REDUCTIONS[reduce], b.full(x.shape, 0, torch.int32, x.device)
    if include_self and reduce != "mean":
        return written(b, x, place, source, combine)
    count = written(b, zeros, place, _filled(b, zeros, 1), "sum")
    identity = b.full((), REDUCTIONS[combine].identity(x.dtype), x.dtype, x.device)
    result = written(b, x if include_self else b.where(b.gt(count, 0), identity, x), place, source, combine)
    if reduce != "mean":
        return result
    count = b.add(count, 1) if include_self else b.maximum(count, 1)
    quotient = b.div(b.widen(result), count) if x.dtype.is_floating_point else floor_divide(b, result, count)
    return b.narrow(quotient, x.dtype)


def _one_hot(b: Emitter, x: Value, axis: int, index: Value, source: Value, adds: bool, failure: Failure) -> Value:
    """Write one element in each row of a constant, as `where(position == index, source, x)`, which can fuse."""
    index, length = b.cast(index, torch.int64), x.shape[axis]
    index = b.checked(index, b.and_(b.ge(index, 0), b.lt(index, length)), failure)
    narrowest = torch.int32 if b.facts.less(length, 1 << 31) else torch.int64
    chosen = b.eq(b.cast(b.positions(x, axis), narrowest), b.cast(index, narrowest))
    return b.where(chosen, b.add(b.slice(x, axis, 0, 1), source) if adds else source, x)


def _has_constant_rows(b: Emitter, x: Value, axis: int) -> bool:
    return x.op == "full" and x.rank > 0 and b.facts.less(0, x.shape[axis]) is True


@lowers("scatter")
def scatter(b: Emitter, x: Value, dim: int, index: Value, source: Term, *, reduce: str = "") -> Value:
    axis = axis_of(dim, x.rank)
    if reduce in ("", "add") and _has_constant_rows(b, x, axis) and index.shape == replaced(x.shape, axis, 1):
        indexing.check_indices(x, index)
        failure = Failure("RuntimeError", f"index is out of bounds for dimension {axis}")
        return _one_hot(b, x, axis, index, _corner(b, x, source)(index.shape), bool(reduce), failure)
    arguments = b, x, lambda each: indexing.gather(b, each, dim, index), _corner(b, x, source)
    return _reduced(*arguments, reduce) if reduce else written(*arguments)


@lowers("scatter_add")
def scatter_add(b: Emitter, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(b, x, dim, index, source, reduce="add")


@lowers("scatter_reduce")
def scatter_reduce(
    b: Emitter, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    return _reduced(
        b, x, lambda each: indexing.gather(b, each, dim, index), _corner(b, x, source), reduce, include_self
    )


def _rows(b: Emitter, dim: int, index: Value, exception: str = "IndexError") -> Place:
    failure = Failure(exception, "index out of range in self")
    return lambda x: indexing.rows(b, x, dim, index, failure)


@lowers("index_add")
def index_add(b: Emitter, x: Value, dim: int, index: Value, source: Value, *, alpha: Scalar = 1) -> Value:
    source = source if alpha == 1 else b.cast(b.mul(source, b.full((), alpha, x.dtype, x.device)), x.dtype)
    # Eager hands some of these to `scatter_add`, which has another exception.
    is_scatter = alpha == 1 and index.dtype == torch.int64 and x.rank > 1 and axis_of(dim, x.rank) in (0, x.rank - 1)
    place = _rows(b, dim, index, "RuntimeError" if is_scatter else "IndexError")
    return written(b, x, place, _exactly(b, source), "sum")


@lowers("index_reduce")
def index_reduce(
    b: Emitter, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    return _reduced(b, x, _rows(b, dim, index), _exactly(b, source), reduce, include_self)


@lowers("index_copy")
def index_copy(b: Emitter, x: Value, dim: int, index: Value, source: Value) -> Value:
    return written(b, x, _rows(b, dim, index), _exactly(b, source))


@lowers("index_fill")
def index_fill(b: Emitter, x: Value, dim: int, index: Value, value: Term) -> Value:
    wrapped = indexing.from_the_end(b, index, (x.shape or (1,))[axis_of(dim, x.rank)])
    return routes.scatter(b, x, _rows(b, dim, wrapped), _filled(b, x, value))


@lowers("put")
def put(b: Emitter, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return written(b, x, lambda each: indexing.take(b, each, index), _exactly(b, source), "sum" if accumulate else "")


def _pick_of_each_row(b: Emitter, x: Value, indices: Sequence[Value | None]) -> Value | None:
    """`y`, if the subscripts are those of `x[arange(n), y]` and `x` is a constant."""
    match indices:
        case [Value(op="iota") as rows, Value(dtype=torch.int64 | torch.int32) as picks] if x.rank == 2:
            fits = rows.shape == picks.shape == x.shape[:1] and picks.device == x.device
            return picks if fits and _has_constant_rows(b, x, 1) else None
    return None


@lowers("index_put", "_unsafe_index_put")
def index_put(b: Emitter, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    (axis, mask), *others = ((axis, each) for axis, each in enumerate(indices) if each is not None)
    if (picks := _pick_of_each_row(b, x, indices)) is not None:
        source, failure = _filled(b, x, values)(picks.shape), Failure("IndexError", "index is out of bounds")
        picks, source = (b.reshape(each, [x.shape[0], 1]) for each in (picks, source))
        return _one_hot(b, x, 1, indexing.from_the_end(b, picks, x.shape[1]), source, accumulate, failure)
    if others or mask.dtype != torch.bool or values.numel != 1 or mask.device != x.device:
        place = functools.partial(indexing.index, b, indices=indices)
        return written(b, x, place, _filled(b, x, values), "sum" if accumulate else "")
    for pair in zip(mask.shape, x.shape[axis:]):
        b.require_equal(*pair, "the mask has size {} where the tensor has {}")
    mask = b.reshape(mask, (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
    value = b.cast(b.reshape(values, ()), x.dtype)
    return b.where(mask, b.add(x, value) if accumulate else value, x)


@lowers("masked_scatter")
def masked_scatter(b: Emitter, x: Value, mask: Value, source: Value) -> Value:
    """A gather: a chosen element's place in the source is the number of those chosen before it."""
    shape = b.common_shape(x.shape, mask.shape)
    if b.facts.less(0, source.numel) is not True:
        raise Unfusible("its source may be empty")
    mask = b.reshape(b.broadcast(mask, shape), [math.prod(shape)])
    places = b.where(mask, b.sub(b.scan("sum", b.cast(mask, torch.int64), 0), 1), 0)
    failure = Failure("RuntimeError", "Number of elements of source < number of ones in mask")
    taken = b.gather(b.reshape(source, [source.numel]), [places], mask.shape, failure)
    return b.where(b.reshape(mask, shape), b.reshape(taken, shape), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(b: Emitter, grad: Value, mask: Value, shape: Sequence[Size]) -> Value:
    """The chosen elements, and then zeros. Each other element adds 0 to the latest place."""
    if b.facts.less(0, count := sizes.product(shape)) is not True:
        raise Unfusible("its source may be empty")
    common = b.common_shape(grad.shape, mask.shape)
    grad, mask = (b.reshape(b.broadcast(each, common), [math.prod(common)]) for each in (grad, mask))
    places = b.maximum(b.sub(b.scan("sum", b.cast(mask, torch.int64), 0), 1), 0)
    zeros, failure = b.full([count], 0, grad.dtype, grad.device), Failure("RuntimeError", "the source is too short")
    chosen = _exactly(b, b.where(mask, grad, 0))
    return b.reshape(written(b, zeros, lambda x: b.gather(x, [places], mask.shape, failure), chosen, "sum"), shape)


@lowers("max_unpool2d", "max_unpool3d")
def max_unpool(b: Emitter, x: Value, indices: Value, plane: Sequence[Size], *window: Sequence[Size]) -> Value:
    planes = x.shape[: -len(plane)]
    source, indices = (b.reshape(each, (*planes, math.prod(x.shape[-len(plane) :]))) for each in (x, indices))
    zeros = b.full((*planes, math.prod(plane)), 0, x.dtype, x.device)
    return b.reshape(scatter(b, zeros, -1, indices, source), (*planes, *plane))


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Emitter, grad: Value, indices: Value, rows: Size, padding: Size, scale_by_frequency: bool
) -> Value:
    place = functools.partial(indexing.embedding, b, indices=indices)
    terms, column = b.widen(grad), b.reshape(indices, (*indices.shape, 1))
    if scale_by_frequency:
        zeros = b.full([rows, 1], 0, torch.int32, grad.device)
        terms = b.div(terms, place(written(b, zeros, place, _filled(b, zeros, 1), "sum")))
    if padding != -1:
        terms = b.where(b.eq(column, padding), 0, terms)
    if isinstance(rows, int) and 0 < rows <= FEW_ROWS:
        sums = (b.reduce("sum", b.where(b.eq(column, row), terms, 0), range(indices.rank)) for row in range(rows))
        return b.narrow(b.concat([expand(b, each, [1, grad.shape[-1]]) for each in sums], 0), grad.dtype)
    table = b.full([rows, grad.shape[-1]], 0, terms.dtype, grad.device)
    return b.narrow(written(b, table, place, lambda shape: terms, "sum"), grad.dtype)
