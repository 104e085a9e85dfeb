"""A convolution in primitives. Its image is read channels-last, and its result comes out so.

    dense, or in groups     [pixel, tap and channel] of windows, times [tap and channel, result's channel]
    depthwise               a sum over each window, with vectors along the channels
    transposed              [pixel, channel] times [channel, tap and result's channel]; then overlapping windows add up

Padding is zeros, which are multiplied like any other element.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fuser.aten.convolutions import winograd
from fuser.aten.convolutions.arguments import Convolution
from fuser.aten.rules.pooling import Sweep
from fuser.aten.rules.shapes import select
from fuser.aten.rules.window_gradients import overlapped
from fuser.graph.emitter import Emitter
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Value
from fuser.graph.primitives import dtypes
from fuser.graph.products import allows_tf32
from fuser.graph.views import contents_of, strided_layout, unmoved
from fuser.options import Options
from fuser.passes import strips
from fuser.passes.rewriting import Examples, likely
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape, Size
from fuser.torch_private import context

FEW_CHANNELS = 16  # With fewer, a run of channels is short, and is better joined to its neighbours in a padded copy.
MOST_DEPTHWISE_OUTPUTS = 3  # for one group. A product would fill under a quarter of its vectors.
MOST_MASKED_TAPS = 9  # A depthwise window with more would need too many copies of its loop to be rid of its masks.
MOST_WRITTEN_TAPS = 49


class Convolver:
    def __init__(self, b: Emitter, graph: Graph, options: Options, examples: Examples) -> None:
        self.b, self.graph, self.options, self.examples = b, graph, options, examples
        self.stored: dict[tuple[Value, Shape], Value] = {}

    def convolve(self, convolution: Convolution) -> Value:
        b, rank, outputs = self.b, len(convolution.dimensions), convolution.outputs
        b.for_c = self.options.becomes_c(convolution.image.device.type)
        if convolution.is_transposed:
            total = self._transposed(convolution)
        elif convolution.groups != 1 and convolution.inputs == 1 and b.facts.at_most(outputs, MOST_DEPTHWISE_OUTPUTS):
            total = self._depthwise(convolution)
        else:
            total = self._dense(convolution)
        # It is [group, pixel, a group's channel].
        if bias := convolution.bias:
            total = b.add(total, b.cast(b.reshape(bias, (total.shape[0], 1, total.shape[2])), total.dtype))
        total = b.permute(b.narrow(total, convolution.dtype), (1, 0, 2))
        total = b.reshape(total, (*_result_pixels(convolution), sizes.mul(convolution.groups, outputs)))
        return b.reshape(b.permute(total, (0, rank + 1, *range(1, rank + 1))), convolution.result.shape)

    # Operands

    def _in_order(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """`value`, read from memory in which its dimensions lie in `order`, and with no gaps."""
        order = order or range(value.rank)
        strides = sizes.contiguous_strides([value.shape[dim] for dim in order])
        wanted, found = (
            tuple(strides[order.index(dim)] for dim in range(value.rank)),
            strided_layout(value, self.b.facts),
        )
        if found and all(size == 1 or ours == theirs for size, ours, theirs in zip(value.shape, found[1], wanted)):
            return value
        if (value, wanted) not in self.stored:
            self.stored[value, wanted] = self.b.store(value, wanted)
        return self.stored[value, wanted]

    def _image(self, convolution: Convolution, stores_padding: bool = False) -> Value:
        """[batch, ..., channel], with its padding unless the convolution is transposed."""
        b, x, rank = self.b, contents_of(self.graph, convolution.image), len(convolution.dimensions)
        channels, plane = sizes.mul(convolution.groups, convolution.inputs), x.shape[-rank:]
        x = b.reshape(x, (convolution.batch, x.shape[-rank - 1], *plane))
        x, order = b.relabel(x, (convolution.batch, channels, *plane)), (0, *range(2, rank + 2), 1)
        if not (stores_padding and convolution.is_padded):
            x = self._in_order(x, order)  # before it is permuted, so that its other readers share the buffer
        x = b.permute(x, order)
        for axis, each in enumerate(() if convolution.is_transposed else convolution.dimensions, 1):
            x = b.pad(x, axis, each.before, each.after, 0)
        return self._in_order(x) if stores_padding else x

    def _windows(self, convolution: Convolution, x: Value) -> Value:
        """[batch, ..., channel, tap...]"""
        for axis, each in enumerate(convolution.dimensions, 1):
            x = self.b.window(x, axis, each.made, each.taps, each.stride, each.dilation)
        return x

    def _weight(self, convolution: Convolution, order: Sequence[int]) -> Value:
        """[group, dimension 0 within a group, dimension 1, tap], permuted by `order`."""
        weight, groups = contents_of(self.graph, convolution.weight), convolution.groups
        weight = weight if unmoved(weight).is_buffer else convolution.weight  # What is computed is computed once.
        shape = groups, sizes.floordiv(weight.shape[0], groups), weight.shape[1], convolution.taps
        return self.b.permute(self.b.reshape(weight, shape), order)

    def _product(self, convolution: Convolution, left: Value, turned: Value, dtype: torch.dtype) -> Value:
        """`turned` is the weight, as [group, column, term]."""
        b, is_late = self.b, convolution.bias is not None
        right, is_fixed = b.permute(turned, (0, 2, 1)), is_frozen(self.graph, turned)
        if b.for_c and strips.suits(right) and (is_fixed or convolution.taps != 1):
            operands = [strips.read_back(b, strips.stored(b, right), right.shape[-1])]
            if not convolution.is_transposed and winograd.pays(
                convolution, likely(left.shape[1], self.examples), is_fixed
            ):
                operands = [right, winograd.transformed(b, right)]
            shape, strip = (*left.shape[:-1], right.shape[-1]), strips.width_for(right.shape[-1])
            return b.pure("contract", [left, *operands], shape, tf32=False, strip=strip)
        right = b.permute(self._in_order(turned), (0, 2, 1))
        tf32 = allows_tf32(left.dtype) and context.convolves_in_tf32()
        return b.contract(left, right, dtype, tf32, rounds_late=is_late)

    # Each of these returns [group, pixel, a group's channel], in which all groups may also count as one.

    def _dense(self, convolution: Convolution) -> Value:
        b, rank, groups, inputs = self.b, len(convolution.dimensions), convolution.groups, convolution.inputs
        has_short_runs = b.for_c and groups == 1 and bool(b.facts.less(inputs, FEW_CHANNELS))
        windows = self._windows(convolution, self._image(convolution, stores_padding=has_short_runs))
        pixels, depth = sizes.product(_result_pixels(convolution)), sizes.mul(convolution.taps, inputs)
        windows = b.reshape(windows, (*windows.shape[: rank + 1], groups, inputs, *windows.shape[-rank:]))
        left = b.permute(windows, (rank + 1, *range(rank + 1), *range(rank + 3, windows.rank), rank + 2))
        turned = b.reshape(self._weight(convolution, (0, 1, 3, 2)), (groups, convolution.outputs, depth))
        return self._product(convolution, b.reshape(left, (groups, pixels, depth)), turned, convolution.dtype)

    def _depthwise(self, convolution: Convolution) -> Value:
        b, rank, taps = self.b, len(convolution.dimensions), convolution.taps
        x = self._image(convolution, stores_padding=b.for_c and not b.facts.at_most(taps, MOST_MASKED_TAPS))
        windows = b.widen(self._windows(convolution, x))
        windows = b.reshape(windows, (*windows.shape[: rank + 2], 1, *windows.shape[-rank:]))
        weight = b.permute(self._in_order(self._weight(convolution, (3, 0, 1, 2))), (1, 2, 3, 0))
        weight = b.widen(b.reshape(weight, (*weight.shape[:2], *windows.shape[-rank:])))
        if b.for_c and isinstance(taps, int) and taps <= MOST_WRITTEN_TAPS:
            total = _written_out(b, windows, weight, rank)
        else:
            total = b.reduce("sum", b.mul(windows, weight), range(rank + 3, windows.rank))
        return b.reshape(total, (1, sizes.product(total.shape[:-2]), sizes.product(total.shape[-2:])))

    def _transposed(self, convolution: Convolution) -> Value:
        b, rank, groups, outputs = self.b, len(convolution.dimensions), convolution.groups, convolution.outputs
        x, taps = self._image(convolution), convolution.weight.shape[2:]
        left = b.permute(b.reshape(x, (sizes.product(x.shape[:-1]), groups, convolution.inputs)), (1, 0, 2))
        turned = self._weight(convolution, (0, 3, 2, 1))
        turned = b.reshape(turned, (groups, sizes.mul(convolution.taps, outputs), convolution.inputs))
        terms = self._product(convolution, left, turned, dtypes.wide(convolution.dtype))
        terms = b.reshape(terms, (groups, *x.shape[:-1], *taps, outputs))
        terms = b.permute(terms, (*range(rank + 2), terms.rank - 1, *range(rank + 2, terms.rank - 1)))
        sweeps = [
            Sweep(axis, each.given, each.taps, each.stride, each.before, each.dilation)
            for axis, each in enumerate(convolution.dimensions, 2)
        ]
        total = overlapped(b, terms, sweeps, (groups, *_result_pixels(convolution), outputs))
        return b.reshape(total, (groups, sizes.product(total.shape[1:-1]), outputs))


def _result_pixels(convolution: Convolution) -> tuple[Size, ...]:
    return convolution.batch, *(each.made for each in convolution.dimensions)


def _written_out(b: Emitter, windows: Value, weight: Value, rank: int) -> Value:
    """The sum of their products over the last `rank` dimensions. Each line of a window is a chain of its own."""
    pairs = [(select(b, windows, -rank, tap), select(b, weight, -rank, tap)) for tap in range(weight.shape[-rank])]
    if rank > 1:
        return functools.reduce(b.add, (_written_out(b, *pair, rank - 1) for pair in pairs))
    return functools.reduce(lambda total, pair: b.fma(*pair, total), pairs, b.full((), 0, weight.dtype, weight.device))
