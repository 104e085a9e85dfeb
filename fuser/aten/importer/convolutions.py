"""Run a graph's convolutions channels-last, and fold a frozen batch norm into the convolution before it.

Libraries compute in that layout, and reorder any other on the way in and out. Here only the kernels between
convolutions see it: whatever needs eager's strides gets a copy.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced
from fuser.graph.calls import add_call
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, OperandRef, Value
from fuser.graph.views import fills_its_span
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape

if TYPE_CHECKING:
    from fuser.aten.importer.importer import Importer

aten = torch.ops.aten
FEWEST = 3  # convolutions, which pay for the copies at the two ends
_TYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float16, torch.bfloat16)}


def _channels_last(shape: Shape) -> Shape:
    batch, *plane, channel = sizes.contiguous_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *plane


def _is_an_image(example: Any) -> bool:
    is_dense = example.layout == torch.strided and example.dim() == 4
    has_library = torch.backends.cudnn.enabled if example.is_cuda else torch.backends.mkldnn.enabled
    return is_dense and example.dtype in _TYPES.get(example.device.type, ()) and bool(has_library)


def pays(graph: fx.Graph) -> bool:
    found = graph.find_nodes(op="call_function", target=aten.convolution.default)
    return sum(_is_an_image(node.meta["val"]) for node in found) >= FEWEST


def relaid(importer: Importer, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In training a weight is left to the library, since a copy of it would be saved."""
    images = 1 if op is aten.convolution.default else 2
    if not importer.runs_channels_last or not all(_is_an_image(each.example) for each in args[: images + 1]):
        return None
    buffers, weight = importer.buffers, args[images].pure
    is_reordered, image = weight.shape[2:] != (1, 1), args[images - 1].pure
    is_redone = importer.has_gradients or not is_frozen(importer.graph, weight)
    if is_redone and is_reordered and sizes.typical(weight.numel) > 4 * sizes.typical(image.numel):
        return None  # Reordering the weight at each call would cost more time and memory than the images do.
    count = images + (is_reordered and not importer.has_gradients)
    args = *(buffers.laid_out(each.pure, _channels_last(each.pure.shape)) for each in args[:count]), *args[count:]
    returned, results, _ = importer.results_of(node)
    for position, traced in enumerate(returned if isinstance(returned, tuple | list) else [returned]):
        if not traced or traced.pure.rank != 4 or (position == 1 and not is_reordered):
            continue
        if traced.pure.strides != (strides := _channels_last(traced.pure.shape)):
            traced.pure.strides, traced.buffer, traced.origin = strides, None, importer.b.origin
            traced.escapes = any(each in importer.escaping for each in (node, *node.users))
    args, kwargs = buffers.in_memory((args, kwargs))
    add_call(importer.b, op, args, kwargs, results, "a library does it best")
    return returned


def prefer_channels_last(graph: Graph) -> None:
    """For the images that are computed from convolutions' results, and their windows, should they be stored."""
    images: set[Value] = set()
    for node in graph.nodes:
        for value in (each for each in node.outputs if each.rank >= 4):
            if value.is_buffer:
                images.update([value] * (value.rank == 4 and value.strides == _channels_last(value.shape)))
            elif any(each in images and each.shape[:2] == value.shape[:2] for each in node.inputs):
                images.add(value)
                value.eager_strides = _channels_last(value.shape)


def with_batch_norm(importer: Importer, node: fx.Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The scale goes into the weights. The shift stays with the kernel that follows, as a bias would."""
    b, (x, scale, shift, centre, variance, _, eps) = importer.b, args
    call, source = x.pure.node, node.all_input_nodes[0]
    while source.target is aten.clone.default and len(source.users) == 1:
        source = source.all_input_nodes[0]
    if source.target is not aten.convolution.default or len(source.users) != 1 or call.op != "call":
        return None
    image, weight, bias, *rest = (
        call.inputs[x.position] if isinstance(x, OperandRef) else x for x in call.attrs["args"]
    )
    fixed, is_transposed = [weight, *(each.pure for each in (scale, variance) if each)], rest[3]
    if is_transposed or not isinstance(eps, float) or not all(is_frozen(b.graph, each) for each in fixed):
        return None
    if x.pure.dtype != torch.float32 or any(each.args[1] != 0 and each.users for each in node.users):
        return None
    factor = b.rsqrt(b.add(variance.pure, eps))
    factor = b.mul(factor, scale.pure) if scale else factor
    offset = b.mul(b.sub(bias, centre.pure) if bias else b.neg(centre.pure), factor)
    offset = b.store(b.add(offset, shift.pure) if shift else offset)
    pure_weight = weight.node.inputs[0] if weight.op == "store" else weight
    scaled = b.mul(pure_weight, b.reshape(factor, [factor.shape[0], *[1] * (weight.rank - 1)]))
    scaled = b.store(scaled, weight.strides if fills_its_span(weight) else None)
    result = replace(x.pure, node=None)
    add_call(b, aten.convolution.default, [image, scaled, None, *rest], {}, [((), result)], call.attrs["reason"])
    example, *others = node.meta["val"]
    total = importer.as_traced(b.add(result, b.reshape(offset, [offset.shape[0], *[1] * (weight.rank - 2)])), example)
    escapes = any(each in importer.escaping for each in node.users)
    return [Traced(example, total, escapes=escapes, origin=b.origin), *(None for _ in others)]
