"""Real architectures with random weights and no dropout, each with a batch of inputs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Tensor]
SEQUENCE = 128


def gpt2(layers: int | None, batch: int) -> Built:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers or 12, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    return GPT2LMHeadModel(config), torch.randint(config.vocab_size, (batch, SEQUENCE))


def llama(layers: int | None, batch: int) -> Built:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers or 30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config), torch.randint(config.vocab_size, (batch, SEQUENCE))


def bert(layers: int | None, batch: int) -> Built:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(num_hidden_layers=layers or 12, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return BertForMaskedLM(config), torch.randint(config.vocab_size, (batch, SEQUENCE))


def resnet50(layers: int | None, batch: int) -> Built:
    from transformers import ResNetConfig, ResNetForImageClassification

    depths = [min(depth, layers or depth) for depth in (3, 4, 6, 3)]
    model = ResNetForImageClassification(ResNetConfig(depths=depths, num_labels=1000))
    return model, torch.randn(batch, 3, 224, 224)


MODELS: dict[str, Callable[[int | None, int], Built]] = {
    build.__name__: build for build in (gpt2, llama, bert, resnet50)
}


def step(module: nn.Module, inputs: Tensor, train: bool, **more: Tensor) -> Tensor:
    """Returns the logits, once the device has finished."""
    module.zero_grad()
    with torch.set_grad_enabled(train):
        result = module(inputs, **more).logits
        if train:
            (result * result).mean().backward()
    if inputs.is_cuda:
        torch.cuda.synchronize()
    return result.detach()


def padded(tokens: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
    """Batches of three lengths, in each of which every row but the first ends in padding."""
    rows, batches = torch.arange(len(tokens), device=tokens.device)[:, None], []
    for length in (SEQUENCE, 77, 100):
        mask = torch.arange(length, device=tokens.device) < length - rows * length // (len(tokens) + 1)
        batches.append((tokens[:, :length] * mask, {"attention_mask": mask.long()}))
    return batches
