"""Keep down the traces of a `forward` that `transformers`' `generate` calls.

Four serve ordinary requests: a prompt or a later token, of one sequence or of several. Left alone, Dynamo would also
trace each with a mask and with none, for the cache's first length and for any length, and for lengths of 1.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch


def _class(module: str, name: str) -> Any:
    """`transformers` is optional, and nothing is of its classes unless it has been imported."""
    return getattr(sys.modules.get(f"transformers.{module}"), name, ())


def is_a_generator(model: Any) -> bool:
    return isinstance(model, _class("generation.utils", "GenerationMixin"))


def growing_tensors(arguments: Iterable[Any]) -> Iterator[Any]:
    """The keys and values of any cache among a frame's arguments. A decorator's frame has it among its keywords."""
    values = (value for each in arguments for value in (each.values() if type(each) is dict else [each]))
    for cache in (each for each in values if isinstance(each, _class("cache_utils", "Cache"))):
        for part in (getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross")):
            for layer in getattr(part, "layers", ()):
                if isinstance(layer, _class("cache_utils", "DynamicLayer")):
                    yield from (layer.keys, layer.values)


def call_forward(forward: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args or torch.compiler.is_compiling() or not (step := _step_of(kwargs)):
        return compiled(*args, **kwargs)
    tokens, past = step
    if tokens.shape[1] == 1 and past <= 1:
        # Only the first two steps after a prompt of one token come here. They take far less time than their traces.
        return forward(**kwargs)
    if "input_ids" in kwargs and kwargs.get("attention_mask") is None:  # `generate` drops a mask that hides nothing.
        kwargs["attention_mask"] = tokens.new_ones(len(tokens), past + tokens.shape[1], dtype=torch.int64)
    return compiled(**dict(sorted(kwargs.items())))  # Dynamo guards their order.


def _step_of(kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, int] | None:
    """The new tokens, and how many came before, if this is a call for inference with a cache that grows."""
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    own: Any = getattr(cache, "self_attention_cache", cache)
    tokens: Any = kwargs.get("input_ids" if own is cache else "decoder_input_ids")
    is_a_step = (
        type(own) is _class("cache_utils", "DynamicCache") and isinstance(tokens, torch.Tensor) and tokens.dim() == 2
    )
    if not is_a_step or torch.is_grad_enabled() or (own is not cache and "input_ids" in kwargs):
        return None
    return tokens, own.get_seq_length()
