"""Store convolutions' weights channels-last, the layout in which `fuser.passes.convolutions` runs them.

The model itself is traced with a contiguous copy of such a weight, so that it sees eager's strides. That copy is a pure
op, and the pass reads the stored weight in its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.export.tracing.capture import Captured
from fuser.frontend.export.tracing.weight_table import Held
from fuser.passes.convolutions import FEWEST_AHEAD_OF_TIME, TYPES_AHEAD_OF_TIME

_CONVOLUTIONS = torch.ops.aten.conv2d.default, torch.ops.aten.conv2d.padding, torch.ops.aten.convolution.default
_CONTIGUOUS, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def choose_layouts(entries: Iterable[tuple[Captured, Mapping[str, Sequence[Held]]]]) -> None:
    """A weight is stored channels-last if all that any entry point does with it is to convolve."""
    uses: dict[Held, list[bool]] = {}
    for captured, weights in entries:
        for node in captured.program.graph.find_nodes(op="placeholder"):
            parts = weights.get(node.name, ())  # A tensor subclass has several.
            for held in parts:
                uses.setdefault(held, []).extend(len(parts) == 1 and _convolves_with(user, node) for user in node.users)
    chosen = [held for held, convolves in uses.items() if convolves and all(convolves) and held.order == _CONTIGUOUS]
    if len(chosen) < FEWEST_AHEAD_OF_TIME:
        return
    for held in chosen:
        if not held.tensor.permute(_CHANNELS_LAST).is_contiguous():
            held.order, held.is_relaid = _CHANNELS_LAST, True


def _convolves_with(user: fx.Node, weight: fx.Node) -> bool:
    if user.target not in _CONVOLUTIONS or [i for i, operand in enumerate(user.args) if operand is weight] != [1]:
        return False
    image: Any = user.all_input_nodes[0].meta["val"]
    return image.dim() == 4 and image.dtype in TYPES_AHEAD_OF_TIME
