"""`fuser.export_generator` on many architectures. Its greedy tokens must be `transformers`' own."""

import itertools

import cudahost
import pytest
import torch

import fuser
from fuser.runtime.archive.manifest import obstacles_of

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 120, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2}
BART = {"vocab_size": 120, "d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "encoder_layers": 1}
BART |= {"decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
CONFIGS = {
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma3_text": LLAMA
    | {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": LLAMA | {"head_dim": 16, "sliding_window": 5, "tie_word_embeddings": False},
    "qwen3": LLAMA | {"head_dim": 32},
    "phi3": LLAMA | {"pad_token_id": 0},
    "mixtral": LLAMA | {"num_local_experts": 4},
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 96},
    "opt": SIZES | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "falcon": SIZES,
    "bloom": SIZES,
    "t5": {"vocab_size": 120, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    "bart": BART | {"tie_word_embeddings": False},
}


def random_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    for name, weight in model.named_parameters():  # The usual small weights would make it repeat one token.
        if weight.dim() > 1:
            weight.normal_(std=0.05 if "embed" in name or "shared" in name else 0.3)
    if config.is_encoder_decoder:
        model.generation_config.update(no_repeat_ngram_size=2, forced_bos_token_id=7)
    return model


def check_greedy_tokens(program, model, **arguments):
    expected = transformers.GenerationMixin.generate(model, **arguments, do_sample=False, num_beams=1)
    assert program.generate(**arguments).tolist() == expected.tolist()
    return expected


def check_a_padded_batch_and_then_its_sequel(program, model):
    tokens, mask = torch.randint(3, 120, (3, 9)), torch.arange(9) >= torch.tensor([[0], [3], [8]])
    mask = (mask.flip(1) if model.config.is_encoder_decoder else mask).long()
    made = check_greedy_tokens(program, model, input_ids=tokens, attention_mask=mask, max_new_tokens=12)
    assert len(made[:, -12:].unique()) > 3
    if model.config.is_encoder_decoder:
        sequel = {"input_ids": tokens[:1], "attention_mask": mask[:1], "decoder_input_ids": made[:1, :4]}
        check_greedy_tokens(program, model, input_ids=tokens[:2, :1], max_new_tokens=4)
    else:
        sequel = {
            "input_ids": torch.cat([made[:1, :-3], tokens[1:2, :4]], 1),
            "attention_mask": torch.ones(1, 22).long(),
        }
    check_greedy_tokens(program, model, **sequel, max_new_tokens=8)


@pytest.mark.parametrize("kind", CONFIGS)
def test_small_random_models(kind):
    model = random_model(kind)
    check_a_padded_batch_and_then_its_sequel(fuser.export_generator(model, 40, 3, ["cpu"]), model)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("moshi", LLAMA | {"sliding_window": 8, "ffn_dim": 32}),
        ("doge", LLAMA | {"keep_window_size": 8}),
        ("gpt_neo", SIZES | {"window_size": 32, "attention_types": [[["global", "local"], 1]]}),
    ],
)
def test_a_window_that_needs_the_models_own_cache_is_refused(kind, settings):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings, initializer_range=0.1)
    )
    with pytest.raises(fuser.UnsupportedError, match="its logits are not those"):
        fuser.export_generator(model, max_length=33)


@pytest.mark.parametrize(("kind", "bits"), [("gpt2", 4), ("t5", 8)])
def test_quantised_models(kind, bits):
    model = fuser.quantize(random_model(kind), bits)
    check_a_padded_batch_and_then_its_sequel(fuser.export_generator(model, 40, 3, ["cpu"]), model)


@pytest.mark.parametrize(("kind", "bits"), [("mistral", 4), ("t5", 8)])
def test_a_gpus_file_is_standalone_and_right_under_the_simulator(kind, bits):
    pytest.importorskip("triton")
    import ptxsim

    model = fuser.quantize(random_model(kind), bits)
    program, tokens = fuser.export_generator(model, 16, 2, ["sm_90"]), torch.randint(3, 120, (2, 5))
    assert obstacles_of(program._archive.manifest.targets["sm_90"]) == ()
    with ptxsim.device(arch=90):
        mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
        check_greedy_tokens(program, model, input_ids=tokens, attention_mask=mask, max_new_tokens=3)


@pytest.mark.cuda
@pytest.mark.skipif(not cudahost.is_loaded(), reason="only the mock counts what reaches CUDA")
def test_a_gpu_replays_each_step_as_one_graph():
    program = fuser.export_generator(fuser.quantize(random_model("mistral", num_hidden_layers=1), 4), 16, 1, ["sm_90"])
    stream = program.stream([[5, 6, 7]], eos_token_id=None)
    list(itertools.islice(stream, 4))
    with cudahost.counting() as seen:
        list(itertools.islice(stream, 5))
    assert (seen.replays, seen.synchronisations) == (5, 5)


def published(name, auto, tmp_path, **how):
    model, tokenizer = auto.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)
    fuser.export_generator(model, targets=["cpu"], tokenizer=tokenizer, **how).save(tmp_path / "model.fuser")
    return fuser.load(tmp_path / "model.fuser"), model, tokenizer


def test_smollm2_holds_a_chat(tmp_path):
    name, auto = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
    program, model, tokenizer = published(name, auto, tmp_path, max_batch=2)
    chat = []
    for question in ("Why is the sky blue?", "Say that in French."):
        chat.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = check_greedy_tokens(program, model, **prompt, max_new_tokens=40)
        reply = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        assert program.generate(chat, max_new_tokens=40) == reply
        chat.append({"role": "assistant", "content": reply})
    prompts = tokenizer(
        ["Gravity is", "def fibonacci(n):\n    if"], padding=True, padding_side="left", return_tensors="pt"
    )
    check_greedy_tokens(program, model, **prompts, max_new_tokens=30)


def test_distilgpt2(tmp_path):
    program, model, tokenizer = published(
        "distilbert/distilgpt2", transformers.AutoModelForCausalLM, tmp_path, max_batch=2
    )
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France", "A compiler fuses operators because they"]
    prompts = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    tokens = check_greedy_tokens(program, model, **prompts, max_new_tokens=40)
    expected = tokenizer.batch_decode(tokens[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
    assert program.generate(texts, max_new_tokens=40) == expected


def test_flan_t5(tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM
    program, model, tokenizer = published("google/flan-t5-small", auto, tmp_path, max_length=128, max_batch=2)
    texts = ["translate English to German: The house is old, but the garden is wonderful.", "What colour is the sky?"]
    tokens = check_greedy_tokens(
        program, model, **tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=30
    )
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert program.generate(texts, max_new_tokens=30) == expected
    assert "".join(program.stream(texts[0], max_new_tokens=30)) == expected[0]


def test_whisper(tmp_path):
    name = "openai/whisper-tiny"
    program, model, tokenizer = published(name, transformers.AutoModelForSpeechSeq2Seq, tmp_path, max_batch=2)
    seconds = torch.arange(48000) / 16000
    sounds = [(seconds**2 * 900).sin() * (seconds * 9).sin(), torch.randn(48000) * 0.1]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor([each.numpy() for each in sounds], sampling_rate=16000, return_tensors="pt").input_features
    opening = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    given = {
        "input_features": features,
        "decoder_input_ids": torch.tensor([tokenizer.convert_tokens_to_ids(opening)] * 2),
    }
    tokens = check_greedy_tokens(program, model, **given, max_new_tokens=20)
    unsuppressed = program.generate(**given, max_new_tokens=20, suppress_tokens=None, begin_suppress_tokens=None)
    assert unsuppressed.tolist() != tokens.tolist()
    # Whisper's own `generate` leaves the prompt out.
    own = model.generate(**given, max_new_tokens=20)
    assert tokens[:, 4 : 4 + own.shape[1]].tolist() == own.tolist()
