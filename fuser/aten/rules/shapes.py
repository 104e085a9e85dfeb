"""Views, and the ops that copy elements by position alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from fuser.aten.rules.registry import RULES, Unfusible, axis_of, lowers
from fuser.graph import routes
from fuser.graph.emitter import Emitter, on_host, replaced
from fuser.graph.ir import Value
from fuser.graph.primitives import dtypes
from fuser.graph.views import unmoved
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Size

MOST_UNEQUAL_PIECES, MOST_PIECES = 8, 32  # of a `cat`. Past these, one kernel is slow to choose among them.


@lowers("view.default", "_unsafe_view", "reshape", "view_copy.default")
def reshape(b: Emitter, x: Value, shape: Sequence[Size]) -> Value:
    known = sizes.product(size for size in shape if size != -1)
    if -1 in shape:
        b.require_at_most(1, known, "cannot infer a size beside others whose product is {1}")
    shape = [sizes.floordiv(x.numel, known) if size == -1 else size for size in shape]
    b.require_equal(x.numel, sizes.product(shape), "cannot reshape {} elements into a shape that holds {}")
    return b.reshape(x, shape)


@lowers("permute")
def permute(b: Emitter, x: Value, dims: Sequence[int]) -> Value:
    axes = [axis_of(dim, x.rank) for dim in dims]
    if sorted(axes) != list(range(x.rank)):
        raise UsageError(f"{list(dims)} is not an order of {x.rank} dimensions")
    return b.permute(x, axes)


@lowers("transpose")
def transpose(b: Emitter, x: Value, dim0: int, dim1: int) -> Value:
    first, second = axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    return b.permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@lowers("t")
def t(b: Emitter, x: Value) -> Value:
    return transpose(b, x, 0, -1)


@lowers("unsqueeze")
def unsqueeze(b: Emitter, x: Value, dim: int) -> Value:
    axis = axis_of(dim, x.rank + 1)
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("squeeze")
def squeeze(b: Emitter, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(each, x.rank) for each in dims}
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if not (axis in axes and b.is_one(size))])


@lowers("expand")
def expand(b: Emitter, x: Value, shape: Sequence[Size], *, implicit: bool = False) -> Value:
    return b.expand(x, shape)


def from_the_end(b: Emitter, position: Size, size: Size) -> Size:
    """Python's rule for a negative position."""
    negative = b.facts.less(position, 0)
    is_negative = on_host("<", True, position, 0) if negative is None else int(negative)
    return sizes.add(position, sizes.mul(size, is_negative))


def _slice_bounds(b: Emitter, size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length."""

    def clamped(position: Size) -> Size:
        if isinstance(position, int) and position >= 1 << 62:  # Tracing writes an open end as a huge number.
            return size
        return b.facts.minimum(b.facts.maximum(from_the_end(b, position, size), 0), size)

    b.require_at_most(1, step, "a slice's step must be at least {}, but is {}")
    first = 0 if start is None else clamped(start)
    span = b.facts.maximum(sizes.sub(size if end is None else clamped(end), first), 0)
    return first, sizes.ceildiv(span, step)


@lowers("slice")
def slice_(
    b: Emitter, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    axis = axis_of(dim, x.rank)
    return b.slice(x, axis, *_slice_bounds(b, x.shape[axis], start, end, step), step)


def _position(b: Emitter, index: Size, size: Size) -> Size:
    position = from_the_end(b, index, size)
    b.require_at_most(0, position, "an index counts back past the start: {} > {}")
    b.require_at_most(position, sizes.sub(size, 1), "index {} is past the last, {}")
    return position


@lowers("select")
def select(b: Emitter, x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x.rank)
    return b.reshape(b.slice(x, axis, _position(b, index, x.shape[axis]), 1), x.shape[:axis] + x.shape[axis + 1 :])


@lowers("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(b: Emitter, x: Value, lengths: Sequence[Size], dim: int = 0) -> list[Value]:
    axis = axis_of(dim, x.rank)
    b.require_equal(sizes.total(lengths), x.shape[axis], "the pieces add up to {}, but the dimension's size is {}")
    for length in lengths:
        b.require_at_most(0, length, "a piece's size must be at least {}, but is {}")
    starts = itertools.accumulate(lengths, sizes.add, initial=0)
    return [b.slice(x, axis, start, length) for start, length in zip(starts, lengths)]


@lowers("split.Tensor", "unsafe_split")
def split(b: Emitter, x: Value, length: Size, dim: int = 0) -> list[Value]:
    size = x.shape[axis_of(dim, x.rank)]
    whole = max(b.concrete(sizes.ceildiv(size, length)) - 1, 0) if length != 0 else 0
    return split_with_sizes(b, x, [*[length] * whole, sizes.sub(size, sizes.mul(length, whole))], dim)


@lowers("unbind")
def unbind(b: Emitter, x: Value, dim: int = 0) -> list[Value]:
    return [select(b, x, dim, index) for index in range(b.concrete(x.shape[axis_of(dim, x.rank)]))]


@lowers("unfold")
def unfold(b: Emitter, x: Value, dimension: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return b.slice(b.reshape(x, [1]), 0, 0, size)
    axis = axis_of(dimension, x.rank)
    b.require_at_most(size, x.shape[axis], "a window of {} does not fit in {}")
    return b.window(x, axis, sizes.add(sizes.floordiv(sizes.sub(x.shape[axis], size), step), 1), size, step)


def _reversed(b: Emitter, x: Value, axis: int, start: Size, length: Size) -> Value:
    return b.slice(x, axis, sizes.add(start, sizes.sub(length, 1)), length, -1)


@lowers("flip", "rev")
def flip(b: Emitter, x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(dim, x.rank) for dim in dims if x.rank):
        x = _reversed(b, x, axis, 0, x.shape[axis])
    return x


@lowers("cat")
def cat(b: Emitter, tensors: Sequence[Value], dim: int = 0) -> Value:
    if len({each.device for each in tensors}) > 1:
        raise Unfusible("its pieces are on different devices")
    dtype = dtypes.promote(each.dtype for each in tensors)
    pieces = [each for each in tensors if each.shape != (0,)] or tensors[:1]  # Eager skips these, whatever the rank.
    if any(each.rank > 1 for each in pieces):
        for line in (each for each in pieces if each.rank == 1 and sizes.is_symbolic(each.numel)):
            b.require_equal(
                line.numel, 0, "a 1-d tensor of {} elements, and not {}, cannot join those of more dimensions"
            )
        pieces = [each for each in pieces if each.rank != 1 or not sizes.is_symbolic(each.numel)]
    if len({each.rank for each in pieces}) > 1 or not pieces[0].rank:
        raise UsageError(f"cannot join tensors of {[each.rank for each in pieces]} dimensions")
    most = MOST_PIECES if len({each.shape for each in pieces}) == 1 else MOST_UNEQUAL_PIECES
    if len(pieces) > most and not b.standalone and all(unmoved(each).is_buffer for each in pieces):
        raise Unfusible("it has many pieces, which are all in memory, and the library copies those only once")
    pieces, axis = [b.cast(each, dtype) for each in pieces], axis_of(dim, pieces[0].rank)
    while len(pieces) > most:  # Runs of them are joined in memory, each by a kernel of its own.
        groups = [pieces[first : first + most] for first in range(0, len(pieces), most)]
        pieces = [b.store(b.concat(group, axis)) if len(group) > 1 else group[0] for group in groups]
    return b.concat(pieces, axis)


@lowers("stack")
def stack(b: Emitter, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(b, [unsqueeze(b, each, dim) for each in tensors], dim)


@lowers("repeat")
def repeat(b: Emitter, x: Value, repeats: Sequence[Size]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape))
    spread = b.reshape(x, [each for _, size in pairs for each in (1, size)])
    return b.reshape(
        b.broadcast(spread, [each for pair in pairs for each in pair]), [sizes.mul(*pair) for pair in pairs]
    )


@lowers("roll")
def roll(b: Emitter, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not dims or not x.rank:
        return b.reshape(roll(b, b.reshape(x, [x.numel]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, (axis_of(dim, x.rank) for dim in dims)):
        size = x.shape[axis]
        tail = sizes.mod(shift, b.facts.maximum(size, 1))
        head = sizes.sub(size, tail)
        x = b.concat([b.slice(x, axis, head, tail), b.slice(x, axis, 0, head)], axis)
    return x


def paddings(x: Value, pad: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    return [(x.rank - 1 - i, pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


@lowers("constant_pad_nd")
def constant_pad(b: Emitter, x: Value, pad: Sequence[Size], value: Scalar = 0) -> Value:
    for axis, before, after in paddings(x, pad):
        length = sizes.total([before, x.shape[axis], after])
        b.require_at_most(0, length, "the padded size must be at least {}, but is {}")
        x = b.pad(x, axis, b.facts.maximum(before, 0), b.facts.maximum(after, 0), value)
        x = b.slice(x, axis, b.facts.maximum(sizes.mul(before, -1), 0), length)
    return x


def among_zeros(b: Emitter, x: Value, axis: int, start: Size, step: Size, size: Size) -> Value:
    """`x` at every `step`th place from `start` on, along an axis of `size` places."""
    if step != 1:
        spaced = b.pad(unsqueeze(b, x, axis + 1), axis + 1, 0, sizes.sub(step, 1), 0)
        x = b.reshape(spaced, replaced(x.shape, axis, sizes.mul(x.shape[axis], step)))
    after = sizes.sub(size, sizes.add(start, x.shape[axis]))
    after = after if step == 1 else b.facts.maximum(after, 0)
    return b.slice(b.pad(x, axis, start, after, 0), axis, 0, size)


def _rewritten(b: Emitter, x: Value, source: Value, place: Callable[[Value], Value]) -> Value:
    """As a scatter, for when `x` is an input that is updated in place, such as a cache. Only `source` is written."""
    return routes.scatter(b, x, place, lambda shape: source)


def _overlay(b: Emitter, x: Value, source: Value, axis: int, start: Size, step: Size) -> Value:
    """`x` with a slice replaced, as a select. Each element reads only its own place in `x`, so it can overwrite `x`."""
    count, size = source.shape[axis], x.shape[axis]
    source = b.relabel(b.cast(source, x.dtype), replaced(x.shape, axis, count))
    if count == size:
        return source
    written = b.full(source.shape, True, torch.bool, x.device)
    written, source = (among_zeros(b, each, axis, start, step, size) for each in (written, source))
    return b.where(written, source, x)


@lowers("slice_scatter")
def slice_scatter(
    b: Emitter,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    axis = axis_of(dim, x.rank)
    first, length = _slice_bounds(b, x.shape[axis], start, end, step)
    for pair in zip(source.shape, replaced(x.shape, axis, length)):
        b.require_equal(*pair, "cannot write size {} into a slice of size {}")
    if b.writes_input:
        return _rewritten(b, x, source, lambda each: slice_(b, each, dim, start, end, step))
    return _overlay(b, x, source, axis, first, step)


@lowers("select_scatter")
def select_scatter(b: Emitter, x: Value, source: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x.rank)
    position = _position(b, index, x.shape[axis])
    if b.writes_input:
        return _rewritten(b, x, source, lambda each: select(b, each, dim, index))
    source = unsqueeze(b, source, axis)
    for pair in zip(source.shape, replaced(x.shape, axis, 1)):
        b.require_equal(*pair, "cannot write size {} into a slice of size {}")
    return _overlay(b, x, source, axis, position, 1)


@lowers("slice_backward")
def slice_backward(
    b: Emitter, grad: Value, shape: Sequence[Size], dim: int, start: Size, end: Size, step: Size
) -> Value:
    axis = axis_of(dim, len(shape))
    first, length = _slice_bounds(b, shape[axis], start, end, step)
    return among_zeros(b, b.relabel(grad, replaced(tuple(shape), axis, length)), axis, first, step, shape[axis])


@lowers("select_backward")
def select_backward(b: Emitter, grad: Value, shape: Sequence[Size], dim: int, index: Size) -> Value:
    axis = axis_of(dim, len(shape))
    return among_zeros(b, unsqueeze(b, grad, axis), axis, _position(b, index, shape[axis]), 1, shape[axis])


@lowers("narrow_copy")
def narrow(b: Emitter, x: Value, dim: int, start: Size, length: Size) -> Value:
    axis = axis_of(dim, x.rank)
    start = from_the_end(b, start, x.shape[axis])
    b.require_at_most(0, b.facts.minimum(start, length), "a start and a length must be at least {}, but one is {}")
    b.require_at_most(sizes.add(start, length), x.shape[axis], "a piece ends at {}, past the dimension's size, {}")
    return b.slice(x, axis, start, length)


_VIEWS = "permute transpose t unsqueeze squeeze expand slice select split_with_sizes unbind unfold"
RULES.update({f"{view}_copy": RULES[view] for view in _VIEWS.split()}, split_copy=split)
