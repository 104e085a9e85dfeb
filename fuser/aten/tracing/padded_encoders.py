"""`nn.TransformerEncoder` in inference leaves padding out, and gives zeros there. While it is exported, it does not.

This puts the zeros back. As in eager, they apply only if every sequence of the batch has its padding last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fuser.torch_private import patches


@contextmanager
def zeroing_padding(model: nn.Module) -> Iterator[None]:
    """For `torch.export`, which runs the model's own Python."""
    encoders = [each for each in model.modules() if type(each).forward is nn.TransformerEncoder.forward]
    nested: list[Any] = [each for each in encoders if getattr(each, "use_nested_tensor", False)]
    with ExitStack() as stack:
        for layer in {layer for each in nested if not each.layers[0].training for layer in each.layers}:
            forward = functools.partial(_padded_layer, layer.forward)
            stack.enter_context(patches.with_attribute(layer, "forward", forward))
        yield


def _padded_layer(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mask = kwargs.get("src_key_padding_mask")
    if (
        mask is None
        or kwargs.get("src_mask") is not None
        or x.dim() != 3
        or not torch.backends.mha.get_fastpath_enabled()
    ):
        return forward(x, *args, **kwargs)
    hidden = mask != 0
    padding = (hidden & ((hidden.cumsum(1) != 0) == hidden).all()).unsqueeze(2)
    return forward(x.masked_fill(padding, 0), *args, **kwargs).masked_fill(padding, 0)
