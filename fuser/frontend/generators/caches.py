"""`transformers`' static cache, over buffers that have room for the largest batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from fuser.runtime.errors import UnsupportedError


class LayerBuffers(nn.Module):
    """One layer's keys and values, as [max_batch, heads, max_length, features]."""

    keys: Tensor
    values: Tensor

    def __init__(self, example: Any, max_batch: int, max_length: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            _, heads, _, features = (like := getattr(example, name)).shape
            self.register_buffer(name, like.new_zeros(max_batch, heads, max_length, features), persistent=False)


def buffers_like(example: Any, max_batch: int, max_length: int | None) -> nn.ModuleList:
    """`example` is a cache that the model has made and filled. With no `max_length`, the length is the example's."""
    if type(example) is not cache_utils.DynamicCache:
        raise UnsupportedError(f"it keeps its past in a {type(example).__name__}, and not as keys and values")
    for layer in example.layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            raise UnsupportedError(f"its cache has a {type(layer).__name__}, which holds more than keys and values")
    used = [layer for layer in example.layers if layer.is_initialized]
    if not used or used != example.layers[: len(used)]:
        raise UnsupportedError("some of its layers keep no keys and values")
    return nn.ModuleList(LayerBuffers(each, max_batch, max_length or each.keys.shape[2]) for each in used)


class _FirstRows(cache_utils.StaticLayer):
    """A layer of the cache during one call, which uses only the first `batch` sequences.

    A layer with a sliding window is kept whole too. Its mask hides the rest, and any prefix can be returned to.
    """

    def __init__(self, buffers: LayerBuffers, batch: int, length: Tensor) -> None:
        super().__init__(max_cache_len=buffers.keys.shape[2])
        self.buffers, self.cumulative_length, self.is_initialized = buffers, length, True
        self.batch_size, self.dtype, self.device = batch, buffers.keys.dtype, buffers.keys.device
        self._look()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        count = key_states.shape[2]
        places = self.cumulative_length + torch.arange(count, device=self.device)
        self.keys.index_copy_(2, places, key_states)
        self.values.index_copy_(2, places, value_states)
        self.cumulative_length = self.cumulative_length + count
        self._look()
        return self.keys, self.values

    def _look(self) -> None:
        self.keys, self.values = self.buffers.keys[: self.batch_size], self.buffers.values[: self.batch_size]


def static_cache(buffers: Iterable[Any], batch: int, length: Tensor) -> Any:
    """Its layers hold `length` tokens. They are ours, so it is not made from a configuration."""
    cache = object.__new__(cache_utils.StaticCache)
    cache_utils.Cache.__init__(cache, layers=[_FirstRows(each, batch, length) for each in buffers])
    return cache


def with_source(own: Any, of_source: Any, is_filled: bool) -> Any:
    """A decoder's cache of its own tokens, joined with that of the encoder's results."""
    cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
    cache.cross_attention_cache, cache.is_updated = of_source, dict.fromkeys(range(len(of_source.layers)), is_filled)
    return cache
