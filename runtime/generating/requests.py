"""Turn `generate`'s arguments into a request. Whatever is wrong with them is found here, before anything runs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.runtime.archive.manifest import Generation, Manifest, Operand, TokenRules
from fuser.runtime.errors import UsageError
from fuser.runtime.generating import settings
from fuser.runtime.generating.sampling import Sampler, sampler_for
from fuser.runtime.loading import arrays, dlpack, optional_torch

_SAMPLING = "do_sample", "temperature", "top_k", "top_p", "seed"
_SETTINGS = "attention_mask", "max_new_tokens", "max_length", "num_beams", *_SAMPLING, *settings.RULES


@dataclass(frozen=True)
class GenerationRequest:
    """The arrays are the request's own. Each has a row for each sequence, and a column for each place in the cache."""

    tokens: np.ndarray  # the prompt, and then the new tokens as they come
    visible: np.ndarray  # False for padding
    positions: np.ndarray  # which do not count padding
    start: int  # the prompt's length
    end: int  # the greatest length
    source: tuple[np.ndarray, ...]  # the operands of `encode`, if there is an encoder
    rules: TokenRules
    sampler: Sampler | None


def input_name(generation: Generation) -> str:
    return generation.encoder_input or "input_ids"


def request_for(manifest: Manifest, given: Mapping[str, Any], draw_seed: Callable[[], int]) -> GenerationRequest:
    generation = manifest.generation
    assert generation
    name = input_name(generation)
    _check_keywords(given, [name, *["decoder_input_ids"] * bool(generation.encoder_input), *_SETTINGS])
    sampler = sampler_for(draw_seed, **{each: given[each] for each in _SAMPLING if each in given})
    changes = {each: given[each] for each in settings.RULES if each in given}
    rules = settings.changed(generation.rules, changes, generation.vocabulary)
    if not generation.encoder_input:
        prompt, source = _tokens(name, given[name], generation.vocabulary, generation), ()
        mask = _mask(given.get("attention_mask"), prompt, rules)
        if not mask[:, -1].all():
            warnings.warn("a prompt ends in padding, which the model will continue; pad on the left", stacklevel=4)
    else:
        source = _source(given, generation, manifest.entries["encode"].operands[0], rules)
        prompt = _decoder_prompt(given.get("decoder_input_ids"), len(source[0]), generation, rules)
        mask = np.ones(prompt.shape, bool)
    start, room = prompt.shape[1], ((0, 0), (0, generation.max_length - prompt.shape[1]))
    end = _end(start, given, generation.max_length)
    counted = np.where(mask, mask.cumsum(1) - 1, 0)
    positions = np.hstack([counted, counted[:, -1:] + np.arange(1, generation.max_length - start + 1)])
    visible = np.pad(mask, room, constant_values=True)
    return GenerationRequest(np.pad(prompt, room), visible, positions, start, end, source, rules, sampler)


def _check_keywords(given: Mapping[str, Any], known: list[str]) -> None:
    if strange := [name for name in given if name not in known]:
        import difflib

        hint = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(strange[0], known, n=1))
        raise UsageError(f"generate has no argument {strange[0]!r}{hint}")
    if given.get(known[0]) is None:
        raise UsageError(f"generate needs {known[0]!r}")
    if given.get("num_beams") not in (None, 1):
        raise UsageError(f"'num_beams' is {given['num_beams']!r:.60}; expected 1, since there is no beam search")


def _array(name: str, given: Any) -> np.ndarray:
    if optional_torch.is_tensor(given):
        return optional_torch.tensor_calls().array_of(given)
    if (array := dlpack.as_array(given, repr(name))) is not None:
        return array
    try:
        return np.asarray(given)
    except ValueError:
        raise UsageError(f"the rows of {name!r} differ in length; pad them, and give an 'attention_mask'") from None


def _check_batch(name: str, batch: int, generation: Generation) -> None:
    if not 0 < batch <= generation.max_batch:
        raise UsageError(f"{name!r} has {batch} sequences; expected from 1 to max_batch={generation.max_batch}")


def _tokens(name: str, given: Any, vocabulary: int, generation: Generation) -> np.ndarray:
    tokens = _array(name, given)
    if tokens.ndim != 2 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise UsageError(f"{name!r} is {tokens.dtype}{list(tokens.shape)}; expected integers of shape [batch, length]")
    _check_batch(name, len(tokens), generation)
    if not 0 < tokens.shape[1] <= generation.max_length:
        raise UsageError(
            f"{name!r} has {tokens.shape[1]} tokens; expected from 1 to max_length={generation.max_length}"
        )
    if len(wrong := np.argwhere((tokens < 0) | (tokens >= vocabulary))):
        row, column = wrong[0]
        raise UsageError(
            f"{name}[{row}, {column}] is {tokens[row, column]}; expected a token from 0 to {vocabulary - 1}"
        )
    return np.array(tokens, np.int64, order="C")


def _mask(given: Any, tokens: np.ndarray, rules: TokenRules) -> np.ndarray:
    """As in `transformers`, with no mask the padding token is hidden, unless it also stops a sequence."""
    if given is None:
        is_known = rules.pad_token_id is not None and rules.pad_token_id not in rules.eos_token_id
        mask = tokens != rules.pad_token_id if is_known else np.ones(tokens.shape, bool)
    elif (mask := _array("attention_mask", given)).shape != tokens.shape:
        raise UsageError(f"'attention_mask' has shape {list(mask.shape)}; expected {list(tokens.shape)}, as the tokens")
    elif mask.dtype.kind not in "biuf" or ((mask != 0) & (mask != 1)).any():
        raise UsageError("'attention_mask' must hold only 0 and 1")
    if not (has_tokens := mask.any(1)).all():
        raise UsageError(f"by its 'attention_mask' or 'pad_token_id', sequence {has_tokens.argmin()} is all padding")
    return np.array(mask, bool, order="C")


def _source(given: Mapping[str, Any], generation: Generation, operand: Operand, rules: TokenRules) -> Any:
    name, mask = generation.encoder_input, given.get("attention_mask")
    if generation.encoder_vocabulary:
        tokens = _tokens(name, given[name], generation.encoder_vocabulary, generation)
        room = (0, 0), (0, max(2 - tokens.shape[1], 0))  # A length of 1 would have needed a trace of its own.
        return np.pad(tokens, room), np.pad(_mask(mask, tokens, rules), room)
    if mask is not None and not _array("attention_mask", mask).all():
        raise UsageError(f"the encoder reads all of {name!r}, so 'attention_mask' cannot hide any of it")
    values = _array(name, given[name])
    if (arrays.element_type(values.dtype), values.shape[1:]) != (operand.dtype, operand.shape[1:]):
        expected = f"{operand.dtype}[batch, {', '.join(map(str, operand.shape[1:]))}]"
        raise UsageError(f"{name!r} is {values.dtype}{list(values.shape)}; expected {expected}")
    _check_batch(name, len(values), generation)
    return (np.array(values, order="C"),)


def _decoder_prompt(given: Any, batch: int, generation: Generation, rules: TokenRules) -> np.ndarray:
    """As in `transformers`, the start token is put in front unless some sequence has it there."""
    if given is None:
        tokens = np.empty((batch, 0), np.int64)
    elif len(tokens := _tokens("decoder_input_ids", given, generation.vocabulary, generation)) != batch:
        raise UsageError(f"'decoder_input_ids' has {len(tokens)} sequences; expected {batch}, as the encoder's input")
    if (first := rules.decoder_start_token_id) is not None and first not in tokens[:, :1]:
        return np.pad(tokens, ((0, 0), (1, 0)), constant_values=first)
    if given is None:
        raise UsageError("generate needs 'decoder_input_ids' or 'decoder_start_token_id'")
    return tokens


def _end(start: int, given: Mapping[str, Any], limit: int) -> int:
    """As in `transformers`, `max_new_tokens` overrides `max_length`."""
    if start >= limit:
        raise UsageError(f"the prompt has {start} tokens, which leaves no room within max_length={limit}")
    if (count := given.get("max_new_tokens")) is not None:
        if (end := start + settings.whole_number("max_new_tokens", count, 1)) > limit:
            raise UsageError(
                f"the prompt's {start} tokens and max_new_tokens={count} come to more than max_length={limit}"
            )
        return end
    end = (
        limit
        if given.get("max_length") is None
        else settings.whole_number("max_length", given["max_length"], start + 1)
    )
    if end > limit:
        raise UsageError(f"'max_length' is {end}, but the model was exported with max_length={limit}")
    return end
