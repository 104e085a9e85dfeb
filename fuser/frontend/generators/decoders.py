"""A model with its cache in buffers. The methods that `entry_points` lists are exported."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from fuser.frontend.generators import caches
from fuser.runtime.errors import UnsupportedError

# A trace at a size of 1 would serve only that size.
_EXAMPLE_BATCH, _EXAMPLE_LENGTH = 2, 3


class CachedDecoder(nn.Module):
    """A causal language model. Each step attends to the whole cache under a mask, so a step's sizes never change.

    The mask compares places with `length`, so attention's kernel visits only those that have been filled.
    """

    length: Tensor
    visible: Tensor
    positions: Tensor

    def __init__(self, model: Any, max_batch: int, max_length: int) -> None:
        super().__init__()
        self.model, self.max_batch, self.max_length, self.device = model, max_batch, max_length, model.device
        self.keywords = set(inspect.signature(type(model).forward).parameters)
        if not (names := self.keywords & {"cache", "past_key_values"}):
            raise UnsupportedError("its `forward` takes no cache of keys and values")
        self.cache_name = min(names)
        self.add_state("length", (), torch.int64)
        self.add_state("visible", (max_batch, max_length), torch.bool)
        self.add_state("positions", (max_batch, max_length), torch.int64)
        self.cache = nn.ModuleList()

    def add_state(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self.device), persistent=False)

    def clear(self) -> None:
        own = {id(each) for each in self.model.buffers()}
        for state in (each for each in self.buffers() if id(each) not in own):
            state.zero_()

    def plain_call(self, tokens: Tensor, visible: Tensor, positions: Tensor) -> Tensor:
        """The next token's logits as the model gives them with a cache of its own. Ours is made like that one."""
        result = self.model(**self.inputs(tokens, visible, positions), use_cache=True, return_dict=True)
        self.make_buffers(result.get(self.cache_name))
        return result.logits[:, -1].float()

    def plain_step(self, tokens: Tensor, visible: Tensor, positions: Tensor) -> Tensor:
        """The same logits as `generate` gets them: it reads the last token apart, with the model's own cache."""
        before, last = (
            (tokens[:, :-1], visible[:, :-1], positions[:, :-1]),
            (tokens[:, -1:], visible, positions[:, -1:]),
        )
        cache = {self.cache_name: self.model(**self.inputs(*before), use_cache=True, return_dict=True)[self.cache_name]}
        return self.model(**self.inputs(*last), **cache, use_cache=True, return_dict=True).logits[:, -1].float()

    def make_buffers(self, example: Any) -> None:
        self.cache = caches.buffers_like(example, self.max_batch, self.max_length)

    def begin(self) -> None:
        """Whatever must run before `seek`, on the example of `plain_call`."""

    def inputs(self, tokens: Tensor, visible: Tensor, positions: Tensor) -> dict[str, Any]:
        counted = {"position_ids": positions} if "position_ids" in self.keywords else {}
        return {"input_ids": tokens, "attention_mask": visible, **counted}

    def cached_inputs(self, tokens: Tensor, positions: Tensor, cache: Any) -> dict[str, Any]:
        return self.inputs(tokens, self.visible[: tokens.shape[0]], positions) | {self.cache_name: cache}

    def seek(self, visible: Tensor, positions: Tensor, length: Tensor) -> None:
        """Keep the first `length` tokens. The others say, for every place, if it is not padding, and its position."""
        self.visible[: visible.shape[0]] = visible
        self.positions[: visible.shape[0]] = positions
        self.length.copy_(length)

    def read(self, tokens: Tensor) -> Tensor:
        """Add the tokens to the cache, and return the logits of the token that follows them."""
        batch, count = tokens.shape
        positions = self.positions[:batch, self.length + torch.arange(count, device=self.device)]
        inputs = self.cached_inputs(tokens, positions, caches.static_cache(self.cache, batch, self.length))
        logits = self.model(**inputs, use_cache=True, return_dict=True).logits
        self.length.add_(count)
        return logits[:, -1].float()

    def entry_points(self) -> dict[str, tuple[Any, ...]]:
        """`step` is `read` for one token, which is compiled apart."""
        batch, rows = self.batch_dim(), min(_EXAMPLE_BATCH, self.max_batch)
        tokens = torch.zeros(rows, _EXAMPLE_LENGTH, dtype=torch.int64, device=self.device)
        places = self.visible[:rows].clone(), self.positions[:rows].clone(), self.length.clone()
        return {
            "seek": (self.seek, places, None, [batch, batch, None]),
            "read": (self.read, (tokens,), None, [batch | {1: Dim("count", min=2, max=self.max_length)}]),
            "step": (self.read, (tokens[:, :1].clone(),), None, [batch]),
        }

    def batch_dim(self) -> dict[int, Any]:
        return {0: Dim("batch", min=1, max=self.max_batch)} if self.max_batch > 1 else {}


class CachedEncoderDecoder(CachedDecoder):
    """`source` is an example of the encoder's input, for one sequence. Only tokens may vary in length."""

    example: Tensor
    source_visible: Tensor
    source_length: Tensor

    def __init__(self, model: Any, max_batch: int, max_length: int, source: Tensor) -> None:
        super().__init__(model, max_batch, max_length)
        self.takes_tokens = not source.is_floating_point()
        self.register_buffer("example", source, persistent=False)
        self.add_state("source_visible", (max_batch, max_length), torch.bool)
        self.add_state("source_length", (), torch.int64)
        self.source_cache, self.width = nn.ModuleList(), 0

    def plain_call(self, tokens: Tensor, visible: Tensor, positions: Tensor) -> Tensor:
        source = {self.model.main_input_name: self.example}
        result = self.model(**source, **self.inputs(tokens, visible, positions), use_cache=True, return_dict=True)
        cache, self.width = result.get(self.cache_name), result.encoder_last_hidden_state.shape[-1]
        self.make_buffers(getattr(cache, "self_attention_cache", cache))
        room = self.max_length if self.takes_tokens else None
        self.source_cache = caches.buffers_like(cache.cross_attention_cache, self.max_batch, room)
        return result.logits[:, -1].float()

    def begin(self) -> None:
        self.encode(*self._examples(1))

    def inputs(self, tokens: Tensor, visible: Tensor, positions: Tensor) -> dict[str, Any]:
        return {"decoder_input_ids": tokens, "decoder_attention_mask": visible}

    def cached_inputs(self, tokens: Tensor, positions: Tensor, cache: Any) -> dict[str, Any]:
        """The decoder finds the encoder's results in the cache, and asks only the shape of those that it is given."""
        batch, keys = tokens.shape[0], self.source_cache[0].get_buffer("keys")
        of_source = caches.static_cache(self.source_cache, batch, self.source_length)
        inputs = super().cached_inputs(tokens, positions, caches.with_source(cache, of_source, is_filled=True))
        inputs["encoder_outputs"] = BaseModelOutput(keys.new_zeros(()).expand(batch, keys.shape[2], self.width))
        if self.takes_tokens:
            is_filled = torch.arange(self.max_length, device=self.device) < self.source_length
            inputs["attention_mask"] = self.source_visible[:batch] & is_filled
        return inputs

    def encode(self, source: Tensor, mask: Tensor | None = None) -> None:
        """Fill the cache of the encoder's results.

        Only the decoder's layers can compute that, so it is run on one token. The compiler drops the rest of its work.
        """
        batch, name = source.shape[0], self.model.main_input_name
        masks = {} if mask is None else {"attention_mask": mask}
        encoded = self.model.get_encoder()(**{name: source}, **masks, return_dict=True)
        made = DynamicCache()
        cache = {self.cache_name: caches.with_source(DynamicCache(), made, is_filled=False)}
        token = torch.zeros(batch, 1, dtype=torch.int64, device=self.device)
        self.model(decoder_input_ids=token, encoder_outputs=encoded, **cache, use_cache=True)
        kept = caches.static_cache(self.source_cache, batch, torch.zeros_like(self.source_length))
        for ours, theirs in zip(kept.layers, made.layers):
            ours.update(theirs.keys, theirs.values)
        self.source_length.fill_(encoded.last_hidden_state.shape[1])
        if mask is not None:
            self.source_visible[:batch].index_copy_(1, torch.arange(mask.shape[1], device=self.device), mask)

    def entry_points(self) -> dict[str, tuple[Any, ...]]:
        examples = self._examples(min(_EXAMPLE_BATCH, self.max_batch))
        dims = self.batch_dim() | ({1: Dim("length", min=2, max=self.max_length)} if self.takes_tokens else {})
        return {"encode": (self.encode, examples, None, [dims] * len(examples)), **super().entry_points()}

    def _examples(self, rows: int) -> tuple[Tensor, ...]:
        source = torch.cat([self.example] * rows)
        return (source, torch.ones_like(source, dtype=torch.bool)) if self.takes_tokens else (source,)
