"""A convolution in primitives. Its image is read channels-last, and its result comes out so.

    dense, or in groups     [pixel, tap and channel] of windows, times [tap and channel, result's channel]
    depthwise               a product with no columns for each channel; or else a sum over each window
    to one channel          a depthwise one, and then a sum over the channels
    transposed              [pixel, channel] times [channel, tap and result's channel]; then overlapping windows add up

Padding is zeros, which are multiplied like any other element.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser.aten.convolutions import winograd
from fuser.aten.convolutions.arguments import Convolution
from fuser.aten.importer.rounding import as_in_memory
from fuser.aten.rules.pooling import Sweep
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
FEWEST_DEPTHWISE_CHANNELS = strips.VECTOR  # for the CPU's microkernel, whose lanes are channels
MOST_DEPTHWISE_OUTPUTS = 3  # for one group. A product would fill under a quarter of its vectors.


class Convolver:
    def __init__(self, b: Emitter, graph: Graph, options: Options, examples: Examples) -> None:
        self.b, self.graph, self.options, self.examples = b, graph, options, examples
        self.stored: dict[tuple[Value, Shape], Value] = {}

    def convolve(self, convolution: Convolution) -> Value:
        b, rank, outputs = self.b, len(convolution.dimensions), convolution.outputs
        has_many_inputs = b.facts.at_most(FEWEST_DEPTHWISE_CHANNELS, convolution.inputs)
        b.for_c = self.options.becomes_c(convolution.image.device.type)
        if convolution.is_transposed:
            total = self._transposed(convolution)
        elif convolution.inputs == 1 and b.facts.at_most(outputs, MOST_DEPTHWISE_OUTPUTS):
            total = self._depthwise(convolution)
        elif b.for_c and convolution.groups == outputs == 1 and convolution.taps != 1 and has_many_inputs:
            total = self._to_one_channel(convolution)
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
        wanted, found = _strides_in_order(value.shape, order or range(value.rank)), strided_layout(value, self.b.facts)
        if found and all(size == 1 or ours == theirs for size, ours, theirs in zip(value.shape, found[1], wanted)):
            return value
        if (value, wanted) not in self.stored:
            self.stored[value, wanted] = self.b.store(value, wanted)
        return self.stored[value, wanted]

    def _unpadded(self, convolution: Convolution) -> Value:
        """[batch, channel, ...]"""
        b, x, rank = self.b, contents_of(self.graph, convolution.image), len(convolution.dimensions)
        channels, plane = sizes.mul(convolution.groups, convolution.inputs), x.shape[-rank:]
        x = b.reshape(x, (convolution.batch, x.shape[-rank - 1], *plane))
        return b.relabel(x, (convolution.batch, channels, *plane))

    def _padded(self, convolution: Convolution, x: Value, stores_padding: bool = False) -> Value:
        """[batch, ..., channel], in memory. A transposed convolution has no padding here."""
        b, order = self.b, (0, *range(2, x.rank), 1)
        if not (stores_padding and convolution.is_padded):
            x = self._in_order(x, order)  # before it is permuted, so that its other readers share the buffer
        x = b.permute(x, order)
        for axis, each in enumerate(() if convolution.is_transposed else convolution.dimensions, 1):
            x = b.pad(x, axis, each.before, each.after, 0)
        return self._in_order(x) if stores_padding else x

    def _padded_planes(self, convolution: Convolution, x: Value) -> Value:
        """[batch, ..., channel] too, but in memory the channels lie apart, so that vectors go along the image."""
        for axis, each in enumerate(convolution.dimensions, 2):
            x = self.b.pad(x, axis, each.before, each.after, 0)
        return self.b.permute(self._in_order(x), (0, *range(2, x.rank), 1))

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

    # Each of these returns [group, pixel, a group's channel], though it may cut the channels into other groups.

    def _dense(self, convolution: Convolution) -> Value:
        b, rank, groups, inputs = self.b, len(convolution.dimensions), convolution.groups, convolution.inputs
        has_short_runs = b.for_c and groups == 1 and bool(b.facts.less(inputs, FEW_CHANNELS))
        windows = self._windows(convolution, self._padded(convolution, self._unpadded(convolution), has_short_runs))
        pixels, depth = sizes.product(_result_pixels(convolution)), sizes.mul(convolution.taps, inputs)
        windows = b.reshape(windows, (*windows.shape[: rank + 1], groups, inputs, *windows.shape[-rank:]))
        left = b.permute(windows, (rank + 1, *range(rank + 1), *range(rank + 3, windows.rank), rank + 2))
        turned = b.reshape(self._weight(convolution, (0, 1, 3, 2)), (groups, convolution.outputs, depth))
        return self._product(convolution, b.reshape(left, (groups, pixels, depth)), turned, convolution.dtype)

    def _depthwise(self, convolution: Convolution) -> Value:
        b, taps, pixels = self.b, convolution.taps, sizes.product(_result_pixels(convolution))
        channels, x = sizes.mul(convolution.groups, convolution.outputs), self._unpadded(convolution)
        weight = self._in_order(_widened(b, b.reshape(self._weight(convolution, (3, 0, 1, 2)), (taps, channels))))
        weight = b.permute(weight, (1, 0))
        if convolution.outputs != 1:  # Each of the result's channels gets one in the image.
            (batch, given), plane = x.shape[:2], x.shape[2:]
            x = b.broadcast(b.reshape(x, (batch, given, 1, *plane)), (batch, given, convolution.outputs, *plane))
            x = b.reshape(x, (batch, channels, *plane))
        if not b.for_c:
            return self._sums_of_windows(convolution, self._padded(convolution, x), weight)
        if b.facts.less(channels, FEWEST_DEPTHWISE_CHANNELS):
            return self._sums_of_windows(convolution, self._padded_planes(convolution, x), weight)
        windows = self._windows(convolution, self._padded(convolution, _widened(b, x)))
        left = b.permute(b.reshape(windows, (pixels, channels, taps)), (1, 0, 2))
        total = b.contract(left, b.reshape(weight, (channels, taps, 1)), left.dtype)
        total.eager_strides = 1, channels, 1
        return total

    def _sums_of_windows(self, convolution: Convolution, x: Value, weight: Value) -> Value:
        """`x` is [batch, ..., channel], and `weight` is [channel, tap]."""
        b, rank, windows = self.b, len(convolution.dimensions), self._windows(convolution, x)
        weight = b.reshape(weight, (weight.shape[0], *windows.shape[-rank:]))
        total = b.reduce("sum", b.mul(b.widen(windows), weight), range(rank + 2, windows.rank))
        if b.for_c:
            total.eager_strides = _strides_in_order(total.shape, (0, rank + 1, *range(1, rank + 1)))
        return b.reshape(total, (1, sizes.product(total.shape[:-1]), total.shape[-1]))

    def _to_one_channel(self, convolution: Convolution) -> Value:
        """A product with one column would use one lane of each vector, and this uses them all."""
        b, channels, weight = self.b, convolution.inputs, contents_of(self.graph, convolution.weight)
        weight = b.reshape(weight, (channels, 1, *weight.shape[2:]))
        return b.reduce("sum", self._depthwise(replace(convolution, weight=weight, groups=channels)), [0], keepdim=True)

    def _transposed(self, convolution: Convolution) -> Value:
        b, rank, groups, outputs = self.b, len(convolution.dimensions), convolution.groups, convolution.outputs
        x, taps = self._padded(convolution, self._unpadded(convolution)), convolution.weight.shape[2:]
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


def _strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    strides = sizes.contiguous_strides([shape[dim] for dim in order])
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


def _widened(b: Emitter, x: Value) -> Value:
    """From the very numbers that eager would be given."""
    return b.widen(as_in_memory(b, x))
