"""`fuser.export_generator`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fuser.frontend.export.export import archive_of, checked_settings
from fuser.frontend.generators import facts
from fuser.frontend.process import subnormals_kept
from fuser.runtime.archive.manifest import CHAT_TEMPLATE, TOKENIZER, Entry, Generation, Manifest
from fuser.runtime.errors import CompilerError, UnsupportedError, UsageError
from fuser.runtime.generating.instance import GeneratingInstance
from fuser.runtime.generating.settings import whole_number
from fuser.runtime.interrupts import interrupted_safely
from fuser.runtime.loading.dispatch import Dispatcher
from fuser.torch_private.dynamo import uncompiled
from fuser.torch_private.recompilations import parts_uncompiled

if TYPE_CHECKING:
    from fuser.frontend.generators.decoders import CachedDecoder

_TRIAL_LENGTH = 4


@interrupted_safely()
@subnormals_kept()
def export_generator(
    model: Any,
    max_length: int | None = None,
    max_batch: int = 1,
    targets: Iterable[str] | str | None = None,
    *,
    tokenizer: Any = None,
    encoder_input: torch.Tensor | None = None,
    standalone: bool = True,
    **options: Any,
) -> GeneratingInstance:
    """Export a causal or encoder-decoder model of `transformers`, with its cache, as a program that has `generate`.

    `max_length` counts a prompt and its new tokens, and defaults to the model's own limit, up to 2,048. With a
    `tokenizer`, the program also takes text. `encoder_input` is an example, for an encoder of images or sound.
    """
    facts.check_model(model := uncompiled(model), "export")
    length = facts.usual_length(model) if max_length is None else whole_number("max_length", max_length, _TRIAL_LENGTH)
    batch = whole_number("max_batch", max_batch, 1)
    names, settings = checked_settings(targets, {"cuda_graphs": True, **options}, standalone)
    texts, special_tokens = facts.texts_of(tokenizer)
    with _refusing_in_one_line(model), parts_uncompiled(model), _set_up_for_decoding(model), torch.no_grad():
        decoder = _decoder(model, batch, length, encoder_input)
        vocabulary = _try_out(decoder)
        rules = facts.rules_of(model, vocabulary)
        archive = archive_of(decoder.entry_points(), names, settings, standalone)
    generation = Generation(
        length,
        batch,
        vocabulary,
        rules,
        *_encoder_facts(model),
        has_tokenizer=TOKENIZER in texts,
        has_chat_template=CHAT_TEMPLATE in texts,
        special_tokens=special_tokens,
    )
    manifest = replace(_with_the_models_names(archive.manifest), generation=generation)
    archive = replace(archive, manifest=manifest, members={**archive.members, **texts})
    return GeneratingInstance(Dispatcher(archive, None, None, {}))


def _decoder(model: Any, max_batch: int, max_length: int, encoder_input: torch.Tensor | None) -> CachedDecoder:
    from fuser.frontend.generators import decoders  # It imports `transformers`, which is optional.

    if model.config.is_encoder_decoder:
        return decoders.CachedEncoderDecoder(model, max_batch, max_length, facts.source_example(model, encoder_input))
    if encoder_input is not None:
        raise UsageError("'encoder_input' was given, but the model has no encoder")
    return decoders.CachedDecoder(model, max_batch, max_length)


def _with_the_models_names(manifest: Manifest) -> Manifest:
    """So that `fuser.load` takes the model's own state dict, whose names lack the wrapper's prefix."""

    def own(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            name.removeprefix("model.") if name.startswith("model.") else f"generator.{name}" for name in names
        )

    def renamed(entry: Entry) -> Entry:
        return replace(entry, weights=own(entry.weights), others=tuple(map(renamed, entry.others)))

    weights = tuple(replace(each, names=own(each.names)) for each in manifest.weights)
    entries = {name: renamed(each) for name, each in manifest.entries.items()}
    return replace(manifest, entries=entries, weights=weights, unused=own(manifest.unused))


def _encoder_facts(model: Any) -> tuple[str, int]:
    if not model.config.is_encoder_decoder:
        return "", 0
    takes_tokens = model.main_input_name == "input_ids"
    return model.main_input_name, model.get_input_embeddings().num_embeddings if takes_tokens else 0


@contextmanager
def _refusing_in_one_line(model: Any) -> Iterator[None]:
    """The model's code is not the user's, so a failure in it is a reason to refuse the model."""
    try:
        yield
    except (UsageError, CompilerError, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        is_a_list = lines[0].endswith(":")
        cause = " ".join(" ".join(lines if is_a_list else lines[:1]).split())
        raise UnsupportedError(f"cannot export {type(model).__name__} as a generator: {cause:.400}") from error


@contextmanager
def _set_up_for_decoding(model: Any) -> Iterator[None]:
    """Meanwhile the model is in `eval` mode, and its last layer sees only the last position.

    A mixture of experts multiplies each token by its own experts' weights, which needs no size that comes from data.
    """
    experts = model.get_experts_implementation() if hasattr(model, "get_experts_implementation") else {}
    modes, head = {each: each.training for each in model.modules()}, model.get_output_embeddings()
    hook = head and head.register_forward_pre_hook(lambda _, given: (given[0][..., -1:, :], *given[1:]))
    try:
        model.eval()
        if experts:
            model.set_experts_implementation("batched_mm")
        yield
    finally:
        if experts:
            model.set_experts_implementation(experts)
        if hook:
            hook.remove()
        for module, is_training in modes.items():
            module.training = is_training


def _try_out(decoder: CachedDecoder) -> int:
    """Check in eager that the model does with our cache what it does with its own. Returns the vocabulary's size."""
    places = torch.arange(decoder.max_length, device=decoder.device)[None]
    padding = int(not decoder.model.config.is_encoder_decoder)
    tokens, visible, positions = places[:, :_TRIAL_LENGTH], places >= padding, (places - padding).clamp(min=0)
    expected = decoder.plain_call(tokens, visible[:, :_TRIAL_LENGTH], positions[:, :_TRIAL_LENGTH])
    decoder.begin()
    decoder.seek(visible, positions, places[0, 0])
    decoder.read(tokens[:, :-1])
    found = decoder.read(tokens[:, -1:])
    _require_close(decoder, found, expected)
    decoder.seek(visible, places, places[0, -1])
    try:
        decoder.read(tokens[:, -1:])
    except (IndexError, RuntimeError) as error:
        raise UsageError(f"'max_length' is {decoder.max_length}, which is more positions than the model has") from error
    if padding:
        _try_with_no_padding(decoder, places, expected.shape[-1])
    decoder.clear()
    return expected.shape[-1]


def _try_with_no_padding(decoder: CachedDecoder, places: torch.Tensor, vocabulary: int) -> None:
    """A model may count on its own cache to drop old keys, or on the keys' number to place a window."""
    settings = decoder.model.config.get_text_config().to_dict()
    windows = (size for name, size in settings.items() if "window" in name and type(size) is int)
    longest = max((2 * size for size in windows if size < decoder.max_length), default=0)
    for count in {_TRIAL_LENGTH, min(longest + _TRIAL_LENGTH, decoder.max_length)}:
        tokens, visible = places[:, :count] * 7 % vocabulary, places >= 0
        expected = decoder.plain_step(tokens, visible[:, :count], places[:, :count])
        decoder.seek(visible, places, places[0, 0])
        decoder.read(tokens[:, :-1])
        _require_close(decoder, decoder.read(tokens[:, -1:]), expected)


def _require_close(decoder: CachedDecoder, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not (found - expected).norm() <= max(1e-3, 16 * torch.finfo(decoder.model.dtype).eps) * expected.norm():
        raise UnsupportedError("with a static cache, its logits are not those that it gives with its own")
