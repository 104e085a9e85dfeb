"""Small models of many kinds, with random weights, in inference and in training."""

import copy

import pytest
import torch
from models.counting import MemoryBoundCalls
from torch import randn
from torch.utils._pytree import tree_leaves

import fuser

pytestmark = pytest.mark.slow
WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
BOTH_HALVES = {"d_model": 32} | {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
TOKENS = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tokens(length=11):
    return torch.randint(3, 97, (2, length))


def text(**more):
    return {"input_ids": tokens(), "attention_mask": (torch.arange(11) < torch.tensor([[11], [7]])).long(), **more}


def from_transformers(name, **settings):
    architecture = getattr(pytest.importorskip("transformers"), name)
    return architecture(architecture.config_class(**settings))


def from_timm(name, **settings):
    return pytest.importorskip("timm").create_model(name, num_classes=10, **settings)


def from_diffusers(name, **settings):
    return getattr(pytest.importorskip("diffusers"), name)(**settings)


ARCHITECTURES = {
    "pegasus": lambda: (
        from_transformers("PegasusForConditionalGeneration", **BOTH_HALVES, **TOKENS),
        text(labels=tokens(5), use_cache=False),
    ),
    "olmoe": lambda: (
        from_transformers("OlmoeForCausalLM", num_experts=4, num_experts_per_tok=2, **WIDTHS, **TOKENS),
        text(use_cache=False),
    ),
    "modernbert": lambda: (
        from_transformers(
            "ModernBertForMaskedLM", local_attention=4, cls_token_id=1, sep_token_id=2, **WIDTHS, **TOKENS
        ),
        text(labels=tokens()),
    ),
    "wavlm": lambda: (
        from_transformers(
            "WavLMForCTC",
            conv_dim=[16] * 3,
            conv_stride=[5, 2, 2],
            conv_kernel=[10, 3, 3],
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=4,
            apply_spec_augment=False,
            layerdrop=0.0,
            **WIDTHS,
            **TOKENS,
        ),
        {"input_values": randn(2, 800)},
    ),
    "moonshine": lambda: (
        from_transformers(
            "MoonshineForConditionalGeneration",
            hidden_size=32,
            intermediate_size=48,
            encoder_num_hidden_layers=2,
            decoder_num_hidden_layers=2,
            encoder_num_attention_heads=4,
            decoder_num_attention_heads=4,
            **TOKENS,
        ),
        {"input_values": randn(2, 4000), "decoder_input_ids": tokens(5), "use_cache": False},
    ),
    "eva02": lambda: (from_timm("eva02_tiny_patch14_224", img_size=56, depth=2), {"x": randn(2, 3, 56, 56)}),
    "xcit": lambda: (from_timm("xcit_nano_12_p16_224", depth=2), {"x": randn(4, 3, 64, 64)}),
    # With ReLU, one activation within rounding of zero moves the gradients by 1%, in eager too.
    "mobilenetv4": lambda: (from_timm("mobilenetv4_conv_small_050", act_layer="silu"), {"x": randn(8, 3, 64, 64)}),
    "unet": lambda: (
        from_diffusers(
            "UNet2DConditionModel",
            block_out_channels=(16, 32),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=24,
            attention_head_dim=4,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        ),
        {"sample": randn(2, 4, 16, 16), "timestep": torch.tensor([3, 700]), "encoder_hidden_states": randn(2, 7, 24)},
    ),
    "flux": lambda: (
        from_diffusers(
            "FluxTransformer2DModel",
            in_channels=4,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=24,
            pooled_projection_dim=12,
            axes_dims_rope=(4, 4, 8),
        ),
        {
            "hidden_states": randn(2, 16, 4),
            "encoder_hidden_states": randn(2, 7, 24),
            "pooled_projections": randn(2, 12),
            "timestep": torch.rand(2),
            "img_ids": randn(16, 3),
            "txt_ids": randn(7, 3),
        },
    ),
    "autoencoder": lambda: (
        from_diffusers(
            "AutoencoderKL",
            block_out_channels=(8, 16),
            norm_num_groups=4,
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
        ),
        {"sample": randn(2, 3, 16, 16)},
    ),
}


def step(run, model, inputs):
    """The results, gradients and buffers, and the memory-bound calls that were made for the first two."""
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training), MemoryBoundCalls() as calls:
        results = [each for each in tree_leaves(run(**inputs)) if torch.is_tensor(each)]
    found = {"results": results, "buffers": list(model.buffers())}
    if model.training:
        roots, weights = (
            [each for each in results if each.requires_grad],
            [w for w in model.parameters() if w.requires_grad],
        )
        seeds = [torch.linspace(-1, 2, each.numel()).sin().reshape(each.shape).to(each) for each in roots]
        with calls:
            found["gradients"] = [
                each for each in torch.autograd.grad(roots, weights, seeds, allow_unused=True) if each is not None
            ]
    return found, calls.counts


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (
                "dropout" in name or (name == "p" and isinstance(module, torch.nn.Dropout))
            ):
                setattr(module, name, 0.0)
    return model


def distance(ours, theirs):
    ours, theirs = (torch.cat([x.flatten().double() for x in each]) for each in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)).item()


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_eager_and_leaves_little_unfused(name, training):
    model, inputs = ARCHITECTURES[name]()
    model = without_dropout(model).train(training)
    twin, fast = copy.deepcopy(model), fuser.compile(model)
    for _ in range(2):  # The first compiles.
        (ours, left), (theirs, eager) = step(fast, model, inputs), step(twin, twin, inputs)
    distances = {kind: distance(ours[kind], theirs[kind]) for kind in theirs if theirs[kind]}
    print(f"{name}: {left.total()} of {eager.total()} unfused {dict(left)}; {distances}")
    assert all(each < 1e-4 for each in distances.values())
    assert left.total() <= 0.1 * eager.total()


@pytest.mark.parametrize("scheme", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_a_model_quantised_to_int8_matches_eager(scheme):
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = from_transformers("LlamaForCausalLM", **WIDTHS, **TOKENS).eval(), text(use_cache=False)
    unquantised = model(**inputs).logits
    quantization.quantize_(model, getattr(quantization, scheme)())
    ours, theirs = fuser.compile(model, fullgraph=True)(**inputs).logits, model(**inputs).logits
    if "Activation" in scheme:
        # A row's extreme lies half way between two integers, so eager too jumps when its input moves by one bit.
        layer, x = model.model.layers[0].mlp, randn(500, WIDTHS["hidden_size"])
        assert distance([fuser.compile(layer.up_proj)(x)], [layer.up_proj(x)]) < 1e-5
        assert distance([ours], [unquantised]) < 1.1 * distance([theirs], [unquantised])
    else:
        assert distance([ours], [theirs]) < 1e-5
    assert (result := fuser.verify(model, (), inputs)).ok, result
