"""Load a language model by its name on Hugging Face's hub, or from a folder. No code that comes with it is run."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from fuser.runtime.errors import UnsupportedError, UsageError


def pretrained(name: str, dtype: str) -> tuple[Any, Any]:
    """The model, and its tokenizer or None."""
    if not name.strip() or os.path.isfile(name) or (name.startswith((".", "/", "~")) and not os.path.isdir(name)):
        raise UsageError(
            f"--from-hub is {name!r}, which is no folder; expected one, or a name such as openai/whisper-tiny"
        )
    with _quietly():
        with _failing_in_one_line(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = _loader_for(name, config)
        with _failing_in_one_line(name):
            model, report = loader.from_pretrained(
                name, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
            )
        if missing := report["missing_keys"]:
            raise UsageError(f"{name}: it lacks the weight {min(missing)!r}, which a {type(model).__name__} needs")
        return model, _tokenizer(name)


def _loader_for(name: str, config: Any) -> Any:
    loaders = (
        [
            (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
            (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, transformers.AutoModelForSpeechSeq2Seq),
        ]
        if config.is_encoder_decoder
        else [(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM)]
    )
    for configs, loader in loaders:
        if type(config) in configs:
            return loader
    raise UnsupportedError(f"{name}: a model of the type {config.model_type!r} does not generate from text or sound")


def _tokenizer(name: str) -> Any:
    try:
        with _failing_in_one_line(name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (UsageError, UnsupportedError) as error:
        if not os.path.isdir(name):  # The cause may be the network.
            raise
        problem = str(error)
    else:
        # Where there are no files for one, `transformers` makes a tokenizer with next to no words.
        if hasattr(tokenizer, "backend_tokenizer") and len(tokenizer) > len(tokenizer.get_added_vocab()) + 1:
            return tokenizer
        problem = f"{name}: it has no tokenizer that `tokenizers` can run"
    warnings.warn(f"{problem}; so the file will take only tokens", stacklevel=1)
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    """`transformers` would log what our own messages say. Its progress bars are only for a terminal."""
    logging, verbosity = transformers.utils.logging, transformers.utils.logging.get_verbosity()
    hides_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


@contextmanager
def _failing_in_one_line(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, and each reader of a kind of file, has errors of its own.
        if "trust_remote_code" in str(error):
            raise UnsupportedError(
                f"{name}: it comes with code of its own, which fuserc does not run; if you trust that, load the model "
                "in Python and call fuser.export_generator"
            ) from None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UsageError(
            f"{name}: it cannot be {'loaded' if os.path.isdir(name) else 'fetched'}: {cause:.300}"
        ) from None
