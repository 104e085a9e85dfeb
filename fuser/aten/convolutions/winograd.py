"""The weights for Winograd's F(2, 3), by which a CPU does a 3 x 3 convolution with 4/9 of the multiplications.

They are a third operand of the product, whose meaning stays that of the first two: see targets/c/products/winograd.py.
F(4, 3) would save more, but its error is two to five times that of PyTorch's own kernels.
"""

from __future__ import annotations

import torch

from fuser.aten.convolutions.arguments import Convolution
from fuser.graph.emitter import Emitter
from fuser.graph.ir import Value
from fuser.passes import strips
from fuser.symbolic import sizes

FEWEST_CHANNELS = 32  # With fewer, transforming the pixels and the results takes what the products save.
# Each tile of 2 x 2 results reads all the weights, which are 16/9 as many. Fewer tiles would wait for memory.
FEWEST_PIXELS, FEWEST_PIXELS_UNFROZEN = 36, 1024  # The second pay for transforming the weights at each call.


def pays(convolution: Convolution, pixels: int, is_frozen: bool) -> bool:
    dimensions, channels = convolution.dimensions, (convolution.inputs, convolution.outputs)
    if convolution.groups != 1 or [(each.taps, each.stride, each.dilation) for each in dimensions] != [(3, 1, 1)] * 2:
        return False
    if any(sizes.is_symbolic(count) or count < FEWEST_CHANNELS for count in channels) or channels[0] % strips.VECTOR:
        return False
    is_a_plane = all(sizes.typical(size) > 2 for each in dimensions for size in (each.given, each.made))
    return is_a_plane and pixels >= (FEWEST_PIXELS if is_frozen else FEWEST_PIXELS_UNFROZEN)


def transformed(b: Emitter, weight: Value) -> Value:
    """The strips of [4 x 4 points and channel, column], from [1, 3 x 3 taps and channel, column]. It rounds once."""
    channels, columns = weight.shape[1] // 9, weight.shape[2]
    points = b.cast(b.reshape(weight, (3, 3, channels, columns)), torch.float64)
    for axis in (0, 1):
        first, middle, last = (b.slice(points, axis, tap, 1) for tap in range(3))
        ends = b.add(first, last)
        points = b.concat([first, b.mul(b.add(ends, middle), 0.5), b.mul(b.sub(ends, middle), 0.5), last], axis)
    return strips.stored(b, b.reshape(b.cast(points, torch.float32), (16 * channels, columns)))
