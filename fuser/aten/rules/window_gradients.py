"""The gradients of pooling and unfolding.

Each element sums over the windows that cover it. Unlike a scatter from the windows, that needs no zeroed buffer and no
atomics, repeats bit for bit, and fuses with what follows. The exception is a maximum's gradient on a CPU, where a
scatter needs no atomics either, and touches one element for each window.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuser.aten.rules import pooling
from fuser.aten.rules.pooling import Sizes, Sweep, adaptive_areas, adaptive_windows, divisor, even_windows, sweeps_of
from fuser.aten.rules.registry import RULES, Unfusible, axis_of, lowers
from fuser.aten.rules.scatters import written
from fuser.aten.rules.shapes import among_zeros, flip
from fuser.graph.emitter import Emitter, replaced
from fuser.graph.ir import Value
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Size

MOST_COVERING = 64  # windows over one element. A maximum's gradient reads them all, so past this the library is faster.
TINY_WINDOW = 8  # elements. On a CPU, if such windows do not overlap, comparing each element beats a scatter.


def _overlap(sweep: Sweep) -> Size:
    """The most windows that can reach one element."""
    span = sizes.add(sizes.mul(sizes.sub(sweep.size, 1), sweep.dilation), 1)
    return 1 if span == sweep.stride else sizes.ceildiv(span, sweep.stride)


def _covering_along(b: Emitter, x: Value, sweep: Sweep, within: int, length: Size) -> Value:
    """Regroup `x` from [window, place in the window] to [element, window that covers it], along one sweep.

    The first of those is dimension `sweep.axis` and the second is `within`. With windows of 3 at a stride of 2, element
    4 is place 0 of window 2 and place 2 of window 1. In general, element `a * stride + r` of the padded axis is place
    `u * stride + r` of window `a - u`, for each `u`.
    """
    axis, stride, overlap = sweep.axis, sweep.stride, _overlap(sweep)
    x = among_zeros(b, x, within, 0, sweep.dilation, sizes.mul(overlap, stride))
    x = flip(b, b.reshape(x, (*x.shape[:within], overlap, stride, *x.shape[within + 1 :])), [within])
    blocks = sizes.ceildiv(sizes.add(length, sweep.padding), stride)
    x = b.pad(x, axis, sizes.sub(overlap, 1), b.facts.maximum(sizes.sub(blocks, sweep.windows), 0), 0)
    x = b.window(x, axis, blocks, overlap, 1)
    # Move `r` next to `a`, and take the diagonal of the two dimensions that stand for `u`.
    order = [*range(axis + 1), within + 1, *range(axis + 1, within + 1), *range(within + 2, x.rank - 1)]
    followed = [order.index(dim) for dim in (*range(x.rank - 1), within)]
    x = b.gather(x, followed, [x.shape[dim] for dim in order], Failure("IndexError", "a diagonal holds no indices"))
    x = b.reshape(x, (*x.shape[:axis], sizes.mul(blocks, stride), *x.shape[axis + 2 :]))
    return b.slice(x, axis, sweep.padding, length)


def _covering(b: Emitter, windows: Value, sweeps: Sequence[Sweep], shape: Sizes) -> Value:
    """`_covering_along` each sweep. An element with fewer covering windows than the most has zeros for the rest."""
    for within, sweep in enumerate(sweeps, len(shape)):
        windows = _covering_along(b, windows, sweep, within, shape[sweep.axis])
    return windows


def _throughout(b: Emitter, x: Value, sweeps: Sequence[Sweep]) -> Value:
    """`x` has one value for each window. Repeat it at every place in that window."""
    return b.broadcast(b.reshape(x, (*x.shape, *[1] * len(sweeps))), (*x.shape, *(each.size for each in sweeps)))


def _total(b: Emitter, terms: Value, rank: int) -> Value:
    return b.reduce("sum", terms, range(rank, terms.rank))


def overlapped(b: Emitter, windows: Value, sweeps: Sequence[Sweep], shape: Sizes) -> Value:
    """Lay windows over a tensor of `shape`, and add them up. They have a last dimension for each sweep."""
    return _total(b, _covering(b, windows, sweeps, shape), len(shape))


def _where_chosen(b: Emitter, x: Value, spatial: int, grads: Value, chosen: Value) -> Value:
    """For each element, the sum of `grads` over the covering windows whose maximum it was."""
    plane = x.shape[-spatial:]
    own = b.reshape(b.iota(sizes.product(plane), x.device), (*plane, *[1] * spatial))
    return _total(b, b.where(b.eq(chosen, own), grads, 0), x.rank)


def _scattered(b: Emitter, x: Value, spatial: int, grad: Value, chosen: Value) -> Value:
    """Add each window's gradient to the element that it chose. A window that holds only padding chose none."""
    first, area = x.rank - spatial, sizes.product(x.shape[-spatial:])
    is_element = b.and_(b.ge(chosen, 0), b.lt(chosen, area))
    places, terms = b.where(is_element, chosen, 0), b.where(is_element, grad, 0)
    failure = Failure("RuntimeError", "pooling needs a plane that is not empty")

    def chosen_elements(image: Value) -> Value:
        return b.gather(b.reshape(image, (*x.shape[:first], area)), [*range(first), places], places.shape, failure)

    return written(b, b.full(x.shape, 0, grad.dtype, grad.device), chosen_elements, lambda shape: terms, "sum")


def max_pool_backward(
    spatial: int, b: Emitter, grad: Value, x: Value,
    size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, chosen: Value,
) -> Value:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, dilation, ceil_mode)
    overlap, area = sizes.product(map(_overlap, sweeps)), sizes.product(sweep.stride for sweep in sweeps)
    if b.for_c and (overlap != 1 or sizes.typical(area) > TINY_WINDOW):
        return _scattered(b, x, spatial, grad, chosen)
    if b.facts.less(MOST_COVERING, overlap):
        raise Unfusible("so many windows overlap that a library does it best")
    # A window never chose a place outside itself, so it can be widened to whole strides, which needs no masks.
    sweeps = [sweep._replace(size=sizes.mul(_overlap(sweep), sweep.stride), dilation=1) for sweep in sweeps]
    grads, chosen = (_covering(b, _throughout(b, each, sweeps), sweeps, x.shape) for each in (grad, chosen))
    return _where_chosen(b, x, spatial, grads, chosen)


def avg_pool_backward(
    spatial: int, b: Emitter, grad: Value, x: Value, size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Size | None = None,
) -> Value:  # fmt: skip
    sweeps = sweeps_of(b, x, spatial, size, stride, padding, (1,), ceil_mode)
    shares = b.div(b.widen(grad), divisor_override or divisor(b, x, sweeps, ceil_mode, count_include_pad))
    return b.narrow(_total(b, _covering(b, _throughout(b, shares, sweeps), sweeps, x.shape), x.rank), grad.dtype)


# The adaptive windows that cover an element are the ones that adaptive pooling back to the input's size would take.


def adaptive_max_pool_backward(spatial: int, b: Emitter, grad: Value, x: Value, chosen: Value) -> Value:
    if lengths := even_windows(x, grad.shape[-spatial:]):
        return max_pool_backward(spatial, b, grad, x, lengths, (), (0,), (1,), False, chosen)
    if 0 in grad.shape:
        return b.full(x.shape, 0, x.dtype, x.device)
    if b.for_c:
        return _scattered(b, x, spatial, grad, chosen)
    axes = range(x.rank - spatial, x.rank)
    grads, chosen = (adaptive_windows(b, x.shape[-spatial:], each, axes, 0) for each in (grad, chosen))
    return _where_chosen(b, x, spatial, grads, chosen)


def adaptive_avg_pool_backward(spatial: int, b: Emitter, grad: Value, x: Value) -> Value:
    if lengths := even_windows(x, grad.shape[-spatial:]):
        return avg_pool_backward(spatial, b, grad, x, lengths)
    if 0 in grad.shape:
        return b.full(x.shape, 0, x.dtype, x.device)
    shares = b.div(b.widen(grad), adaptive_areas(b, x, grad.shape[-spatial:]))
    plane = x.shape[-spatial:]
    stages = pooling.stages_of(b, x, plane)[::-1]  # The tensor grows, so here the last axis is best done first.
    return b.narrow(pooling.summed(b, shares, stages, functools.partial(adaptive_windows, b, plane)), grad.dtype)


for _n in (2, 3):
    RULES[f"max_pool{_n}d_with_indices_backward"] = functools.partial(max_pool_backward, _n)
    RULES[f"avg_pool{_n}d_backward"] = functools.partial(avg_pool_backward, _n)
    RULES[f"adaptive_max_pool{_n}d_backward"] = functools.partial(adaptive_max_pool_backward, _n)
    RULES[f"_adaptive_avg_pool{_n}d_backward"] = functools.partial(adaptive_avg_pool_backward, _n)


@lowers("unfold_backward")
def unfold_backward(b: Emitter, grad: Value, shape: Sizes, dim: int, size: Size, step: Size) -> Value:
    if 0 in grad.shape:
        return b.full(shape, 0, grad.dtype, grad.device)
    if not shape:
        return b.reshape(grad, ())
    axis = axis_of(dim, len(shape))
    grad = b.expand(grad, (*replaced(tuple(shape), axis, grad.shape[axis]), grad.shape[-1]))  # `istft` relies on it.
    sweep = Sweep(axis, grad.shape[axis], grad.shape[-1], step, 0, 1)
    return overlapped(b, grad, [sweep], shape)


@lowers("col2im")
def fold(
    b: Emitter, columns: Value, plane: Sizes, size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    shape = (*columns.shape[:-2], sizes.floordiv(columns.shape[-2], sizes.product(size)), *plane)
    image, first = b.full(shape, 0, columns.dtype, columns.device), len(shape) - 2
    sweeps = sweeps_of(b, image, 2, size, stride, padding, dilation, False)
    windows = b.reshape(columns, (*shape[:first], *size, *(each.windows for each in sweeps)))
    windows = b.permute(windows, [*range(first), first + 2, first + 3, first, first + 1])
    return overlapped(b, windows, sweeps, shape)
