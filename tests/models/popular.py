"""The most used architectures, tiny and with random weights, each with the sizes that a server would leave dynamic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch.export import Dim

VOCABULARY = 97
WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PATCHES = {"image_size": 32, "patch_size": 8}


def padding_mask(batch, length):
    return (torch.arange(length) < length - torch.arange(batch)[:, None] * (length // (batch + 1))).long()


def sentences(batch, length):
    mask = padding_mask(batch, length)
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)) * mask, "attention_mask": mask}


def sounds(batch, length):
    return {"input_values": torch.randn(batch, length), "attention_mask": padding_mask(batch, length)}


def of_shape(name, *shape):
    return lambda batch, _: {name: torch.randn(batch, *shape)}


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[int, int], dict[str, torch.Tensor]]  # for a batch and a length
    lengths: tuple[int, ...] = ()  # the least, the example's and the most, if the length is dynamic
    fixed: dict[str, Any] = field(default_factory=dict)  # further arguments

    def model(self):
        model = self.build().eval()
        for tensor in model.state_dict().values():  # Initial ones and zeros would hide a kernel that ignored them.
            if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
                tensor.add_(torch.rand_like(tensor) / 2)
        return model

    def example(self):
        """`args`, `kwargs` and `dynamic_shapes`, as `export` takes them."""
        least, usual, most = self.lengths or (0, 0, 0)
        dims = {0: Dim("batch", min=1, max=8)} | ({1: Dim("length", min=least, max=most)} if self.lengths else {})
        tensors = self.inputs(2, usual)
        return (), tensors | self.fixed, dict.fromkeys(tensors, dims) | dict.fromkeys(self.fixed)

    def calls(self):
        """The least and the greatest sizes, and some between."""
        least, usual, most = self.lengths or (0, 0, 0)
        return [self.inputs(*sizes) | self.fixed for sizes in ((1, least), (3, usual + 5), (8, most))]


def from_transformers(name, settings):
    def build():
        architecture = getattr(pytest.importorskip("transformers"), name)
        return architecture(architecture.config_class(**settings))

    return build


def encoder(name, **settings):
    return Architecture(from_transformers(name, settings or WIDTHS | TOKENS), sentences, (1, 9, 48))


def decoder(name, **settings):
    return Architecture(from_transformers(name, settings), sentences, (1, 9, 48), {"use_cache": False})


def vision(name, side=32, **settings):
    return Architecture(from_transformers(name, settings), of_shape("pixel_values", 3, side, side))


def timm(name, side=32, **settings):
    def build():
        return pytest.importorskip("timm").create_model(name, num_classes=10, **settings)

    return Architecture(build, of_shape("x", 3, side, side))


_RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_SWIN = {"embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
_VIT = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2}

POPULAR = {
    "bert": encoder("BertModel"),
    "roberta": encoder("RobertaForSequenceClassification"),
    "xlm_roberta": encoder("XLMRobertaModel"),
    "distilbert": encoder("DistilBertModel", dim=32, hidden_dim=48, n_layers=1, n_heads=2, **TOKENS),
    "mpnet": encoder("MPNetModel"),
    "deberta_v2": encoder("DebertaV2Model", norm_rel_ebd="layer_norm", **_RELATIVE, **WIDTHS, **TOKENS),
    "electra": encoder("ElectraForPreTraining", embedding_size=16, **WIDTHS, **TOKENS),
    "albert": encoder("AlbertModel", embedding_size=16, **WIDTHS, **TOKENS),
    "modernbert": encoder(
        "ModernBertModel", local_attention=8, cls_token_id=1, sep_token_id=2,
        **WIDTHS | {"num_hidden_layers": 2}, **TOKENS,
    ),
    "t5_encoder": encoder("T5EncoderModel", d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2, vocab_size=97),
    "clip_text": encoder("CLIPTextModelWithProjection", projection_dim=16, **WIDTHS, **TOKENS),
    "siglip_text": encoder("SiglipTextModel"),
    "gpt2": decoder("GPT2LMHeadModel", n_layer=1, n_embd=32, n_head=2, **TOKENS),
    "llama": decoder("LlamaForCausalLM", num_key_value_heads=1, **WIDTHS, **TOKENS),
    "clip_vision": vision("CLIPVisionModelWithProjection", projection_dim=16, **PATCHES, **WIDTHS),
    "siglip_vision": vision("SiglipVisionModel", **PATCHES, **WIDTHS),
    "vit": vision("ViTForImageClassification", **PATCHES, **WIDTHS),
    "deit": vision("DeiTForImageClassificationWithTeacher", **PATCHES, **WIDTHS),
    "beit": vision("BeitForImageClassification", use_relative_position_bias=True, **PATCHES, **WIDTHS),
    "dinov2": vision("Dinov2Model", 48, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **PATCHES),
    "swin": vision("SwinForImageClassification", image_size=32, **_SWIN),
    "convnext": vision("ConvNextForImageClassification", num_stages=2, **_STAGES),
    "resnet": vision("ResNetForImageClassification", embedding_size=8, **_STAGES),
    "regnet": vision("RegNetForImageClassification", embedding_size=8, groups_width=8, **_STAGES),
    "mobilenet_v2": vision("MobileNetV2ForImageClassification", depth_multiplier=0.25, finegrained_output=False),
    "efficientnet": vision(
        "EfficientNetForImageClassification", width_coefficient=0.25, depth_coefficient=0.25, hidden_dim=320
    ),
    "segformer": vision(
        "SegformerForSemanticSegmentation", num_encoder_blocks=2, sr_ratios=[2, 1], patch_sizes=[7, 3], strides=[4, 2],
        num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=16, **_STAGES,
    ),
    "wav2vec2": Architecture(
        from_transformers(
            "Wav2Vec2ForCTC",
            {"conv_dim": [16] * 2, "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16,
             "num_conv_pos_embedding_groups": 4, **WIDTHS, **TOKENS},
        ),
        sounds,
        (100, 200, 640),
    ),
    "whisper_encoder": Architecture(
        lambda: from_transformers(
            "WhisperModel",
            {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "encoder_layers": 1, "decoder_layers": 1,
             "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 48,
             "decoder_start_token_id": 1, **TOKENS},
        )().encoder,
        of_shape("input_features", 8, 40),
    ),
    "timm_resnet": timm("resnet10t"),
    "timm_mobilenetv3": timm("mobilenetv3_small_050", depth_multiplier=0.25),
    "timm_efficientnet": timm("tf_efficientnet_b0"),
    "timm_densenet": timm("densenet121", growth_rate=4, block_config=(12, 2)),
    "timm_convnext": timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "timm_regnet": timm("regnety_002"),
    "timm_vit": timm("vit_tiny_patch16_224", **_VIT),
    "timm_beit": timm("beit_base_patch16_224", **_VIT),
    "timm_swin": timm("swin_tiny_patch4_window7_224", img_size=32, **_SWIN),
}  # fmt: skip
