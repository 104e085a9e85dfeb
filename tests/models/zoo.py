"""Four real architectures: as published, or with two layers and random weights. Each makes padded batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

VOCABULARY = 211


def padded_tokens(batch, length, vocabulary, left):
    """The first row is full, and each later one has more padding."""
    padding = torch.arange(batch)[:, None] * (length // (batch + 1))
    mask = (torch.arange(length) >= padding).long()
    mask = mask if left else mask.flip(1)
    return {"input_ids": torch.randint(1, vocabulary, (batch, length)) * mask, "attention_mask": mask}


def prompts(config, batch, length):
    return padded_tokens(batch, length, config.vocab_size, left=True) | {"use_cache": False}


def sentences(config, batch, length):
    return padded_tokens(batch, length, config.vocab_size, left=False)


def images(config, batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def gradients(run, model, inputs):
    """Of a cross-entropy over the logits, by name. Padding is left out."""
    logits = run(**inputs).logits
    labels = torch.arange(logits[..., 0].numel(), device=logits.device) % logits.shape[-1]
    if "attention_mask" in inputs:
        labels[inputs["attention_mask"].flatten() == 0] = -100
    names, weights = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(F.cross_entropy(logits.flatten(0, -2), labels), weights)))


def without_dropout(model):
    """In training mode otherwise, so that batch norm uses the batch's statistics."""
    for module in model.train().modules():
        module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    return model


@dataclass(frozen=True)
class Model:
    checkpoint: str
    architecture: str
    inputs: Callable[..., dict[str, Any]]
    narrow: Callable[[int], dict[str, Any]]  # a configuration with this many layers, small enough for ptxsim
    wide: dict[str, Any]  # what gives it the published widths
    sizes: tuple[tuple[int, int], ...] = ((2, 13), (3, 32), (5, 7))

    def pretrained(self, dtype=torch.float32):
        return getattr(transformers, self.architecture).from_pretrained(self.checkpoint, dtype=dtype).eval()

    def random(self, layers=2, wide=False):
        architecture = getattr(transformers, self.architecture)
        model = architecture(architecture.config_class(**self.narrow(layers) | (self.wide if wide else {}))).eval()
        # A norm's initial ones and zeros would hide a kernel that ignored them.
        for tensor in model.state_dict().values():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 2)
        return model


_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}

MODELS = {
    "gpt2": Model(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        prompts,
        lambda layers: {"n_layer": layers, "n_embd": 48, "n_head": 3, **_TOKENS},
        {"n_embd": 768, "n_head": 12},
    ),
    "llama": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        prompts,
        lambda layers: {
            "num_hidden_layers": layers,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            **_TOKENS,
        },
        {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "bert": Model(
        "google-bert/bert-base-uncased",
        "BertForMaskedLM",
        sentences,
        lambda layers: {
            "num_hidden_layers": layers,
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_attention_heads": 3,
            **_TOKENS,
        },
        {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12},
    ),
    "resnet": Model(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        images,
        lambda layers: {"depths": [layers, layers], "embedding_size": 8, "hidden_sizes": [16, 32], "num_labels": 10},
        {"embedding_size": 64, "hidden_sizes": [256, 512]},
        sizes=((2, 32), (3, 32), (2, 44)),
    ),
}
