"""Layers that keep their weight as integers, and compute what the layers that they stand for do."""

from __future__ import annotations

import functools
from types import EllipsisType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser.frontend.quantizing.rounding import rounded


class QuantizedMatrix(nn.Module):
    """A weight with a row for each output. Tied layers share one, so they stay tied when the model is moved.

    At 4 bits a code is stored plus 8, with a group's first half in the low nibbles and its second in the high ones.
    """

    codes: Tensor
    scales: Tensor
    like: Tensor  # It is empty, and has the weight's dtype, so that `to` changes that.

    def __init__(self, weight: Tensor, bits: int, is_a_table: bool) -> None:
        super().__init__()
        self.bits, self.columns = bits, weight.shape[1]
        codes, scales = rounded(weight, bits, is_a_table)
        if bits == 4:
            low, high = (codes + 8).to(torch.uint8).chunk(2, -1)
            codes = low | high << 4
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("like", weight.new_empty(0), persistent=False)

    def rows(self, which: Tensor | EllipsisType = ...) -> Tensor:
        codes, scales = (each if which is ... else _looked_up(each, which) for each in (self.codes, self.scales))
        values = codes.float() if self.bits == 8 else torch.cat((codes & 15, codes >> 4), -1).float() - 8
        values = (values * scales.float()).flatten(-2)
        return (values if values.shape[-1] == self.columns else values[..., : self.columns]).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"{self.codes.shape[0]}, {self.columns}, bits={self.bits}"


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    """Unlike `table[indices]`, it refuses a negative index."""
    return F.embedding(indices, table.flatten(1)).unflatten(-1, table.shape[1:])


class QuantizedLayer(nn.Module):
    """What takes the place of a layer's parameter `weight`. The layer keeps its own class as a base."""

    matrix: QuantizedMatrix
    bases: tuple[type, type]

    @property
    def weight(self) -> Tensor:
        return self.matrix.rows()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class is made at run time, so pickle cannot find that by name."""
        return _blank, self.bases, self.__getstate__()


class QuantizedLinear(QuantizedLayer):
    """`nn.Linear`'s own `forward` serves."""


class QuantizedConv1D(QuantizedLayer):
    """For `transformers`' linear layer, whose weight has a row for each input."""

    bias: Tensor

    @property
    def weight(self) -> Tensor:
        return self.matrix.rows().T

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.matrix.rows(), self.bias)


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.rows(input)


@functools.cache
def class_for(own: type, quantized: type) -> type:
    """A subclass of an embedding comes first, so that its `forward` runs, and reaches ours through `super()`."""
    if issubclass(quantized, own):
        bases: tuple[type, ...] = (quantized,)
    else:
        bases = (own, quantized) if quantized is QuantizedEmbedding else (quantized, own)
    return type(f"Quantized{own.__name__}", bases, {"bases": (own, quantized), "__module__": __name__})


def _blank(own: type, quantized: type) -> Any:
    return object.__new__(class_for(own, quantized))
