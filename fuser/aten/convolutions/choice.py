"""Whether a convolution is generated or left to a library. Either way, the reason is what `explain` shows.

tests/performance/convolution_shapes.py times both.
"""

from __future__ import annotations

import torch

from fuser.aten.convolutions.arguments import Convolution
from fuser.aten.rules.registry import Unfusible
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph
from fuser.graph.primitives import dtypes
from fuser.options import DEVICES, Options
from fuser.passes.strips import VECTOR

TYPES = torch.float32, torch.float64, *dtypes.HALVES


def reason_to_generate(graph: Graph, convolution: Convolution, options: Options) -> str:
    """Raises `Unfusible` with the reason not to, if that is the choice."""
    if options.eager_rounding:
        raise Unfusible("eager_rounding asks for eager's very sums, which only the library gives")
    if options.products == "library":
        raise Unfusible("the options ask for the library's products")
    _check_arguments(graph, convolution)
    if options.products == "generated":
        return "the options ask for generated products"
    if not options.becomes_c(convolution.image.device.type):
        raise Unfusible("a GPU's library does it best")
    if convolution.dtype != torch.float32:
        raise Unfusible("the library is faster in this type")
    if not is_frozen(graph, convolution.weight):
        raise Unfusible("a kernel is faster only if the weight is frozen")
    if convolution.is_transposed:
        raise Unfusible("the library is faster for a transposed convolution")
    channels = convolution.groups if convolution.inputs == 1 and convolution.outputs == 1 else convolution.outputs
    if not graph.facts.at_most(VECTOR, channels):
        raise Unfusible("the library is faster with so few channels in a group")
    return "its weight is laid out once for a kernel, which takes in the work around it"


def _check_arguments(graph: Graph, convolution: Convolution) -> None:
    """What eager refuses is left to it, so that its own error comes when the program reaches the call."""
    image = convolution.image
    tensors = [each for each in (image, convolution.weight, convolution.bias, convolution.result) if each]
    if any((each.dtype, each.device) != (image.dtype, image.device) for each in tensors):
        raise Unfusible("its operands differ in type or device")
    if image.dtype not in TYPES or image.device.type not in DEVICES or any(each.strides is None for each in tensors):
        raise Unfusible("only convolutions of dense tensors of floats are generated")
    if any(graph.facts.at_most(low, high) is False for low, high, _ in convolution.demands()):
        raise Unfusible("eager refuses its sizes, or they leave nothing to sum")
    steps = (size for each in convolution.dimensions for size in (each.taps, each.stride, each.dilation))
    if convolution.is_transposed and not all(
        isinstance(size, int) for size in steps
    ):  # It would take minutes to lower.
        raise Unfusible("it is transposed, and its window, stride or dilation is dynamic")
