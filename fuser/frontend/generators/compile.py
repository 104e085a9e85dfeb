"""`fuser.compile_generator`."""

from __future__ import annotations

import sys
from typing import Any

import torch

from fuser.frontend.dynamo.compile import compile
from fuser.frontend.generators import facts
from fuser.runtime.toolchain import counted
from fuser.torch_private.dynamo import uncompiled

_BATCHES = 3, 1  # Several sequences come first, so that one can use their kernels.
_LENGTH = 5
_STEPS = 3  # After a prompt of one token, the third is the first that is compiled.


def compile_generator(model: Any, **options: Any) -> Any:
    """Compile the `forward` of a `transformers` model in place, now, for its own `generate`. Returns the model.

    The options are those of `fuser.compile`. Ordinary requests then wait for no trace and no kernel.
    """
    facts.check_model(model := uncompiled(model), "compile")
    for module in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
        module.forward = compile(uncompiled(module.forward), **{"precompile": True, **options})
    generate = sys.modules["transformers"].GenerationMixin.generate  # A model's own may need more to be told.
    lengths = {"min_new_tokens": _STEPS, "max_new_tokens": _STEPS, "max_length": None, "min_length": None}
    for batch in counted(_BATCHES, "fuser: warming up"):
        generate(model, **_request(model, batch), **lengths, do_sample=False, num_beams=1)
    return model


def _request(model: Any, batch: int) -> dict[str, torch.Tensor]:
    tokens = torch.ones(batch, _LENGTH, dtype=torch.int64, device=model.device)
    if model.main_input_name == "input_ids":
        return {"input_ids": tokens, "attention_mask": tokens.clone()}
    return {model.main_input_name: torch.cat([facts.source_example(model, None)] * batch), "decoder_input_ids": tokens}
