"""Run convolutions channels-last, which spares the libraries a reordering of each input and result.

Their weights are stored that way. Each input is copied to that layout and each result back, so the rest of the model
sees eager's strides. The copies are pure ops, which cancel in the kernels between one convolution and the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.export.tracing.capture import Captured
from fuser.frontend.export.tracing.weight_table import Held, order_of
from fuser.torch_private.exported_programs import example_of

aten = torch.ops.aten
_CONVOLUTIONS = aten.conv2d.default, aten.conv2d.padding, aten.convolution.default
_TYPES = torch.float32, torch.float16, torch.bfloat16  # For others there is no such kernel.
_CONTIGUOUS, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def choose_layouts(entries: Iterable[tuple[Captured, Mapping[str, Sequence[Held]]]]) -> None:
    """A weight is laid out anew if every entry point only convolves with it. One alone would not pay for the copies."""
    readers: dict[Held, list[bool]] = {}
    for captured, weights in entries:
        for node in captured.program.graph.find_nodes(op="placeholder"):
            for held in weights.get(node.name, ()):
                is_plain = len(weights[node.name]) == 1
                readers.setdefault(held, []).extend(is_plain and convolves_with(each, node) for each in node.users)
    chosen = [held for held, uses in readers.items() if uses and all(uses) and held.order == _CONTIGUOUS]
    for held in chosen * (len(chosen) > 1):
        held.is_relaid = True
        if not held.tensor.permute(_CHANNELS_LAST).is_contiguous():
            held.order = _CHANNELS_LAST


def convolves_with(user: fx.Node, weight: fx.Node) -> bool:
    if user.target not in _CONVOLUTIONS or [i for i, each in enumerate(user.args) if each is weight] != [1]:
        return False
    image: Any = user.all_input_nodes[0].meta["val"]
    return image.dim() == 4 and image.dtype in _TYPES


def convolved(node: fx.Node, image: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The result of a convolution whose weight was laid out anew."""
    op: Any = node.target
    result = op(image.clone(memory_format=torch.channels_last), *args, **kwargs)
    traced = node.meta["val"]
    order = order_of(torch.empty_strided(example_of(traced.shape), example_of(traced.stride()), device="meta"))
    return result if order == _CHANNELS_LAST else result.clone(memory_format=torch.contiguous_format)
