"""What a model's configuration and its tokenizer say, in the form that a file holds."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fuser.runtime.archive.manifest import CHAT_TEMPLATE, TOKENIZER, TokenRules
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.generating import settings

USUAL_LENGTH = 2048
# The settings that would change `transformers`' greedy tokens and that `generate` lacks, each with its idle value.
_LACKING = {
    "sequence_bias": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "stop_strings": None,
}


def check_model(model: Any, verb: str) -> None:
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
        raise UsageError(
            f"cannot {verb} a {type(model).__name__} as a generator; expected a `transformers` model that has "
            "`generate`, such as an AutoModelForCausalLM or an AutoModelForSeq2SeqLM"
        )


def usual_length(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    return min([USUAL_LENGTH, *(each for each in limits if isinstance(each, int) and each > 0)])


def rules_of(model: Any, vocabulary: int) -> TokenRules:
    config = model.generation_config
    for name, idle in _LACKING.items():
        if getattr(config, name, None) not in (None, idle):
            raise UnsupportedError(f"its generation_config sets {name!r}, which `generate` lacks; set that to None")
    given = {name: getattr(config, name, None) for name in settings.RULES}
    if given["decoder_start_token_id"] is None and model.config.is_encoder_decoder:
        given["decoder_start_token_id"] = config.bos_token_id
    # A configuration may name tokens that the model lacks, and so can never choose.
    for name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        tokens = [] if given[name] is None else torch.as_tensor(given[name]).flatten().tolist()
        given[name] = [each for each in tokens if each in range(vocabulary)]
    if given["pad_token_id"] not in range(vocabulary):
        given["pad_token_id"] = None
    return settings.changed(TokenRules(), given, vocabulary)


def source_example(model: Any, given: Tensor | None) -> Tensor:
    """An input of the encoder, for one sequence."""
    if model.main_input_name == "input_ids":
        if given is not None:
            raise UsageError("'encoder_input' is for an encoder whose input is not tokens")
        return torch.arange(3, device=model.device)[None]
    if given is None:
        shape = _shape_before_convolutions(model)
        return torch.linspace(-1, 1, math.prod(shape), dtype=model.dtype, device=model.device).view(shape)
    if not (isinstance(given, Tensor) and given.is_floating_point() and given.dim() > 1 and given.numel()):
        raise UsageError(f"'encoder_input' must be a tensor of floats: a batch of the model's {model.main_input_name}")
    return given[:1].detach().to(model.device, model.dtype)


def _shape_before_convolutions(model: Any) -> tuple[int, ...]:
    """An encoder of sound may open with convolutions, which shorten its input to the positions that it has."""
    convolutions = [each for each in model.get_encoder().children() if isinstance(each, nn.Conv1d)]
    if not convolutions or not (positions := getattr(model.config, "max_source_positions", None)):
        raise UsageError(f"the shape of {model.main_input_name!r} is not known; give an example as 'encoder_input'")
    return 1, convolutions[0].in_channels, positions * math.prod(each.stride[0] for each in convolutions)


def texts_of(tokenizer: Any) -> tuple[dict[str, bytes], dict[str, str]]:
    """The file's members, and the special tokens that a chat template may name."""
    if tokenizer is None:
        return {}, {}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"'tokenizer' is a {type(tokenizer).__name__}; expected one of `transformers`' that `tokenizers` backs"
        )
    template = tokenizer.chat_template
    texts = {
        TOKENIZER: tokenizer.backend_tokenizer.to_str(),
        CHAT_TEMPLATE: template.get("default") if isinstance(template, dict) else template,
    }
    special = {name: each for name, each in tokenizer.special_tokens_map.items() if isinstance(each, str)}
    return {name: text.encode() for name, text in texts.items() if text}, special
