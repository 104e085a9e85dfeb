"""Run convolutions channels-last, and fold a frozen batch norm into the convolution before it.

Libraries compute in that layout, and reorder any other on the way in and out. Pure ops have no layout, so the kernels
between two convolutions simply read and write the new one. Whatever needs eager's strides gets a copy that has them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from fuser.graph.calls import add_call, arguments_of
from fuser.graph.freezing import is_frozen
from fuser.graph.ir import Graph, Node, Value, map_leaves
from fuser.graph.primitives.kinds import KIND_OF, Kind
from fuser.graph.uses import Users, live_nodes, returned_values, users_of
from fuser.graph.views import contents_of, fills_its_span
from fuser.passes.rewriting import Rewriter
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Shape

FORWARD, BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"
_WEIGHT_POSITION = {FORWARD: 1, BACKWARD: 2, "aten.conv2d.default": 1}  # The operands before the weight are images.

# Fewer convolutions do not pay for the copies at the two ends. Ahead of time the weights are stored channels-last.
FEWEST, FEWEST_AHEAD_OF_TIME = 3, 2
_TYPES = {"cpu": (torch.float32, torch.bfloat16), "cuda": (torch.float16, torch.bfloat16)}
TYPES_AHEAD_OF_TIME = torch.float32, torch.float16, torch.bfloat16  # One set of weights serves every target.


def channels_last(shape: Shape) -> Shape:
    batch, *plane, channel = sizes.contiguous_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *plane


def run_channels_last(graph: Graph, ahead_of_time: bool = False, has_gradients: bool = False) -> dict[Value, Value]:
    """Returns, for each result that is now channels-last and still needed with eager's strides, that copy.

    A graph with gradients goes through this whole, so that what it saves is channels-last too. Its calls are marked,
    and when its two halves come here again they are left as they are.
    """
    calls = [node for node in live_nodes(graph) if _is_eligible(node, ahead_of_time)]
    for call in calls:
        call.attrs = {**call.attrs, "has_layout": True}
    if sum(call.attrs["op"] != BACKWARD for call in calls) < (FEWEST_AHEAD_OF_TIME if ahead_of_time else FEWEST):
        calls = [call for call in calls if ahead_of_time and _has_stored_weight(graph, call)]
    chosen = {call for call in calls if not _has_costly_weight(graph, call, has_gradients)}
    if not chosen:
        return {}
    layouts = _Layouts(graph)
    for node in graph.nodes:
        layouts.origin = node.origin
        if node in chosen:
            layouts.add_convolution(node, has_gradients)
        else:
            layouts.add_other(node)
    graph.outputs = map_leaves(layouts.with_eager_strides, graph.outputs)
    graph.nodes = layouts.graph.nodes
    prefer_channels_last(graph)
    return layouts.copies


def _is_eligible(node: Node, ahead_of_time: bool) -> bool:
    if node.op != "call" or node.attrs["op"] not in _WEIGHT_POSITION or "has_layout" in node.attrs:
        return False
    operands = node.inputs[: _WEIGHT_POSITION[node.attrs["op"]] + 1]
    dtype, kind = operands[0].dtype, operands[0].device.type
    if not all(value.rank == 4 and value.strides is not None and value.dtype == dtype for value in operands):
        return False
    if ahead_of_time:
        return dtype in TYPES_AHEAD_OF_TIME
    has_library = torch.backends.cudnn.enabled if kind == "cuda" else torch.backends.mkldnn.enabled
    return dtype in _TYPES.get(kind, ()) and bool(has_library)


def _weight(call: Node) -> Value:
    return call.inputs[_WEIGHT_POSITION[call.attrs["op"]]]


def _is_pointwise(weight: Value) -> bool:
    """Such a weight is the same in memory in both layouts."""
    return weight.shape[2:] == (1, 1)


def _has_stored_weight(graph: Graph, call: Node) -> bool:
    """Whether the call would copy a channels-last weight, as it may where export's entry points share one."""
    weight = _weight(call)
    return contents_of(graph, weight).strides == channels_last(weight.shape) != weight.strides


def _has_costly_weight(graph: Graph, call: Node, has_gradients: bool) -> bool:
    """Whether reordering the weight at each call would cost more than the images gain."""
    weight, image = _weight(call), call.inputs[_WEIGHT_POSITION[call.attrs["op"]] - 1]
    is_redone = has_gradients or not is_frozen(graph, weight)
    return is_redone and not _is_pointwise(weight) and sizes.typical(weight.numel) > 4 * sizes.typical(image.numel)


class _Layouts(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.old = graph
        self.eager_strides: dict[Value, Shape | None] = {}  # of the results that are now channels-last
        self.copies: dict[Value, Value] = {}  # of those results, with eager's strides
        self.images: dict[Value, Value] = {}  # for some contents, a channels-last buffer that holds them

    def add_convolution(self, call: Node, has_gradients: bool) -> None:
        """In training the library reorders the weight, since a copy that we made would be saved for backward."""
        weight, count = _weight(call), _WEIGHT_POSITION[call.attrs["op"]]
        if not (has_gradients or _is_pointwise(weight)):
            count += 1
        call.inputs = (*map(self.image, call.inputs[:count]), *map(self.with_eager_strides, call.inputs[count:]))
        self.keep(call)
        for path, result in zip(call.attrs["paths"], call.outputs):
            is_unchanged = path == (1,) and _is_pointwise(weight)  # the weight's gradient
            if result.rank == 4 and not is_unchanged and result.strides != channels_last(result.shape):
                self.eager_strides[result], result.strides = result.strides, channels_last(result.shape)

    def add_other(self, node: Node) -> None:
        if KIND_OF[node.op] is Kind.NON_FUSIBLE:
            node.inputs = tuple(map(self.with_eager_strides, node.inputs))
        elif node.op == "assign":
            node.inputs = self.with_eager_strides(node.inputs[0]), *node.inputs[1:]
        for result in node.outputs:
            if result.base in self.copies:
                result.base = self.copies[result.base]
        self.keep(node)

    def image(self, buffer: Value) -> Value:
        strides, contents = channels_last(buffer.shape), contents_of(self.old, buffer)
        if contents.is_buffer and contents.strides == strides:
            return contents
        if buffer.strides == strides and buffer.memory not in self.copies.values():
            return buffer
        if contents not in self.images:
            self.images[contents] = self.store(contents, strides)
        return self.images[contents]

    def with_eager_strides(self, value: Any) -> Any:
        if not isinstance(value, Value) or value not in self.eager_strides:
            return value
        if value not in self.copies:
            assert value.node is not None
            user, self.origin = self.origin, value.node.origin  # If that is in forward, the copy must be too.
            self.copies[value] = self.store(value, self.eager_strides[value])
            self.origin = user
        return self.copies[value]


def prefer_channels_last(graph: Graph, generated: Iterable[Value] = ()) -> None:
    """Should a pure value that is computed from channels-last images be stored, let it be channels-last too.

    That includes their pooling windows, which have further dimensions. `generated` are convolutions' pure results.
    """
    images = {value for value in generated if value.rank >= 3}
    for node in graph.nodes:
        for value in node.outputs:
            if value.is_buffer:
                if value.rank == 4 and value.strides == channels_last(value.shape):
                    images.add(value)
            elif value in images or any(x in images and _is_like(value, x) for x in node.inputs):
                images.add(value)
                value.eager_strides = channels_last(value.shape)


def _is_like(value: Value, image: Value) -> bool:
    return value.rank >= min(image.rank, 4) and value.shape[:2] == image.shape[:2]


def fold_batch_norms(graph: Graph) -> None:
    """Turn `(convolution(x, w, bias) - mean) * scale + shift` into `convolution(x, w * scale) + offset`.

    The weight and the scale must be frozen, so that their product is computed once. The offset is left to the kernel
    that follows, where it costs nothing.
    """
    if not graph.frozen or not any(node.op == "call" and node.attrs["op"] == FORWARD for node in graph.nodes):
        return
    live = replace(graph, nodes=live_nodes(graph))
    users, returned = users_of(live), returned_values(live)
    calls = (node for node in live.nodes if node.op == "call" and returned.isdisjoint(node.outputs))
    norms = {norm: call for call in calls if (norm := _foldable_norm(graph, call, users))}
    b = Rewriter(graph)
    for node in graph.nodes:
        if node in norms:
            b.origin = node.origin
            b.redefine(node.output, _folded(b, graph, norms[node], node))
        else:
            b.keep(node)
    graph.nodes = b.graph.nodes


def _foldable_norm(graph: Graph, call: Node, users: Users) -> Node | None:
    """The `mul` or `fma` that ends a batch norm, if `call` is a convolution that only the norm reads."""
    if call.attrs["op"] != FORWARD or call.output.dtype != torch.float32:
        return None
    match users.get(call.output):
        case [Node(op="sub") as centring] if "batch_norm" in centring.origin.op and centring.inputs[0] is call.output:
            scalings = users.get(centring.output, [])
        case _:
            return None
    if len(scalings) != 1 or scalings[0].op not in ("mul", "fma") or scalings[0].inputs[0] is not centring.output:
        return None
    mean, (_, scale, *shift) = centring.inputs[1], scalings[0].inputs
    lines = [_channel_line(value) for value in (scale, mean, *shift)]
    _, weight, _, _, _, _, is_transposed, *_ = arguments_of(call)
    is_fixed = lines[0] is not None and is_frozen(graph, lines[0]) and is_frozen(graph, weight)
    return scalings[0] if is_fixed and all(lines) and not is_transposed else None


def _channel_line(value: Value) -> Value | None:
    """[1, channels, 1, ...], if `value` is such a line repeated over the batch and the image."""
    line = value
    while line.node and line.op == "broadcast":
        line = line.node.inputs[0]
    is_line = all(size == 1 for axis, size in enumerate(line.shape) if axis != 1)
    return line if is_line and line.shape[1] == value.shape[1] else None


def _folded(b: Rewriter, graph: Graph, call: Node, scaling: Node) -> Value:
    image, weight, bias, *settings = arguments_of(call)
    centred, *operands = scaling.inputs
    assert centred.node is not None
    lines = (_channel_line(value) for value in (centred.node.inputs[1], *operands))
    mean, scale, *shift = (b.reshape(line, line.shape[1:2]) for line in lines if line)

    def along(line: Value, axis: int, like: Value) -> Value:
        shape = [size if dim == axis else 1 for dim, size in enumerate(like.shape)]
        return b.broadcast(b.reshape(line, shape), like.shape)

    offset = b.mul(b.sub(b.relabel(bias, mean.shape), mean) if bias else b.neg(mean), scale)
    offset = b.store(b.add(offset, shift[0]) if shift else offset)
    scaled = b.mul(contents_of(graph, weight), along(scale, 0, weight))
    scaled = b.store(scaled, weight.strides if fills_its_span(weight) else None)
    result = replace(call.output, node=None)
    add_call(
        b,
        torch.ops.aten.convolution.default,
        [image, scaled, None, *settings],
        {},
        [((), result)],
        call.attrs["reason"],
    )
    return b.add(result, along(offset, 1, result))
